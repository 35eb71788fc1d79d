"""The evidence that a point must have to be called a minimum, for every method.

With a `gtol`, the largest component of the projected gradient must not exceed it. Without one,
probes measure the curvature there, and the fall that this still allows must be negligible. A fall
is a difference of values, so no unit or origin of a variable enters it.
"""

import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np

from thalweg.asking import Asking
from thalweg.kernels.memory import Vector
from thalweg.probes import falls
from thalweg.probes.falls import SINGLE
from thalweg.probes.lines import first_steps
from thalweg.probes.roughness import Roughness, mismatch, mixture, roughness
from thalweg.probes.screen import screen
from thalweg.probes.site import Site
from thalweg.probes.survey import Finding, survey, survey_axes
from thalweg.quasi_newton.scales import SAMPLE
from thalweg.snapshot import Keys, Resumable
from thalweg.solver.base import Point, Solver
from thalweg.solver.endings import Ending, Remark, Status
from thalweg.solver.landscape import Landscape

FEW = 20
"""Variables whose combinations are always probed."""
_MOST_SURVEYED = 200
"""Up to this many are, if that takes about half the calls that the run has made, or fewer."""
_NARROWINGS = 3
"""How often one examination may shorten the steps of finite differences."""


class Extent(NamedTuple):
    """Sums Σ cᵢ vᵢ² over the curvatures c, which are in the units of the objective."""

    size: float
    """Of x itself. Its rounding costs eps² times this."""
    travel: float
    """Of x − x0."""


