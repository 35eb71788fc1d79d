"""A run of `minimize`: its stages, its limits, and those who watch it."""

import math
import sys
import traceback
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from thalweg.asking import Asking
from thalweg.backends.base import Backend
from thalweg.drivers import errors
from thalweg.drivers.callbacks import Run
from thalweg.drivers.follower import Follower
from thalweg.drivers.interrupts import Interrupts
from thalweg.drivers.progress import Progress
from thalweg.drivers.result import Result
from thalweg.given import labels
from thalweg.kernels.memory import Vector
from thalweg.problem.objective import Exhausted, Objective
from thalweg.problem.residuals import Residuals
from thalweg.problem.workers import Workers
from thalweg.record.history import History, Row
from thalweg.record.trace_writer import TraceWriter
from thalweg.solver.base import Passed, Point, Solver
from thalweg.solver.endings import Ending, Reason, Remark, Status
from thalweg.solver.landscape import is_usable


class Limits(NamedTuple):
    """The user's stopping rules, with an infinity for each that was left out but `gtol`."""

    gtol: float | None
    max_steps: float
    max_evals: float
    max_time: float
    target: float


class PlannedStage(NamedTuple):
    """A stage as the loop sees it: how to begin it, and the most steps that it may take."""

    begin: Callable[[Point, float], Solver]
    steps: float
    hands_over: tuple[Reason, ...] = (Reason.CONVERGED, Reason.PRECISION, Reason.STALLED)
    """The endings that are only its own, and not the run's."""


class _Unstarted(Solver):
    """A start with no usable gradient."""

    can_be_saved = False

    def __init__(self, x: Vector, fun: float, jac: Vector | None, ending: Ending) -> None:
        self.x, self.fun, self.grad_norm, self._ending = x, fun, math.nan, ending
        self.jac = np.full_like(x, math.nan) if jac is None else jac

    def verdict(self) -> Asking[Ending]:
        yield from ()
        return self._ending

    step = verdict

    def advised(self, ending: Ending) -> Ending:
        return ending

    def replace_rate(self, rate: Any) -> None:
        """No step will use it."""

    def take_gradient(self, jac: Vector) -> None:
        self.jac = jac

    def revise(self, fun: float, jac: Vector) -> None:
        self.fun, self.jac = fun, jac


