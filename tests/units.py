"""Random problems with known minima, in random units: `python tests/units.py 3000`."""

import collections
import sys
import warnings
from typing import NamedTuple

import numpy as np

import thalweg as tw


def _quadratic(u):
    return u @ u / 2, u


def _soft(u):
    root = np.sqrt(1 + u * u)
    return (u * u / (root + 1)).sum(), u / root


def _lopsided(u):
    return (np.expm1(u) - u).sum(), np.expm1(u)


def _valley(u):
    rise = u[1:] - u[:-1] ** 2 - 2 * u[:-1]
    pull = np.r_[0, 20 * rise] - np.r_[40 * rise * (u[:-1] + 1), 0]
    return 10 * rise @ rise + u @ u, pull + 2 * u


def _kinked(u):
    return np.abs(u).sum() + u @ u / 2, np.sign(u) + u


def _endless(u):
    return u[1:] @ u[1:] / 2 - u[0], np.r_[-1, u[1:]]


SMOOTH = _quadratic, _soft, _lopsided, _valley
TWISTS = (
    "plain",
    "zero start",
    "rotated",
    "noise",
    "rounded",
    "kink",
    "bounds",
    "float32",
    "endless",
)


class Outcome(NamedTuple):
    result: tw.Result
    excess: float
    """Of the true objective, in its plain units, over its least value."""
    resolved: float
    """The least excess that the arithmetic of this problem can show."""


def solve(seed, twist="plain", in_units=True, has_gradient=True, method="lbfgs"):
    """The objective is least at u = 0, where it is 0, and x = scale · (u + shift)."""
    rng = np.random.default_rng(seed)
    size = rng.integers(2, 7)
    shape = {"kink": _kinked, "endless": _endless}.get(twist, rng.choice(SMOOTH))
    start = rng.uniform(0.3, 1.5, size) * rng.choice([-1, 1], size)
    axes = np.diag(rng.uniform(0.5, 1.5, size))
    if shape is _valley:
        start /= 3  # far away, it has other minima
    turn, softness = np.linalg.qr(rng.normal(size=(size, size)))[0], rng.uniform(0, 5)
    if twist in ("rotated", "kink", "endless"):
        axes = (
            np.geomspace(1, 10 ** -(softness if twist == "rotated" else 0.5), size)[:, None] * turn
        )
        start = np.linalg.solve(axes, start)
    is_single, extent = twist == "float32", in_units * (0.25 if twist == "float32" else 1)
    scale = 10 ** (extent * rng.uniform(-12, 12, size))
    shift = in_units * 10 ** (extent * rng.uniform(-3, 9, size)) * rng.choice([-1, 1], size)
    shift = -start if twist == "zero start" else shift
    factor = 10 ** (extent * rng.uniform(-20, 20))
    offset = in_units * rng.choice([0, 1, -1]) * 10 ** (extent * rng.uniform(-2, 6))
    noise = 10 ** rng.uniform(-10, -6) * (twist in ("noise", "rounded"))
    dtype, centre = np.dtype("f4" if is_single else "f8"), scale * shift

    # Some variables are held by a bound at the minimum, toward which the objective slopes.
    tilt, bounds = np.zeros(size), None
    if twist == "bounds":
        tilt = np.sign(start) * rng.uniform(0.1, 1, size) * (rng.random(size) < 0.5)
        near, far = np.where(tilt, 0, -np.sign(start) * 0.3), 2 * start
        bounds = tw.Bounds(*np.sort([centre + scale * near, centre + scale * far], axis=0))

    def true(x):
        u = (x - centre) / scale
        value, gradient = shape(axes @ u)
        return value + tilt @ u, (gradient @ axes + tilt) / scale

    def fun(x):
        value, gradient = true(x)
        if twist == "noise":
            value += noise * rng.normal()
        elif twist == "rounded":
            value = noise * np.round(value / noise)
        value = dtype.type(factor * (value + offset))
        return (value, factor * gradient) if has_gradient else value

    x0 = (centre + scale * start).astype(dtype)
    with np.errstate(all="ignore"):
        result = tw.minimize(fun, x0, method, jac=has_gradient, bounds=bounds)
    eps = float(np.finfo(dtype).eps)
    grain = eps * np.abs(shift) + eps
    resolved = eps * abs(offset) + noise + 100 * grain @ grain + np.abs(tilt) @ grain
    resolved += grain.sum() / 10 if twist == "kink" else 0
    return Outcome(result, true(result.x)[0], resolved)


def verdict(outcome, twist):
    """ "right", "false" for a success that is not one, or "failed"."""
    result, excess, resolved = outcome
    if twist == "endless":
        return "false" if result.success else "right"
    if result.success:
        return "right" if excess <= max(300 * resolved, 1e-11) else "false"
    return "right" if twist == "kink" else "failed"


if __name__ == "__main__":
    warnings.simplefilter("error")
    counts, calls = collections.Counter(), collections.defaultdict(list)
    for seed in range(*map(int, sys.argv[1:])):
        twist, has_gradient = TWISTS[seed % len(TWISTS)], seed % 2 == 0
        outcome = solve(seed, twist, has_gradient=has_gradient)
        counts[found := verdict(outcome, twist)] += 1
        calls[twist, has_gradient].append(outcome.result.nfev)
        if found != "right":
            print(found, seed, twist, has_gradient, f"{outcome.excess:.1g}", outcome.result.message)
    for (twist, has_gradient), seen in sorted(calls.items()):
        print(f"{twist}, jac={has_gradient}: median {np.median(seen):.0f} calls, most {max(seen)}")
    print(dict(counts))
    sys.exit(bool(counts["false"] or counts["failed"] > counts.total() / 100))
