"""Routines on raw memory. Numba compiles those that each module names in `__all__`."""
