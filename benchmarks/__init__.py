"""`make bench` runs every benchmark; `make bench ARGS="speed cost"` some of them. See docs/benchmarks.md."""
