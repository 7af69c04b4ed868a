"""Caches as flat tensors: finding their state, refilling them, and a traceable one."""
