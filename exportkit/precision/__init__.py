"""Store weights in fewer bits: fp16, and blocks of 8 or 4 bits."""
