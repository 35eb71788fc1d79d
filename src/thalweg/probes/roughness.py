"""Why values do not behave as a smooth function's would: noise, a kink, or a wrong gradient."""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thalweg.asking import Asking, Request
from thalweg.kernels.memory import Vector
from thalweg.probes.lines import finite
from thalweg.probes.site import Site

_OFFSETS = np.array([-3.0, -2.3, -1.45, -0.8, -0.27, 0.35, 0.9, 1.6, 2.2, 3.0])
"""Uneven, so that they do not fall into step with a rounding."""
_FINER = 30
_REACHES = 0.04, -0.04, 0.015, -0.015, 0.005, -0.005
"""Of a step over which the model rises by half of all that has been gained."""
_ULPS = 300
"""The least step, so that the rounding of x does not pass for noise."""


class Roughness(NamedTuple):
    noise: float = 0.0
    is_kink: bool = False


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
    if not coarse > 2 * site.noise:
        return Roughness()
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


def lower_beyond(site: Site, inverse: NDArray[Any], gained: float) -> Asking[Vector | None]:
    """A lower point along the principal axes of a model, well outside what it was measured on.

    An adaptive solver covers a valley with ripples, whose hollows are minima of no interest.
    """
    with np.errstate(all="ignore"):
        widths = np.sqrt(inverse.diagonal())
        variances, axes = np.linalg.eigh(finite(inverse / widths / widths[:, None]))
        steps = widths * (axes * np.sqrt(np.abs(variances) * gained)).T
        points = [(site.x + t * step).astype(site.x.dtype) for step in steps for t in _REACHES]
    points = [site.box.clip(p) if site.box else p for p in points if np.isfinite(p).all()]
    answers = yield Request((point.copy() for point in points), len(points))
    lowest, found = site.value - max(100 * site.noise, 1e-8 * gained), None
    for point, (value, _) in zip(points, answers, strict=True):
        if -math.inf < value < lowest:
            lowest, found = value, point
    return found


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
