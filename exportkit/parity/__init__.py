"""Comparing a graph with the eager model, through runners only."""
