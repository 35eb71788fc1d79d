"""Whole runs: the objective, the loop, the stopping rules and the result."""
