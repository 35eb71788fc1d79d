"""L-BFGS-B and BFGS as a solver: when to search, when to probe, and what to make of a probe."""

import math
from typing import Any, ClassVar

import numpy as np

from thalweg.asking import Asking, Trial
from thalweg.kernels.memory import Vector
from thalweg.probes.roughness import beyond
from thalweg.probes.survey import Finding
from thalweg.quasi_newton.dense import Dense
from thalweg.quasi_newton.limited import DenseInverseHessian, LimitedMemory
from thalweg.quasi_newton.line_search import PATIENT_TRIALS
from thalweg.quasi_newton.space import Failure, Space
from thalweg.schedules import Hyper
from thalweg.snapshot import Keys, Snapshot, on_host
from thalweg.solver.base import Solver
from thalweg.solver.endings import Ending, Reason, Remark, Status
from thalweg.solver.landscape import Landscape, is_usable
from thalweg.solver.recovery import Recovery
from thalweg.solver.scaling import Scaling
from thalweg.solver.stationarity import FEW, Stationarity

_HARD_SEARCHES = 5
"""Searches that only just succeed, after which the run counts as stuck."""
_RIPPLES = 1
"""Small steps that the slopes do not explain, after which a minimum may be a ripple's."""
_LONG_RUN = 256
"""Steps after which the scales are measured even if a sample of them looks right."""
_UNDERFLOW = 1e-150
"""A gradient whose square is about to be lost."""


