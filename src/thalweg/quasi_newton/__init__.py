"""L-BFGS-B and BFGS.

`line_search` and `recursion` are scalar code that NumPy, Numba and JAX can all run. `space` is the
interface between them and the vectors; `limited` and `dense` implement it on NumPy arrays.
"""

from thalweg.quasi_newton.methods import BFGS, LBFGS, MEMORY, SHORT_MEMORY

__all__ = ["BFGS", "LBFGS", "MEMORY", "SHORT_MEMORY"]
