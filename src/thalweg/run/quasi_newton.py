"""L-BFGS-B and BFGS as methods of `minimize`: when to probe, what to try next, and when to end."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from thalweg.kernels.memory import Vector
from thalweg.probes.survey import Finding
from thalweg.quasi_newton import BFGS, LBFGS, scales
from thalweg.quasi_newton.dense import Dense
from thalweg.quasi_newton.limited import DenseInverseHessian, LimitedMemory
from thalweg.quasi_newton.line_search import PATIENT_TRIALS, ROUNDINGS, surplus
from thalweg.quasi_newton.promise import Promise
from thalweg.quasi_newton.space import Failure, Space
from thalweg.run.hints import Hints
from thalweg.run.migration import migrate_search
from thalweg.run.objective import Objective, is_usable
from thalweg.run.result import Ending, Reason
from thalweg.run.stationarity import FEW, Stationarity
from thalweg.run.stepper import Point, Stepper
from thalweg.schedules import Hyper
from thalweg.snapshot import Later, Snapshot, resolved

_UNLIKE = 1e3
"""A ratio between components of the first gradient that casts doubt on the variables' units."""
_HARD_SEARCHES = 5
"""Searches that only just succeed, after which the run counts as stuck."""
_RETRIES = 4
_LONG_RUN = 256
"""Steps after which the scales are measured even if a sample of them looks right."""
_UNDERFLOW = 1e-150
"""A gradient whose square is about to be lost."""
_FLAT = (
    "The slope is too slight to compute with. The objective may level off without a minimum; if "
    "not, scale it up or start elsewhere."
)
_KINK = (
    "The objective has a kink or a jump here, so its gradient cannot show a minimum. Smooth it, or "
    "use Adam with a decaying rate."
)


