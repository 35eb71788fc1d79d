"""Whole processes, from the start of Python to an answer."""

import functools
import tempfile
from time import perf_counter

import numpy as np

from benchmarks.timing import duration, fresh, row, table


def _fit(minimize, **options):
    t = np.linspace(0, 4, 200)

    def model(p):
        return p[0] * np.exp(-p[1] * t) * np.cos(p[2] * t + p[3]) + p[4]

    data = model([2, 0.7, 3, 0.4, 0.5]) + np.random.default_rng(0).normal(0, 0.05, t.size)
    bounds = [(0, None), (0, 5), (0, 10), (-3, 3), (None, None)]
    result = minimize(
        lambda p: np.sum((model(p) - data) ** 2), [1, 1, 2.5, 0, 0], bounds=bounds, **options
    )
    assert result.success
    return result.fun


def our_fit():
    import thalweg as tw

    return _fit(tw.minimize)


def scipy_fit():
    from scipy.optimize import minimize

    return _fit(minimize, method="L-BFGS-B")


def adam_step():
    import thalweg as tw

    return tw.Optimizer(np.zeros(100_000), tw.Adam()).step(np.ones(100_000))


def large_lbfgs(bounds):
    import thalweg as tw

    return tw.minimize(lambda x: (x @ x, 2 * x), np.full(100_000, 2.0), jac=True, bounds=bounds).fun


def many_fits(is_ours, bounded):
    """Decays with an offset. Returns the seconds of the slowest fit."""
    if is_ours:
        from thalweg import minimize
    else:
        from scipy.optimize import minimize

        minimize = functools.partial(minimize, method="L-BFGS-B")
    t, rng, slowest = np.linspace(0, 4, 50), np.random.default_rng(0), 0
    bounds = [(0, None), (0, 5), (0, None)] if bounded else None

    def misfit(p, data):
        return np.sum((p[0] * np.exp(-p[1] * t) + p[2] - data) ** 2)

    for height, rate, offset in rng.uniform([1, 0.5, -0.2], [3, 2, 0.5], (800, 3)):
        data, started = height * np.exp(-rate * t) + rng.normal(offset, 0.05, 50), perf_counter()
        minimize(misfit, [1, 1, 0], args=(data,), bounds=bounds)
        slowest = max(slowest, perf_counter() - started)
    return slowest


def compile_all():
    from thalweg.precompile import precompile

    return precompile()


def first_and_later(job):
    """What it returns and its seconds, with an empty cache and then with a full one."""
    with tempfile.TemporaryDirectory() as cache:
        env = {"THALWEG_CACHE_DIR": cache}
        first = fresh(*job, env=env)
        fresh(compile_all, env=env)
        return *first, fresh(*job, env=env)[1]


def main():
    jobs = {
        "Fit five bounded parameters, no gradient": (our_fit,),
        "The same with SciPy": (scipy_fit,),
        "An Adam step on 1e5 values": (adam_step,),
        "L-BFGS on 1e5 variables": (large_lbfgs, None),
        "The same with bounds": (large_lbfgs, (1, 3)),
    }
    table("From start to answer", "Job", "With an empty cache", "Later")
    for name, job in jobs.items():
        _, *times = np.median([first_and_later(job) for _ in range(3)], axis=0)
        row(name, *map(duration, times))
    table("800 fits", "Bounds", "With an empty cache", "Its slowest fit", "Later", "SciPy")
    for bounded in (False, True):
        rounds = [
            (*first_and_later((many_fits, True, bounded)), fresh(many_fits, False, bounded)[1])
            for _ in range(3)
        ]
        slowest, first, later, peer = np.median(rounds, axis=0)
        ours = (f"{duration(seconds)} ({peer / seconds:.2f}×)" for seconds in (first, later))
        row(
            "some" if bounded else "none", next(ours), duration(slowest), next(ours), duration(peer)
        )
