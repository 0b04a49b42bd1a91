"""`jax-ep selftest`: checks and times a machine or a cluster, and writes down how it went."""
