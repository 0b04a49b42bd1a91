"""`balance` and `Placement`. docs/serving.md is the user's view."""
