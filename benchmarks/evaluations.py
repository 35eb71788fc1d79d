"""Calls of the objective until a right answer, beside Minuit and SciPy's L-BFGS-B."""

import statistics
import warnings

import numpy as np
import scipy.optimize

import thalweg as tw
from benchmarks import physical, regressions
from benchmarks.timing import row, table

SEEDS, MOST = 10, 4000


def fit(model, seed):
    """Whether each is right, and its calls: Thalweg's, and then Minuit's."""
    from iminuit import Minuit

    chi2, least = model.chi2(seed)
    ours, peer = tw.minimize(chi2, model.start), Minuit(chi2, np.array(model.start, float)).migrad()
    is_right = ours.success and ours.fun < least + 1e-3
    return is_right, ours.nfev, peer.fval < least + 1e-3, peer.nfcn


def fits(title, models):
    table(title, "Model", f"Right, of {SEEDS}", "Calls", "Minuit, right", "Calls", "Ratio")
    for name, model in models.items():
        runs = np.array([fit(model, seed) for seed in range(SEEDS)])
        right, (ours, peer) = runs[:, ::2].sum(0), np.median(runs[:, 1::2], axis=0)
        row(name, right[0], f"{ours:.0f}", right[1], f"{peer:.0f}", f"{peer / ours:.2f}")


def values_seen(minimize, fun, x0, **options):
    values = []

    def watched(x):
        value, gradient = fun(x)
        values.append(value)
        return value, gradient

    return minimize(watched, x0, jac=True, **options), np.array(values)


def calls_until(values, least):
    is_there = values <= least + 1e-8 * (abs(least) if abs(least) > 1e-9 else 1)
    return is_there.argmax() + 1 if is_there.any() else MOST


def with_gradients(title, problems):
    table(title, "Problem", "n", "Thalweg", "SciPy", "Ratio", "Thalweg's whole run")
    ratios, overheads = [], []
    for name, make in problems.items():
        fun, x0 = make()
        result, ours = values_seen(tw.minimize, fun, x0)
        strict = {"ftol": 0, "gtol": 0, "maxfun": MOST}
        other, peer = values_seen(
            scipy.optimize.minimize, fun, x0, method="L-BFGS-B", options=strict
        )
        # Atoms have many minima, so each run is measured against the one that it finds.
        leasts = (result.fun, other.fun) if "atoms" in name else [min(result.fun, other.fun)] * 2
        own, theirs = map(calls_until, (ours, peer[:MOST]), leasts)
        ratios.append(theirs / own)
        overheads.append(result.nfev / own)
        shown = f"over {MOST:,}" if theirs == MOST else theirs
        whole = f"{result.nfev}{'' if result.success else ', ' + result.reason}"
        row(name, f"{x0.size:,}", own, shown, f"{ratios[-1]:.2f}", whole)
    means = map(statistics.geometric_mean, (ratios, overheads))
    row("Geometric mean", "", "", "", f"{next(means):.2f}", f"{next(means):.2f} times")


def main():
    warnings.simplefilter("ignore", RuntimeWarning)
    fits("Physical fits", physical.TUNED)
    fits("Physical fits that nothing was tuned to", physical.HELD_OUT)
    with_gradients("Regressions", regressions.TUNED)
    with_gradients("Regressions that nothing was tuned to", regressions.HELD_OUT)