class QuasiNewton(Stepper):
    """The method's own model says when a minimum may be near, and probes then decide. Whatever
    they find, and whenever the run is stuck, their curvatures replace the model's."""

    _kept = (
        "fun lr _noise _is_unexplained _hard_searches _best_fun _best_grad_norm _idle _steps "
        "_expected _probe_below _trusted_until _retries _troubles _stuck_fun _stuck_grad_norm "
        "_kink_fun _first_fall _has_scales _next_review _surveys"
    )
    _parts = "_test", "_objective"
    has_rate = False

    _noise: float
    """In the values, beyond their rounding, as failed searches have shown it."""
    _is_unexplained: bool
    """Whether the last step changed the value by other than the slopes said."""
    _expected: float
    """The fall that recent steps suggest is left."""
    _probe_below: float
    """The expected fall at which probes are worth making again."""
    _best_fun: float
    _stuck_fun: float
    _stuck_grad_norm: float
    _kink_fun: float
    """The value at the last kink, or infinity if there was none."""
    _troubles: int
    """How often the run has been stuck."""
    _surveys: int

    def __init__(
        self,
        method: LBFGS | BFGS,
        start: Point,
        objective: Objective,
        test: Stationarity,
        hints: Hints,
    ) -> None:
        self._objective, self._test, self._size = objective, test, start.x.size
        self._promised: Promise | None = None
        self._measured: Vector | None = None
        """The inverse Hessian, if a survey has measured it at this point."""
        self._lower: Vector | None = None
        """A probed point to go to next, in place of a search."""
        # A sum over n terms that is not taken in pairs, as by some BLAS, is off by about √n.
        self._roundings = max(ROUNDINGS, math.sqrt(self._size))
        self._gives_operator = isinstance(method, LBFGS)
        method = method.sized(self._size, objective.box is not None)
        parts = *start, objective.box, objective.evaluate_trial
        self._space: Space
        if hints.space and (elsewhere := hints.space(method, start, objective)):
            self._space = elsewhere
        elif isinstance(method, LBFGS):
            self._space = LimitedMemory(*parts, method, hints.enlist)
        else:
            self._space = Dense(*parts, method, hints.enlist)
        self._is_dense = isinstance(method, BFGS)
        self._is_exact = self._is_dense and self._size <= FEW
        """Whether a survey replaces the whole model, after which a step or two end the run."""
        objective.tolerate(True)
        self._steps, self._next_review, self._first_fall = 0, 4, 0.0
        self._forget_all_but_curvature(start.fun)
        self._has_scales = False
        self._space.restart(self._unit_scale())
        if self._is_dense and hints.inverse_hessian is not None:
            self._space.assume(hints.inverse_hessian)
            self._has_scales = True

    @property
    def x(self) -> Vector:  # type: ignore[override]
        return self._space.x  # type: ignore[no-any-return]

    @property
    def jac(self) -> Vector:  # type: ignore[override]
        return self._space.g  # type: ignore[no-any-return]

    @property
    def position(self) -> Any:
        return self._space.position

    def snapshot(self) -> Snapshot:
        saved, position = super().snapshot(), self._space.position
        self._promised = promised = Promise(self._space)

        def x() -> Vector:
            self._require_at(position)
            return self.x

        saved["x"] = Later(x)
        saved["jac"] = Later(lambda: promised.get()["jac"])
        saved["space"] = Later(lambda: promised.get()["space"])
        return saved

    def model(self) -> Snapshot:
        """A copy of all but the point."""
        return resolved(super().snapshot() | {"space": self._space.snapshot()}, np.copy)  # type: ignore[no-any-return]

    def restore(self, saved: Mapping[str, Any]) -> None:
        if "expected" in saved:
            super().restore(saved)
            self._space.restore(saved["space"])
        else:
            migrate_search(self, self._objective, self._space, saved)
            self._has_scales = True

    def relocate(self, x: Any, value: float, jac: Any) -> None:
        """Go on from a new evaluation, which may be at another point or of another batch."""
        self._space.relocate(x, value, jac)
        self.grad_norm = self._space.grad_norm
        if value != self.fun:
            self._forget_all_but_curvature(value)

    def revise(self, fun: float, jac: Vector) -> None:
        self._keep_promise()
        self._space.relocate(self.position, fun, jac)
        self._forget_all_but_curvature(fun)

    def take_gradient(self, jac: Vector) -> None:
        self._keep_promise()
        self._space.take_gradient(jac)
        self.grad_norm = self._best_grad_norm = self._space.grad_norm

    def replace_rate(self, rate: Hyper) -> None:
        raise ValueError("a quasi-Newton method has no rate to set: a line search sizes its steps")

    def verdict(self) -> Ending | None:
        test, objective = self._test, self._objective
        if ending := test.meets_gtol(self):
            if self._is_unexplained:
                return test.wrong_gradient(self, -self._space.d, self._expected) or ending
            return ending
        if 0 < self.grad_norm < _UNDERFLOW:
            return test.judge(self, self._examine(self._expected)) or self._stalled(_FLAT)
        if not (test.is_relative or objective.differences) or not test.has_slowed(self):
            return None
        promise = self._promise()
        differences = objective.differences
        if differences and not differences.is_central:
            if promise > max(30 * self._forward_error(), self._tolerance(promise)):
                return None
            differences.is_central = True
        elif not (test.is_relative and promise <= min(self._tolerance(promise), self._probe_below)):
            return None
        elif self._steps <= self._trusted_until:
            ending = test.judge(self, Finding(promise, np.ones(()), np.zeros(())))
            return ending and (self._runs_off() or ending)
        finding = self._examine(promise)
        if (
            test.is_relative
            and not self._reaches_a_bound(finding)
            and (ending := test.judge(self, finding))
        ):
            return self._runs_off() or self._at_a_kink(finding) or ending
        is_renewed, self._surveys = (
            self._is_dense and finding.inverse is not None,
            self._surveys + 1,
        )
        self._probe_below = math.inf if is_renewed and self._surveys < 8 else promise / 10
        self._adopt(finding, is_stuck=False)
        return None

    def step(self) -> Ending | None:
        objective, before, calls = self._objective, self.fun, self._objective.nfev
        if not self._has_scales:
            self._find_scales()
        elif self._steps >= self._next_review and not self._is_dense:
            self._review_scales()
        patience = (3 if self._is_exact and self._test.is_relative else 20) << self._retries
        is_stuck = self._idle >= patience or self._hard_searches >= _HARD_SEARCHES
        failure = None
        while True:
            if is_stuck and (ending := self._recover(failure)):
                return objective.raise_if_blocked(ending)
            if self._lower is not None and self._jump():
                return None
            if objective.differences and self._is_dense and self._steps:
                self._curb()
            noise = self._roundings * objective.rounding(before) + self._noise
            report = self._space.step(noise)
            if not isinstance(report, Failure):
                break
            failure, is_stuck = report, True
        self.lr, _, unexplained, _, self.fun, self.grad_norm = report
        self._took_step(before, unexplained, noise, objective.nfev - calls)
        return None

    def advice(self) -> str:
        return self._without_end() or "Allow it more."

    def extras(self) -> dict[str, Any]:
        inverse = self._space.inverse_hessian() if self._measured is None else self._measured
        is_wrapped = self._gives_operator and isinstance(inverse, np.ndarray)
        return {"hess_inv": DenseInverseHessian(inverse) if is_wrapped else inverse}

    def _took_step(self, before: float, unexplained: float, noise: float, calls: int) -> None:
        objective, fun = self._objective, self.fun
        self._steps, self._measured = self._steps + 1, None
        gain = before - fun - unexplained  # by the slopes, which resolve more than the values
        self._expected = gain if self._expected == math.inf else max(gain, self._expected / 4)
        self._first_fall = self._first_fall or abs(gain)
        # Over a short step, a gradient that is right accounts for the change of the value.
        self._is_unexplained = abs(unexplained) > 10 * noise + abs(before - fun) / 4
        if self._is_unexplained and calls >= PATIENT_TRIALS:
            self._hard_searches += 1
        if self.grad_norm < self._best_grad_norm:
            self._best_grad_norm, self._idle = self.grad_norm, 0
        elif fun < self._best_fun - noise:
            self._best_fun, self._idle = fun, 0
        else:
            self._idle += 1
        objective.moved()
        if objective.differences and self._is_exact and self._steps % 3 == 0:
            self._follow_curvatures()

    def _curb(self) -> None:
        """Differences across jumps can aim far away, where a simulator may never return. So the
        first trial stays where the objective may plausibly be; the search can still go further."""
        objective, space = self._objective, self._space
        assert objective.differences is not None
        credible, promise = abs(self.fun) + objective.gain(self.fun), space.promise()
        share = credible / promise if 0 < 100 * credible < promise < math.inf else 1.0
        if self._troubles:
            rise = float(np.einsum("i,i,i", objective.differences.curvatures, space.d, space.d))
            if 0 < credible < rise < math.inf:
                share = min(share, math.sqrt(credible / rise))
        if share < 1:
            space.aim_along(space.d * share)

    def _promise(self) -> float:
        """The fall that the method itself still expects."""
        if self.grad_norm == 0:
            return 0.0
        if self._is_exact and self._steps:
            promise = self._space.promise()
            return max(promise, 0) if promise < math.inf else math.inf
        return self._expected

    def _tolerance(self, promise: float) -> float:
        """As the test has it, with the model's guess at what the rounding of x costs."""
        test, gained = self._test, self._objective.gain(self.fun)
        if promise > 1e-8 * gained or (not self._is_exact and self._steps % 4):
            return test.tolerance(self.fun)
        return test.tolerance(self.fun, test.extent(self.x, self._space.widths))

    def _forward_error(self) -> float:
        """The fall that the bias of forward differences would promise at a minimum."""
        objective, differences = self._objective, self._objective.differences
        assert differences is not None
        site = objective.site(self.x, self.fun, None)
        if not (self._is_exact and self._space.has_curvature):
            return 1e3 * self._size * site.noise
        with np.errstate(all="ignore"):
            bias = differences.curvatures * self._space.widths * differences.forward_steps(site) / 2
            return float(bias @ bias) / 2

    def _follow_curvatures(self) -> None:
        """Size the steps of finite differences by the model, as it learns."""
        differences = self._objective.differences
        assert differences is not None
        if not self._space.has_curvature or differences.is_central:
            return
        inverse, widths = self._space.inverse_hessian(), self._space.widths
        with np.errstate(all="ignore"):
            try:
                found = np.linalg.inv(inverse / widths / widths[:, None]).diagonal() / widths**2
            except np.linalg.LinAlgError:
                return
        old = differences.curvatures
        if ((found > 0) & (found < math.inf)).all():
            differences.curvatures = np.clip(found, old / 1e3, np.where(old > 0, old * 1e3, found))

    def _find_scales(self) -> None:
        """Before the first step. With a gradient, the user's units serve unless they look wrong."""
        differences = self._objective.differences
        if differences:
            self._rescale(differences.curvatures)
        elif self._has_odd_units():
            finding = self._examine(math.inf)
            if finding.is_convex:
                self._adopt(finding, is_stuck=True)
            else:
                self._rescale(finding.curvatures)
        self._has_scales = True

    def _review_scales(self) -> None:
        """Ever more seldom, so that a long run is little disturbed."""
        self._next_review = 2 * self._steps
        is_due = self._steps >= _LONG_RUN or self._space.doubts_widths()
        if is_due and not self._rescale_if_unlike(self._examine(self._expected).curvatures):
            self._next_review *= 2

    def _rescale_if_unlike(self, curvatures: Vector) -> bool:
        with np.errstate(all="ignore"):
            change = np.atleast_1d(curvatures**-0.5 / self._space.widths)
            change[change == math.inf] = math.nan
            is_unlike = scales.are_unlike(change) or np.fmax.reduce(change) > 1e3 * np.fmin.reduce(
                change
            )
        if is_unlike:
            del change
            self._rescale(curvatures)
        return bool(is_unlike)

    def _has_odd_units(self) -> bool:
        """Among many variables, some are bound to have tiny slopes by chance."""
        x, g = self.x, np.abs(self._test.free_gradient(self)[:: self._size // scales.SAMPLE | 1])
        if not len(g := g[g > 0]):
            return False
        if self._size > FEW:
            low, high = np.sort(g)[[len(g) // 10, -1 - len(g) // 10]]
            return bool(high / _UNLIKE**2 > low)
        return bool(g.max() / _UNLIKE > g.min() or self._objective.eps * np.abs(x).max() > 1e-3)

    def _examine(self, promise: float) -> Finding:
        self._keep_promise()
        is_guess = self._steps > 0 or self._has_scales
        promise = min(abs(self.fun) + self._objective.gain(self.fun), promise)
        finding = self._test.examine(self, self._space.widths if is_guess else None, promise)
        is_whole = (
            finding.is_convex and finding.inverse is not None and finding.inverse.diagonal().all()
        )
        self._measured = finding.inverse if is_whole else None
        return finding

    def _adopt(self, finding: Finding, is_stuck: bool) -> None:
        """Go on with the curvatures that were measured."""
        self._has_scales, self._trusted_until = True, -1
        self._lower = finding.lower if finding.step is None else None
        if finding.inverse is None:
            (self._rescale if is_stuck else self._rescale_if_unlike)(finding.curvatures)
            return
        if self._is_dense:
            inverse = finding.inverse
            unknown = np.flatnonzero(inverse.diagonal() == 0)
            inverse[unknown, unknown] = np.nan_to_num(self._space.widths[unknown] ** 2)
            self._space.assume(inverse)
            if finding.is_convex and finding.fall <= self._test.energy / 10 and not is_stuck:
                self._trusted_until = self._steps + 2  # they stay well inside what was probed
        else:
            self._rescale(finding.curvatures)
        if finding.step is not None:
            self._space.aim_along(finding.step)
        self._expected = finding.fall

    def _rescale(self, curvatures: Vector) -> None:
        self._keep_promise()
        if not curvatures.ndim:
            self._space.restart(self._unit_scale(), np.ones_like(self.x))
            return
        with np.errstate(all="ignore"):
            widths = scales.filled((curvatures**-0.5).astype(self.x.dtype, copy=False))
        # Variables that pull the same way overshoot if each goes to its own minimum.
        self._space.restart(self._size**-0.5, widths)

    def _recover(self, failure: Failure | None) -> Ending | None:
        """After a failed search or many idle steps: change something, or end."""
        test, objective = self._test, self._objective
        self._keep_promise()
        self._idle = self._hard_searches = 0
        noise = self._roundings * objective.rounding(self.fun) + self._noise
        seen = self._noise_seen(failure) if failure else 0.0
        if noise < seen <= 1e3 * objective.eps * abs(self.fun):
            self._noise = 4 * seen
            return None
        if self.fun < self._stuck_fun - 1e3 * noise or self.grad_norm < self._stuck_grad_norm / 100:
            self._retries = 0
        self._stuck_fun, self._stuck_grad_norm = self.fun, self.grad_norm
        self._retries, self._troubles = self._retries + 1, self._troubles + 1
        if ending := self._runs_off():
            return ending
        if objective.differences:
            objective.differences.is_central = True
        tried = self._space.d.copy() if failure else -self._space.d
        promise = -failure.slope / 2 if failure and failure.slope < 0 else self._expected

        finding = self._examine(promise)
        if test.is_relative and (ending := test.judge(self, finding)):
            return self._at_a_kink(finding) or ending
        if self._retries > 1:
            of_x = not (test.is_relative or failure or self._retries > 3)
            if test.is_within_rounding(finding, self.fun, of_x):
                ending = self._at_a_kink(finding) or test.judge(self, finding)
                return ending or test.precision(self, finding)
        if self._troubles > 1 or not failure:
            if ending := test.wrong_gradient(self, tried, promise):
                return ending
            rough = test.measure_roughness(self, finding)
            if rough == "noise":
                finding = self._examine(promise)
            elif rough is None and objective.differences and self._retries > 1:
                objective.differences.narrowing *= 10
            if rough != "kink" and seen > noise:
                self._noise = 4 * seen
            if ending := self._give_up(rough, failure):
                return ending
            if finding.lower is not None and failure and self._retries > 2:
                finding = finding._replace(step=None)
        self._adopt(finding, is_stuck=True)
        return None

    def _give_up(self, rough: str | None, failure: Failure | None) -> Ending | None:
        """Name the cause, if more tries are not worth making."""
        objective, trials = self._objective, failure.trials if failure else []
        if self._retries > 1 and trials and not any(math.isfinite(t.value) for t in trials):
            return Ending(
                Reason.NON_FINITE,
                self._without_end()
                or "The objective is not finite at any step downhill from x. Set bounds that keep "
                "x where it is defined, or check that it has a minimum.",
            )
        is_spent = self._retries > _RETRIES + 2 * (rough == "noise")
        if rough == "kink":
            gained, self._kink_fun = self._kink_fun - self.fun, self.fun
            is_spent = is_spent or gained <= 1e-6 * objective.gain(self.fun)
        if not is_spent:
            return None
        if self._kink_fun < math.inf:
            return self._stalled(_KINK)
        if objective.rounding(self.fun) > 1e3 * objective.eps * abs(self.fun):
            return self._stalled(
                f"Noise of about {objective.rounding(self.fun):.1g} in the objective hides the way "
                "down. Compute it more accurately, or supply its gradient."
            )
        return self._stalled(
            "No step lowers the objective, which may have an edge or a plateau here. For an edge, "
            "set bounds; for a plateau, start elsewhere."
        )

    def _at_a_kink(self, finding: Finding) -> Ending | None:
        """A kink passes for a steep curvature, so a run that has met one must be clear of it."""
        if self._kink_fun < math.inf and self._test.measure_roughness(self, finding) == "kink":
            return self._stalled(_KINK)
        return None

    def _reaches_a_bound(self, finding: Finding) -> bool:
        """An answer on a bound should be exactly there, however little that gains."""
        if (box := self._objective.box) is None or finding.step is None or self._retries:
            return False
        lands = (finding.step == box.lower - self.x) | (finding.step == box.upper - self.x)
        return bool((lands & (finding.step != 0)).any())

    def _jump(self) -> bool:
        """To a lower point that a probe found, as beside a saddle, where no search can begin."""
        point, self._lower = self._lower, None
        assert point is not None
        value, g = self._objective.evaluate_trial(point, point.copy(), self.fun)
        if not (is_usable(g, value) and value < self.fun):
            return False
        self._space.jump(point, value, g)
        self._measured = None
        self.fun, self.grad_norm, self.lr, self._steps = (
            value,
            self._space.grad_norm,
            1.0,
            self._steps + 1,
        )
        return True

    def _noise_seen(self, failure: Failure) -> float:
        """The most that the slopes leave unexplained, short of the line's minimum."""
        slope, trials = failure
        if self._objective.differences:
            return 0.0
        misses = (abs(surplus(self.fun, slope, t)) for t in trials if slope * 2 < t.slope < -slope)
        return max((miss for miss in misses if miss < math.inf), default=0.0)

    def _runs_off(self) -> Ending | None:
        """Far enough out, a valley that falls for ever is narrower than the rounding of x, and no
        probe nearby can follow it. It then leads straight away from the origin."""
        objective = self._objective
        if -self.fun > float(np.finfo(self.x.dtype).max) / 1e6:
            return Ending(Reason.STALLED, self._without_end(True) or "")
        if not objective.gain(self.fun) > 1e8 * self._first_fall > 0:
            return None
        with np.errstate(over="ignore"):
            further = self.x * self.x.dtype.type(1.01)
        value, _ = objective.at_spare(
            objective.box.clip(further) if objective.box else further, False
        )
        if not value < self.fun - 1e-4 * objective.gain(self.fun):
            return None
        return Ending(Reason.STALLED, self._without_end(True) or "")

    def _without_end(self, is_shown: bool = False) -> str | None:
        """The words for a run that has left all ordinary numbers behind."""
        size, first_fall = float(np.abs(self.x).max()), self._first_fall or math.inf
        has_run_off = (
            size / 1e30 > max(np.abs(self._objective.start_sample).max(), 1)
            and self._expected > first_fall / 1e6
        )
        if not (is_shown or has_run_off or -self.fun > 1e30 * first_fall):
            return None
        return (
            f"The objective falls without end: it has reached {self.fun:.3g}, with x as large as "
            f"{size:.2g}. Check that it has a minimum, or set bounds."
        )

    def _stalled(self, cause: str) -> Ending:
        cause = self._without_end() or cause
        return Ending(Reason.STALLED, f"{cause} The gradient is {self.grad_norm:.2g}.")

    def _keep_promise(self) -> None:
        if self._promised:
            self._promised.keep()

    def _forget_all_but_curvature(self, fun: float) -> None:
        self.fun, self.grad_norm, self._measured = fun, self._space.grad_norm, None
        self._noise, self._is_unexplained, self._hard_searches = 0.0, False, 0
        self._best_fun, self._best_grad_norm, self._idle = fun, self.grad_norm, 0
        self._expected = self._probe_below = self._stuck_fun = self._kink_fun = math.inf
        self._stuck_grad_norm, self._trusted_until = math.inf, -1
        self._retries = self._troubles = self._surveys = 0
        self._objective.start_from(fun)
        self._test.restart(0.0 if self._size <= FEW else 1e-20)

    def _unit_scale(self) -> float:
        """That of a first step of length 1, whatever the scale of the objective."""
        if not self.grad_norm > 0:
            return 1.0
        g = self._test.free_gradient(self) / self.grad_norm
        return min(1 / self.grad_norm / math.sqrt(np.square(g, out=g).sum()), 1e290)
