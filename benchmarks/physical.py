"""Physical models in their own units, to be fitted by χ² with no gradient."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.optimize


class Model(NamedTuple):
    curve: Callable
    at: np.ndarray
    truth: tuple
    start: tuple
    noise: float

    def data(self, seed):
        rng = np.random.default_rng(seed)
        return self.curve(self.at, *self.truth) + rng.normal(0, self.noise, self.at.size)

    def chi2(self, seed):
        """χ² on noisy data, and its least value, from a solver that starts at the truth."""
        truth, data = np.array(self.truth), self.data(seed)

        def residuals(p):
            with np.errstate(all="ignore"):
                return (self.curve(self.at, *p) - data) / self.noise

        def chi2(p):
            with np.errstate(all="ignore"):
                return np.square(residuals(p)).sum()

        unit = np.abs(truth - self.start) + 1e-12 * np.abs(truth) + 1e-3 * (truth == self.start)
        best = scipy.optimize.least_squares(
            lambda u: residuals(truth + (u - 1) * unit),
            np.ones(len(unit)),
            "3-point",
            diff_step=1e-4,
        )
        return chi2, 2 * best.cost


def gaussian(x, a, c, w, b):
    return a * np.exp(-(((x - c) / w) ** 2) / 2) + b


span = np.linspace
TUNED = {
    "Arrhenius": Model(
        lambda t, a, e: a * np.exp(-e / (8.314 * t)),
        span(300, 400, 30),
        (1e10, 7e4),
        (5e9, 6.8e4),
        0.02,
    ),
    "Diode": Model(
        lambda v, a, n: a * np.expm1(v / (0.02585 * n)),
        span(0.3, 0.7, 50),
        (1e-12, 1.3),
        (2e-12, 1.35),
        1e-6,
    ),
    "Resonance": Model(
        lambda f, a, c, w, b: a / (1 + ((f - c) / w) ** 2) + b,
        span(4.995e9, 5.005e9, 200),
        (1e-3, 5e9, 5e5, 1e-4),
        (8e-4, 5.0002e9, 7e5, 5e-5),
        1e-5,
    ),
    "Decay": Model(
        lambda t, a, tau, b: a * np.exp(-t / tau) + b,
        span(0, 2e-8, 200),
        (1e6, 3e-9, 500),
        (8e5, 2e-9, 100),
        1e3,
    ),
    "Spectral line": Model(
        gaussian,
        span(650e-9, 660e-9, 200),
        (1000, 656.3e-9, 5e-10, 50),
        (800, 656e-9, 7e-10, 20),
        10,
    ),
    "Transit": Model(
        gaussian,
        span(2459000, 2459001, 300),
        (-0.01, 2459000.5, 0.04, 1),
        (-0.008, 2459000.48, 0.05, 1),
        1e-3,
    ),
}
HELD_OUT = {
    "Michaelis and Menten": Model(
        lambda s, v, k: v * s / (k + s),
        np.geomspace(1e-7, 1e-3, 25),
        (3e-9, 2e-5),
        (1e-9, 1e-4),
        5e-11,
    ),
    "Planck": Model(
        lambda w, a, t: a / w**5 / np.expm1(0.014388 / (w * t)),
        span(3e-7, 2e-6, 80),
        (2e-21, 5800),
        (1e-21, 5000),
        5e6,
    ),
    "Ring-down": Model(
        lambda t, a, tau, f, phase: a * np.exp(-t / tau) * np.cos(2 * np.pi * f * t + phase),
        span(0, 0.02, 400),
        (1e-21, 4e-3, 250, 0.3),
        (7e-22, 6e-3, 240, 0),
        5e-23,
    ),
    "Thermistor": Model(
        lambda t, r, b, lead: r * np.exp(b * (1 / t - 1 / 298.15)) + lead,
        span(273, 373, 40),
        (1e4, 3950, 2),
        (8e3, 3000, 0),
        5,
    ),
    "Population": Model(
        lambda year, k, r, mid: k / (1 + np.exp(-r * (year - mid))),
        span(1900, 2020, 61),
        (1.1e10, 0.028, 1992),
        (9e9, 0.02, 1980),
        5e7,
    ),
    "Clock drift": Model(
        lambda t, offset, rate, swing, peak: (
            offset + rate * (t - 1.7e9) + swing * np.cos((t - peak) / 13751)
        ),
        1.7e9 + span(0, 3e5, 150),
        (2e-6, 3e-12, 5e-8, 1.7e9 + 2e4),
        (0, 0, 2e-8, 1.7e9 + 1.2e4),
        1e-8,
    ),
}
