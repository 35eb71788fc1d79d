"""Fit a parabola along a line, with a step that is sized by the curvature that it reveals.

A variable's size says nothing of its scale: a date is large and may be wanted to a second. So a
step is widened or narrowed until its second difference is about the site's `energy`.
"""

import math
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from thalweg.asking import Answer, Asking, Request
from thalweg.kernels.memory import Vector
from thalweg.probes.falls import parabola
from thalweg.probes.site import Site

_ATTEMPTS = 9
_LATITUDE = 300.0
"""How far from the energy a second difference may be."""
_GROWTH = 1e4
_ULPS = 4
_TINY = {4: 1e-37, 8: 1e-300}


class Line:
    """x + t · direction, for t within `room`. No t below `least` moves x reliably."""

    def __init__(self, site: Site, direction: Vector, longest: float = math.inf) -> None:
        self._site, self.direction, self.longest = site, direction, longest
        moving = direction != 0
        x, d = site.x[moving], direction[moving]
        self.least = _ULPS * site.eps * float(np.abs(x / d).min())
        self.room = math.inf, math.inf
        if box := site.box:
            ends = (np.array([box.lower - site.x, box.upper - site.x])[:, moving]) / d
            self.room = float(-ends.min(0).max()), float(ends.max(0).min())

    def point(self, t: float) -> Vector:
        site = self._site
        point = (site.x + t * self.direction).astype(site.x.dtype)
        return site.box.clip(point) if site.box else point

    def rounded(self, t: float) -> float:
        """The step that `point` really takes."""
        return t

    def product(self, g: Vector, t: float) -> float:
        """Of a gradient with the step to `point(t)`."""
        return float(g @ np.subtract(self.point(t), self._site.x, dtype=float))


class Axis(Line):
    """The line of one variable, which needs no vector."""

    def __init__(self, site: Site, i: int, least: float = 0.0) -> None:
        self._site, self._i, self._at, self.longest = site, i, site.x.item(i), math.inf
        self._sides = site.box.at(i) if site.box else (-math.inf, math.inf)
        self.room = self._at - self._sides[0], self._sides[1] - self._at
        self.least = max(least, _ULPS * site.eps * abs(self._at), _TINY[site.x.itemsize])

    def point(self, t: float) -> Vector:
        point = self._site.x.copy()
        point[self._i] = self._place(t)
        return point

    def rounded(self, t: float) -> float:
        return float(self._place(t) - self._at)

    def product(self, g: Vector, t: float) -> float:
        return float(g.item(self._i) * self.rounded(t))

    def _place(self, t: float) -> float:
        place = min(max(self._at + t, self._sides[0]), self._sides[1])
        if self._site.x.itemsize == 8:
            return place
        return float(np.float32(min(max(place, -3e38), 3e38)))


class Parabola(NamedTuple):
    """f(x + u · step · direction) ≈ f(x) + slope · u + bend · u² / 2. The step has a sign."""

    step: float
    slope: float
    bend: float
    sample: Answer
    """At u = 1."""
    lowest: tuple[float, float]
    """The least value that was seen on the line, and its t."""

    def effect(self, site: Site) -> float:
        """The bend; or, along a line that is nearly straight, one that sizes the step as well."""
        return max(abs(self.bend), abs(self.slope) * (1e-4 if site.eps < 1e-9 else 3e-2))


_Fitting = Generator[tuple[float, ...], list[Answer], Parabola | None]


def parabolas(
    site: Site, lines: Sequence[Line], guesses: Sequence[float]
) -> Asking[list[Parabola | None]]:
    """None for a line along which the objective was never finite. Each round is one request."""
    fittings = [_sized(site, line, guess) for line, guess in zip(lines, guesses, strict=True)]
    found: list[Parabola | None] = [None] * len(lines)
    wanted = {j: next(fitting) for j, fitting in enumerate(fittings)}
    while wanted:
        asked, wanted = wanted, {}
        size = sum(map(len, asked.values()))
        answers = iter((yield Request(_points(lines, asked), size, site.jac is not None)))
        for j, steps in asked.items():
            try:
                wanted[j] = fittings[j].send([next(answers) for _ in steps])
            except StopIteration as end:
                found[j] = end.value
    return found


def _points(lines: Sequence[Line], asked: dict[int, tuple[float, ...]]) -> Iterator[Vector]:
    return (lines[j].point(t) for j, steps in asked.items() for t in steps)


