"""Check a model that is too large to hold: its weights, and the caches, stay in files."""
