"""Private. Only what `jax_ep` itself exports is public."""
