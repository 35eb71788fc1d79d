"""Numba routines on raw memory. These modules are imported only to fill the cache of kernels."""
