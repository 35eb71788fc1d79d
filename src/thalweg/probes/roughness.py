"""Why values do not behave as a smooth function's would: noise, a kink, or a wrong gradient."""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thalweg.asking import Asking, Request
from thalweg.kernels.memory import Vector
from thalweg.probes.lines import Line, finite
from thalweg.probes.site import Site

_OFFSETS = np.array([-3.0, -2.3, -1.45, -0.8, -0.27, 0.35, 0.9, 1.6, 2.2, 3.0])
"""Uneven, so that they do not fall into step with a rounding."""
_FINER, _RETREATS = 30, 3
_REACHES = -0.04, -0.015, -0.005, 0.0, 0.005, 0.015, 0.04
"""Of a step over which the model rises by half of all that has been gained."""
_SUSPECTS, _HALVINGS = 10, 10
_ULPS = 300
"""The least step, so that the rounding of x does not pass for noise."""


_Miss = tuple[float, float]
"""A place on a line, and how far the value there lies above a parabola."""


class Roughness(NamedTuple):
    noise: float = 0.0
    is_kink: bool = False
    misfit: float = math.inf
    """What was left of the values, even if that was less than the noise assumed."""
    is_jump: bool = False
    """Whether the kink is a step that is far too large for noise."""


def mixture(size: int) -> Vector:
    """A unit vector that has much of every axis, in no pattern that a problem is likely to have."""
    weights: Vector = np.cos(2.4 * np.arange(size))
    weights += np.sign(weights)
    weights /= math.sqrt(weights @ weights)
    return weights


def roughness(site: Site, step: Vector) -> Asking[Roughness]:
    """What a polynomial leaves of the values along a step, at two spacings.

    Noise and jumps leave as much at both. What a kink leaves shrinks with the spacing or vanishes,
    and a smooth function leaves only rounding.
    """
    grain = site.eps * np.abs(site.x)
    step = np.where(step == 0, 0, np.copysign(np.maximum(np.abs(step), _ULPS * grain), step))
    if box := site.box:
        step = np.where(
            (site.x - 3 * abs(step) < box.lower) | (site.x + 3 * abs(step) > box.upper), 0, step
        )
    if not step.any():
        return Roughness()
    coarse, rises = yield from _misfit(site, step)
    for _ in range(_RETREATS):  # a step that is far too long shows only its own values' rounding
        if not 2 * site.noise < coarse < 100 * site.eps * np.abs(rises).max():
            break
        step = step / _FINER**2
        coarse, rises = yield from _misfit(site, step)
    if not coarse > 2 * site.noise:
        return Roughness(misfit=coarse if rises.any() and np.isfinite(rises).all() else math.inf)
    fine, fine_rises = yield from _misfit(site, step / _FINER)
    if coarse < 6 * fine or len({0.0, *fine_rises}) <= 2:  # a staircase has few levels
        return Roughness(noise=coarse)
    share = max(1e-3, 3 * np.max(grain / np.abs(np.where(step == 0, math.inf, step))))
    largest, halfway = np.abs(rises).max(), np.abs(rises[2:8]).max()
    if coarse <= share * largest:
        return Roughness(noise=fine)
    return Roughness(is_kink=bool(largest <= 8 * halfway))  # a high power grows faster


def _misfit(site: Site, step: Vector) -> Asking[tuple[float, Vector]]:
    """What a quartic leaves of each value along a step, or 0 unless all are finite; and them."""
    points = [(site.x + t * step).astype(site.x.dtype) for t in _OFFSETS]
    rises = np.array([value - site.value for value, _ in (yield Request(points, len(points)))])
    if not np.isfinite(rises).all():
        return 0.0, rises
    basis, table = np.vander(np.append(0, _OFFSETS), 5), np.append(0, rises)
    left = table - basis @ np.linalg.lstsq(basis, table)[0]
    return math.hypot(*left) / math.sqrt(len(basis) - 5), rises


def cross_check(site: Site, g: Vector, step: Vector) -> Asking[tuple[float, bool]]:
    """Try a model that was measured by values on a much smaller scale, along a `step` over which
    its curvature is 1. Returns the fall that the error of its slope is worth, and whether the
    values bend far more there than it does, as at a kink or in noise."""
    bend = max(300 * site.noise, 1e-4 * site.energy)
    if bend > site.energy / 2:  # no smaller scale is clear of the noise
        return 0.0, True
    step = (site.x + math.sqrt(bend) * step).astype(site.x.dtype) - site.x
    points = site.x + step, site.x - step
    if not bend or (site.box and not all(map(site.box.holds, points))):
        return 0.0, False
    (ahead, _), (behind, _) = yield Request(points, 2)
    error = max(abs((ahead - behind) / 2 - float(g @ step)) - 2 * site.noise, 0)
    seen = (ahead - site.value) + (behind - site.value)
    if not math.isfinite(error + seen):
        return 0.0, False
    return error / bend * error / 2, not -10 * site.noise <= seen <= 4 * bend


