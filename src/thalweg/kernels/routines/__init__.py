"""Routines on raw memory, which Numba compiles when the cache of kernels lacks them."""
