"""The time that L-BFGS-B and BFGS spend outside the objective, beside SciPy and genoxide."""

import functools
import time

import numpy as np

from benchmarks.timing import BLAS, Timed, duration, in_turn, row, table

STEPS = 50
SMALL = (2, 10, 50, 200)


def chain(size, bounded):
    """A rough signal to smooth. With the bounds, about a third of the variables end on one."""
    data = np.random.default_rng(0).standard_normal(size)
    weights = np.geomspace(0.1, 100, size - 1)

    def fun(x):
        misfit, slopes = x - data, np.diff(x)
        pull = weights * slopes
        g = misfit - np.diff(pull, prepend=0, append=0)
        return (np.sum(misfit * misfit) + pull @ slopes) / 2, g

    return fun, np.zeros(size), (-0.24, 0.24) if bounded else None


def rosenbrock(size, bounded):
    from scipy.optimize import rosen, rosen_der

    start = np.resize([-1.2, 0.5], size)
    return lambda x: (rosen(x), rosen_der(x)), start, (-2, 0.9) if bounded else None


def _ours(fun, x0, bounds, steps, method="lbfgs"):
    import thalweg as tw

    return tw.minimize(fun, x0, method, jac=True, bounds=bounds, gtol=1e-9, max_steps=steps).nit


def _ours_short(*problem):
    import thalweg as tw

    return _ours(*problem, tw.LBFGS(10))


def _scipy(fun, x0, bounds, steps, method="L-BFGS-B"):
    from scipy.optimize import Bounds, minimize

    options = {"gtol": 1e-9, "maxiter": steps} | ({"ftol": 0} if method == "L-BFGS-B" else {})
    box = bounds and Bounds(*bounds)
    return minimize(fun, x0, method=method, jac=True, bounds=box, options=options).nit


def _genoxide(fun, x0, bounds, steps):
    import genoxide as gx

    method = gx.Lbfgsb(
        gx.Real(bounds or (-1e9, 1e9), length=x0.size),
        gradient_tolerance=1e-9,
        function_tolerance=0,
        initial_genome=x0,
        objective="minimize",
    )
    # Its generations are evaluations, so it is given the benefit of the larger count.
    return method.run(fun, gradient=True, generations=steps).generations


SOLVERS = {
    "Thalweg": _ours_short,
    "Default": _ours,
    "SciPy": _scipy,
    "genoxide": _genoxide,
    "Thalweg BFGS": functools.partial(_ours, method="bfgs"),
    "SciPy BFGS": functools.partial(_scipy, method="BFGS"),
}


def _outside(solver, problem, steps):
    """Seconds outside the objective, set-up included: for a step, and for an evaluation."""
    fun, x0, bounds = problem
    timed, started = Timed(fun), time.perf_counter()
    taken = SOLVERS[solver](timed, x0, bounds, steps)
    outside = time.perf_counter() - started - timed.seconds
    return outside / taken, outside / timed.calls


def _warm_up(solver, bounded):
    _outside(solver, chain(50 if "BFGS" in solver else 5000, bounded), 10)


def large(solver, size, bounded):
    _warm_up(solver, bounded)
    return {"step": _outside(solver, chain(size, bounded), STEPS)[0]}


def small(solver, bounded):
    _warm_up(solver, bounded)
    return {
        str(size): np.median(
            [_outside(solver, rosenbrock(size, bounded), 200)[1] for _ in range(15)]
        )
        for size in SMALL
    }


def _row(labels, times):
    own, *peers = times
    row(*labels, *map(duration, times), f"{min(peers) / own:.1f}")


def main():
    names = ("Thalweg", "SciPy", "genoxide")
    table("L-BFGS-B, a step on a large problem", "BLAS threads", "Bounds", "n", *names, "Ratio")
    for blas, env in BLAS.items():
        for bounded in (False, True):
            for size in (10**5, 10**6):
                contenders = {name: (large, name, size, bounded) for name in names}
                times = [
                    r["step"] for r in in_turn(contenders, 3 if size < 10**6 else 1, env).values()
                ]
                _row((blas, "a third active" if bounded else "none", f"{size:,}"), times)

    columns = "BLAS threads", "Bounds", "n", "Default", *names, "Ratio"
    table("L-BFGS-B, an evaluation of a small problem", *columns)
    for blas, env in BLAS.items():
        for bounded in (False, True):
            contenders = {name: (small, name, bounded) for name in ("Default", *names)}
            results = in_turn(contenders, 3, env).values()
            for size in SMALL:
                default, *times = (r[str(size)] for r in results)
                _row((blas, "some" if bounded else "none", size, duration(default)), times)

    table("L-BFGS-B, growth of a step with n", "Bounds", "n", "Nanoseconds a variable")
    for bounded in (False, True):
        for size in (10**5, 10**6, 10**7):
            step = in_turn({"": (large, "Thalweg", size, bounded)}, 1)[""]["step"]
            row("a third active" if bounded else "none", f"{size:,}", f"{step / size * 1e9:.1f}")

    table("BFGS, a step", "n", "Thalweg", "SciPy", "Ratio")
    for size in (10, 300, 1000):
        contenders = {name: (large, name, size, False) for name in ("Thalweg BFGS", "SciPy BFGS")}
        _row((f"{size:,}",), [r["step"] for r in in_turn(contenders, 1).values()])
