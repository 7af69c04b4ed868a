"""Read a graph's stored weights back, and tie them to the source model's."""
