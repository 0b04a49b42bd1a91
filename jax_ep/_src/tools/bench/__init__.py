"""`jax-ep bench`. docs/performance.md gives the method."""
