"""From the `method` that a user gives to the stages of a run."""

import functools
import math
from typing import Any

from thalweg.backends.base import Backend
from thalweg.drivers.loop import PlannedStage
from thalweg.fitting.losses import LevenbergMarquardt
from thalweg.optimizer.formula import has_phases
from thalweg.problem.objective import Objective
from thalweg.problem.residuals import Residuals
from thalweg.quasi_newton import BFGS, LBFGS
from thalweg.rules import RULES, Rule
from thalweg.settings import COUNT, Settings, by_name, setting
from thalweg.solver.base import Point, Solver
from thalweg.solver.endings import Reason
from thalweg.solver.landscape import Landscape
from thalweg.solver.marquardt import Marquardt
from thalweg.solver.quasi_newton import QuasiNewton
from thalweg.solver.stationarity import Stationarity
from thalweg.storage.file import described

Method = Rule | LBFGS | BFGS


def checked_method(name: str, given: Any) -> Method:
    method = by_name(given, (LBFGS, BFGS, *RULES), {"lbfgsb": LBFGS})
    if not isinstance(method, Method):
        raise TypeError(
            f"{name} must be one such as LBFGS() or Adam(0.01), or a name, not {given!r}"
        )
    return method


class Stage(Settings):
    """A method, and the most steps that it takes before the next one in the list takes over.

    A stage also hands over when it converges or can go no further. Its schedules count from its
    own first step.
    """

    method: Method = setting(checked_method)
    steps: int | None = setting(COUNT.or_none, default=None)


def stages_of(given: Any) -> list[tuple[Any, int | None]]:
    """Each method, and the most steps that it takes."""
    items = given if isinstance(given, list | tuple) else [given]
    if not items:
        raise ValueError("method is an empty list of stages")
    return [
        (item.method, item.steps)
        if isinstance(item, Stage)
        else (item if type(item) is LevenbergMarquardt else checked_method("method", item), None)
        for item in items
    ]


def describe(given: Any) -> str:
    return ", then ".join(repr(method) for method, _ in stages_of(given))


def identify(given: Any) -> str:
    """As `describe`, with all that a checkpoint must match."""
    return ", then ".join(
        described(method) + ("" if steps is None else f" for {steps} steps")
        for method, steps in stages_of(given)
    )


def planned(
    given: Any, objective: Objective, test: Stationarity, backend: Backend
) -> list[PlannedStage]:
    """Checks every stage, so that no run fails for its last one after hours in its first."""
    if isinstance(objective, Residuals):
        return _planned_fit(objective, test, backend)
    found = []
    for method, steps in stages_of(given):
        if isinstance(method, BFGS):
            method.require_fit(objective.variables.start.size)
        elif isinstance(method, Rule) and has_phases(method):
            raise TypeError(
                f"{type(method).__name__} works on whole arrays, and minimize has one flat vector; "
                "step it with Optimizer, thalweg.torch or thalweg.jax.wrap"
            )
        begin = functools.partial(_begin, method, objective, test, backend)
        found.append(PlannedStage(begin, math.inf if steps is None else steps))
    return found


def _planned_fit(objective: Residuals, test: Stationarity, backend: Backend) -> list[PlannedStage]:
    fitted: list[Marquardt] = []

    def fit(start: Point, _: float) -> Solver:
        objective.is_fitting = True
        landscape, machine = objective.landscape, objective.machine
        fitted.append(Marquardt(start, machine, objective.machine_at, landscape, test.gtol))
        return fitted[0]

    def settle(start: Point, _: float) -> Solver:
        objective.is_fitting = False
        solver = begin_search(LBFGS(), start, objective.landscape, test, backend)
        solver.recovery.size_of_fit = float(abs(start.x).max())
        solver.recovery.value_of_fit = solver.fun
        if fitted:
            objective.was_mismatched = bool(fitted[0].machine.fit.is_mismatched)
            if not objective.landscape.differences:  # which measure their own
                solver.assume_curvatures(fitted[0].curvatures())
        return solver

    return [PlannedStage(fit, math.inf, (Reason.STALLED,)), PlannedStage(settle, math.inf)]


def _begin(
    method: Method,
    objective: Objective,
    test: Stationarity,
    backend: Backend,
    start: Point,
    max_steps: float,
) -> Solver:
    if isinstance(method, Rule):
        return backend.descent(method, start, objective, test, max_steps)
    return begin_search(method, start, objective.landscape, test, backend)


def begin_search(
    method: LBFGS | BFGS, start: Point, landscape: Landscape, test: Stationarity, backend: Backend
) -> QuasiNewton:
    space = backend.space(method.sized(landscape.size, landscape.box is not None), start, landscape)
    return QuasiNewton(space, start.fun, landscape, test, isinstance(method, LBFGS))
