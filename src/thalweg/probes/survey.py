"""Measure the whole quadratic model of a few variables, and the fall that it still promises.

The axes are probed first. If the curvature along some combination of them is too slight to show
beside the others, and the objective slopes that way, then that combination is probed on its own,
with a longer step. So a valley is seen however narrow it is, and whatever its direction.
"""

import math
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thalweg.asking import Asking, Request
from thalweg.box import is_held, projected
from thalweg.kernels.memory import Vector
from thalweg.probes.differences import Differences, from_slopes
from thalweg.probes.lines import Axis, Line, Parabola, finite, first_steps, parabolas
from thalweg.probes.roughness import cross_check, mixture
from thalweg.probes.site import Site
from thalweg.quasi_newton.dense import box_step

Matrix = NDArray[np.float64]

_ROUNDS = 6
_LENGTHENING = 1e4
"""The most that a combination's step grows in a round."""


class Finding(NamedTuple):
    """What probes have shown of a point."""

    fall: float
    """How much lower the objective may still get nearby."""
    curvatures: Vector
    """Along each variable; 0 where none was seen."""
    spans: Vector
    """How far each variable was probed."""
    jac: Vector | None = None
    """A better gradient, for a run on finite differences."""
    step: Vector | None = None
    """To the model's minimum, unless `lower` is much better."""
    inverse: Matrix | None = None
    """Of the Hessian, with negative curvatures turned over."""
    lower: Vector | None = None
    """A probed point whose value is lower by more than noise."""
    suspect: Vector | None = None
    """A step along which the values did not follow the gradient."""
    is_convex: bool = False
    """Whether the curvature was plainly positive in every direction."""
    is_doubtful: bool = False
    """Whether the probes disagreed, as no smooth function's would."""
    bias: float = 0.0
    """The fall that finite differences may have missed, because their steps were too long."""


class _Probes:
    """Steps from x, a column each; the slope along each; and the curvatures between them."""

    def __init__(self, site: Site, lines: list[Line], fits: list[Parabola]) -> None:
        self.site = site
        self.lowest: tuple[float, Any] = site.value, None
        self.suspect: Vector | None = None
        self.is_convex = self.has_turned = self.is_straight = self.is_lopsided = False
        self.steps = np.zeros((site.x.size, len(fits)))
        self.changes, self.rises = self.steps.copy(), np.zeros(len(fits))
        self.slopes, self.bends = self.rises.copy(), np.zeros((len(fits), len(fits)))
        self.take(range(len(fits)), lines, fits)

    def take(self, columns: Any, lines: list[Line], fits: list[Parabola]) -> None:
        site = self.site
        for j, line, fit in zip(columns, lines, fits, strict=True):
            self.steps[:, j] = np.subtract(line.point(fit.step), site.x, dtype=float)
            self.slopes[j], self.bends[j, j] = fit.slope, fit.bend
            self.rises[j] = fit.sample[0] - site.value
            if fit.lowest[0] < self.lowest[0]:
                self.lowest = fit.lowest[0], line.point(fit.lowest[1])
            if site.jac is not None:
                self.changes[:, j] = np.subtract(fit.sample[1], site.jac, dtype=float)
                miss = abs(self.rises[j] - fit.slope - fit.bend / 2)
                if miss > 100 * site.noise + (abs(fit.slope) + abs(fit.bend)) / 2:
                    self.suspect = self.steps[:, j].copy()

    def cross(self, new: Any) -> Asking[None]:
        """The curvatures between the `new` columns and all others."""
        site, count = self.site, len(self.slopes)
        if site.jac is not None:
            products = self.steps.T @ self.changes[:, new]
            if not self.has_turned:
                sizes = np.sqrt(np.abs(products.diagonal()))
                self.is_lopsided = (abs(products - products.T) > sizes * sizes[:, None] / 3).any()
            products[new] = (products[new] + products[new].T) / 2
            self.bends[:, new], self.bends[new] = products, products.T
            return
        pairs = list(combinations(range(count), 2))
        points = (self._inside(site.x + self.steps[:, i] + self.steps[:, j]) for i, j in pairs)
        samples = yield Request(points, len(pairs))
        for (i, j), (value, _) in zip(pairs, samples, strict=True):
            bend = value - site.value - self.rises[i] - self.rises[j]
            self.bends[i, j] = self.bends[j, i] = bend if math.isfinite(bend) else 0.0

    def without_rounding(self, curvatures: Vector) -> tuple[Matrix, Vector]:
        """The bends, and how far each slope may be off. A column that shows nothing but rounding
        is level: it loses its slope, and gets the bend of its variables so that no step follows it.
        """
        site, roots, bends = self.site, np.sqrt(curvatures), self.bends.copy()
        scaled = roots[:, None] * self.steps
        lengths, length_of_x = np.sqrt(np.add.reduce(scaled * scaled)), math.hypot(*roots * site.x)
        of_values = 0 if site.jac is not None else 2 * site.noise
        doubts = 4 * (site.eps * length_of_x * lengths + of_values)
        blur = 16 * site.eps * (np.abs(self.slopes) + lengths**2) + of_values + 1e-300
        self.is_straight = False
        for j in (np.abs(bends.diagonal()) <= blur).nonzero()[0]:
            is_level = abs(self.slopes[j]) <= doubts[j]
            bends[j] = bends[:, j] = 0
            bends[j, j] = max(lengths[j] ** 2, blur[j]) if is_level else blur[j]
            self.slopes[j] *= not is_level
            self.is_straight |= not is_level
        return bends, doubts

    def turn(self, to: Matrix, curvatures: Vector) -> None:
        """Change to the combinations that are the columns of `to`, which have these curvatures."""
        self.steps, self.changes, self.slopes = self.steps @ to, self.changes @ to, self.slopes @ to
        self.bends, self.has_turned = np.diag(curvatures), True

    def _inside(self, point: Vector) -> Vector:
        point = point.astype(self.site.x.dtype)
        return self.site.box.clip(point) if self.site.box else point


