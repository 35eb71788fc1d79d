"""Objectives with known answers. Each returns (value, gradient)."""

import numpy as np
from scipy.optimize import rosen, rosen_der

ROSENBROCK_START = (-1.2, 1.0)


def rosenbrock(x):
    return rosen(x), rosen_der(x)


def bowl(w):
    """13 at the origin, and least at (3, -1); its curvatures are 2 and 8."""
    return (w[0] - 3) ** 2 + 4 * (w[1] + 1) ** 2, np.array([2 * (w[0] - 3), 8 * (w[1] + 1)])


def barrier(x):
    """Least at 1, and NaN below 0."""
    with np.errstate(all="ignore"):
        return np.sum(x - np.log(x)), 1 - 1 / x


def distance_to(target):
    return lambda x: (np.sum(np.abs(x - target) ** 2), 2 * (x - target))


def affine(fun, scale, offset):
    def changed(x):
        value, gradient = fun(x)
        return scale * value + offset, scale * gradient

    return changed


def value_only(fun):
    return lambda x: fun(x)[0]


class Watched:
    """An objective that keeps every point that it is given."""

    def __init__(self, fun):
        self.fun, self.points = fun, []

    def __call__(self, x):
        self.points.append(x)
        return self.fun(x)
