"""Whole processes, from the start of Python to an answer."""

import statistics
import tempfile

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
        with tempfile.TemporaryDirectory() as cache:
            first, *later = (fresh(*job, env={"THALWEG_CACHE_DIR": cache})[1] for _ in range(6))
        row(name, duration(first), duration(statistics.median(later)))
