"""A search for a step that meets the strong Wolfe conditions, as a scalar state machine.

Near a minimum the objective stops resolving before its gradient does. So a value counts as low
enough if it is within `noise` of that, and the slope then decides alone (Hager and Zhang, 2005).
Trial steps come from the cubic through two points, safeguarded as by Moré and Thuente (1994).

Nothing here branches on a value, so a Python loop or `jax.lax.while_loop` can drive it:

    search = begin(Wolfe(), value, slope, noise)
    while is_open(search) and not accepts(search, *(trial := along(search.step))):
        search = advance(search, *trial)
"""

import math
from typing import NamedTuple

from thalweg.ops import Real, clip, maximum, minimum, sqrt, where

PATIENT_TRIALS = 10
"""After these, any real decrease will do: the line has a kink, a wall, or no minimum."""
MAX_TRIALS = 30
ROUNDINGS = 16
"""The noise that values are taken to have, in units of their last place, until more is seen."""


class Sample(NamedTuple):
    """The objective and its slope at one step along the line. The slope may be NaN."""

    step: Real
    value: Real
    slope: Real


class Wolfe(NamedTuple):
    """A step must gain `c1` of what the first slope promises, and leave `c2` of it at most."""

    c1: Real = 1e-4
    c2: Real = 0.9


class Search(NamedTuple):
    """A minimum lies beyond `low`, where the line still falls, and before `high`."""

    wolfe: Wolfe
    value: Real
    slope: Real
    noise: Real
    step: Real
    """The step to try next."""
    trials: Real
    low: Sample
    high: Sample


def begin(wolfe: Wolfe, value: Real, slope: Real, noise: Real, step: Real = 1.0) -> Search:
    """`noise` is the rounding error of values near `value`."""
    low, high = Sample(0.0, value, slope), Sample(math.inf, math.inf, math.inf)
    return Search(wolfe, value, slope, noise, step, 0, low, high)


def ceiling(search: Search) -> Real:
    """The most that the value at the next trial may be."""
    return search.value + (search.wolfe.c1 * search.step * search.slope + search.noise)


def accepts(search: Search, value: Real, slope: Real, longest: Real = math.inf) -> Real:
    """Whether the trial ends the search. No step beyond `longest` stays within the bounds."""
    is_flatter = abs(slope) <= -search.wolfe.c2 * search.slope
    is_at_end = (search.step >= longest) & (slope < 0)
    will_do = (search.trials >= PATIENT_TRIALS) & (value < search.value - search.noise)
    return _is_low(search, value, slope) & (is_flatter | is_at_end | will_do)


def advance(search: Search, value: Real, slope: Real, longest: Real = math.inf) -> Search:
    """Take in a trial that was not accepted, and choose the next."""
    trial, before = Sample(search.step, value, slope), search.low
    still_falls = _is_low(search, value, slope) & (slope < 0)
    still_falls &= value <= before.value + search.noise
    low, high = _choose(still_falls, trial, before), _choose(still_falls, search.high, trial)
    trials, is_bracketed = search.trials + 1, high.step < math.inf

    # The minimum is estimated from two samples, as a fraction of the way from one to the other.
    near, far = _choose(is_bracketed, low, before), _choose(is_bracketed, high, trial)
    fraction = _minimum_between(near, far, search.noise)
    # While every trial has been too long, retreat ever faster: the first may be off by decades.
    retreat = where(low.step > 0, 0.5, 0.5 ** (1.0 * trials))
    inside = clip(fraction, where(low.step > 0, 0.1, 1e-3), 1.8 * retreat)
    inside = where(abs(far.value) < math.inf, inside, retreat)
    beyond = clip(where(fraction > 1, fraction, math.inf), 2.0, 5.0 * trials)
    step = near.step + where(is_bracketed, inside, beyond) * (far.step - near.step)
    step = minimum(step, longest)
    return Search(search.wolfe, search.value, search.slope, search.noise, step, trials, low, high)


def is_open(search: Search) -> Real:
    """Whether there is another step to try."""
    is_inside = (search.low.step < search.step) & (search.step < search.high.step)
    is_downhill = (search.slope < 0) & (search.slope > -math.inf) & (abs(search.value) < math.inf)
    return is_downhill & is_inside & (search.trials < MAX_TRIALS)


def lessons(search: Search, end: Sample) -> tuple[Real, Real, Real]:
    """From an accepted step: its `surplus`, its curvature sᵀy, and what to scale y by."""
    gain = surplus(search.value, search.slope, end)
    curvature = end.step * (end.slope - search.slope)
    return gain, curvature, curvature_ratio(gain, curvature, search.noise)


def unit_scale(largest: Real, relative_length: Real) -> Real:
    """What gives a gradient the length 1, whatever the scale of the objective: from its largest
    component, and its length in units of that."""
    return where(largest > 0, 1 / where(largest > 0, largest, 1.0) / relative_length, 1.0)


def next_scale(step: Real, curvature: Real, scale: Real) -> Real:
    """Of the gradient, for a model that has no curvature. Until a step shows some, they grow."""
    return where((curvature > 0) | (scale >= 1e290), scale, scale * (10 * step))


def surplus(value: Real, slope: Real, end: Sample) -> Real:
    """How far the value at the end of a step lies below a parabola with the slopes of both ends."""
    return value + end.step * (slope + end.slope) / 2 - end.value


def curvature_ratio(surplus: Real, curvature: Real, noise: Real) -> Real:
    """The curvature at the end of a step over its mean `curvature`, sᵀy, by the cubic through both
    ends (Biggs, 1971). Scaling y by this saves about one evaluation in twenty."""
    ratio = 1 + 6 * surplus / where(curvature > 0, curvature, math.inf)
    ratio = where(ratio < 0.5, 0.5, where(ratio > 2, 2.0, ratio))
    return where(abs(surplus) > 10 * noise, ratio, 1.0)


def _is_low(search: Search, value: Real, slope: Real) -> Real:
    return (value <= ceiling(search)) & (value > -math.inf) & (abs(slope) < math.inf)


def _choose(condition: Real, a: Sample, b: Sample) -> Sample:
    return Sample(
        where(condition, a.step, b.step),
        where(condition, a.value, b.value),
        where(condition, a.slope, b.slope),
    )


def _minimum_between(near: Sample, far: Sample, noise: Real) -> Real:
    """With the line mapped to [0, 1], and slopes in units of the one at 0. Never NaN."""
    unit = -near.slope
    rise = _ratio(far.value - near.value, unit * (far.step - near.step))
    slope = _ratio(far.slope, unit)
    by_values = _ratio(0.5, rise + 1)
    by_slopes = _ratio(1.0, slope + 1)
    square, cube = 3 * rise + 2 - slope, slope - 1 - 2 * rise
    discriminant = square * square + 3 * cube
    by_both = _ratio(1.0, square + sqrt(where(discriminant > 0, discriminant, 0.0)))
    by_both = where(discriminant >= 0, by_both, by_slopes)
    # Against a steep wall the cubic barely moves and the parabola hardly stops.
    by_both = where((rise > 0) & (by_both > by_values), (by_both + by_values) / 2, by_both)
    is_resolved = maximum(abs(far.value - near.value), unit * (far.step - near.step)) > 10 * noise
    fraction = where(abs(slope) < math.inf, where(is_resolved, by_both, by_slopes), by_values)
    return where(fraction == fraction, fraction, 0.5)


def _ratio(a: Real, b: Real) -> Real:
    """a / b for a positive b, or else infinity."""
    return where(b > 0, a / where(b > 0, b, 1.0), math.inf)
