"""Measure the scales of many variables at once, from a few gradients.

A probe moves every variable by its supposed width, in a direction of its own. If y is the change of
the gradient over a step p, then the curvature along variable i is at least yᵢ² / pᵀy, and about n
times that once all widths are right. A variable whose step is too short shows as such, and the
next probe lengthens it. The result does not depend on the units of any variable.
"""

import math

import numpy as np

from thalweg.asking import Asking, Request
from thalweg.box import projected
from thalweg.kernels.memory import Vector
from thalweg.loading import LOADING
from thalweg.probes.site import Site
from thalweg.probes.survey import Finding

_ROUNDS = 10
_NEAR, _MOST = 30, 1e6
"""Factors on a step: one that shows it to be about right, and the largest in a round."""
_MANY = 6
"""Probes in the last round, whose widths may be kept: with fewer, some are far off by chance."""
_BLOCK = 8192


def screen(site: Site, widths: Vector | float, enough: float) -> Asking[Finding]:
    """The fall that the variables promise one by one. `widths` are guesses of 1 / √curvature.

    It ends early if the fall is below `enough`.
    """
    x = site.x
    steps, share = np.abs(x) * x.dtype.type(16 * site.eps), site.energy / x.size
    with np.errstate(all="ignore"):
        np.maximum(steps, widths * math.sqrt(share), out=steps, casting="unsafe")
    del widths
    is_last = False
    for turn in range(_ROUNDS):
        seeds = range(_MANY * turn, _MANY * turn + (_MANY if is_last else 2))
        measured = yield from _probe(site, steps, seeds)
        if measured is None:
            steps /= 1000
            continue
        changes, work, suspect = measured
        with np.errstate(all="ignore"):
            fall = _fall(site, steps, changes, work / x.size)
            # What each step would have to be multiplied by, for all to do the same work.
            factors = np.sqrt(np.divide(share / steps, changes, out=changes), out=changes)
            factors[(site.jac == 0) & ~(factors < math.inf)] = math.nan
            most, least = np.fmax.reduce(factors), np.fmin.reduce(factors)
            if fall <= enough or is_last or turn == _ROUNDS - 1:
                curvatures = np.square(np.multiply(factors, steps, out=factors), out=factors)
                np.divide(share, curvatures, out=curvatures)
                return Finding(
                    fall, np.nan_to_num(curvatures, False, posinf=0), steps, suspect=suspect
                )
            is_last = not (most > _NEAR or least < 1 / _NEAR) or turn == _ROUNDS - 2
            steps *= np.clip(np.nan_to_num(factors, False, 1), 1 / _MOST, _MOST, out=factors)
            np.maximum(steps, np.abs(x) * x.dtype.type(16 * site.eps), out=steps)
        del measured, changes, factors
    return Finding(math.inf, np.zeros(()), steps)


def _probe(
    site: Site, steps: Vector, seeds: range
) -> Asking[tuple[Vector, float, Vector | None] | None]:
    """Over a step for each seed: the root mean square of y, the mean of pᵀy, and a step that
    the values did not follow. None if any left the objective's domain."""
    changes, work, odd = np.zeros_like(steps), 0.0, None
    for seed in seeds:
        ((value, y),) = yield Request(map(_point, [site], [steps], [seed]), 1, True)
        if y is None or not math.isfinite(value):
            return None
        with np.errstate(all="ignore"):
            step = _point(site, steps, seed)
            step -= site.x
            y -= site.jac
            slope, bend = (float(np.einsum("i,i", np.asarray(v), step)) for v in (site.jac, y))
            _join(changes, y)
        if (
            abs(value - site.value - slope - bend / 2)
            > 100 * site.noise + (abs(slope) + abs(bend)) / 2
        ):
            odd = seed
        work += abs(bend) / len(seeds)
        del step, y
    changes /= math.sqrt(len(seeds))
    suspect = None if odd is None else _point(site, steps, odd) - site.x
    return (changes, work, suspect) if math.isfinite(work + changes.max()) else None


def _join(lengths: Vector, y: Vector) -> None:
    """As `np.hypot`, in place, and several times faster. Squares are in double precision."""
    for start in range(0, len(y), _BLOCK):
        part = slice(start, start + _BLOCK)
        squares = np.square(lengths[part], dtype=float) + np.square(y[part], dtype=float)
        np.sqrt(squares, out=lengths[part], casting="same_kind")


def _fall(site: Site, steps: Vector, changes: Vector, work_each: float) -> float:
    """In blocks, to need no more vectors."""
    total, box = 0.0, site.box
    assert site.jac is not None
    for start in range(0, len(steps), _BLOCK):
        part = slice(start, start + _BLOCK)
        g, y = site.jac[part].astype(float), changes[part].astype(float)
        if box:
            sides = (side if box.is_uniform else side[part] for side in (box.lower, box.upper))
            g = projected(site.x[part], g, *sides)
        curvatures = np.fmin(y / steps[part], y * y / work_each)
        total += float(np.sum(g * g / curvatures, where=g != 0)) / 2
    return total if total == total else math.inf


def _point(site: Site, steps: Vector, seed: int) -> Vector:
    """The signs are a fixed sequence that looks random, but for those that would leave the box."""
    with LOADING:
        from numpy.random import PCG64

    x, bits = site.x, PCG64(seed).random_raw(site.x.size // 64 + 1).view(np.uint8)
    point = np.subtract(np.unpackbits(bits)[: x.size], 0.5, dtype=x.dtype)
    np.copysign(steps, point, out=point)
    with np.errstate(over="ignore"):
        point += x
        if box := site.box:
            outside = point < box.lower
            outside |= point > box.upper
            np.subtract(x, point, out=point, where=outside)
            np.add(x, point, out=point, where=outside)
            box.clip(point)
    return point
