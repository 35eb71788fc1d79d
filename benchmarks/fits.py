"""`least_squares` beside SciPy's fits: small ones, a large one, and a network."""

import resource
import statistics
import time
import warnings

import numpy as np

from benchmarks.physical import HELD_OUT, TUNED, gaussian
from benchmarks.timing import BLAS, duration, fresh, in_turn, row, seconds_a_call, table

PEAK = 2.0, 0.3, 0.8, 0.5
SMALL = {
    "A peak, 32 points": (gaussian, np.linspace(-3, 3, 32), PEAK, (1.5, 0, 1, 0.3)),
    "A peak, 1,000 points": (gaussian, np.linspace(-3, 3, 1000), PEAK, (1.5, 0, 1, 0.3)),
    "A decay, 50 points": (
        lambda t, a, tau, b: a * np.exp(-t / tau) + b,
        np.linspace(0, 5, 50),
        (2.0, 1.3, 0.5),
        (1, 1, 1),
    ),
    "Two peaks, 200 points": (
        lambda x, a, c, w, b, a2, c2, w2: gaussian(x, a, c, w, b) + gaussian(x, a2, c2, w2, 0),
        np.linspace(-3, 6, 200),
        (*PEAK, 1.0, 3.0, 0.5),
        (1.5, 0, 1, 0.3, 0.7, 3.2, 0.7),
    ),
}


def physical():
    import scipy.optimize

    import thalweg as tw

    def ours(model, data):
        return tw.least_squares(lambda p: model.curve(model.at, *p) - data, model.start).x

    def theirs(model, data):
        try:
            return scipy.optimize.curve_fit(model.curve, model.at, data, model.start)[0]
        except RuntimeError:
            return model.start

    def counted(model):
        def curve(*given):
            calls[-1] += 1
            return model.curve(*given)

        calls.append(0)
        return model._replace(curve=curve)

    header = "Model", "Thalweg", "`curve_fit`"
    table("Fits in their own units: right of 10, and the median calls", *header)
    for name, model in (TUNED | HELD_OUT).items():
        cells = []
        for fit in (ours, theirs):
            right, calls = 0, []
            for seed in range(10):
                chi2, least = model.chi2(seed)
                right += chi2(fit(counted(model), model.data(seed))) < least + 1e-3
            cells.append(f"{right}, {statistics.median(calls):.0f}")
        row(name, *cells)


def small():
    import scipy.optimize

    import thalweg as tw
    import thalweg.scipy

    def compare(name, curve, at, truth, start, sides):
        data = curve(at, *truth) + np.random.default_rng(0).normal(0, 0.05, at.size)
        fits = (
            lambda: scipy.optimize.curve_fit(curve, at, data, start, **sides),
            lambda: thalweg.scipy.curve_fit(curve, at, data, start, **sides),
            lambda: tw.least_squares(lambda p: curve(at, *p) - data, start, **sides),
        )
        rounds = [[seconds_a_call(fit, 0.1) for fit in fits] for _ in range(3)]
        theirs, *ours = np.median(rounds, 0)
        row(name, bool(sides), duration(theirs), *(f"{theirs / each:.2f}" for each in ours))

    header = "Fit", "Bounds", "`curve_fit`", "`thalweg.scipy.curve_fit`", "`tw.least_squares`"
    table("A whole small fit with its errors: SciPy's time, and that over ours", *header)
    for name, problem in SMALL.items():
        for sides in ({}, {"bounds": (-1, 10)}):
            compare(name, *problem, sides)


def large_fit(method, has_jacobian):
    """Six peaks and a line, through a million points."""
    import scipy.optimize

    import thalweg as tw

    x, rng = np.linspace(0, 14, 10**6), np.random.default_rng(0)
    truth = np.r_[np.c_[rng.uniform(1, 3, 6), np.arange(2, 14, 2), [0.5] * 6].ravel(), 0.3, 0.02]

    def curve(p):
        peaks = (a * np.exp(-0.5 * ((x - c) / w) ** 2) for a, c, w in p[:18].reshape(6, 3))
        return sum(peaks, p[18] + p[19] * x)

    def jacobian(p):
        columns = np.empty((20, x.size))
        for (a, c, w), own in zip(
            p[:18].reshape(6, 3), columns[:18].reshape(6, 3, -1), strict=True
        ):
            u = (x - c) / w
            np.exp(-0.5 * u * u, out=own[0])
            np.multiply(own[0], a / w * u, out=own[1])
            np.multiply(own[1], u, out=own[2])
        columns[18], columns[19] = 1, x
        return columns.T

    data, start = curve(truth) + rng.normal(0, 0.1, x.size), truth + rng.uniform(-0.15, 0.15, 20)
    given = lambda p: curve(p) - data, start, jacobian if has_jacobian else "2-point"
    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    if method == "thalweg":
        value = tw.least_squares(*given).fun
    else:
        value = 2 * scipy.optimize.least_squares(*given, method=method).cost
    seconds = time.perf_counter() - started
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return {"seconds": seconds, "megabytes": grown / 1024, "value": value}


def large():
    header = "Jacobian", "Method", "Time", "Over Thalweg's", "Memory, MB", "Sum of squares"
    table("A million residuals and 20 variables", *header)
    for has_jacobian in (True, False):
        found = in_turn({m: (large_fit, m, has_jacobian) for m in ("thalweg", "trf", "lm")}, 1)
        for method, seen in found.items():
            ratio = seen["seconds"] / found["thalweg"]["seconds"]
            times = duration(seen["seconds"]), f"{ratio:.1f}"
            source = "given" if has_jacobian else "differences"
            row(source, method, *times, f"{seen['megabytes']:.0f}", f"{seen['value']:.6f}")


def network_fit(is_least_squares):
    """The step and the second at which the KAN's test loss is first under 1e-8, and 1e-10."""
    import jax

    import thalweg.jax as twx
    from examples import kan

    jax.config.update("jax_enable_x64", True)
    model, data, test = kan.problem(np.float64)

    def fit(**options):
        if is_least_squares:
            return twx.least_squares(kan.misses, model, args=data, errors=None, **options)
        method = kan.CLOSER["Adam, then BFGS"]
        return twx.minimize(kan.squared_error, model, method, args=data, **options)

    def watch(run):
        is_due = run.step % (1 if run.step < 60 else 10 if is_least_squares else 100) == 0
        if is_due and (loss := kan.squared_error(run.x, *test)) < 1e-8:
            firsts.setdefault("1e-8", run.step)
            if loss < 1e-10:
                firsts["1e-10"] = run.step
                run.stop()

    firsts = {}
    fit(callback=watch, max_steps=1500 if is_least_squares else 15_000)
    jax.clear_caches()
    started = time.perf_counter()
    times = fit(max_steps=max(firsts.values())).history
    lead = time.perf_counter() - started - times["time"][-1]
    return {
        level: (step, lead + np.interp(step, times["step"], times["time"]))
        for level, step in firsts.items()
    }


def network():
    table("The KAN: steps and time to a test loss, with compilation", "Method", "1e-8", "1e-10")
    for name, is_least_squares in (("Levenberg–Marquardt", True), ("Adam, then BFGS", False)):
        firsts = fresh(network_fit, is_least_squares, env=BLAS["default"])[0]
        row(name, *(f"{step:,}, {duration(seconds)}" for step, seconds in firsts.values()))


def main():
    with warnings.catch_warnings(action="ignore"):
        physical()
    small()
    large()
    network()
