"""What a user runs: sessions, the cache and `generate`."""