class QuasiNewton(Solver):
    """The method's own model says when a minimum may be near, and probes then decide. Whatever
    they find, and whenever the run is stuck, their curvatures replace the model's."""

    _keys: ClassVar[Keys] = {
        "fun": "fun",
        "lr": "lr",
        "steps": "steps",
        "expected": "expected",
        "has_scales": "has_scales",
        "unexplained": "_unexplained",
        "hard_searches": "_hard_searches",
        "best_fun": "_best_fun",
        "best_grad_norm": "_best_grad_norm",
        "idle": "_idle",
        "probe_below": "_probe_below",
        "trusted_until": "_trusted_until",
        "next_review": "_next_review",
        "surveys": "_surveys",
        "stride": "_stride",
        "oddities": "_oddities",
    }
    _parts: ClassVar[Keys] = {
        "recovery": "recovery",
        "test": "_test",
        "landscape": "landscape",
        "space": "space",
    }
    _signed = "fun expected best_fun probe_below trusted_until"
    has_rate = False

    expected: float
    """The fall that recent steps suggest is left."""
    _unexplained: float
    """How far the last step changed the value by other than the slopes said, if that was much."""
    _probe_below: float
    """The expected fall at which probes are worth making again."""
    _stride: float
    """How long the last step was, for a run on differences."""
    _best_fun: float
    _surveys: int
    _oddities: int
    """The steps that count toward `_RIPPLES`."""

    def __init__(
        self,
        space: Space,
        fun: float,
        landscape: Landscape,
        test: Stationarity,
        gives_operator: bool,
    ) -> None:
        self._gives_operator = gives_operator
        self.space, self.landscape, self._test = space, landscape, test
        self.recovery, self._scaling = Recovery(landscape, test), Scaling(space, landscape)
        self._measured: Vector | None = None
        """The inverse Hessian, if a survey has measured it at this point."""
        self._lower: Vector | None = None
        """A probed point to go to next, in place of a search."""
        self._is_exact = space.is_dense and landscape.size <= FEW
        """Whether a survey replaces the whole model, after which a step or two end the run."""
        self.steps, self._next_review, self.has_scales = 0, 4, space.has_curvature
        self._forget_all_but_curvature(fun)
        if not self.has_scales:
            space.restart(self._scaling.unit_scale())

    @property
    def x(self) -> Vector:  # type: ignore[override]
        return self.space.x

    @property
    def jac(self) -> Vector:  # type: ignore[override]
        return self.space.g

    @property
    def position(self) -> Any:
        return self.space.position

    def verdict(self) -> Asking[Ending | None]:
        test, differences = self._test, self.landscape.differences
        if test.is_below_gtol(self) and (ending := (yield from test.meets_gtol(self))):
            if self._unexplained:
                wrong = yield from test.wrong_gradient(self, -self.space.d, self.expected)
                return wrong or ending
            return ending
        if 0 < self.grad_norm < _UNDERFLOW:
            ending = yield from test.judge(self, (yield from self.examine(self.expected)))
            return ending or self.recovery.stalled(self, Status.UNDERFLOW)
        if not (test.is_relative or differences) or not test.has_slowed(self):
            return None
        promise = self._promise()
        if not differences and test.is_far(self.fun, promise):
            return None
        tolerance = self._tolerance(promise)
        if not promise and self.grad_norm and self._is_exact:
            self.recovery.lose_the_valley(self, tolerance)
        if differences and not differences.is_central:
            if promise > max(30 * self._scaling.forward_error(self._is_exact), tolerance):
                return None
            differences.is_central = True
        elif not (test.is_relative and promise <= min(tolerance, self._probe_below)):
            return None
        elif self.steps <= self._trusted_until:
            ending = yield from test.judge(self, Finding(promise, np.ones(()), np.zeros(())))
            return ending and (yield from self._confirmed(ending))
        return (yield from self._probe(promise))

    def step(self) -> Asking[Ending | None]:
        space, recovery, before = self.space, self.recovery, self.fun
        if not self.has_scales:
            yield from self._find_scales()
        elif self.steps >= self._next_review and not space.is_dense:
            yield from self._review_scales()
        patience = 3 if self._is_exact and self._test.is_relative else 20
        patience <<= min(recovery.retries, 9)
        is_stuck = self._idle >= patience or self._hard_searches >= _HARD_SEARCHES
        failure, stride = None, 0.0
        while True:
            if is_stuck and (ending := (yield from self._recover(failure))):
                return ending
            if self._lower is not None and (yield from self._jump()):
                return None
            if self.landscape.differences and space.is_dense:
                stride = self._scaling.limit_first_trial(self.fun, self._stride)
            noise = recovery.noise(before)
            report = yield from space.step(noise)
            if not isinstance(report, Failure):
                break
            failure, is_stuck = report, True
        self.lr, trials, unexplained, self.fun, self.grad_norm = report
        self._stride = stride * self.lr * self.lr
        self._took_step(before - self.fun, unexplained, noise, trials)
        return None

    def examine(self, promise: float) -> Asking[Finding]:
        """Probe around the point, where the method expects a fall of `promise`."""
        widths = self.space.widths if self.steps or self.has_scales else None
        promise = min(abs(self.fun) + self.landscape.gain(self.fun), promise)
        finding = yield from self._test.examine(self, widths, promise, self.steps)
        inverse = finding.inverse
        is_whole = finding.is_convex and inverse is not None and inverse.diagonal().all()
        self._measured = inverse if is_whole else None
        if finding.is_convex:
            self.recovery.lost_above = math.inf
        return finding._replace(is_doubtful=True) if self.recovery.has_met_a_kink else finding

    def advised(self, ending: Ending) -> Ending:
        endless = self.recovery.endless(self)
        return ending.adding(Remark.ENDLESS if endless else Remark.ALLOW_MORE, **endless or {})

    def extras(self) -> dict[str, Any]:
        inverse = self._best_inverse()
        is_wrapped = self._gives_operator and isinstance(inverse, np.ndarray)
        return {"hess_inv": DenseInverseHessian(inverse) if is_wrapped else inverse}

    def snapshot(self) -> Snapshot:
        return super().snapshot() | {"x": self.space.position, "jac": self.space.gradient}

    def model(self) -> Snapshot:
        """A copy of all but the point."""
        return on_host(super().snapshot(), np.copy)  # type: ignore[no-any-return]

    def relocate(self, x: Any, value: float, jac: Any) -> None:
        """Go on from a new evaluation, which may be at another point or of another batch."""
        self.space.relocate(x, value, jac)
        self.grad_norm = self.space.grad_norm
        if value != self.fun:
            self._forget_all_but_curvature(value)

    def revise(self, fun: float, jac: Vector) -> None:
        self.space.relocate(self.position, fun, jac)
        self._forget_all_but_curvature(fun)

    def take_gradient(self, jac: Vector) -> None:
        self.space.take_gradient(jac)
        self.grad_norm = self._best_grad_norm = self.space.grad_norm

    def assume_curvatures(self, curvatures: Vector) -> None:
        """Of each variable, as an earlier stage has measured them."""
        self._scaling.rescale(curvatures)
        self.has_scales = True

    def replace_rate(self, rate: Hyper) -> None:
        raise ValueError("a quasi-Newton method has no rate to set: a line search sizes its steps")

    def _took_step(self, fall: float, unexplained: float, noise: float, trials: int) -> None:
        self.steps, self._measured = self.steps + 1, None
        gain = fall - unexplained  # by the slopes, which resolve more than the values
        self.expected = gain if self.expected == math.inf else max(gain, self.expected / 4)
        self.recovery.first_fall = self.recovery.first_fall or abs(gain) / max(self.lr, 1)
        # Over a short step, a gradient that is right accounts for the change of the value.
        self._unexplained = abs(unexplained) * (abs(unexplained) > 10 * noise + abs(fall) / 4)
        if differences := self.landscape.differences:
            self._oddities += 1e5 * noise < self._unexplained < 1e-3 * self.landscape.gain(self.fun)
        if trials >= PATIENT_TRIALS and (self._unexplained or self.lr < 1):
            self._hard_searches += 3 if differences else 1
        elif differences and self._unexplained and trials >= 3:
            self._hard_searches += 1
        # Errors alone let differences set records, which matter only to a gtol.
        if self.grad_norm < self._best_grad_norm and not (differences and self._test.is_relative):
            self._best_grad_norm, self._idle = self.grad_norm, 0
        elif self.fun < self._best_fun - noise:
            self._best_fun, self._idle = self.fun, 0
        else:
            self._idle += 1

    def _best_inverse(self) -> Any:
        return self.space.inverse_hessian() if self._measured is None else self._measured

    def _promise(self) -> float:
        """The fall that the method itself still expects."""
        if self.grad_norm == 0:
            return 0.0
        if self._is_exact and self.steps:
            assert isinstance(self.space, Dense)
            promise = self.space.promise()
            return max(promise, 0) if promise < math.inf else math.inf
        return self.expected

    def _tolerance(self, promise: float) -> float:
        """As the test has it, with the model's guess at what the rounding of x costs."""
        test, gained = self._test, self.landscape.gain(self.fun)
        if promise > 1e-8 * gained or (not self._is_exact and self.steps % 4):
            return test.tolerance(self.fun)
        return test.tolerance(self.fun, test.extent(self.x, self.space.widths))

    def _probe(self, promise: float) -> Asking[Ending | None]:
        """End here, or go on with what the probes have measured."""
        test = self._test
        finding = yield from self.examine(promise)
        is_final = test.is_relative and not self._reaches_a_bound(finding)
        if is_final and (ending := (yield from test.judge(self, finding))):
            return (yield from self._confirmed(ending))
        self._surveys += 1
        if finding.is_doubtful and self.landscape.differences:
            self._hard_searches = _HARD_SEARCHES
        is_renewed = self.space.is_dense and finding.inverse is not None and self._surveys < 8
        self._probe_below = math.inf if is_renewed else promise / 10
        self._adopt(finding, is_stuck=False)
        return None

    def _recover(self, failure: Failure | None) -> Asking[Ending | None]:
        self._idle = self._hard_searches = 0
        outcome = yield from self.recovery.attempt(self, failure)
        if not isinstance(outcome, Finding):
            return outcome and (yield from self._confirmed(outcome))
        self._adopt(outcome, is_stuck=True)
        return None

    def _confirmed(self, ending: Ending) -> Asking[Ending | None]:
        """What probes nearby cannot show: a valley without end, or a hollow among ripples."""
        if ending.reason not in (Reason.CONVERGED, Reason.PRECISION):
            return ending
        if endless := (yield from self.recovery.runs_off(self)):
            return endless
        if self.fun > self.recovery.lost_above or self.recovery.has_crept_off(self, self._measured):
            return self.recovery.stalled(self, Status.NARROW)
        if self._is_exact and self.landscape.differences and self._oddities >= _RIPPLES:
            site = self.landscape.site(self.x, self.fun, None)
            gained = self.landscape.gain(self.fun)
            self._lower, has_jumps = yield from beyond(site, self._best_inverse(), gained)
            if has_jumps:
                return self.recovery.stalled(self, Status.KINK)
            if self._lower is not None:
                self._trusted_until = -1
                return None
        return ending

    def _find_scales(self) -> Asking[None]:
        """Before the first step. With a gradient, the user's units serve unless they look wrong."""
        if differences := self.landscape.differences:
            self._scaling.rescale(differences.curvatures)
        elif self._scaling.has_odd_units(self.fun):
            finding = yield from self.examine(math.inf)
            if finding.is_convex:
                self._adopt(finding, is_stuck=True)
            else:
                self._scaling.rescale(finding.curvatures)
        self.has_scales = True

    def _review_scales(self) -> Asking[None]:
        """Ever more seldom, so that a long run is little disturbed."""
        assert isinstance(self.space, LimitedMemory)
        self._next_review = 2 * self.steps
        if self.steps >= _LONG_RUN or self.space.doubts_widths():
            curvatures = (yield from self.examine(self.expected)).curvatures
            if not self._scaling.rescale_if_unlike(curvatures):
                self._next_review *= 2

    def _adopt(self, finding: Finding, is_stuck: bool) -> None:
        """Go on with the curvatures that were measured."""
        self.has_scales, self._trusted_until = True, -1
        self._lower = finding.lower if finding.step is None else None
        self._scaling.adopt(finding, is_stuck)
        if finding.inverse is not None:
            self.expected = finding.fall
            if finding.is_convex and not finding.is_doubtful:
                self._stride = math.inf
            is_near = finding.is_convex and finding.fall <= self._test.energy / 10
            if is_near and self.space.is_dense and not (is_stuck or finding.is_doubtful):
                self._trusted_until = self.steps + 3  # they stay well inside what was probed

    def _reaches_a_bound(self, finding: Finding) -> bool:
        """An answer on a bound should be exactly there, however little that gains."""
        if (box := self.landscape.box) is None or finding.step is None or self.recovery.retries:
            return False
        lands = (finding.step == box.lower - self.x) | (finding.step == box.upper - self.x)
        return bool((lands & (finding.step != 0)).any())

    def _jump(self) -> Asking[bool]:
        """To a lower point that a probe found, as beside a saddle, where no search can begin."""
        point, self._lower = self._lower, None
        assert point is not None
        value, g = sample = yield from self.landscape.evaluate(Trial(point, point.copy(), self.fun))
        if not (is_usable(sample) and value < self.fun):
            return False
        self.space.jump(point, value, g)
        self.fun, self.grad_norm, self.lr = value, self.space.grad_norm, 1.0
        self.steps, self._measured = self.steps + 1, None
        return True

    def _forget_all_but_curvature(self, fun: float) -> None:
        self.fun, self.grad_norm, self._measured = fun, self.space.grad_norm, None
        self._unexplained, self._hard_searches = 0.0, 0
        self._best_fun, self._best_grad_norm, self._idle = fun, self.grad_norm, 0
        self.expected = self._probe_below = self._stride = math.inf
        self._trusted_until, self._surveys, self._oddities = -1, 0, 0
        self.recovery.forget()
        self.landscape.start_from(fun)
        self._test.restart(0.0 if self.landscape.size <= FEW else 1e-20)