def survey(site: Site, curvatures: Vector, differences: Differences | None) -> Asking[Finding]:
    """`curvatures` are guesses. With a gradient this takes n calls, and without, n (n + 3) / 2."""
    x, box = site.x, site.box
    if differences:
        variables, fits = differences.movable, (yield from differences.along_axes(site))
        g = differences.taken_from(site, fits)
    else:
        assert site.jac is not None
        g, guesses = site.jac, first_steps(site, curvatures)
        variables = np.flatnonzero(~is_held(x, g, box.lower, box.upper) if box else x == x).tolist()
        if box:  # one that rests on its bound may lie on a ridge
            rests = (g == 0) & (box.lower < box.upper) & ((x == box.lower) | (x == box.upper))
            variables += np.flatnonzero(rests).tolist()
        fits = yield from parabolas(
            site, [Axis(site, i) for i in variables], guesses[variables].tolist()
        )
    spans = np.zeros(x.size)
    if None in fits:
        return Finding(math.inf, curvatures, spans)

    curvatures, lines, free_fits = np.array(curvatures, float), list[Line](), []
    pushed = is_held(x, g, box.lower, box.upper) & (g != 0) if box else np.zeros(x.size, bool)
    for i, fit in zip(variables, fits, strict=True):
        assert fit is not None
        curvatures[i], spans[i] = fit.effect(site) / fit.step / fit.step, abs(fit.step)
        if fit.effect(site) and not pushed[i]:
            lines.append(Axis(site, i))
            free_fits.append(fit)
    if math.inf in curvatures.tolist():
        return Finding(math.inf, np.zeros(x.size), spans)
    if not lines:
        return Finding(0.0, curvatures, spans, g if differences else None)
    probes = _Probes(site, lines, free_fits)
    yield from probes.cross(list(range(len(lines))))
    factors = yield from _resolve(probes, curvatures)
    yield from _look_down(probes, factors[1])
    if differences and probes.has_turned and probes.is_convex and len(lines) == len(variables):
        differences.basis = probes.steps / np.sqrt(probes.bends.diagonal())
    finding = _finding(probes, factors[0], g, Finding(math.inf, curvatures, spans))
    if finding.jac is None or finding.is_doubtful or finding.fall > site.energy:
        return finding
    step = probes.steps @ (factors[0] @ mixture(len(lines)))
    bias, is_rough = yield from cross_check(site, finding.jac, step)
    return finding._replace(bias=bias, is_doubtful=is_rough)


def survey_axes(site: Site, differences: Differences) -> Asking[Finding]:
    """For too many variables to combine: the fall that they promise one by one, in 2 n calls."""
    g = differences.taken_from(site, (yield from differences.along_axes(site)))
    box, curvatures = site.box, differences.curvatures
    free = projected(site.x, g, box.lower, box.upper) if box else g
    with np.errstate(all="ignore"):
        fall = float(np.sum(free * free / curvatures, where=free != 0)) / 2
        widths = np.where((curvatures > 0) & (free == g), curvatures**-0.5, 0)
    finding = Finding(
        fall if fall == fall else math.inf, curvatures, first_steps(site, curvatures), g
    )
    if not fall <= site.energy:
        return finding
    bias, is_rough = yield from cross_check(site, g, widths * mixture(g.size))
    return finding._replace(bias=bias, is_doubtful=is_rough)


