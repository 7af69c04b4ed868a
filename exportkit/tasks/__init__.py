"""From a model to its components: probing it, and giving it a flat signature."""
