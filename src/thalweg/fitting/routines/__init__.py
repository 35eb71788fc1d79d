"""The scalar parts of a fit. Each runs compiled, or as plain Python."""