def _sized(site: Site, line: Line, step: float) -> _Fitting:
    too_short, too_long, best, best_misfit = 0.0, math.inf, None, math.inf
    room, lowest = list(line.room), (site.value, 0.0)
    longest = min(line.longest, max(step, line.least) * 1e17)
    fit: Parabola | None = None
    for _ in range(_ATTEMPTS):
        step = min(max(step, line.least), max(room) / 2, longest)
        wider, fit = fit, (yield from _fit(site, line, step, room))
        if wider and fit and 2 * too_long <= min(room) and _is_at_a_cliff(site, wider, fit):
            room[fit.slope * fit.step > 0], step, too_long, best = 0, too_long, math.inf, None
            lowest, best_misfit = min(lowest, wider.lowest), math.inf
            fit = yield from _fit(site, line, step, room)
        if fit is None:
            too_long, wanted = step, step / 100
        else:
            lowest, effect = min(lowest, fit.lowest), fit.effect(site)
            # Where the value is zero, the samples' own rounding is all that there is to clear.
            misfit = effect / site.energy if site.energy else 1.0 if effect else 0.0
            distance = abs(math.log(misfit)) if 0 < misfit < math.inf else 1e9
            if distance <= best_misfit:
                best, best_misfit = fit, distance
            is_clear = site.jac is not None or misfit > 1 / 3 or effect > 100 * site.noise
            if (is_clear and 1 / _LATITUDE <= misfit <= _LATITUDE) or (
                site.jac is not None and not effect
            ):
                break
            power = 0.5 if effect == abs(fit.bend) else 1.0
            factor = misfit**-power if misfit else _GROWTH
            if misfit < 1:
                is_seen = site.jac is not None or effect > 10 * site.noise
                too_short, wanted = step, step * min(factor, _GROWTH**2 if is_seen else _GROWTH)
            else:
                too_long, wanted = step, step * max(factor, _GROWTH**-3)
        if too_short and too_long < math.inf and not 2 * too_short < wanted < too_long / 2:
            wanted = math.sqrt(too_short * too_long)
        wanted = min(max(wanted, line.least), max(room) / 2, longest)
        if 0.5 < wanted / (step or math.inf) < 2 or not wanted:
            break
        step = wanted
    if best and site.jac is None and best.bend and not best.slope and too_short:
        # Level on one side: a floor, or one stair of a function that has been rounded.
        reach = min(4 * abs(best.step), min(room) / 4)
        further = reach, -reach, 4 * reach, -4 * reach
        seen = zip((yield further), further, strict=True)
        lowest = min(lowest, *((value, t) for (value, _), t in seen))
    return best and best._replace(lowest=lowest)


def _is_at_a_cliff(site: Site, wider: Parabola, fit: Parabola) -> bool:
    """One side rises as far at a much shorter step. Narrowing on would only hide the other."""
    if site.jac is not None or not abs(fit.step) < abs(wider.step) / 30:
        return False
    is_one_sided = abs(fit.bend - 2 * abs(fit.slope)) < 1e-3 * fit.bend
    return is_one_sided and fit.bend > wider.bend / 2 and fit.bend > _LATITUDE * site.energy


def _fit(site: Site, line: Line, step: float, room: list[float]) -> _Fitting:
    """A side on which the objective is not finite loses its `room`, if the other has any."""
    has_both = 2 * step <= min(room)
    sign = 1 if room[1] >= room[0] else -1
    if site.jac is not None:
        sign = (-1 if line.product(site.jac, step) > 0 else 1) if has_both else sign
        ((value, g),) = samples = yield (sign * step,)
        if g is None or not (math.isfinite(value) and np.isfinite(g).all()):
            if has_both:
                room[sign > 0] = 0
            return None
        slope, step = line.product(site.jac, sign * step), line.rounded(sign * step)
        bend = line.product(g, step) - slope
        # With noise in the values, only a fall that the gradients agree on counts.
        lowest = max(value, site.value + slope + bend / 2), step
        return Parabola(step, slope, bend, samples[0], lowest) if step else None

    a, b = map(line.rounded, (step, -step) if has_both else (sign * step, 2 * sign * step))
    if not a or a == b:  # the box has no room for a third point
        ((value, _),) = samples = yield (b,)
        is_sound = b and math.isfinite(value)
        return Parabola(b, value - site.value, 0.0, samples[0], (value, b)) if is_sound else None
    (at_a, _), (at_b, _) = samples = yield (a, b)
    if not math.isfinite(at_a - at_b):
        if has_both and math.isfinite(at_a) != math.isfinite(at_b):
            room[math.isfinite(at_b)] = 0
        return None
    slope, bend = parabola(at_a - site.value, at_b - site.value, b / a)
    is_floor = has_both and min(at_a, at_b) == site.value  # it is level on one side
    return Parabola(a, 0.0 if is_floor else slope, bend, samples[0], min((at_a, a), (at_b, b)))


@np.errstate(all="ignore")
def first_steps(site: Site, curvatures: Any) -> Vector:
    """A guess for each variable: from its curvature if that is known, which is then positive."""
    known: Vector = np.sqrt(np.divide(site.energy, curvatures))
    is_known = (known > 0) & (known < math.inf)
    if np.count_nonzero(is_known) == site.x.size == known.size and known.ndim:
        return known
    size = np.abs(site.x, dtype=float)
    guess = np.where(size > 0, size, 1.0) * site.eps**0.25
    if site.jac is not None and site.energy:  # a step whose first-order change is resolved
        guess = np.minimum(1e4 * site.energy / np.abs(site.jac), guess * 100)
    return np.where(is_known, known, guess)


def finite(array: Vector) -> Vector:
    """With zero for all else, in a tenth of the time of `np.nan_to_num`."""
    return np.where(np.isfinite(array), array, 0)
