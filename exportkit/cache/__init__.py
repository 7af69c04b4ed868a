"""Caches as flat tensors: listing their state, refilling them, and a traceable one."""