def beyond(site: Site, inverse: NDArray[Any], gained: float) -> Asking[tuple[Vector | None, bool]]:
    """Look along the principal axes of a model, well outside what it was measured on. Returns a
    lower point if one is found, and otherwise whether the objective has small jumps there.

    An adaptive solver covers a valley with such ripples, whose hollows are minima of no interest.
    """
    with np.errstate(all="ignore"):
        widths = np.sqrt(inverse.diagonal())
        variances, axes = np.linalg.eigh(finite(inverse / widths / widths[:, None]))
        steps = widths * (axes * np.sqrt(np.abs(variances) * gained)).T
    lines = [Line(site, step) for step in steps if step.any() and np.isfinite(step).all()]
    places = [(line, t) for line in lines for t in _REACHES if t]
    answers = yield Request((line.point(t) for line, t in places), len(places))
    rises = {place: value - site.value for place, (value, _) in zip(places, answers, strict=True)}
    worthwhile = max(100 * site.noise, 1e-8 * gained)
    falls = [place for place, rise in rises.items() if -math.inf < rise < -worthwhile]
    if falls:
        line, t = min(falls, key=rises.__getitem__)
        return line.point(t), False

    gaps = []
    for line in lines:
        misses = [(t, rises.get((line, t), 0.0) - t * t * gained / 2) for t in _REACHES]
        for (a, at_a), (b, at_b) in pairwise(misses):
            share = abs(at_b - at_a) / (max(a * a, b * b) * gained / 2)
            if share > 0.1 and 100 * site.noise < abs(at_b - at_a) < 1e-2 * gained:
                gaps.append((share, line, (a, at_a), (b, at_b)))
    for _, line, *ends in sorted(gaps, key=lambda gap: -gap[0])[:_SUSPECTS]:
        if (yield from _jumps(site, line, gained, *ends)):
            return None, True
    return None, False


def _jumps(site: Site, line: Line, bend: float, a: _Miss, b: _Miss) -> Asking[bool]:
    """Halve a stretch over which the values leave a parabola. Only a jump does not shrink."""
    gaps, seen = [abs(b[1] - a[1])], set()
    for _ in range(_HALVINGS):
        t = (a[0] + b[0]) / 2
        ((value, _),) = yield Request([line.point(t)], 1)
        if value in seen:  # the stairs of a rounded function hide no hollows
            return False
        seen.add(value)
        middle = t, value - site.value - t * t * bend / 2
        a, b = (a, middle) if abs(middle[1] - a[1]) > abs(b[1] - middle[1]) else (middle, b)
        gaps.append(abs(b[1] - a[1]))
        if not max(gaps[0] / 30, 100 * site.noise) < gaps[-1] < math.inf:
            return False
    return gaps[-1] > gaps[-4] / 2


def mismatch(site: Site, step: Vector) -> Asking[tuple[float, float] | None]:
    """Compare the gradient with the function along a step. If they differ, return its slope and
    the function's.

    Between two points the function rises by the mean of their slopes, but for a term that
    vanishes as the points close in, and for noise, which grows. What stays the same at every
    spacing is an error in the gradient. x itself is left out, since it may sit on a kink.
    """
    gaps, before = [], None
    for length in 0.25 ** np.arange(6):
        with np.errstate(over="ignore"):
            point = (site.x + length * step).astype(site.x.dtype)
        point = site.box.clip(point) if site.box else point
        ((value, g),) = yield Request([point.copy()], 1, True)
        if g is None or not (math.isfinite(value) and np.isfinite(g).all()):
            continue
        if before:
            far, x_far, f_far, g_far = before
            with np.errstate(all="ignore"):
                rise, expected = f_far - value, float((g_far + g) @ (x_far - point)) / 2
            shows = rise and abs(rise - expected) > 100 * site.noise + 1e-2 * abs(expected)
            run = far - length
            gaps.append(
                ((rise - expected) / run if shows else math.nan, rise / run, expected / run)
            )
        before = length, point, value, g
    for ((first, *_), (second, *_)), (third, seen, claimed) in zip(
        pairwise(gaps), gaps[2:], strict=False
    ):
        if abs(first - third) < 0.3 * abs(third) and abs(second - third) < 0.15 * abs(third):
            size = math.sqrt(np.square(step, dtype=float).sum())
            return claimed / size, seen / size
    return None
