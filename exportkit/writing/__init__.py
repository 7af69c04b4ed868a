"""The exported folder: its files, and publishing it whole."""
