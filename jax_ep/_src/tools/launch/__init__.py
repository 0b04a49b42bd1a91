"""`jax-ep launch`: starts this machine's ranks of a job, and ends them."""
