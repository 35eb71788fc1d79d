"""The libraries that compute an objective or hold parameters, as the solvers see them."""