def _resolve(probes: _Probes, curvatures: Vector) -> Asking[tuple[Matrix, Vector | None]]:
    """A matrix F such that F Fᵀ is the inverse of the probes' curvatures, made positive; and a
    combination of the probes that curves downward, if there is one."""
    site, has_gradient = probes.site, probes.site.jac is not None
    slight = 1e-2 if site.eps > 1e-9 else 1e-4 if has_gradient else 3e-3
    if not has_gradient and site.energy:  # what cubic terms add to the curvatures between probes
        slight = min(max(slight, 10 * math.sqrt(site.noise / site.energy)), 0.05)
    for rounds_left in range(_ROUNDS - 1, -1, -1):
        with np.errstate(all="ignore"):
            bends, doubts = probes.without_rounding(curvatures)
            sizes = np.sqrt(np.abs(bends.diagonal()))
            values, vectors = np.linalg.eigh(finite(bends / sizes / sizes[:, None]))
            # Each combination is scaled to have the curvature `values`, times the energy.
            energy = site.energy or sizes.max() ** 2
            to = vectors / sizes[:, None] * math.sqrt(energy)
            is_sloped = np.abs(probes.slopes @ to) > doubts @ np.abs(to)
        # Values may hide a slope that a longer step would show. Gradients do not.
        is_open = (np.abs(values) < slight) & (is_sloped | (not has_gradient and rounds_left > 1))
        is_open |= (values < 0) & (not (has_gradient or probes.has_turned))
        if not (is_open.any() and rounds_left and len(values) > 1):
            break
        probes.turn(to, values * energy)
        # Values alone cannot be combined, so without a gradient every column is probed again.
        again = np.flatnonzero(is_open | (not has_gradient))
        longest = np.where(is_open, _LENGTHENING, 1.0)
        lines = [Line(site, probes.steps[:, j].copy(), longest[j]) for j in again]
        guesses = np.maximum(np.abs(values[again]), slight**2) ** -0.5
        fits = yield from parabolas(site, lines, guesses.tolist())
        if None in fits:  # a bound or the edge of the domain is in the way
            to = np.eye(len(values))
            break
        probes.take(again, lines, fits)  # type: ignore[arg-type]
        yield from probes.cross(again)
    least = np.where(is_open, site.eps**0.75, slight)
    probes.is_convex = bool(
        values[0] > slight and (probes.bends.diagonal() > site.energy / 1e3).all()
    )
    downward = to[:, 0] / math.sqrt(-values[0] * energy) if values[0] < -slight else None
    return to / np.sqrt(np.maximum(np.abs(values), least) * energy), downward


def _look_down(probes: _Probes, downward: Vector | None) -> Asking[None]:
    """At a saddle the slopes promise nothing, and only a lower value shows the way on."""
    site = probes.site
    if downward is not None:
        line = Line(site, probes.steps @ downward)
        length = math.sqrt(max(site.energy, 1e4 * site.noise))
        points = line.point(length), line.point(-length)
        samples = yield Request((point.copy() for point in points), 2)
        for point, (value, _) in zip(points, samples, strict=True):
            if value < probes.lowest[0]:
                probes.lowest = value, point


def _finding(probes: _Probes, factors: Matrix, g: Vector, of_axes: Finding) -> Finding:
    site, steps, curvatures = probes.site, probes.steps, of_axes.curvatures
    with np.errstate(all="ignore"):
        roots, slopes = steps @ factors, probes.slopes @ factors
        step: Vector | None
        inverse, step, fall = roots @ roots.T, -roots @ slopes, float(slopes @ slopes) / 2
        free = np.abs(steps).max(1) > 0
        if site.jac is None and probes.has_turned:
            g = np.where(free, from_slopes(steps, probes.slopes), g).astype(g.dtype)
        if not math.isfinite(fall + inverse.sum()):
            return of_axes
        # The others keep a scale, for when they come to move.
        for i in (~free).nonzero()[0]:
            inverse[i, i] = 1 / curvatures[i] if curvatures[i] > 0 else 0
        if (box := site.box) and not box.holds(site.x + step):
            step, fall = box_step(inverse, g, site.x, box)
        elif probes.is_straight:  # a slope with no curvature and no bound to end it
            fall = math.inf
    value, point = probes.lowest
    lower = point if value < site.value - 100 * site.noise else None
    if lower is not None and site.value - value > 4 * fall:
        fall, step = site.value - value, None  # the model misses it
    jac = g if site.jac is None else None
    is_stair = site.jac is None and lower is not None and not probes.slopes.all()
    signs = probes.suspect, probes.is_convex, bool(probes.is_lopsided or is_stair)
    return Finding(fall, curvatures, of_axes.spans, jac, step, inverse, lower, *signs)
