"""Random fits with known minima, in random units: `python tests/fit_units.py 3000`."""

import collections
import sys
import warnings

import numpy as np

import thalweg as tw

SHAPES = (
    (lambda u: u, np.ones_like),
    (np.expm1, np.exp),
    (np.arcsinh, lambda u: 1 / np.hypot(1, u)),
    (lambda u: u + u**3, lambda u: 1 + 3 * u**2),
)
TWISTS = (
    "plain",
    "root",
    "zero start",
    "rotated",
    "redundant",
    "noise",
    "bounds",
    "float32",
    "large",
)


def solve(seed, twist="plain", in_units=True, has_jacobian=False):
    """The result; its excess over the least value, in plain units; and the least that can show.

    The residuals are shape(A u) + rest, where rest is orthogonal to A, and x = scale · (u + shift).
    """
    rng = np.random.default_rng(seed)
    size, rows = rng.integers(2, 7), rng.integers(8, 40)
    shape, slope = SHAPES[rng.integers(len(SHAPES))]
    basis = np.linalg.qr(rng.normal(size=(rows, size)))[0]
    turn, softness = np.linalg.qr(rng.normal(size=(size, size)))[0], rng.uniform(0, 6)
    axes = np.geomspace(1, 10 ** -(softness if twist == "rotated" else 0.5), size)[:, None] * turn
    start = np.linalg.solve(axes, rng.uniform(0.3, 1.5, size) * rng.choice([-1, 1], size))
    if twist == "redundant":
        axes[-1] = 0
    rest = rng.normal(size=rows)
    rest -= basis @ (basis.T @ rest)
    rest *= {"root": 0, "large": 0.8}.get(twist, 10 ** rng.uniform(-4, -1)) / abs(rest).max()
    is_single, extent = twist == "float32", in_units * (0.25 if twist == "float32" else 1)
    scale = 10 ** (extent * rng.uniform(-12, 12, size))
    shift = in_units * 10 ** (extent * rng.uniform(-3, 9, size)) * rng.choice([-1, 1], size)
    shift = -start if twist == "zero start" else shift
    factor = 10 ** (extent * rng.uniform(-10, 10))
    noise = 10 ** rng.uniform(-11, -7) * (twist == "noise")
    dtype, centre, bounds = np.dtype("f4" if is_single else "f8"), scale * shift, None
    if twist == "bounds":  # some of which pass through the minimum
        near = np.where(rng.random(size) < 0.5, 0, -np.sign(start) * 0.3)
        bounds = tw.Bounds(*np.sort([centre + scale * near, centre + 2 * scale * start], axis=0))

    def true(x):
        return shape(basis @ axes @ ((x - centre) / scale)) + rest

    def residuals(x):
        return (factor * (true(x) + noise * rng.normal(size=rows))).astype(dtype)

    def jacobian(x):
        return (
            factor * slope(basis @ axes @ ((x - centre) / scale))[:, None] * (basis @ axes) / scale
        )

    with np.errstate(all="ignore"):
        x0 = (centre + scale * start).astype(dtype)
        result = tw.least_squares(residuals, x0, jacobian if has_jacobian else None, (), bounds)
    eps = float(np.finfo(dtype).eps)
    grain, least = eps * np.abs(shift) + eps, rest @ rest
    resolved = eps * least + noise * (least**0.5 + rows * noise) + 100 * grain @ grain
    return result, true(result.x) @ true(result.x) - least, resolved


def verdict(result, excess, resolved):
    if not result.success:
        return "failed"
    return "right" if excess <= max(300 * resolved, 1e-11) else "false"


if __name__ == "__main__":
    warnings.simplefilter("error")
    counts, calls = collections.Counter(), collections.defaultdict(list)
    for seed in range(*map(int, sys.argv[1:])):
        twist, has_jacobian = TWISTS[seed % len(TWISTS)], seed % 2 == 0
        result, excess, _ = outcome = solve(seed, twist, has_jacobian=has_jacobian)
        counts[found := verdict(*outcome)] += 1
        calls[twist, has_jacobian].append(result.nfev)
        if found != "right":
            print(found, seed, twist, has_jacobian, f"{excess:.1g}", result.message)
    for (twist, has_jacobian), seen in sorted(calls.items()):
        print(f"{twist}, jac={has_jacobian}: median {np.median(seen):.0f} calls, most {max(seen)}")
    print(dict(counts))
    sys.exit(bool(counts["false"] or counts["failed"] > counts.total() / 100))
