"""The steps of `init`, from its arguments to a `Connection`. bootstrap.py takes them in turn."""
