"""One case for each patch. `python -m patches [NAME...]` runs them on the stock libraries and patched."""
