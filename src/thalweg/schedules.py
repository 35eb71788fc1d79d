"""Schedules: pure functions of the step, counted from 0, for any hyperparameter.

Those here are immutable values that print, compare and pickle. Any other function from a step to
a number is a schedule too. A schedule with an end holds its last value from there on, and a phase
of no steps is skipped.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from thalweg.ops import Real, cos, floor, log, maximum, minimum, sqrt, where
from thalweg.settings import (
    COUNT,
    FINITE,
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    POSITIVE_COUNT,
    SWITCH,
    Range,
    Settings,
    setting,
)

__all__ = [
    "constant",
    "cosine",
    "cosine_restarts",
    "exponential",
    "inverse_sqrt",
    "join",
    "linear",
    "one_cycle",
    "piecewise",
    "polynomial",
    "step_decay",
    "warmup",
]

type Schedule = Callable[[Real], Real]
type Hyper = float | Schedule
"""A hyperparameter: a number, or a schedule of numbers."""

_GROWTH = Range("a finite number of at least 1", lambda v: 1 <= v < math.inf)


def value_at(hyper: Hyper, step: Real) -> Real:
    """The value of a number or a schedule at a step."""
    return hyper(step) if callable(hyper) else hyper


def _hyper(name: str, value: Any) -> Hyper:
    return value if callable(value) else FINITE(name, value)  # type: ignore[no-any-return]


def _hypers(name: str, values: Sequence[Hyper]) -> tuple[Hyper, ...]:
    return tuple(_hyper(f"{name}[{i}]", value) for i, value in enumerate(values))


def _boundaries(name: str, values: Sequence[int]) -> tuple[int, ...]:
    steps = tuple(COUNT(f"{name}[{i}]", value) for i, value in enumerate(values))
    if any(later < earlier for earlier, later in pairwise(steps)):
        raise ValueError(f"{name} must be in rising order, not {list(steps)}")
    return steps


def _progress(step: Real, steps: float) -> Real:
    return minimum(step / steps, 1.0) if steps else 1.0


def _blend(start: Real, end: Real, weight_of_start: Real) -> Real:
    # This form gives both ends exactly.
    return weight_of_start * start + (1 - weight_of_start) * end


def _half_cosine(start: Real, end: Real, progress: Real) -> Real:
    return _blend(start, end, (1 + cos(math.pi * progress)) / 2)


def _phases(step: Real, phases: Sequence[Hyper], boundaries: Sequence[int]) -> Real:
    # Every phase is evaluated, so each is kept to the steps that it owns.
    value = None
    for phase, start, end in zip(phases, (0, *boundaries), (*boundaries, None), strict=True):
        if start != end:
            own_step = maximum(step if end is None else minimum(step, end - 1), start) - start
            own_value = value_at(phase, own_step)
            value = own_value if value is None else where(step >= start, own_value, value)
    return value


def _require_one_more(name: str, phases: Sequence[Hyper], boundaries: Sequence[int]) -> None:
    if len(phases) != len(boundaries) + 1:
        raise ValueError(
            f"{len(boundaries)} boundaries need {len(boundaries) + 1} {name}, not {len(phases)}"
        )


class constant(Settings):
    """`value` at every step."""

    value: float = setting(FINITE)

    def __call__(self, step: Real) -> Real:
        return self.value


class exponential(Settings):
    """value · factor^(step / every); the exponent is rounded down for a `staircase`.

    A decay stops at `end`, if one is given.
    """

    value: float = setting(FINITE)
    every: int = setting(POSITIVE_COUNT)
    factor: float = setting(POSITIVE)
    staircase: bool = setting(SWITCH, default=False)
    end: float | None = setting(FINITE.or_none, default=None)

    def __call__(self, step: Real) -> Real:
        periods = step // self.every if self.staircase else step / self.every
        value = self.value * self.factor**periods
        if self.end is None:
            return value
        return maximum(value, self.end) if self.factor < 1 else minimum(value, self.end)


class step_decay(exponential):
    """`value`, multiplied by `factor` after each `every` steps."""

    staircase: bool = setting(SWITCH, default=True, kw_only=True)


class polynomial(Settings):
    """end + (value − end) · (1 − step / steps)^power."""

    value: float = setting(FINITE)
    steps: int = setting(COUNT)
    end: float = setting(FINITE, default=0.0)
    power: float = setting(POSITIVE, default=2.0)

    def __call__(self, step: Real) -> Real:
        return _blend(self.value, self.end, (1 - _progress(step, self.steps)) ** self.power)


class linear(polynomial):
    """A straight line from `value` to `end` over `steps` steps."""

    power: float = setting(POSITIVE, default=1.0, kw_only=True)


class cosine(Settings):
    """Half a cosine wave from `value` to `end` over `steps` steps."""

    value: float = setting(FINITE)
    steps: int = setting(COUNT)
    end: float = setting(FINITE, default=0.0)

    def __call__(self, step: Real) -> Real:
        return _half_cosine(self.value, self.end, _progress(step, self.steps))


class cosine_restarts(Settings):
    """Cosine decays, one after another (Loshchilov and Hutter, 2017).

    The first lasts `period` steps. Each is `growth` times as long as the one before, and starts
    `factor` times as far above `end`.
    """

    value: float = setting(FINITE)
    period: int = setting(POSITIVE_COUNT)
    growth: float = setting(_GROWTH, default=1.0)
    factor: float = setting(FRACTION, default=1.0)
    end: float = setting(FINITE, default=0.0)

    def __call__(self, step: Real) -> Real:
        if self.growth == 1:
            cycle, progress = step // self.period, step % self.period / self.period
        else:
            cycle = floor(log(1 + (self.growth - 1) * step / self.period) / math.log(self.growth))
            # At a restart, the logarithm can round to either side.
            cycle = cycle + (step >= self._start(cycle + 1))
            cycle = cycle - (step < self._start(cycle))
            progress = (step - self._start(cycle)) / (self.period * self.growth**cycle)
        peak = _blend(self.value, self.end, self.factor**cycle)
        return _half_cosine(peak, self.end, progress)

    def _start(self, cycle: Real) -> Real:
        return self.period * (self.growth**cycle - 1) / (self.growth - 1)


class inverse_sqrt(Settings):
    """value / √(1 + step / timescale). The default is the α / √t of the Adam paper."""

    value: float = setting(FINITE)
    timescale: float = setting(POSITIVE, default=1.0)

    def __call__(self, step: Real) -> Real:
        return self.value / sqrt(1 + step / self.timescale)


class one_cycle(Settings):
    """A cosine rise from `start` to `peak`, then a cosine fall to `end` at step `steps`.

    The rise takes the fraction `rise` of the steps. `start` is peak / 25 unless given, and `end`
    is start / 10,000.
    """

    peak: float = setting(FINITE)
    steps: int = setting(COUNT)
    rise: float = setting(FRACTION, default=0.3)
    start: float | None = setting(FINITE.or_none, default=None)
    end: float | None = setting(FINITE.or_none, default=None)

    def __call__(self, step: Real) -> Real:
        start = self.peak / 25 if self.start is None else self.start
        end = start / 1e4 if self.end is None else self.end
        top = self.rise * self.steps
        rising = _half_cosine(start, self.peak, _progress(step, top))
        falling = _half_cosine(self.peak, end, _progress(step - top, self.steps - top))
        return where(step < top, rising, falling)


class piecewise(Settings):
    """values[0] before step boundaries[0], values[1] from there to boundaries[1], and so on."""

    values: Sequence[float] = setting(_hypers)
    boundaries: Sequence[int] = setting(_boundaries)

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_one_more("values", self.values, self.boundaries)

    def __call__(self, step: Real) -> Real:
        return _phases(step, self.values, self.boundaries)


class join(Settings):
    """Schedules in turn, changing at `boundaries`. Each counts its own steps from 0."""

    schedules: Sequence[Hyper] = setting(_hypers)
    boundaries: Sequence[int] = setting(_boundaries)

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_one_more("schedules", self.schedules, self.boundaries)

    def __call__(self, step: Real) -> Real:
        return _phases(step, self.schedules, self.boundaries)


class warmup(Settings):
    """A straight line from `start` over `steps` steps, then `schedule` from its own step 0."""

    schedule: Hyper = setting(_hyper)
    steps: int = setting(COUNT)
    start: float = setting(NON_NEGATIVE, default=0.0)

    def __call__(self, step: Real) -> Real:
        value = value_at(self.schedule, maximum(step - self.steps, 0))
        return _blend(value, self.start, _progress(step, self.steps))
