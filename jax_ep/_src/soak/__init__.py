"""`jax-ep soak`."""
