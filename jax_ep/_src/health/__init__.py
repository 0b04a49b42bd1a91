"""What keeps a group going when a rank fails. docs/failures.md is the user's view."""
