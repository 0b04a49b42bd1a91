"""`balance` and `Placement`. docs/moe.md is the user's view."""
