"""The JAX primitives and their rules. Arrays here are two-dimensional, and checked already."""
