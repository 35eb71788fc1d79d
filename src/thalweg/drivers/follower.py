"""The outer loop of every front end: look at the point, decide whether to end, and step."""

from abc import ABC, abstractmethod

from thalweg.problem.objective import Exhausted, Objective
from thalweg.solver.base import Solver
from thalweg.solver.endings import Ending, Status


class Follower(ABC):
    """It follows a solver, and answers it from an objective. `_step` counts the steps taken."""

    _objective: Objective
    _step: int

    def _follow(self, solver: Solver, last_step: float) -> Ending:
        objective = self._objective
        try:
            while True:
                if ending := self._intervene(solver) or objective.answer(solver.verdict()):
                    return ending
                if self._step >= last_step:
                    raise Exhausted(Status.MAX_STEPS)
                if objective.nfev >= objective.max_evals:
                    raise Exhausted(Status.MAX_EVALS)
                if ending := self._step_from(solver):
                    return ending
                self._step += 1
                self._observe(solver)
        except Exhausted as spent:
            return self._cut_short(solver, spent.status)

    def _step_from(self, solver: Solver) -> Ending | None:
        return self._objective.step(solver.step())

    @abstractmethod
    def _intervene(self, solver: Solver) -> Ending | None:
        """An ending that the caller asked for, at a point that the solver has yet to judge."""

    @abstractmethod
    def _observe(self, solver: Solver) -> None:
        """Take in a new point."""

    @abstractmethod
    def _cut_short(self, solver: Solver, budget: Status) -> Ending:
        """The ending for a budget that has been used up."""
