"""Many small fits in one call, beside a loop over `curve_fit`, optimistix and BoTorch."""

import resource
import time
import warnings
from typing import NamedTuple

import numpy as np

from benchmarks.timing import duration, fresh, row, table

COUNT, NOISE = 40_000, 0.05


def decay(p, t, xp):
    return p[0] * xp.exp(-t / p[1])


def peak(p, t, xp):
    return p[0] * xp.exp(-0.5 * ((t - p[1]) / p[2]) ** 2) + p[3]


def ringing(p, t, xp):
    return p[0] * xp.exp(-p[1] * t) * xp.cos(p[2] * t + p[3]) + p[4] + p[5] * t


def three_lines(p, t, xp):
    first = p[0] / (1 + ((t - p[1]) / p[2]) ** 2) + p[3] / (1 + ((t - p[4]) / p[5]) ** 2)
    return first + p[6] / (1 + ((t - p[7]) / p[8]) ** 2) + p[9]


class Model(NamedTuple):
    """Each truth is within `spread` of `start`, and the bounds are five times as far."""

    curve: object
    at: np.ndarray
    start: tuple
    spread: tuple

    def problems(self, count):
        rng, start, spread = np.random.default_rng(0), *map(np.array, (self.start, self.spread))
        data = np.empty((count, len(self.at)))
        for part in np.array_split(data, count // 2000 + 1):
            truth = start + spread * rng.uniform(-1, 1, (len(part), len(start)))
            part[:] = rng.normal(self.curve(truth.T[..., None], self.at, np), NOISE)
        return data, start, (start - 5 * spread, start + 5 * spread)


MODELS = {
    "Decay": Model(decay, np.linspace(0, 4, 16), (2, 1.6), (0.4, 0.3)),
    "Peak": Model(peak, np.linspace(-3, 3, 32), (2, 0, 0.9, 0.5), (0.4, 0.4, 0.17, 0.2)),
    "Ringing": Model(
        ringing, np.linspace(0, 6, 64), (2, 0.5, 4, 0, 0, 0), (0.4, 0.1, 0.2, 0.3, 0.2, 0.05)
    ),
    "Three lines": Model(
        three_lines,
        np.linspace(0, 12, 96),
        (2, 3, 0.6, 2, 6, 0.6, 2, 9, 0.6, 0),
        (*[0.4, 0.2, 0.1] * 3, 0.2),
    ),
}


def contender(name, model, start, sides):
    """A function from data to the fitted parameters."""
    import thalweg as tw

    curve, at, bounds = model.curve, model.at, tw.Bounds(*sides)
    if name == "curve_fit":
        from scipy.optimize import curve_fit

        return lambda data: [
            curve_fit(lambda t, *p: curve(p, t, np), at, y, start)[0] for y in data
        ]
    if name == "NumPy":
        return lambda data: (
            tw.least_squares_many(
                lambda p, y: curve(p.T[..., None], at, np) - y, start, data, bounds=bounds
            ).x
        )
    if name == "Numba":
        import numba

        compiled = numba.njit(curve, inline="always")

        @numba.njit(error_model="numpy")
        def misses(p, y, at):
            out = np.empty(len(y))
            for i in range(len(y)):
                out[i] = compiled(p, at[i], np) - y[i]
            return out

        return lambda data: tw.least_squares_many(misses, start, data, at, bounds=bounds).x
    import jax
    import jax.numpy as jnp
    import optimistix as optx

    import thalweg.jax as twx

    def residuals(p, y):
        return curve(p, at, jnp) - y

    jax.config.update("jax_enable_x64", True)
    if name == "JAX":
        return lambda data: twx.least_squares_many(residuals, start, data, bounds=bounds).x
    solver = optx.LevenbergMarquardt(rtol=1e-6, atol=1e-6)
    fit = jax.vmap(lambda y: optx.least_squares(residuals, solver, start, y, throw=False).value)
    fit = jax.jit(fit)
    return lambda data: np.concatenate([fit(part) for part in data.reshape(-1, 500, len(at))])


def timed(name, model_name):
    """The first call has 500 problems, and is mostly compilation."""
    model, times = MODELS[model_name], []
    data, start, sides = model.problems(COUNT)
    fit = contender(name, model, start, sides)
    count = {"curve_fit": 1000, "optimistix": 5000}.get(name, COUNT)
    for size in (500, count, count, count):
        started = time.perf_counter()
        found = np.asarray(fit(data[:size]))
        times.append((time.perf_counter() - started) / size)
    value = np.square(model.curve(found[:1000].T[..., None], model.at, np) - data[:1000]).sum()
    return min(times[1:]), 500 * max(times[0] - min(times[1:]), 0), value


def fits():
    header = "Model", "n", "Function", "A fit", "Compiling", "`curve_fit` over it"
    table("Many bounded fits, with errors", *header, "optimistix over it")
    for name, model in MODELS.items():
        names = "curve_fit", "optimistix", "Numba", "NumPy", "JAX"
        found = {each: fresh(timed, each, name)[0] for each in names}
        for each, (seconds, compiling, value) in found.items():
            assert value < found["curve_fit"][2] * (1 + 1e-4), (name, each)
            ratios = (f"{found[peer][0] / seconds:.1f}" for peer in names[:2])
            row(name, len(model.start), each, duration(seconds), f"{compiling:.1f} s", *ratios)


def grown(count):
    data, start, sides = MODELS["Peak"].problems(count)
    fit = contender("NumPy", MODELS["Peak"], start, sides)
    fit(data[:100])
    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    results = fit(data).base.nbytes
    seconds, peak = (
        time.perf_counter() - started,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    )
    return seconds / count, (peak - before) / 1024 - results / 2**20


def growth():
    table("Growth", "Peaks", "A fit", "MB beyond the data and the results")
    for count in (10**4, 10**5, 10**6):
        seconds, megabytes = fresh(grown, count)[0]
        row(f"{count:,}", duration(seconds), f"{megabytes:.0f}")


def acquisition():
    """64 starts on the log of the expected improvement, over 6 variables."""
    import torch
    from botorch.acquisition import LogExpectedImprovement
    from botorch.fit import fit_gpytorch_mll
    from botorch.generation.gen import gen_candidates_scipy
    from botorch.models import SingleTaskGP
    from botorch.test_functions import Hartmann
    from gpytorch.mlls import ExactMarginalLogLikelihood

    import thalweg.torch as optim

    header = "Observations", "BoTorch", "Thalweg", "Ratio", "Best log EI, theirs and ours"
    table("64 starts on an acquisition function", *header, "Mean, theirs and ours")
    for count in (30, 200, 1000):
        torch.manual_seed(0)
        x, starts = torch.rand(count, 6).double(), torch.rand(64, 6).double()
        model = SingleTaskGP(x, y := Hartmann(negate=True)(x)[:, None])
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        gain = LogExpectedImprovement(model, y.max())

        def theirs(gain=gain, starts=starts):
            return gen_candidates_scipy(starts[:, None], gain, 0.0, 1.0)[1].detach().numpy()

        def ours(gain=gain, starts=starts):
            return -optim.minimize_many(lambda u: -gain(u[:, None]), starts, bounds=(0, 1)).fun

        times, values = {theirs: [], ours: []}, {}
        for run in (theirs, ours) * 3:
            started, values[run] = time.perf_counter(), run()
            times[run].append(time.perf_counter() - started)
        a, b = map(min, times.values())
        cells = (", ".join(f"{f(v):.4f}" for v in values.values()) for f in (np.max, np.mean))
        row(count, duration(a), duration(b), f"{a / b:.2f}", *cells)


def main():
    fits()
    growth()
    with warnings.catch_warnings(action="ignore"):
        acquisition()
