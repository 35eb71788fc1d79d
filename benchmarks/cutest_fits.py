"""`least_squares` beside SciPy's three methods, on CUTEst's systems of equations.

The problems are those of S2MPJ with no objective, only equations and bounds, and up to 50
variables, sorted by name. NIST's regressions are left out. The method was tuned to those at odd
positions, and the even ones check it. Nobody is given a Jacobian.
"""

import contextlib
import csv
import io
import multiprocessing
import re
import statistics
import timeit
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.timing import row, table

CALLS, SLOWEST_CALL, REACHED = 3000, 0.004, 1e-6
PEERS = "lm", "trf", "dogbox"
NIST = re.compile(
    "BENNETT5|BOXBOD|CHWIRUT|DAN.?WOOD|ECKERLE|ENSO|GAUSS[123]|HAHN1|KIRBY2|LANCZOS|MGH(09|10|17)"
    "|MISRA|NELSON|RAT4|ROSZMAN|THURBER"
)


class Outcome(NamedTuple):
    success: bool
    fun: float
    calls: int
    fall_left: float = 0.0
    """What SciPy, at its strictest, still gains from a success."""


class Spent(Exception):
    pass


def names():
    from optiprofiler.problem_libs import s2mpj

    with next(Path(s2mpj.__file__).parent.glob("probinfo*.csv")).open() as file:
        rows = [r for r in csv.DictReader(file) if r["isfeasibility"] == "1" and r["m_ub"] == "0"]
    chosen = (r["problem_name"] for r in rows if int(r["dim"]) <= 50 and r["m_eq"] != "0")
    return sorted(name for name in chosen if not NIST.match(name))


class Problem:
    def __init__(self, name):
        from optiprofiler.problem_libs.s2mpj import s2mpj_load

        self._loaded = loaded = s2mpj_load(name)
        self.start, self.is_free = np.clip(loaded.x0, loaded.xl, loaded.xu), loaded.xl < loaded.xu
        self.bounds = loaded.xl[self.is_free], loaded.xu[self.is_free]

    def residuals(self, free):
        loaded, x = self._loaded, self.start.copy()
        x[self.is_free] = free
        with contextlib.redirect_stdout(io.StringIO()):
            return np.r_[loaded.aeq @ x - loaded.beq, loaded.ceq(x)]

    def solve(self, method, start=None, calls=CALLS, **options):
        import scipy.optimize

        import thalweg as tw

        def counted(x):
            if len(values) == calls:
                raise Spent
            values.append((residuals := self.residuals(x)) @ residuals)
            return residuals

        values, start = [], self.start[self.is_free] if start is None else start
        try:
            if method != "thalweg":
                result = scipy.optimize.least_squares(
                    counted, start, bounds=self.bounds, method=method, **options
                )
                return Outcome(result.success, 2 * result.cost, len(values))
            result = tw.least_squares(counted, start, bounds=tw.Bounds(*self.bounds), errors=None)
        except Spent, ValueError:  # as for bounds, which "lm" does not take
            return Outcome(False, np.nanmin([np.inf, *values]), len(values))
        left = 0.0
        if result.success and result.fun > REACHED:
            nearby = np.clip(result.x * (1 + 1e-6 * np.cos(np.arange(len(start)))), *self.bounds)
            strict = {"ftol": 1e-15, "xtol": 1e-15, "gtol": None, "x_scale": "jac"}
            onward = self.solve("trf", nearby, 500, **strict).fun
            left = (result.fun - onward) / max(1, onward)
        return Outcome(result.success, result.fun, len(values), left)


def run_problem(name, methods=("thalweg", *PEERS)):
    warnings.simplefilter("ignore")
    problem = Problem(name)
    start = problem.start[problem.is_free]
    if min(timeit.repeat(lambda: problem.residuals(start), number=1, repeat=3)) > SLOWEST_CALL:
        return None
    return {method: problem.solve(method) for method in methods}


def is_solved(result, method):
    best = np.nanmin([outcome.fun for outcome in result.values()])
    return result[method].fun <= best + REACHED * max(1, best)


def report(half, by_name):
    results = list(by_name.values())
    header = "Solved", "Not solved, but reported as a success", "Thalweg's calls over its own"
    table(f"CUTEst's equations, {len(results)} at {half} positions", "Method", *header)
    for method in ("thalweg", *PEERS):
        solved = [r for r in results if is_solved(r, method)]
        unearned = sum(r[method].success and not is_solved(r, method) for r in results)
        ratios = [r["thalweg"].calls / r[method].calls for r in solved if is_solved(r, "thalweg")]
        row(method, len(solved), unearned, f"{statistics.geometric_mean(ratios):.2f}")
    falling = [name for name, r in by_name.items() if r["thalweg"].fall_left > REACHED]
    print(f"\nSuccesses from which SciPy still falls: {', '.join(falling) or 'none'}")


def main():
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        chosen = names()[::2]
        results = zip(chosen, pool.map(run_problem, chosen, 1), strict=True)
        report("even", {name: result for name, result in results if result})