class Loop(Follower):
    def __init__(
        self,
        objective: Objective,
        limits: Limits,
        callbacks: Sequence[Callable[[Run], object]],
        progress: Progress,
        trace: TraceWriter | None,
        started: float,
        backend: Backend,
        error_kind: str | None,
    ) -> None:
        self._objective, self._limits, self._callbacks = objective, limits, callbacks
        self._progress, self._trace, self._started = progress, trace, started
        shaped, shown = objective.variables.shaped, backend.present
        # A method would make a cycle of references, and keep a finished run's vectors alive.
        self._present: Callable[[Vector], Any] = lambda x: shown(shaped(x))
        self._run, self._history = Run(objective, self._present), History()
        self._backend, self._target, self._errors = backend, limits.target, error_kind
        self._step = self._stage_start = 0

    def run(self, stages: Sequence[PlannedStage]) -> Result:
        self._interrupts = Interrupts(_USERS_CODE, self._backend.holds_signals)
        try:
            result = self._result(self._carry_out(stages))
            if self._trace:
                self._trace.end(result.reason, result.message)
            return result
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                error.add_note("thalweg.result_so_far() gives what the run had reached.")
            if self._trace and self._trace.has_news:
                ending = _raised(error)
                self._trace.end(ending.reason, ending.message)
            raise
        finally:
            try:
                self._close()
            finally:
                self._interrupts.close()

    def _carry_out(self, stages: Sequence[PlannedStage]) -> Ending:
        self._enter(stages)
        return self._run_stages(stages)

    def _close(self) -> None:
        if hasattr(self._run, "_solver"):
            self._backend.leave_at(self._run._solver.position)
        self._progress.close()
        if self._trace:
            self._trace.close()

    def _enter(self, stages: Sequence[PlannedStage]) -> None:
        self._run._solver = self._start(stages[0])
        self._observe(self._run._solver)

    def _run_stages(self, stages: Sequence[PlannedStage]) -> Ending:
        run = self._run
        while True:
            ending = self._follow(run._solver, self._last_step(stages[run._stage]))
            hands_over = ending.reason in stages[run._stage].hands_over or (
                ending.reason is Reason.MAX_STEPS and self._step < self._limits.max_steps
            )
            if not hands_over or run._stage == len(stages) - 1:
                return ending
            run._stage, self._stage_start = run._stage + 1, self._step
            self._history.stages += ((self._step, run._stage),)
            if self._trace:
                self._trace.begin_stage(run._stage)
            run._solver = self._begin(stages[run._stage], run._solver.point())

    def _last_step(self, stage: PlannedStage) -> float:
        return min(self._stage_start + stage.steps, self._limits.max_steps)

    def _begin(self, stage: PlannedStage, point: Point) -> Solver:
        return stage.begin(point, self._last_step(stage) - self._stage_start)

    def _start(self, stage: PlannedStage) -> Solver:
        objective = self._objective
        x = objective.variables.start
        fun, jac = objective.start_at(x)
        landscape = objective.landscape
        if not math.isfinite(fun):
            return _Unstarted(x, fun, jac, Ending(Status.UNDEFINED_AT_START, {"fun": fun}))
        landscape.start_from(fun)
        try:
            jac = objective.first_gradient(x, fun) if jac is None else jac
        except Exhausted as spent:
            ending = Ending(spent.status, self._limits._asdict())
            return _Unstarted(
                x, fun, None, ending.adding(Remark.DIFFERENCES_ARE_DEAR, variables=x.size)
            )
        if is_usable((fun, jac)):
            return self._begin(stage, Point(x, fun, jac))
        return _Unstarted(
            x, fun, jac, objective.raise_if_blocked(Ending(Status.NO_GRADIENT_AT_START))
        )

    def _intervene(self, solver: Solver) -> Ending | None:
        if self._interrupts.waiting:
            self._interrupts.deliver()
        if -math.inf < solver.fun <= self._target:
            return Ending(Status.TARGET, {"target": self._target})
        return Ending(Status.STOPPED) if self._run._stopped else None

    def _cut_short(self, solver: Solver, budget: Status) -> Ending:
        if budget is Status.MAX_STEPS and self._step < self._limits.max_steps:
            budget = Status.LAST_STAGE
        figures = self._limits._asdict() | {"grad_norm": solver.grad_norm}
        return solver.advised(Ending(budget, figures, (Remark.GRADIENT,)))

    def _step_from(self, solver: Solver) -> Ending | None:
        if not solver.takes_many:
            return self._objective.step(solver.step())
        before = self._row(solver)
        try:
            return self._objective.step(solver.step())
        finally:
            if (passed := solver.passed) is not None:
                solver.passed = None
                self._record_all(passed, before)

    def _record_all(self, passed: Passed, before: Row) -> None:
        counts = np.arange(1, len(passed.fun) + 1)
        pace = (perf_counter() - self._started - before[-1]) / (len(counts) + 1)
        columns = self._step + counts, *passed[:3], before[-2] + counts, before[-1] + pace * counts
        self._step += len(counts)
        self._history.extend(columns)
        if passed.terms or self._trace:
            for i, row in enumerate(zip(*(column.tolist() for column in columns), strict=True)):
                if terms := {name: values.item(i) for name, values in passed.terms.items()}:
                    self._history.add_recorded(row, terms)
                if self._trace:
                    self._trace.add(row, terms)

    def _observe(self, solver: Solver) -> None:
        row, terms = self._row(solver), self._backend.terms()
        self._history.add(row)
        if self._callbacks or terms:
            run = self._run
            run._step, run._recorded = self._step, terms
            self._call_back()
            if run._recorded:
                self._history.add_recorded(row, run._recorded)
        if self._trace:
            self._trace.add(row, self._run._recorded)
        if row[-1] >= self._progress.due:
            status = f"f={solver.fun:.8g}, gradient={solver.grad_norm:.2g}"
            self._progress.show(self._step, status, row[-1])

    def _call_back(self) -> None:
        for callback in self._callbacks:
            callback(self._run)

    def _row(self, at: Solver) -> Row:
        elapsed = perf_counter() - self._started
        return self._step, at.fun, at.grad_norm, at.lr, self._objective.nfev, elapsed

    def _result(self, ending: Ending) -> Result:
        at, objective, reason = self._run._solver, self._objective, ending.reason
        averaged = (extras := at.extras()).get("averaged")
        success, message = reason.is_success(self._limits.gtol), ending.message
        found: dict[str, Any] = {}
        if isinstance(objective, Residuals):
            with objective.off_the_books():
                found["residuals"] = objective.at(at.x)
        if success and self._errors:
            message += self._add_errors(found)
        last = self._row(at), self._run._recorded
        return Result(
            x=self._present(at.x),
            fun=at.fun,
            jac=self._present(at.jac),
            grad_norm=at.grad_norm,
            nit=self._step,
            nfev=objective.nfev,
            njev=objective.njev + objective.differenced,
            success=success,
            reason=reason,
            message=message + _about_errors(objective.errors),
            history=self._history.columns(*last),
            landmarks=self._history.landmarks(*last),
            stage_starts={
                stage: step
                for step, stage in dict(self._history.stages).items()
                if step < self._step
            },
            averaged=None if averaged is None else self._present(averaged),
            hess_inv=None if found.get("residuals") is not None else extras.get("hess_inv"),
            layout=self._backend.layout() or objective.variables.layout,
            **found,
        )

    def _add_errors(self, found: dict[str, Any]) -> str:
        """Returns what the message should say of them."""
        assert self._errors is not None
        try:
            matrix, unmeasured = errors.measure(self._errors, self._objective, self._run._solver)
        except Exhausted:
            return " The budget left no room to measure the errors."
        finally:
            self._backend.leave_at(self._run._solver.position)
        stderr = np.sqrt(matrix.diagonal()).astype(self._objective.variables.real_dtype)
        found.update(covariance=matrix, stderr=self._present(stderr), flat=self._run._solver.x)
        if not unmeasured:
            return ""
        names = labels(self._backend.layout() or self._objective.variables.layout)
        found["unmeasured"] = {names[i]: cause for i, cause in unmeasured.items()}
        return errors.about_unmeasured(found["unmeasured"])


def _raised(error: BaseException) -> Ending:
    return Ending(Status.RAISED, {"error": type(error).__name__})


def _about_errors(count: int) -> str:
    calls = "1 trial point" if count == 1 else f"{count:,} trial points"
    return f" The objective raised an error at {calls}, which counted as NaN." if count else ""


_USERS_CODE = {
    f.__code__ for f in (Objective._call, Objective._call_jac, Workers.map, Loop._call_back)
}


def result_so_far(error: BaseException | None = None) -> Result:
    """The last accepted point of the run that `error` ended, with the reason "stopped".

    By default that is the error being handled, or else the last one in an interactive session.
    """
    error = error or sys.exception() or getattr(sys, "last_value", None)
    for frame, _ in traceback.walk_tb(error.__traceback__ if error else None):
        loop = frame.f_locals.get("self") if frame.f_code is Loop.run.__code__ else None
        if error and isinstance(loop, Loop) and hasattr(loop._run, "_solver"):
            return loop._result(_raised(error))
    raise ValueError(f"{error!r} did not end a run of minimize that had evaluated its start")
