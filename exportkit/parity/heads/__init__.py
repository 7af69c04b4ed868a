"""The check of a classifier or an embedder."""
