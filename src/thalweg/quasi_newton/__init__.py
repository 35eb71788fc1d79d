"""L-BFGS-B and BFGS.

`line_search` and `recursion` are scalar code that NumPy, Numba and JAX can all run. A `Space`
drives them over vectors that live in a `Home`, with a `limited` or a `dense` model.
"""

from thalweg.quasi_newton.methods import BFGS, LBFGS, MEMORY, SHORT_MEMORY

__all__ = ["BFGS", "LBFGS", "MEMORY", "SHORT_MEMORY"]
