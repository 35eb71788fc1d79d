"""The loop of a run that has a checkpoint."""

import math
from collections.abc import Sequence
from contextlib import suppress
from time import perf_counter
from typing import Any, NoReturn

import numpy as np

from thalweg.drivers.loop import Loop, PlannedStage
from thalweg.drivers.recheck import Evaluation, as_known, recheck, revise
from thalweg.record import migration
from thalweg.record.checkpoint import CheckpointFile
from thalweg.record.history import History
from thalweg.settings import COUNT, FINITE
from thalweg.snapshot import fill
from thalweg.solver.base import Point, Solver
from thalweg.solver.endings import Ending, Reason
from thalweg.storage.file import CheckpointError, blaming
from thalweg.storage.values import pack

_CUT_SHORT = Reason.MAX_STEPS, Reason.MAX_EVALS, Reason.MAX_TIME, Reason.STOPPED
_COUNTS = "step", "stage", "stage_start", "nfev", "njev"


class ResumableLoop(Loop):
    def __init__(self, file: CheckpointFile, *rest: Any) -> None:
        super().__init__(*rest)
        self._file, self._is_revised, self._was_finished = file, False, False
        self._seal_found: Evaluation | None = None

    def _carry_out(self, stages: Sequence[PlannedStage]) -> Ending:
        file = self._file
        try:
            ending = super()._carry_out(stages)
            if file.saved and not file.has_news:
                ending = self._confirmed(file.saved, ending, stages)
            was_open = file.saved and not (self._was_finished or self._is_revised)
            finished = self._seal() if file.has_news or was_open else None
        except BaseException as error:
            if file.has_news and not self._interrupts.was_forced:
                try:
                    self._save()
                except Exception as failure:
                    error.add_note(f"The checkpoint is as it was before: {failure}")
            raise
        if finished:
            self._save(finished)
        return ending

    def _enter(self, stages: Sequence[PlannedStage]) -> None:
        if (saved := self._file.saved) is None:
            return super()._enter(stages)
        with blaming(self._file.path):
            at = self._restore(saved, stages)
        is_elsewhere, now = self._file.has_another_start(at.x), None
        # At step 0 no callback had seen the objective's generator, so it must draw as it did then.
        if is_elsewhere or (not self._step and self._callbacks):
            now = recheck(self._objective, at.x)
        suspect = now if is_elsewhere and now and self._is_other_data(now, at) else None
        self._observe(at)
        # A callback that changes the objective is choosing its batches.
        if suspect and (not self._callbacks or suspect.equals(recheck(self._objective, at.x))):
            self._refuse_another_job(saved["fun"], suspect.fun)
        # A line search compares new values with the saved one. A first-order step does not, and
        # its objective may draw a new batch for each call.
        if not at.has_rate:
            known = as_known(self._objective, at.fun, at.jac)
            if not known.equals(recheck(self._objective, at.x)):
                self._revise(at)

    def _observe(self, solver: Solver) -> None:
        run, objective = self._run, self._objective
        if solver.can_be_saved:
            snapshot = solver.snapshot()
            snapshot.update(
                step=self._step,
                stage=run._stage,
                stage_start=self._stage_start,
                nfev=objective.nfev,
                njev=objective.njev,
                objective=objective.snapshot(),
                time=perf_counter() - self._started,
                front_end=self._backend.snapshot(),
            )
            self._file.hold(self._step, run._user)
            self._latest = solver, snapshot, self._history.mark()
        super()._observe(solver)
        if self._callbacks:  # while the snapshot just taken can still be saved
            self._file.require_storable(run._user)
            pack(solver.replaced_rate, "the rate")

    def _step_from(self, solver: Solver) -> Ending | None:
        if perf_counter() >= self._file.due and self._file.has_news:
            self._save()
        return super()._step_from(solver)

    def _save(self, finished: dict[str, Any] | None = None) -> None:
        if self._trace:
            with suppress(OSError):  # the checkpoint takes the lines, and the next flush raises
                self._trace.flush(to_disk=True)
        solver, snapshot, mark = self._latest
        records = {
            "history": History.snapshot(mark),
            "trace": self._trace and self._trace.snapshot(),
        }
        self._file.save(solver.completed(snapshot) | records, finished)

    def _restore(self, saved: dict[str, Any], stages: Sequence[PlannedStage]) -> Solver:
        run, objective = self._run, self._objective
        counts = (COUNT(name, saved[name]) for name in _COUNTS)
        self._step, run._stage, self._stage_start, objective.nfev, objective.njev = counts
        self._started -= FINITE("time", saved["time"])
        run._user.update(saved["user"])
        self._was_finished = saved["finished"] is not None
        if self._was_finished and (seal := saved["finished"]["sighting"]) is not None:
            self._seal_found = Evaluation(FINITE("the last value", seal[0]), seal[1])
        self._history.restore(saved["history"])
        for part, name in ((self._trace, "trace"), (self._backend, "front_end")):
            if part and saved[name]:
                part.restore(saved[name])
        x, jac = (fill(np.empty_like(objective.variables.start), saved[n], n) for n in ("x", "jac"))
        fun = FINITE("fun", saved["fun"])
        if not (np.isfinite(x).all() and np.isfinite(jac).all()):
            raise ValueError("its point is not finite")
        at = self._begin(stages[run._stage], Point(x, fun, jac))
        with objective.off_the_books(keeps_lessons=True):  # a fit asks for its Jacobian again
            migration.restore(at, saved)
        if saved["format"] > 1:
            objective.restore(saved["objective"])
        run._solver = at
        for name in saved.keys() - {"step", "fun", "jac"}:
            del saved[name]  # a second copy of the state
        return at

    def _is_other_data(self, now: Evaluation, at: Solver) -> bool:
        """Whether the objective gives another value at the saved point, and the same one twice."""
        sealed, eps = self._seal_found, self._objective.landscape.eps
        values = at.fun, sealed.fun if sealed else at.fun
        if self._callbacks and at.has_rate and not sealed:
            return False  # the saved value may be that of a batch that is now gone
        floor = eps * abs(self._history.first_value(at.fun))
        if any(math.isclose(now.fun, v, rel_tol=math.sqrt(eps), abs_tol=floor) for v in values):
            return False
        return now.equals(recheck(self._objective, at.x))

    def _refuse_another_job(self, then: float, now: float) -> NoReturn:
        del self._run._solver  # its point is not this job's
        self._backend.leave_at(self._objective.variables.start)
        raise CheckpointError(
            f"{self._file.path} holds another job: it began at another x0, and its objective "
            f"gave {then!r} at its last point, where this one gives {now!r}. Give each job a file "
            "of its own, or delete this one"
        )

    def _seal(self) -> dict[str, Any]:
        """What a later call should find at x. That takes a call here if the point's own value will
        not do: if a callback may have chosen another batch since, or there is no gradient."""
        objective = self._objective
        has_room = objective.nfev + 2 <= objective.max_evals and perf_counter() < objective.deadline
        if has_room and (self._callbacks or not objective.repeats_gradient) and self._step:
            return {"sighting": tuple(recheck(objective, self._run._solver.x))}
        return {"sighting": None}

    def _confirmed(
        self, saved: dict[str, Any], ending: Ending, stages: Sequence[PlannedStage]
    ) -> Ending:
        """For a resumed run that has ended where it was saved, on values from the file."""
        at, objective = self._run._solver, self._objective
        if ending.reason in _CUT_SHORT and not self._was_finished:
            return ending
        then = self._seal_found or as_known(objective, saved["fun"], saved["jac"])
        now = recheck(objective, at.x)
        if not then.equals(now):
            if ending.reason not in _CUT_SHORT:
                self._revise(at)
                ending = self._run_stages(stages)
            if self._file.has_news:
                return ending
            if ending.reason in _CUT_SHORT and not then.is_near(now, objective.landscape.eps):
                raise CheckpointError(
                    f"{self._file.path} holds a finished run, but the objective gives other "
                    f"numbers at its last point (the value was {then.fun!r}, and is {now.fun!r}). "
                    "Delete it to start again, or allow the run to go further"
                )
        self._file.warn_of_another_start(at.x)
        return ending

    def _revise(self, at: Solver) -> None:
        self._is_revised = True
        if not revise(self._objective, at):
            raise CheckpointError(
                f"the objective or its gradient is not finite at the point in {self._file.path}"
            )
