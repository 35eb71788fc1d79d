"""The scalar parts of an L-BFGS-B iteration. Each runs compiled, or as plain Python."""
