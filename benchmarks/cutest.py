"""L-BFGS-B beside SciPy's on CUTEst, through the S2MPJ library of `optiprofiler`.

The problems are the unconstrained and bounded ones with up to 50 variables, sorted by name. The
default test was tuned to those at even positions, and the odd ones check it.
"""

import contextlib
import functools
import io
import multiprocessing
import statistics
import timeit
import warnings
from typing import NamedTuple

import numpy as np

from benchmarks.timing import row, table

GTOL, EVALUATIONS = 1e-6, 1000
SLOWEST_CALL = 0.01
"""Seconds. Problems whose objective and gradient take longer are left out."""
CUT_OFF, CHARGED = 3000, 20_000
"""To save time, a default run of Thalweg is cut off, and then charged for a whole 15,000 steps."""
REACHED = 1e-6
"""A run reaches the minimum if it ends within this of the best value seen, times max(1, |best|)."""


class Outcome(NamedTuple):
    success: bool
    fun: float
    gradient: float
    evaluations: int
    message: str
    x: np.ndarray
    fall_left: float = 0.0
    """What SciPy still gains from a success, at its strictest, as `REACHED` is measured."""


def names():
    from optiprofiler.problem_libs.s2mpj import s2mpj_select

    return sorted(s2mpj_select({"ptype": "ub", "maxdim": 50}))


class Problem:
    def __init__(self, name):
        from optiprofiler.problem_libs.s2mpj import s2mpj_load

        self._loaded = loaded = s2mpj_load(name)
        self.lower, self.upper = loaded.xl, loaded.xu
        self.start = np.clip(loaded.x0, self.lower, self.upper)
        self._known = {}

    def evaluate(self, x):
        with contextlib.redirect_stdout(io.StringIO()), np.errstate(all="ignore"):
            return self._loaded.fun(x), self._loaded.grad(x)

    def __call__(self, x):
        if x.tobytes() not in self._known:
            self._known[x.tobytes()] = self.evaluate(x)
        value, gradient = self._known[x.tobytes()]
        return value, gradient.copy()

    def solve(self, minimize, start=None, **options):
        from scipy.optimize import Bounds

        bounds = Bounds(self.lower, self.upper)
        start = self.start if start is None else np.clip(start, self.lower, self.upper)
        result = minimize(self, start, jac=True, bounds=bounds, **options)
        value, g = self(result.x)
        gradient = np.abs(np.clip(g, result.x - self.upper, result.x - self.lower)).max()
        return Outcome(
            bool(result.success), value, gradient, result.nfev, str(result.message), result.x
        )


def run_problem(name):
    import scipy.optimize

    import thalweg as tw

    warnings.simplefilter("ignore")
    problem = Problem(name)
    seconds = timeit.repeat(lambda: problem.evaluate(problem.start), number=1, repeat=5)
    if min(seconds) > SLOWEST_CALL:
        return None
    peer = functools.partial(scipy.optimize.minimize, method="L-BFGS-B")
    strict = {"gtol": GTOL, "ftol": 0, "maxfun": EVALUATIONS}
    default = problem.solve(tw.minimize, max_evals=CUT_OFF)
    if default.evaluations == CUT_OFF:
        default = default._replace(evaluations=CHARGED)
    if default.success:
        nearby = default.x * (1 + 1e-6 * np.cos(np.arange(default.x.size)))  # so a saddle shows
        onward = problem.solve(peer, nearby, options=strict | {"gtol": 0}).fun
        default = default._replace(fall_left=(default.fun - onward) / max(1, abs(onward)))
    return {
        "strict": (
            problem.solve(tw.minimize, gtol=GTOL, max_evals=EVALUATIONS),
            problem.solve(peer, options=strict),
        ),
        "default": (default, problem.solve(peer)),
    }


def report(half, by_name):
    def compare(title, setting, is_solved):
        solved = [[is_solved(r, outcome) for outcome in r[setting]] for r in results]
        runs = [r[setting] for r in results]
        both = [pair for pair, flags in zip(runs, solved, strict=True) if all(flags)]
        table(f"{title}, {half} positions", f"Of {len(results)} problems", "Thalweg", "SciPy")
        row("Solved", *np.sum(solved, axis=0))
        claimed = np.array([[outcome.success for outcome in pair] for pair in runs])
        unearned = claimed & ~np.array(solved)
        row("Not solved, but reported as a success", *unearned.sum(0))
        means = (
            statistics.geometric_mean(o.evaluations for o in side)
            for side in zip(*both, strict=True)
        )
        row(
            f"Evaluations, geometric mean over the {len(both)} both solve",
            *(f"{m:.1f}" for m in means),
        )
        for name, result, (is_ours, _) in zip(by_name, results, unearned, strict=True):
            if is_ours:
                ours, peer = result[setting]
                print(f"\n{name}: {ours.fun}, where SciPy has {peer.fun}. {ours.message}")

    def reaches(result, outcome):
        best = np.nanmin([o.fun for pair in result.values() for o in pair])
        return outcome.fun <= best + REACHED * max(1, abs(best))

    results = list(by_name.values())
    compare(
        f"CUTEst at gtol={GTOL:g}, within {EVALUATIONS:,} evaluations",
        "strict",
        lambda _, outcome: outcome.gradient <= GTOL,
    )
    compare("CUTEst with default settings", "default", reaches)
    falling = [name for name, r in by_name.items() if r["default"][0].fall_left > REACHED]
    print(f"\nSuccesses from which SciPy still falls: {', '.join(falling) or 'none'}")


def main():
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        chosen = names()[1::2]
        results = zip(chosen, pool.map(run_problem, chosen, 1), strict=True)
        report("odd", {name: result for name, result in results if result})
