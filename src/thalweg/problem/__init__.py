"""The user's function and variables, as a run sees them."""
