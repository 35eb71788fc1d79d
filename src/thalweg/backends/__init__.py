"""How the arrays of torch and JAX take steps, and hold the vectors of a run."""
