"""`jax-ep doctor`."""
