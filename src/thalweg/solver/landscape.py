"""What a run knows of its objective: its bounds, its rounding and noise, and its fall so far."""

import math
from typing import ClassVar

import numpy as np

from thalweg.asking import Answer, Asking, Trial
from thalweg.box import Box, projected
from thalweg.kernels.memory import Vector
from thalweg.probes.differences import Differences
from thalweg.probes.falls import DOUBLE, SINGLE
from thalweg.probes.site import Site
from thalweg.quasi_newton.scales import SAMPLE
from thalweg.snapshot import Keys, Resumable

_SPLIT_AT_SINGLE = 2.0**29 + 1


class Landscape(Resumable):
    """All stages of a run share one. `differences` is None if the user supplies the gradient."""

    _keys: ClassVar[Keys] = {
        "eps": "eps",
        "noise": "_noise",
        "noisy": "_noisy",
        "highest": "_highest",
        "start_sample": "start_sample",
    }
    _signed = "highest"
    _parts: ClassVar[Keys] = {"differences": "differences"}

    def __init__(self, start: Vector, box: Box | None, differences: Differences | None) -> None:
        self.size, self.box, self.differences = start.size, box, differences
        self.start_sample = start[:: start.size // SAMPLE | 1].copy()
        self.eps = SINGLE
        """The precision of the values: single, until one is seen that needs more digits."""
        self._may_be_double = start.itemsize == 8
        self._noise = self._noisy = 0.0
        self._highest = -math.inf

    @property
    def has_noise(self) -> bool:
        """Whether any has been measured, beyond the rounding of the values."""
        return self._noise > 0

    def notice(self, value: float) -> None:
        """Take in any value of the objective. None has news once `eps` is `DOUBLE`."""
        spread = value * _SPLIT_AT_SINGLE  # Veltkamp's split leaves the 24 leading bits
        if self._may_be_double and abs(spread - (spread - value) - value) > 0:
            self.eps = DOUBLE

    def stay_single(self) -> None:
        """For values that are made, in double precision, of numbers in single."""
        self._may_be_double = False

    def start_from(self, value: float) -> None:
        """Take in the value at a start, from which gains are counted."""
        self._highest = max(self._highest, value)

    def gain(self, value: float) -> float:
        return max(self._highest - value, 0.0)

    def rounding(self, value: float) -> float:
        """About the least that a value of this size is off by."""
        return self.eps * abs(value) + (self._noise and self.noise(value))

    def noise(self, value: float) -> float:
        """It may shrink with the value. If it has not, it will be measured again."""
        return self._noise * (abs(value) / self._noisy if abs(value) < self._noisy else 1)

    def allow_for(self, noise: float, value: float) -> None:
        """Take in the noise that was measured near a value."""
        self._noise, self._noisy = noise, abs(value)
        if self.differences:
            self.differences.narrowing = 1.0

    def projected(self, x: Vector, g: Vector) -> Vector:
        return g if self.box is None else projected(x, g, self.box.lower, self.box.upper)

    def evaluate(self, trial: Trial) -> Asking[Answer]:
        """The answer to a trial, with a gradient by differences if it needs one."""
        x, ceiling, box = trial.x, trial.ceiling, self.box
        value, g = yield trial
        if self.differences and -math.inf < value <= ceiling:
            g = yield from self.gradient(x, value)
        if box and g is not None and not math.isfinite(np.einsum("i->", g)):
            # An infinite slope against a bound, as of a root at zero, only says that it holds.
            steep = ((g == math.inf) & (x <= box.lower)) | ((g == -math.inf) & (x >= box.upper))
            g[steep] = np.sign(g[steep]) * (np.abs(g).max(where=~steep, initial=0) or 1)
        return value, g

    def gradient(self, x: Vector, value: float) -> Asking[Vector]:
        """By finite differences."""
        assert self.differences is not None
        eps = self.eps
        g = yield from self.differences.gradient(self.site(x, value, None))
        if self.eps != eps:  # the steps were sized for single precision
            g = yield from self.differences.gradient(self.site(x, value, None), again=True)
        self.differences.count += 1
        return g

    def site(self, x: Vector, value: float, jac: Vector | None) -> Site:
        """For a measurement at x. Its energy is the geometric mean of the noise and of the fall
        over which the curvature may change, for which the fall so far stands."""
        eps, gained, size = self.eps, self.gain(value), abs(value)
        spread, grain, narrowing = 0.0, 0.0, 1.0
        if differences := self.differences:
            spread = float(np.einsum("i,i,i", differences.curvatures, x, x))
            spread = spread if 0 < spread < math.inf else 0.0
            grain, narrowing = differences.grain, differences.narrowing
        # A sum of squares is also off by its residuals times the rounding of its data.
        of_data = min(math.sqrt(spread * size), size * (1 if eps == SINGLE else 100))
        noise = self.rounding(value) + eps * (min(grain, math.sqrt(spread * size)) + of_data)
        noise += eps * eps * spread
        if differences and size < 10 * spread < eps * gained:
            # Near a zero at the origin, terms that cancel leave an error of first order in x.
            noise += min(eps * math.sqrt(size * gained), 1e-4 * size)
        reach = min(gained, max(size, 1e-8 * spread)) or size
        clearance = min(max(math.sqrt(reach / noise), 1e3), eps**-0.5) if noise else 0.0
        clearance = max(clearance / narrowing, 30)
        return Site(x, value, jac, self.box, eps, noise, noise * clearance)


def is_usable(sample: Answer) -> bool:
    """Whether it has a gradient, and nothing that is not finite."""
    value, g = sample
    return g is not None and math.isfinite(value) and bool(np.isfinite(g).all())
