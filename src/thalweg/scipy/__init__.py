"""In place of `scipy.optimize`'s fits and gradient methods, with its signatures and conventions."""

from thalweg.scipy.fits import curve_fit, least_squares
from thalweg.scipy.methods import adam, bfgs, fmin_l_bfgs_b, lbfgsb

__all__ = ["adam", "bfgs", "curve_fit", "fmin_l_bfgs_b", "lbfgsb", "least_squares"]
