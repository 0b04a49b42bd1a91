workspace(name = "jax_ep")
