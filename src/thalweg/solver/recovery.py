"""What a quasi-Newton run does when it is stuck, and how it names the cause if it must give up."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from thalweg.asking import Asking, Request
from thalweg.kernels.memory import Vector
from thalweg.probes.roughness import Roughness
from thalweg.probes.survey import Finding
from thalweg.quasi_newton.line_search import ROUNDINGS, surplus
from thalweg.quasi_newton.space import Failure
from thalweg.snapshot import Keys, Resumable
from thalweg.solver.endings import Ending, Remark, Status
from thalweg.solver.landscape import Landscape
from thalweg.solver.stationarity import Stationarity

if TYPE_CHECKING:
    from thalweg.solver.quasi_newton import QuasiNewton

_CREEPING = 15
"""Steps, after a fit that would have ended in far fewer near a minimum."""
_RETRIES = 4


class Recovery(Resumable):
    """The troubles of one quasi-Newton stage so far. `first_fall` is that of its first step."""

    _keys: ClassVar[Keys] = {
        "first_fall": "first_fall",
        "retries": "retries",
        "troubles": "troubles",
        "noise": "_noise",
        "stuck_fun": "_stuck_fun",
        "stuck_grad_norm": "_stuck_grad_norm",
        "kink_fun": "_kink_fun",
        "lost_above": "lost_above",
        "size_of_fit": "size_of_fit",
        "value_of_fit": "value_of_fit",
    }
    _signed = "stuck_fun kink_fun lost_above"
    size_of_fit = value_of_fit = math.inf
    """The largest variable and the value that Levenberg–Marquardt left for this stage."""

    def __init__(self, landscape: Landscape, test: Stationarity) -> None:
        self._landscape, self._test, self.first_fall = landscape, test, 0.0
        # A sum over n terms that is not taken in pairs, as by some BLAS, is off by about √n.
        self._roundings = max(ROUNDINGS, math.sqrt(landscape.size))
        self.forget()

    def forget(self) -> None:
        self.troubles = 0
        """How often the run has been stuck."""
        self.retries = 0
        """How often since it last got much further."""
        self._noise = 0.0
        """In the values, beyond their rounding, as failed searches have shown it."""
        self._stuck_fun = self._stuck_grad_norm = math.inf
        self._kink_fun = math.inf
        """The value at the last kink, or infinity if there was none."""
        self.lost_above = math.inf
        """Above this value, a direction that probes find level is a valley that they cannot see."""

    def restore(self, saved: Mapping[str, Any]) -> None:
        super().restore({"size_of_fit": math.inf, "value_of_fit": math.inf, **saved})

    @property
    def has_met_a_kink(self) -> bool:
        return self._kink_fun < math.inf

    def noise(self, value: float) -> float:
        """What a line search should allow the values."""
        landscape = self._landscape
        of_x = landscape.differences.noise if landscape.differences else 0.0
        return self._roundings * landscape.rounding(value) + of_x + self._noise

    def attempt(self, at: QuasiNewton, failure: Failure | None) -> Asking[Ending | Finding | None]:
        """After a failed search or many idle steps: an ending, or curvatures to go on with; or
        None, to search again with more allowance for noise."""
        test, landscape, noise = self._test, self._landscape, self.noise(at.fun)
        seen = self._noise_seen(at.fun, failure)
        if noise < seen <= 1e3 * landscape.eps * abs(at.fun):
            self._noise = 4 * seen
            return None
        if at.fun < self._stuck_fun - 1e3 * noise or at.grad_norm < self._stuck_grad_norm / 100:
            self.retries = 0
        self._stuck_fun, self._stuck_grad_norm = at.fun, at.grad_norm
        self.retries, self.troubles = self.retries + 1, self.troubles + 1
        if ending := (yield from self.runs_off(at)):
            return ending
        if landscape.differences:
            landscape.differences.is_central = True
        tried = at.space.d.copy() if failure else -at.space.d
        promise = -failure.slope / 2 if failure and failure.slope < 0 else at.expected

        finding = yield from at.examine(promise)
        # A gtol is sought while the gradient, which resolves more than the values, leads on.
        of_x = not (test.is_relative or failure or self.retries > 3)
        is_stuck = self.retries > 1 and test.is_within_rounding(finding, at.fun, of_x)
        may_end = test.is_relative or is_stuck
        if may_end and (ending := (yield from test.judge(at, finding, is_stuck))):
            return ending
        if failure and self.troubles == 1:
            return finding
        if ending := (yield from test.wrong_gradient(at, tried, promise)):
            return ending
        rough = yield from test.measure_roughness(at, finding)
        if rough.noise:
            finding = yield from at.examine(promise)
        elif not rough.is_kink and landscape.differences and self.retries > 1:
            landscape.differences.narrowing *= 10
        if not rough.is_kink and seen > noise:
            self._noise = 4 * seen
        if ending := self._give_up(at, rough, failure):
            return ending
        has_missed = finding.lower is not None and failure and self.retries > 2
        return finding._replace(step=None) if has_missed else finding

    def lose_the_valley(self, at: QuasiNewton, tolerance: float) -> None:
        """Rounding has ruined the model. After a long, steady fall, that is no sign of an end."""
        if at.steps > 10 * self._landscape.size and 1e6 * tolerance < at.expected < math.inf:
            self.lost_above = at.fun - 100 * at.expected

    def has_crept_off(self, at: QuasiNewton, inverse: Vector | None) -> bool:
        """Whether the fit led far out, and many steps then led much further for little gain, along
        a valley that is all but level. The model is tending to a limit, as a circle does to a
        line, until it cancels to noise."""
        if at.steps < _CREEPING or not at.fun > 0.9 * self.value_of_fit:
            return False
        start, size = np.abs(self._landscape.start_sample).max(), np.abs(at.x).max()
        if not (10 * start < self.size_of_fit < size / 10 and size > 1e3 * start):
            return False
        if inverse is None:
            return True
        widths = np.sqrt(inverse.diagonal())
        return bool(np.linalg.eigvalsh(inverse / widths / widths[:, None])[0] < 1e-3)

    def runs_off(self, at: QuasiNewton) -> Asking[Ending | None]:
        """Far enough out, a valley that falls for ever is narrower than the rounding of x, and no
        probe nearby can follow it. It then leads straight away from the origin."""
        landscape, ending = self._landscape, Ending(Status.ENDLESS, _whereabouts(at))
        box, gained = landscape.box, landscape.gain(at.fun)
        if -at.fun > float(np.finfo(at.x.dtype).max) / 1e6:
            return ending
        if not gained > 1e8 * self.first_fall > 0:
            return None
        # Further still, the rounding of x blurs the value by far more than its own.
        blur = max(self._test.tolerance(at.fun), landscape.rounding(at.fun))
        is_far = ending.figures["size"] > 1e6 * np.abs(landscape.start_sample).max()
        if is_far and gained > 1e12 * self.first_fall and blur > landscape.eps**0.65 * -at.fun > 0:
            return ending
        with np.errstate(over="ignore"):
            further = at.x * at.x.dtype.type(1.01)
        if not np.isfinite(further).all():
            return None
        ((value, _),) = yield Request([box.clip(further) if box else further], 1)
        return ending if value < at.fun - 1e-4 * gained else None

    def endless(self, at: QuasiNewton) -> dict[str, float] | None:
        """The figures of a run that has left all ordinary numbers behind."""
        figures, first_fall = _whereabouts(at), self.first_fall or math.inf
        is_far = figures["size"] / 1e30 > max(np.abs(self._landscape.start_sample).max(), 1)
        has_run_off = is_far and at.expected > first_fall / 1e6
        return figures if has_run_off or -at.fun > 1e30 * first_fall else None

    def stalled(self, at: QuasiNewton, cause: Status, **figures: float) -> Ending:
        endless = self.endless(at)
        ending = Ending(Status.ENDLESS, endless) if endless else Ending(cause, figures)
        return ending.adding(Remark.GRADIENT, grad_norm=at.grad_norm)

    def _give_up(self, at: QuasiNewton, rough: Roughness, failure: Failure | None) -> Ending | None:
        """Name the cause, if more tries are not worth making."""
        landscape, trials = self._landscape, failure.trials if failure else []
        if self.retries > 1 and trials and not any(math.isfinite(t.value) for t in trials):
            endless = self.endless(at)
            return Ending(
                Status.ENDLESS_OVERFLOW if endless else Status.UNDEFINED_DOWNHILL, endless or {}
            )
        is_spent = self.retries > _RETRIES + 2 * (rough.noise > 0)
        if rough.is_kink:
            gained, self._kink_fun = self._kink_fun - at.fun, at.fun
            is_spent = is_spent or gained <= 1e-6 * landscape.gain(at.fun)
            is_spent = is_spent or (rough.is_jump and landscape.differences is not None)
        if not is_spent:
            return None
        if self.has_met_a_kink:
            return self.stalled(at, Status.KINK)
        if (noise := landscape.rounding(at.fun)) > 1e3 * landscape.eps * abs(at.fun):
            return self.stalled(at, Status.NOISY, noise=noise)
        return self.stalled(at, Status.PLATEAU)

    def _noise_seen(self, value: float, failure: Failure | None) -> float:
        """The most that the slopes leave unexplained, short of the line's minimum."""
        if failure is None or self._landscape.differences:
            return 0.0
        slope, trials = failure
        misses = (abs(surplus(value, slope, t)) for t in trials if slope * 2 < t.slope < -slope)
        return max((miss for miss in misses if miss < math.inf), default=0.0)


def _whereabouts(at: QuasiNewton) -> dict[str, float]:
    return {"fun": at.fun, "size": float(np.abs(at.x).max())}
