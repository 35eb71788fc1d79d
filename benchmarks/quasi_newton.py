"""The time that L-BFGS-B spends outside the objective, beside SciPy and genoxide."""

import time

import numpy as np

from benchmarks.timing import BLAS, Timed, duration, in_turn, row, table

STEPS = 50
PEERS = "SciPy", "genoxide"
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


def _scipy(fun, x0, bounds, steps):
    from scipy.optimize import Bounds, minimize

    options = {"gtol": 1e-9, "ftol": 0, "maxiter": steps}
    box = bounds and Bounds(*bounds)
    return minimize(fun, x0, method="L-BFGS-B", jac=True, bounds=box, options=options).nit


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


SOLVERS = {"Thalweg": _ours_short, "SciPy": _scipy, "genoxide": _genoxide}


def _outside(solver, problem, steps):
    """Seconds outside the objective, set-up included: for a step, and for an evaluation."""
    fun, x0, bounds = problem
    timed, started = Timed(fun), time.perf_counter()
    taken = SOLVERS[solver](timed, x0, bounds, steps)
    outside = time.perf_counter() - started - timed.seconds
    return outside / taken, outside / timed.calls


def _warm_up(solver, bounded):
    _outside(solver, chain(5000, bounded), 10)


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


def fastest(contenders, rounds):
    """Thalweg has the default number of BLAS threads, and each peer its better one."""
    ours = in_turn(contenders, rounds)
    peers = {name: job for name, job in contenders.items() if name in PEERS}
    for name, times in in_turn(peers, rounds, BLAS["one"]).items():
        ours[name] = {key: min(seconds, ours[name][key]) for key, seconds in times.items()}
    return ours.values()


def main():
    names = ("Thalweg", *PEERS)
    table("L-BFGS-B, outside the objective", "Bounds", "n", *names, "Ratio")
    for bounded in (False, True):
        results = fastest({name: (small, name, bounded) for name in names}, 3)
        for size in SMALL:
            _row(("some" if bounded else "none", size), [r[str(size)] for r in results])
        for size in (10**5, 10**6):
            results = fastest({name: (large, name, size, bounded) for name in names}, 1)
            _row(("some" if bounded else "none", f"{size:,}"), [r["step"] for r in results])
