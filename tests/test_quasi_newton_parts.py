"""The direction and the search, against slow and plain statements of the papers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import Watched

import thalweg as tw
from thalweg.quasi_newton import line_search
from thalweg.quasi_newton.line_search import Wolfe


def model_hessian(steps, changes):
    s, y = steps[-1], changes[-1]
    b = y @ y / (s @ y) * np.eye(len(s))
    for s, y in zip(steps, changes, strict=True):
        b = b - np.outer(b @ s, b @ s) / (s @ b @ s) + np.outer(y, y) / (s @ y)
    return b


def cauchy_point(x, g, b, lower, upper):
    times = np.where(g > 0, x - lower, x - upper) / g
    start = 0
    for end in [*np.unique(times[times > 0]), np.inf]:
        z, d = np.clip(x - start * g, lower, upper) - x, np.where(times > start, -g, 0)
        further = max(0, -(g + b @ z) @ d / (d @ b @ d)) if d.any() else 0
        if start + further < end:
            return x + z + further * d, times > start
        start = end


def lbfgsb_target(x, g, b, lower, upper):
    """Returns where the search is aimed, and which of the three ways led there."""
    newton = x - np.linalg.solve(b, g)
    is_held = ((x <= lower) & (g >= 0)) | ((x >= upper) & (g <= 0))
    corner, free = cauchy_point(x, g, b, lower, upper)
    onward = np.zeros_like(x)
    onward[free] = -np.linalg.solve(b[np.ix_(free, free)], (g + b @ (corner - x))[free])
    projected = np.clip(corner + onward, lower, upper)
    options = {"projected": projected}
    if g @ (projected - x) >= 0:
        moving = onward != 0
        share = np.min((np.where(onward > 0, upper, lower) - corner)[moving] / onward[moving])
        options = {"cut short": corner + min(share, 1) * onward}
    if not is_held.any() and ((lower <= newton) & (newton <= upper)).all():
        options["unconstrained"] = newton
    return options


def test_each_direction_is_that_of_the_papers(monkeypatch):
    monkeypatch.setattr("thalweg.quasi_newton.scales.SPREAD", np.inf)
    monkeypatch.setattr("thalweg.solver.scaling._UNLIKE", np.inf)
    ways = set()
    for seed in range(150):
        rng = np.random.default_rng(seed)
        size, memory = rng.integers(2, 25), rng.integers(1, 6)
        axes = np.linalg.qr(rng.standard_normal((size, size)))[0]
        hessian = axes * np.geomspace(1, 10 ** rng.uniform(1, 4), size) @ axes.T
        centre, (lower, upper) = (
            2 * rng.standard_normal(size),
            rng.uniform(0.1, 3, (2, size)) * [[-1], [1]],
        )
        fun = Watched(lambda x, c=centre, h=hessian: ((x - c) @ h @ (x - c) / 2, h @ (x - c)))
        seen = []
        tw.minimize(
            fun,
            np.zeros(size),
            tw.LBFGS(memory),
            jac=True,
            bounds=tw.Bounds(lower, upper),
            gtol=1e-3,
            max_steps=25,
            callback=lambda run, seen=seen: seen.append((run.x, run.jac, run.nfev)),
        )
        xs, gs, calls = map(np.array, zip(*seen, strict=True))
        for k in range(1, len(xs) - 1):
            b = model_hessian(
                np.diff(xs[: k + 1], axis=0)[-memory:], np.diff(gs[: k + 1], axis=0)[-memory:]
            )
            options = lbfgsb_target(xs[k], gs[k], b, lower, upper)
            matches = {
                way for way, x in options.items() if abs(x - fun.points[calls[k]]).max() < 1e-6
            }
            assert matches, (seed, k)
            ways |= matches
    assert ways == {"projected", "cut short", "unconstrained"}


# The first three test functions of Moré and Thuente (1994).
LINES = [
    lambda a: -a / (a * a + 2),
    lambda a: (a + 0.004) ** 5 - 2 * (a + 0.004) ** 4,
    lambda a: jnp.sqrt((1 - a) ** 2 + 1e-4) + 0.99 * jnp.sqrt(a * a + 1e-4),
]


@pytest.fixture(autouse=True)
def _jax_in_double():
    with jax.enable_x64():
        yield


@pytest.mark.parametrize("first", [1e-3, 1e-1, 10.0, 1e3])
@pytest.mark.parametrize("line", LINES)
def test_the_search_meets_the_strong_wolfe_conditions(line, first):
    def along(step):
        return tuple(map(float, jax.value_and_grad(line)(step)))

    value, slope = along(0.0)
    search = line_search.begin(Wolfe(1e-3, 0.5), value, slope, 0.0, first)
    while not line_search.accepts(search, *(trial := along(search.step))):
        assert line_search.is_open(search)
        search = line_search.advance(search, *trial)
    assert trial[0] <= value + 1e-3 * search.step * slope
    assert abs(trial[1]) <= 0.5 * abs(slope) or search.trials >= line_search.PATIENT_TRIALS
