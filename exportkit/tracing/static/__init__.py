"""--cache static: the traced program, rewritten to work on buffers of a fixed length."""
