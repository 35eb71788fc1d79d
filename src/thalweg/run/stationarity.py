"""The evidence that a point must have to be called a minimum, for every method.

With a `gtol`, the largest component of the projected gradient must not exceed it. Without one,
probes measure the curvature there, and the fall that this still allows must be negligible. A fall
is a difference of values, so no unit or origin of a variable enters it.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from thalweg.box import projected
from thalweg.kernels.memory import Vector
from thalweg.probes.lines import first_steps
from thalweg.probes.requests import Site
from thalweg.probes.roughness import mismatch, roughness
from thalweg.probes.screen import screen
from thalweg.probes.survey import Finding, survey
from thalweg.quasi_newton.scales import SAMPLE
from thalweg.run.objective import SINGLE, Objective
from thalweg.run.result import Ending, Reason
from thalweg.run.stepper import Point, Stepper
from thalweg.snapshot import Resumable

FEW = 20
"""Variables whose combinations are always probed."""
_MOST_SURVEYED = 200
"""Up to this many are, if that takes under half the calls that the run has made."""


class Extent(NamedTuple):
    """Sums Σ cᵢ vᵢ² over the curvatures c, which are in the units of the objective."""

    size: float
    """Of x itself. Its rounding costs eps² times this."""
    travel: float
    """Of x − x0."""


class Stationarity(Resumable):
    """One of these serves a whole run."""

    _kept = "_size_of_x _travel"

    def __init__(
        self,
        objective: Objective,
        gtol: float | None,
        has_slowed: Callable[[Point, Point], bool] | None,
    ) -> None:
        self._objective, self.gtol, self._has_slowed = objective, gtol, has_slowed
        self._before: Point | None = None
        self._size = objective.variables.start.size
        self._size_of_x = self._travel = self._slack = 0.0
        self.energy = 0.0
        """Of the last probes."""
        self.is_relative = gtol is None or has_slowed is not None
        """Whether the default test may end the run."""

    def restart(self, slack: float) -> None:
        """A method that closes in slowly has `slack`: the share of all that it has gained which it
        may leave, where the value tends to zero and so never stops resolving."""
        self._slack = max(slack, 1e-16 if self._has_slowed else 0)

    def tolerance(self, value: float, extent: Extent | None = None) -> float:
        """The largest fall that is not worth having.

        It is a tiny share of the fall so far. But a start far away must not excuse anything, so it
        is also near the rounding of the value. Nothing can be had below the rounding of x; and at
        an origin that has none, the way left must be tiny beside the way that x has come.
        """
        objective, (size, travel) = self._objective, extent or (self._size_of_x, self._travel)
        eps, gained = objective.eps, objective.gain(value)
        rounding, power = eps * abs(value), 0.6 if eps == SINGLE else 1.0
        wanted = max(1e-14**power * gained, 1e-6 * rounding)
        is_costly = eps != SINGLE and (self._slack or objective.differences)
        slack = self._slack**power * min(gained, size, travel)
        resolved = max(rounding * (1e4 if is_costly else 16), slack)
        least = max(16 * eps * eps * size, min(eps * eps * gained, eps * travel))
        if objective.differences:
            least = max(least, objective.rounding(value) / 10)
        return max(min(wanted, resolved), least)

    def extent(self, x: Vector, widths: Vector | float) -> Extent:
        """For curvatures of 1 / widths²."""
        start, stride = self._objective.start_sample, x.size // SAMPLE | 1
        with np.errstate(all="ignore"):
            relative = x / widths
            size = float(np.einsum("i,i", relative, relative))
            come = (x[::stride] - start) / np.broadcast_to(widths, x.shape)[::stride]
            travel = float(come @ come) * stride
        return Extent(*(each if each < math.inf else 0.0 for each in (size, travel)))

    def is_within_rounding(self, finding: Finding, value: float, of_x: bool = False) -> bool:
        """Whether rounding accounts for the fall that is left, at a point that no step improves.

        With `of_x`, that of the value does not count, since the gradient may still lead on.
        """
        objective = self._objective
        eps, gained = objective.eps, objective.gain(value)
        depth = min((1e2 if eps == SINGLE else 1e8) * eps * gained, self._travel)
        hidden = eps * (1e4 * eps * self._size_of_x + depth)
        noise = max(min(objective.rounding(value), 1e-5 * gained), eps * abs(value))
        return finding.fall <= hidden + (1e-6 * eps * abs(value) if of_x else 16 * noise)

    def is_unresolved(self, at: Stepper) -> bool:
        """Whether central differences show no slope beyond their own error."""
        differences = self._objective.differences
        if differences is None or not differences.is_central:
            return False
        return bool((np.abs(self.free_gradient(at)) <= differences.error).all())

    def has_slowed(self, at: Stepper) -> bool:
        """Whether a front end's own condition lets the default test be tried at this step."""
        if self._has_slowed is None:
            return True
        before, self._before = self._before, Point(at.x.copy(), at.fun, at.jac)
        return self.gtol is None or before is None or self._has_slowed(before, self._before)

    def examine(self, at: Stepper, widths: Vector | float | None, promise: float) -> Finding:
        """Probe around the point. `widths` and `promise` are what the method itself expects."""
        objective, differences, size = self._objective, self._objective.differences, self._size
        if widths is not None and not differences:
            self._size_of_x, self._travel = self.extent(at.x, widths)
        site = self._site(at, promise)
        calls = size * (size - 1) / 2 if differences else size
        if size <= FEW or (size <= _MOST_SURVEYED and calls <= objective.nfev / 2):
            with np.errstate(all="ignore"):
                guessed = np.zeros(size) + (0 if widths is None else np.power(widths, -2.0))
            finding = objective.answer(survey(site, np.nan_to_num(guessed, posinf=0), differences))
        elif differences:
            g = differences.taken_from(site, objective.answer(differences.along_axes(site)))
            free, curvatures = self._projected(at.x, g), differences.curvatures
            with np.errstate(all="ignore"):
                fall = float(np.sum(free * free / curvatures, where=free != 0)) / 2
            finding = Finding(
                fall if fall == fall else math.inf, curvatures, first_steps(site, curvatures), g
            )
        else:
            guess = first_steps(site, 0) / math.sqrt(site.energy or 1) if widths is None else widths
            finding = objective.answer(screen(site, guess, 100 * self.tolerance(at.fun)))
            finding = finding._replace(fall=finding.fall / 100)  # its bounds are loose
        if finding.curvatures.ndim:
            with np.errstate(all="ignore"):
                self._size_of_x, self._travel = self.extent(at.x, finding.curvatures**-0.5)
        self.energy = site.energy
        if finding.jac is not None and np.isfinite(finding.jac).all():
            at.take_gradient(finding.jac)
        return finding

    def judge(self, at: Stepper, finding: Finding) -> Ending | None:
        """The ending that a finding earns by the default test."""
        if finding.suspect is not None and (ending := self.wrong_gradient(at, finding.suspect)):
            return ending
        if not finding.fall <= self.tolerance(at.fun):
            return None
        objective = self._objective
        if not (finding.curvatures.any() or objective.gain(at.fun) or self._is_cornered(at)):
            return Ending(
                Reason.STALLED,
                "The objective has the same value at every point that was tried. Check that it "
                "depends on x and is not rounded, or start where it is less flat.",
            )
        if objective.rounding(at.fun) > objective.eps * abs(at.fun) and objective.differences:
            return self.precision(at, finding) if self.is_within_rounding(finding, at.fun) else None
        return self.passed(at, finding.fall) if self.is_relative else self.precision(at, finding)

    def meets_gtol(self, at: Stepper) -> Ending | None:
        """Finite differences must be central, and meet it with their error."""
        objective, gtol = self._objective, self.gtol
        if gtol is None or not at.grad_norm <= gtol:
            return None
        if differences := objective.differences:
            if not differences.is_central:
                differences.is_central = True
                if np.isfinite(jac := objective.gradient(at.x, at.fun)).all():
                    at.take_gradient(jac)
            free = np.abs(self.free_gradient(at))
            # An error matters to a held variable only if it could free it.
            error = np.maximum(differences.error - (np.abs(at.jac) - free), 0)
            if not differences.saw_change or (free + error).max() > gtol:
                return None
        return Ending(
            Reason.CONVERGED,
            f"The largest component of the gradient is {at.grad_norm:.2g}, within gtol={gtol:g}.",
        )

    def passed(self, at: Stepper, fall: float) -> Ending:
        return Ending(
            Reason.CONVERGED,
            f"By the curvature that was measured here, the objective can fall by only {fall:.1g}.",
        )

    def precision(self, at: Stepper, finding: Finding) -> Ending:
        """The ending for a point at which rounding hides the little that is left."""
        objective = self._objective
        is_noisy = objective.rounding(at.fun) > 100 * objective.eps * abs(at.fun)
        message = (
            f"{'Noise' if is_noisy else 'Rounding'} hides any further progress: the objective can "
            f"fall by only {finding.fall:.1g}, and the gradient is {at.grad_norm:.2g}."
        )
        if self.gtol is not None:
            gradient = ", or supply the gradient" if objective.differences else ""
            message += f" gtol={self.gtol:g} cannot be met: raise it or leave it out{gradient}."
        return Ending(Reason.PRECISION, message)

    def wrong_gradient(self, at: Stepper, step: Vector, fall: float = 0.0) -> Ending | None:
        """The ending for a gradient that is seen, along `step`, not to be the function's.

        The step is lengthened until the `fall` that the model gives it stands clear of rounding.
        """
        objective = self._objective
        if objective.differences or not (step.any() and np.isfinite(step).all()):
            return None
        site = objective.site(at.x, at.fun, at.jac)
        wanted = site.noise / math.sqrt(site.eps)
        length = min(math.sqrt(wanted / fall), 1e12) if 0 < fall < wanted else 1.0
        message = objective.answer(mismatch(site, step * length))
        return None if message is None else Ending(Reason.STALLED, message)

    def measure_roughness(self, at: Stepper, finding: Finding) -> str | None:
        """Says "noise" if more than was assumed, which is then allowed for; "kink"; or None."""
        objective = self._objective
        site = objective.site(at.x, at.fun, None)
        step = finding.spans * np.cos(2.4 * np.arange(at.x.size))
        noise, is_kink = objective.answer(roughness(site, step / math.sqrt(at.x.size)))
        if noise:
            objective.allow_for(2 * noise, at.fun)
        return "noise" if noise else "kink" if is_kink else None

    def free_gradient(self, at: Stepper) -> Vector:
        return self._projected(at.x, at.jac)

    def _projected(self, x: Vector, g: Vector) -> Vector:
        box = self._objective.box
        return g if box is None else projected(x, g, box.lower, box.upper)

    def _is_cornered(self, at: Stepper) -> bool:
        """Whether bounds hold every variable."""
        box = self._objective.box
        return box is not None and bool(((at.jac != 0) | (box.lower == box.upper)).all())

    def _site(self, at: Stepper, promise: float) -> Site:
        objective = self._objective
        if objective.differences:
            return objective.site(at.x, at.fun, None)
        # Gradients show a curvature at a much smaller step than values do.
        clear = 1e4 if objective.eps == SINGLE else 1e6
        energy = max(clear * self.tolerance(at.fun), objective.eps**0.6 * promise)
        return objective.site(at.x, at.fun, at.jac)._replace(energy=energy)
