"""What a folder and its graphs promise, as data. Nothing here imports torch."""
