"""Objectives with gradients, most on scikit-learn's data in raw units. Each gives (fun, x0)."""

import numpy as np
from scipy.optimize import rosen, rosen_der
from scipy.special import expit, log_ndtr, logsumexp, softmax


def _data(name, standardised=False):
    from sklearn import datasets

    options = {"scaled": False} if name == "diabetes" else {}
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True, **options)
    x = (x - x.mean(0)) / x.std(0) if standardised else x
    return np.c_[x, np.ones(len(x))], y


def _linear_model(x, loss, penalty=0.0):
    """`loss` gives the terms and their slopes. The intercept has no penalty."""

    def fun(w):
        terms, slopes = loss(x @ w)
        shrunk = penalty * np.r_[w[:-1], 0]
        return terms.sum() + shrunk @ w / 2, slopes @ x + shrunk

    return fun, np.zeros(x.shape[1])


def logistic(name, standardised=False):
    x, y = _data(name, standardised)
    y = y % 2
    return _linear_model(x, lambda z: (np.logaddexp(0, z) - y * z, expit(z) - y), 1.0)


def probit(name):
    x, y = _data(name)
    sign = np.where(y > np.median(y), 1, -1)

    def loss(z):
        log_p = log_ndtr(sign * z)
        return -log_p, -sign * np.exp(-z * z / 2 - log_p) / np.sqrt(2 * np.pi)

    return _linear_model(x, loss)


def poisson(standardised=False):
    x, y = _data("diabetes", standardised)
    return _linear_model(x, lambda z: (np.exp(z) - y * z, np.exp(z) - y))


def robust(standardised=False):
    x, y = _data("diabetes", standardised)
    return _linear_model(x, lambda z: (root := np.hypot(20, z - y), (z - y) / root))


def ridge(name):
    x, y = _data(name)
    return _linear_model(x, lambda z: ((z - y) ** 2 / 2, z - y), 1.0)


def multinomial(name, standardised=False):
    x, y = _data(name, standardised)
    chosen = np.eye(y.max() + 1)[y]

    def fun(flat):
        w = flat.reshape(x.shape[1], -1)
        z, shrunk = x @ w, np.r_[w[:-1], 0 * w[-1:]]
        value = (logsumexp(z, 1) - (z * chosen).sum(1)).sum() + (shrunk * w).sum() / 2
        return value, (x.T @ (softmax(z, 1) - chosen) + shrunk).ravel()

    return fun, np.zeros(x.shape[1] * chosen.shape[1])


def lennard_jones(atoms):
    def fun(flat):
        apart = flat.reshape(-1, 1, 3) - flat.reshape(1, -1, 3)
        inverse = 1 / ((apart**2).sum(-1) + np.diag(np.full(atoms, np.inf)))
        sixth = inverse**3
        pull = (24 * sixth - 48 * sixth**2) * inverse
        return 2 * (sixth**2 - sixth).sum(), (pull[..., None] * apart).sum(1).ravel()

    grid = np.indices((4, 4, 4)).reshape(3, -1).T[:atoms] * 1.1
    return fun, (grid + np.random.default_rng(0).normal(0, 0.05, grid.shape)).ravel()


def random_squares(size, condition, rotated=False):
    rng = np.random.default_rng(size)
    x = rng.standard_normal((3 * size, size)) * np.geomspace(1, condition**0.5, size)
    x = x @ np.linalg.qr(rng.standard_normal((size, size)))[0] if rotated else x
    y = rng.standard_normal(3 * size)
    return _linear_model(x, lambda z: ((z - y) ** 2 / 2, z - y))


def deblurring(size):
    """With a weight for each sample, as from detectors of unlike gain."""
    rng = np.random.default_rng(0)
    gain, data = 10 ** rng.uniform(-1, 1, size), np.sin(np.arange(size) / 9) + rng.normal(size=size)

    def fun(x):
        rise = np.diff(signal := gain * x)
        pull = signal - data - 5 * np.diff(rise, prepend=0, append=0)
        return (((signal - data) ** 2).sum() + 5 * (rise**2).sum()) / 2, gain * pull

    return fun, np.zeros(size)


TUNED = {
    "Breast cancer, logistic, raw": lambda: logistic("breast_cancer"),
    "Breast cancer, standardised": lambda: logistic("breast_cancer", True),
    "Wine, softmax, raw": lambda: multinomial("wine"),
    "Digits, softmax": lambda: multinomial("digits"),
    "Diabetes, Poisson, raw": poisson,
    "Diabetes, standardised": lambda: poisson(True),
    "38 Lennard-Jones atoms": lambda: lennard_jones(38),
    "Rosenbrock's chain": lambda: (lambda x: (rosen(x), rosen_der(x)), np.zeros(30)),
    "Least squares, columns at condition 1e6": lambda: random_squares(100, 1e6),
    "At 1e4, rotated": lambda: random_squares(100, 1e4, True),
    "At 1e4, 1,000 columns": lambda: random_squares(1000, 1e4),
}
HELD_OUT = {
    "Iris, softmax, raw": lambda: multinomial("iris"),
    "Wine, softmax, standardised": lambda: multinomial("wine", True),
    "Wine, logistic, raw": lambda: logistic("wine"),
    "Digits, odd or even": lambda: logistic("digits"),
    "Diabetes, probit, raw": lambda: probit("diabetes"),
    "Diabetes, pseudo-Huber, raw": robust,
    "Diabetes, pseudo-Huber, standardised": lambda: robust(True),
    "Breast cancer, ridge, raw": lambda: ridge("breast_cancer"),
    "13 Lennard-Jones atoms": lambda: lennard_jones(13),
    "Least squares, 300 columns at 1e3, rotated": lambda: random_squares(300, 1e3, True),
    "Deblurring 20,000 samples": lambda: deblurring(20_000),
}