class Stationarity(Resumable):
    """One of these serves a whole run."""

    _keys: ClassVar[Keys] = {"size_of_x": "_size_of_x", "travel": "_travel"}

    def __init__(
        self,
        landscape: Landscape,
        gtol: float | None,
        has_slowed: Callable[[Point, Point], bool] | None,
    ) -> None:
        self._landscape, self.gtol, self._has_slowed = landscape, gtol, has_slowed
        self._before: Point | None = None
        self._size = landscape.size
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
        """The largest fall that is not worth having."""
        landscape, (size, travel) = self._landscape, extent or (self._size_of_x, self._travel)
        eps, gained = landscape.eps, landscape.gain(value)
        is_costly = eps != SINGLE and (self._slack or landscape.differences)
        slack = self._slack ** (0.6 if eps == SINGLE else 1.0) * min(gained, size, travel)
        resolved = max(eps * abs(value) * (1e4 if is_costly else 16), slack)
        least = falls.unreachable(eps, gained, size, travel)
        if landscape.differences:
            least = max(least, landscape.rounding(value) / 10)
        return max(falls.negligible(eps, value, gained, resolved), least)

    def is_far(self, value: float, fall: float) -> bool:
        """A quick sign that a fall exceeds the `tolerance`, which spares most steps that."""
        eps = self._landscape.eps
        return fall > 1e-8 * self._landscape.gain(value) + eps * (abs(value) + self._size_of_x)

    @np.errstate(all="ignore")
    def extent(self, x: Vector, widths: Vector | float) -> Extent:
        """For curvatures of 1 / widths²."""
        start, stride = self._landscape.start_sample, x.size // SAMPLE | 1
        sampled = widths[::stride] if isinstance(widths, np.ndarray) and widths.ndim else widths
        relative, come = x / widths, (x[::stride] - start) / sampled
        size, travel = float(np.einsum("i,i", relative, relative)), float(come.dot(come)) * stride
        return Extent(size if size < math.inf else 0.0, travel if travel < math.inf else 0.0)

    def is_within_rounding(self, finding: Finding, value: float, of_x: bool = False) -> bool:
        """Whether rounding accounts for the fall that is left, at a point that no step improves.

        With `of_x`, that of the value does not count, since the gradient may still lead on.
        """
        landscape = self._landscape
        eps, gained = landscape.eps, landscape.gain(value)
        hidden = falls.hidden_by_x(eps, gained, self._size_of_x, self._travel)
        noise = falls.hidden_by_noise(eps, value, gained, landscape.rounding(value))
        return finding.fall <= hidden + (1e-6 * eps * abs(value) if of_x else noise)

    def is_unresolved(self, at: Solver) -> bool:
        """Whether central differences show no slope beyond their own error."""
        differences = self._landscape.differences
        if differences is None or not differences.is_central:
            return False
        return bool((np.abs(self.free_gradient(at)) <= differences.error).all())

    def has_slowed(self, at: Solver) -> bool:
        """Whether a front end's own condition lets the default test be tried at this step."""
        if self._has_slowed is None:
            return True
        before, self._before = self._before, Point(at.x.copy(), at.fun, at.jac)
        return self.gtol is None or before is None or self._has_slowed(before, self._before)

    def examine(
        self, at: Solver, widths: Vector | float | None, promise: float, steps: int
    ) -> Asking[Finding]:
        """Probe around the point. `widths` and `promise` are what the method itself expects, after
        so many `steps`."""
        differences = self._landscape.differences
        if widths is not None and not differences:
            self._size_of_x, self._travel = self.extent(at.x, widths)
        for tries_left in range(_NARROWINGS, -1, -1):
            site = self._site(at, promise)
            finding = yield from self._measure(site, widths, steps)
            if finding.curvatures.ndim:
                with np.errstate(all="ignore"):
                    self._size_of_x, self._travel = self.extent(at.x, finding.curvatures**-0.5)
            allowed = max(self.tolerance(at.fun), site.noise / 100)
            if not differences or finding.bias <= allowed:
                break
            if finding.is_doubtful or not tries_left:
                finding = finding._replace(is_doubtful=True)
                break
            differences.narrowing *= min(max(3 * math.sqrt(finding.bias / allowed), 10), 1e4)
        self.energy = site.energy
        if finding.jac is not None and np.isfinite(finding.jac).all():
            at.take_gradient(finding.jac)
        return finding

    def judge(self, at: Solver, finding: Finding, is_stuck: bool = False) -> Asking[Ending | None]:
        """The ending that a finding earns. A run that `is_stuck` may end within its rounding."""
        suspect, landscape = finding.suspect, self._landscape
        if suspect is not None and (ending := (yield from self.wrong_gradient(at, suspect))):
            return ending
        is_noisy = landscape.differences is not None and landscape.has_noise
        is_negligible = finding.fall <= self.tolerance(at.fun)
        is_hidden = (is_stuck or is_negligible) and self.is_within_rounding(finding, at.fun)
        is_plain = is_negligible and not is_noisy
        if not (is_plain or is_hidden):
            return None
        if not (finding.curvatures.any() or landscape.gain(at.fun) or self._is_cornered(at)):
            return Ending(Status.CONSTANT)
        if finding.is_doubtful or not is_negligible:
            rough = yield from self.measure_roughness(at, finding)
            # A kink passes for a steep curvature. A level floor, or one variable, hides nothing.
            if rough.is_kink and self._size > 1 and (finding.fall or rough.is_jump):
                return Ending(Status.KINK).adding(Remark.GRADIENT, grad_norm=at.grad_norm)
            if landscape.differences and rough.noise > self.energy / 1e3:  # it spoilt the probes
                return None
            if is_noisy and rough.misfit < landscape.noise(at.fun) / 100:  # it was not so after all
                landscape.allow_for(2 * rough.misfit, at.fun)
                return None
        if is_plain and self.is_relative:
            return Ending(Status.MINIMUM, {"fall": finding.fall})
        return self._precision(at, finding)

    def is_below_gtol(self, at: Solver) -> bool:
        return self.gtol is not None and at.grad_norm <= self.gtol

    def meets_gtol(self, at: Solver) -> Asking[Ending | None]:
        """For a gradient that is below it. Differences must be central, and so with their error."""
        if differences := self._landscape.differences:
            if not differences.is_central:
                differences.is_central = True
                if np.isfinite(jac := (yield from self._landscape.gradient(at.x, at.fun))).all():
                    at.take_gradient(jac)
            free = np.abs(self.free_gradient(at))
            # An error matters to a held variable only if it could free it.
            error = np.maximum(differences.error - (np.abs(at.jac) - free), 0)
            if not differences.saw_change or (free + error).max() > self.gtol:
                return None
        return Ending(Status.GTOL, {"grad_norm": at.grad_norm, "gtol": self.gtol})

    def wrong_gradient(self, at: Solver, step: Vector, fall: float = 0.0) -> Asking[Ending | None]:
        """The ending for a gradient that is seen, along `step`, not to be the function's.

        The step is lengthened until the `fall` that the model gives it stands clear of rounding.
        """
        if self._landscape.differences or not (step.any() and np.isfinite(step).all()):
            return None
        site = self._landscape.site(at.x, at.fun, at.jac)
        wanted = site.noise / math.sqrt(site.eps)
        length = min(math.sqrt(wanted / fall), 1e12) if 0 < fall < wanted else 1.0
        slopes = yield from mismatch(site, step * length)
        return slopes and Ending(Status.WRONG_GRADIENT, {"claimed": slopes[0], "seen": slopes[1]})

    def measure_roughness(self, at: Solver, finding: Finding) -> Asking[Roughness]:
        """Any noise that this finds is more than was assumed, and is allowed for from now on."""
        site = self._landscape.site(at.x, at.fun, None)
        rough = yield from roughness(site, finding.spans * mixture(at.x.size))
        # No noise is larger than a whole fall that it has let the run make.
        if rough.noise > abs(at.fun) + self._landscape.gain(at.fun) > 2 * abs(at.fun):
            return Roughness(is_kink=True, is_jump=True)
        if rough.noise:
            self._landscape.allow_for(2 * rough.noise, at.fun)
        # Within a thousand roundings of a zero at the origin, cancellation looks like a kink.
        is_resolved = self.energy > (1e3 * site.eps) ** 2 * self._landscape.gain(at.fun)
        return rough._replace(is_kink=rough.is_kink and (is_resolved or abs(at.fun) > self.energy))

    def free_gradient(self, at: Solver) -> Vector:
        return self._landscape.projected(at.x, at.jac)

    def _precision(self, at: Solver, finding: Finding) -> Ending:
        """The ending for a point at which rounding hides the little that is left."""
        landscape = self._landscape
        is_noisy = landscape.rounding(at.fun) > 100 * landscape.eps * abs(at.fun)
        unmet = Remark.GTOL_UNMET_BY_DIFFERENCES if landscape.differences else Remark.GTOL_UNMET
        return Ending(
            Status.NOISE_HIDES if is_noisy else Status.ROUNDING_HIDES,
            {"fall": finding.fall, "grad_norm": at.grad_norm, "gtol": self.gtol},
            () if self.gtol is None else (unmet,),
        )

    def _measure(self, site: Site, widths: Vector | float | None, steps: int) -> Asking[Finding]:
        differences, size = self._landscape.differences, self._size
        if size <= FEW or size <= min(_MOST_SURVEYED, steps * (1 if differences else 0.6)):
            with np.errstate(all="ignore"):
                guessed = np.zeros(size) + (0 if widths is None else np.power(widths, -2.0))
            return (yield from survey(site, np.where(guessed < math.inf, guessed, 0), differences))
        if differences:
            return (yield from survey_axes(site, differences))
        guess = first_steps(site, 0) / math.sqrt(site.energy or 1) if widths is None else widths
        finding = yield from screen(site, guess, 100 * self.tolerance(site.value))
        return finding._replace(fall=finding.fall / 100)  # its bounds are loose

    def _is_cornered(self, at: Solver) -> bool:
        """Whether bounds hold every variable."""
        box = self._landscape.box
        return box is not None and bool(((at.jac != 0) | (box.lower == box.upper)).all())

    def _site(self, at: Solver, promise: float) -> Site:
        landscape = self._landscape
        if landscape.differences:
            return landscape.site(at.x, at.fun, None)
        # Gradients show a curvature at a much smaller step than values do.
        clear = 1e4 if landscape.eps == SINGLE else 1e6
        energy = max(clear * self.tolerance(at.fun), landscape.eps**0.6 * promise)
        return landscape.site(at.x, at.fun, at.jac)._replace(energy=energy)
