"""The covariance of an answer: from a Jacobian, or from the curvature of a likelihood.

A variable without an error gets no plausible number. It has NaN if a bound holds it, and the
others' errors are then those with it held. It has infinity if the data do not determine it.
"""

import math
from collections.abc import Callable
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thalweg.asking import Asking, Request
from thalweg.box import Box
from thalweg.kernels.memory import Vector
from thalweg.probes.lines import Axis, first_steps, parabolas
from thalweg.probes.site import Site

Matrix = NDArray[np.float64]

MAX_VARIABLES, MAX_WITHOUT_GRADIENT = 2000, 200
FIXED, ON_A_BOUND, UNDETERMINED = "fixed", "on a bound", "undetermined"

_ROUNDS = 6


class Covariance(NamedTuple):
    matrix: Matrix
    unmeasured: dict[int, str]
    """For each variable that has no error, why not."""


def held(x: Vector, box: Box | None, margin: Any = 0.0) -> dict[int, str]:
    if box is None:
        return {}
    is_held = (x - margin <= box.lower) | (x + margin >= box.upper)
    places = is_held.nonzero()[0].tolist()
    return {i: FIXED if box.at(i)[0] == box.at(i)[1] else ON_A_BOUND for i in places}


@np.errstate(all="ignore")
def from_jacobian(
    triangle: Matrix,
    norms: Vector,
    error: float,
    unmeasured: dict[int, str],
    variance: Callable[[int], float],
) -> Covariance:
    """`triangle` is the R of J with columns of length 1, each within `error`. `variance` gives
    that of a residual, from J's rank."""
    if not unmeasured and triangle.diagonal().all():
        root = np.linalg.inv(triangle)
        if np.vdot(root, root) * error**2 < 1e-3 and (scale := variance(len(norms))) < math.inf:
            root /= norms[:, None]
            return Covariance(scale * (root @ root.T), {})
    free = np.array([i for i in range(len(norms)) if i not in unmeasured], int)
    if not len(free):
        return _completed(np.zeros((len(norms), 0)), unmeasured, [])
    _, values, vectors = np.linalg.svd(triangle[:, free], full_matrices=False)
    is_seen = values > 30 * error
    doubt = min(max(100 * error / values[is_seen].min(initial=1), 1e-7), 0.1)
    scale = variance(int(is_seen.sum()))
    is_lost = (np.linalg.norm(vectors[~is_seen], axis=0) > doubt) | (not scale < math.inf)
    root = np.zeros((len(norms), is_seen.sum()))
    root[free] = (vectors[is_seen] / values[is_seen, None] / norms[free]).T * math.sqrt(scale)
    return _completed(root, unmeasured, free[is_lost].tolist())


def from_curvature(site: Site, guesses: Vector, unit: float) -> Asking[Covariance]:
    """The inverse Hessian of an objective that rises by `unit` / 2 over one standard deviation.

    It is measured over about a hundredth of one, along directions that are turned and stretched
    until the curvature is the same along all. So no correlation costs it digits.
    """
    site = site._replace(energy=unit * min(max(1e-4, 1e4 * site.noise / unit), 1.0))
    x, unmeasured = site.x, held(site.x, site.box)
    free = [i for i in range(x.size) if i not in unmeasured]
    steps = first_steps(site._replace(jac=None), guesses)[free].tolist()
    fits = yield from parabolas(site._replace(jac=None), [Axis(site, i) for i in free], steps)
    widths, lost = np.zeros(x.size), set[int]()
    for i, fit in zip(free, fits, strict=True):
        if fit and fit.bend > 30 * site.noise:
            widths[i] = abs(fit.step) * math.sqrt(site.energy / fit.bend)
        else:
            lost.add(i)
    unmeasured = held(x, site.box, widths / 100)
    used = [i for i in free if i not in lost and i not in unmeasured]
    basis, flats = np.diag(widths)[:, used], list[Vector]()
    for rounds_left in range(_ROUNDS - 1, -1, -1):
        basis, bends = yield from _bends(site, basis)
        is_sound = np.isfinite(bends.diagonal())
        flats += list(basis.T[~is_sound])
        values, vectors = np.linalg.eigh(
            np.nan_to_num(bends[is_sound][:, is_sound], posinf=0, neginf=0)
        )
        basis = basis[:, is_sound] @ vectors / np.sqrt(np.maximum(np.abs(values), 1e-6))
        lengths = np.linalg.norm(basis[used] / widths[used, None], axis=0)
        is_settled = (values > 0.2) & (values < 5)
        is_flat = (lengths > site.eps**-0.45) | (values < -0.2) | ~(is_settled | bool(rounds_left))
        flats += list(basis.T[is_flat])
        basis = basis[:, ~is_flat]
        if is_settled[~is_flat].all():
            break
    # Along a level valley that curves, a straight step rises as its fourth power.
    _, doubled = yield from _bends(site, 2 * basis, with_pairs=False)
    is_flat = ~(np.abs(doubled.diagonal() / 4 - 1) < 0.3)
    for flat in (*flats, *basis.T[is_flat]):
        shares = np.abs(flat[used] / widths[used])
        lost.update(np.array(used)[shares > 1e-3 * shares.max()].tolist())
    root = basis[:, ~is_flat] * math.sqrt(unit / site.energy)
    return _completed(root, unmeasured, sorted(lost - unmeasured.keys()))


def _bends(site: Site, basis: Matrix, with_pairs: bool = True) -> Asking[tuple[Matrix, Matrix]]:
    """The steps as they are once rounded, and the Hessian along them in units of the energy."""
    x, box, count = site.x, site.box, basis.shape[1]
    shares = np.ones(count)
    if box:
        room = np.minimum(x - box.lower, box.upper - x)[:, None] / 2
        with np.errstate(all="ignore"):
            shares = np.fmin(np.fmin.reduce(room / np.abs(basis), initial=1), 1)
    steps = np.subtract((x + basis.T * shares[:, None]).astype(x.dtype), x, dtype=float)
    has_gradient = site.jac is not None
    pairs = list(combinations(range(count), 2)) if with_pairs and not has_gradient else []

    def both_ways(step: Vector) -> list[Vector]:
        points = [(x + sign * step).astype(x.dtype) for sign in (1, -1)]
        return list(map(box.clip, points)) if box else points

    every = (*steps, *(steps[i] + steps[j] for i, j in pairs))
    answers = yield Request(
        (p for step in every for p in both_ways(step)), 2 * len(every), has_gradient
    )
    with np.errstate(all="ignore"):
        if has_gradient:
            slopes = [np.full(x.size, math.nan) if g is None else g for _, g in answers]
            sides = np.reshape(slopes, (count, 2, x.size)).astype(float)
            bends = steps @ (sides[:, 0] - sides[:, 1]).T / 2
            bends = (bends + bends.T) / 2
        else:
            rises = np.reshape([value - site.value for value, _ in answers], (-1, 2)).sum(1)
            bends = np.diag(rises[:count])
            for (i, j), rise in zip(pairs, rises[count:], strict=True):
                bends[i, j] = bends[j, i] = (rise - rises[i] - rises[j]) / 2
        return steps.T / shares, bends / site.energy / shares / shares[:, None]


def _completed(root: Vector, unmeasured: dict[int, str], undetermined: list[int]) -> Covariance:
    with np.errstate(all="ignore"):
        matrix = root @ root.T
    without = [*unmeasured, *undetermined]
    matrix[without] = matrix[:, without] = math.nan
    matrix[undetermined, undetermined] = math.inf
    return Covariance(
        matrix, dict(sorted((unmeasured | dict.fromkeys(undetermined, UNDETERMINED)).items()))
    )
