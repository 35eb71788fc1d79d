"""Gradients by finite differences, whose steps follow each variable's curvature.

Central differences measure that curvature. Forward ones then serve while the gradient is large.
No point lies outside the bounds.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from thalweg.asking import Asking, Request
from thalweg.box import Box
from thalweg.kernels.memory import Vector
from thalweg.probes.lines import Axis, Line, Parabola, first_steps, parabolas
from thalweg.probes.site import Site
from thalweg.snapshot import Keys, Resumable, Snapshot, fill

_FORWARD_ENERGY = 100
"""Of a forward step, in units of the noise, which is often more than its estimate."""


def from_slopes(steps: Any, slopes: Any) -> Vector:
    """The gradient that has these slopes along the columns of `steps`."""
    units = np.abs(steps).max(1)
    units[units == 0] = 1
    return np.linalg.lstsq(steps.T / units, slopes, rcond=1e-300)[0] / units  # type: ignore[no-any-return]


class Differences(Resumable):
    """`error` bounds each component of the last gradient along the axes, roughly.

    Arrays are replaced and never changed, since a snapshot may hold them.
    """

    _keys: ClassVar[Keys] = {
        "is_central": "is_central",
        "saw_change": "saw_change",
        "error": "error",
        "curvatures": "curvatures",
        "grain": "grain",
        "noise": "noise",
        "narrowing": "narrowing",
        "count": "count",
    }

    def __init__(
        self, size: int, box: Box | None, central: bool, step: Any = None, relative_step: Any = None
    ) -> None:
        self.is_central, self.count = central, 0
        """Of the gradients so far."""
        self._least = [0.0 if given is None else np.abs(given) for given in (step, relative_step)]
        self._has_least = step is not None or relative_step is not None
        self.curvatures, self.error = np.zeros(size), np.zeros(size)
        """Each variable's second derivative, or what stands in for it; 0 if it is not known."""
        self.grain = 0.0
        """Σ |gᵢ xᵢ| at the last point. Rounding x changes the value by eps times this."""
        self.noise = 0.0
        """That of the last site, which counts the rounding of x."""
        self.basis: Any = None
        """Directions to take in place of the axes, along a valley that those miss. Each is a column
        over which the curvature is 1."""
        self.narrowing = 1.0
        """What the energy of central differences is divided by, where truncation has shown."""
        self.saw_change = False
        """Whether any step has changed the objective's value at all."""
        has_room = True if box is None else box.lower < box.upper
        self.movable: list[int] = np.full(size, has_room).nonzero()[0].tolist()

    def gradient(self, site: Site, again: bool = False) -> Asking[Vector]:
        """A variable that equal bounds fix gets zero."""
        # Curvatures change as the run moves.
        is_due = again or not self.count or (self.count >= 15 and (self.count + 1).bit_count() == 1)
        if not (self.is_central or is_due) and (g := (yield from self._forward(site))) is not None:
            return g
        if self.basis is not None and (g := (yield from self._along_basis(site))) is not None:
            return g
        return self.taken_from(site, (yield from self.along_axes(site)))

    def snapshot(self) -> Snapshot:
        return super().snapshot() | {"basis": self.basis}

    def restore(self, saved: Mapping[str, Any]) -> None:
        super().restore(saved)
        shape, basis = (len(self.error), len(self.movable)), saved["basis"]
        self.basis = None if basis is None else fill(np.empty(shape), basis, "basis")

    def along_axes(self, site: Site) -> Asking[list[Parabola | None]]:
        """For the `movable` variables."""
        least = self._least_steps(site.x).tolist() if self._has_least else [0.0] * site.x.size
        guesses = first_steps(site, self.curvatures).tolist()
        axes = [Axis(site, i, least[i]) for i in self.movable]
        return parabolas(site, axes, [guesses[i] for i in self.movable])

    def taken_from(self, site: Site, fits: list[Parabola | None]) -> Vector:
        """The central gradient, from what `along_axes` found."""
        (g, self.error, self.curvatures), self.basis = np.zeros((3, site.x.size)), None
        for i, fit in zip(self.movable, fits, strict=True):
            if fit is None:
                g[i] = math.nan
                continue
            step, effect = abs(fit.step), fit.effect(site)
            g[i], self.curvatures[i] = fit.slope / fit.step, effect / step / step
            noise = site.noise + site.eps * (abs(g.item(i) * site.x.item(i)) + abs(fit.slope))
            # The energy was chosen as the geometric mean of the noise and of the fall over which
            # the curvature changes.
            self.error[i] = (noise + abs(fit.bend) * math.sqrt(noise / (effect or 1)) / 6) / step
            self.saw_change = self.saw_change or effect > 0
        self.saw_change = self.saw_change or not self.movable
        return self._cast(g, site)

    def _along_basis(self, site: Site) -> Asking[Vector | None]:
        """None if the objective is level or undefined along any of it."""
        lines = [Line(site, column) for column in self.basis.T]
        fits = yield from parabolas(site, lines, [math.sqrt(site.energy) or 1.0] * len(lines))
        pairs = [(line, fit) for line, fit in zip(lines, fits, strict=True) if fit and fit.bend]
        if len(pairs) < len(lines):
            return None
        steps = np.transpose([line.point(fit.step) - site.x for line, fit in pairs]).astype(float)
        self.basis = steps / np.sqrt([fit.effect(site) for _, fit in pairs])
        return self._cast(from_slopes(steps, [fit.slope for _, fit in pairs]), site)

    def _forward(self, site: Site) -> Asking[Vector | None]:
        """None if the differences are not to be trusted."""
        x, movable = site.x, self.movable
        there = self._forward_places(site)

        def neighbours() -> Iterator[Vector]:
            for i in movable:
                neighbour = x.copy()
                neighbour[i] = there[i]
                yield neighbour

        samples = yield Request(neighbours(), len(movable))
        rises = [value - site.value for value, _ in samples]
        if not 30 * site.noise < sum(map(abs, rises)) < math.inf:
            return None
        g, runs = [0.0] * x.size, np.subtract(there, x, dtype=float).tolist()
        for i, rise in zip(movable, rises, strict=True):
            g[i] = rise / runs[i] if runs[i] else 0.0
        return self._cast(np.array(g), site)

    @np.errstate(all="ignore")
    def _forward_places(self, site: Site) -> Vector:
        """Where each variable goes in its turn."""
        x, box, size = site.x, site.box, np.abs(site.x)
        steps = np.sqrt(_FORWARD_ENERGY * site.noise / self.curvatures)
        if not 0 < sum(steps.tolist()) < math.inf:  # one that had no effect may have one by now
            usual = math.sqrt(site.eps) * np.maximum(size, 1)
            steps = np.where((steps > 0) & (steps < math.inf), steps, usual)
        steps = np.maximum(steps, 4 * site.eps * size)
        if self._has_least:
            steps = np.maximum(steps, self._least_steps(x))
        there, self.error = x + steps, self.curvatures * steps / 2
        if box is not None and np.count_nonzero(there > box.upper):
            backward = (there > box.upper) & (x - box.lower > box.upper - x)
            there = box.clip(np.where(backward, x - steps, there))
        return there.astype(x.dtype, copy=False)

    def _least_steps(self, x: Vector) -> Vector:
        step, relative = self._least
        return np.maximum(step, relative * np.maximum(np.abs(x, dtype=float), 1))

    def _cast(self, g: Vector, site: Site) -> Vector:
        self.noise = site.noise
        self.grain = grain if (grain := float(np.abs(g).dot(np.abs(site.x)))) < math.inf else 0.0
        if site.x.itemsize == 8:
            return g
        with np.errstate(over="ignore"):
            return g.astype(site.x.dtype)
