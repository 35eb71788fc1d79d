"""What a result holds beyond its point: the residuals of a fit, and the errors of its variables."""

import math
from typing import Any

import numpy as np

from thalweg.fitting import frame
from thalweg.fitting.machine import Machine
from thalweg.loading import LOADING
from thalweg.probes import covariance
from thalweg.probes.covariance import MAX_VARIABLES, MAX_WITHOUT_GRADIENT, Covariance
from thalweg.problem.objective import Objective
from thalweg.problem.residuals import Residuals
from thalweg.settings import one_of
from thalweg.solver.base import Solver
from thalweg.solver.marquardt import Marquardt

OF_A_FIT, OF_A_VALUE = one_of("scatter", "chi2", None), one_of("likelihood", "chi2", None)


def checked_errors(given: Any, objective: Objective) -> Any:
    """A fit of too many variables goes without, since it did not have to ask."""
    size = objective.landscape.size
    if isinstance(objective, Residuals):
        return OF_A_FIT("errors", given) if size <= MAX_VARIABLES else None
    most = MAX_WITHOUT_GRADIENT if objective.landscape.differences else MAX_VARIABLES
    if given is not None and size > most:
        raise ValueError(
            f"errors are measured for up to {MAX_VARIABLES:,} variables, or {MAX_WITHOUT_GRADIENT} "
            f"without a gradient, and there are {size:,}"
        )
    return given if given is None else OF_A_VALUE("errors", given)


def measure(kind: str, objective: Objective, at: Solver) -> Covariance:
    if isinstance(objective, Residuals):
        return _of_a_fit(kind, objective, at)
    landscape = objective.landscape
    site = landscape.site(at.x, at.fun, None if landscape.differences else at.jac)
    guesses = landscape.differences.curvatures if landscape.differences else np.zeros(at.x.size)
    unit = 2.0 if kind == "chi2" else 1.0
    return objective.answer(covariance.from_curvature(site, guesses, unit))


def about_unmeasured(causes: dict[str, str]) -> str:
    """What a message says of the variables without an error."""
    listed = [f"{name} is {cause}" for name, cause in causes.items()]
    more = f", and {len(listed) - 5:,} more" if len(listed) > 5 else ""
    return f" Some variables have no error: {', '.join(listed[:5])}{more}." if listed else ""


def last_machine(objective: Residuals, at: Solver) -> Machine:
    """One with the Jacobian at the answer: by differences, if the user's did not fit the steps."""
    if isinstance(at, Marquardt):
        return at.machine
    changes = {"are_given": False} if objective.was_mismatched else {}
    return objective.machine_at(at.x, None, **changes)


def _of_a_fit(kind: str, objective: Residuals, at: Solver) -> Covariance:
    machine, is_robust = last_machine(objective, at), objective.method.loss != "linear"
    fit, unmeasured = machine.fit, covariance.held(at.x, objective.landscape.box)
    is_usual = not is_robust and fit.verdict != frame.UNDEFINED
    if is_usual and (matrix := machine.covariance(kind == "scatter")) is not None:
        return Covariance(matrix, unmeasured)
    residuals, norms = objective.at(at.x), machine.vectors[frame.NORM]
    if fit.verdict == frame.UNDEFINED:
        triangle = np.zeros((fit.size, fit.size))
    elif is_robust:
        with LOADING:
            from thalweg.fitting.models import Model

        model = Model.of(objective.raw_jacobian(machine, residuals))
        triangle, norms = model.triangle(), model.norms
    else:
        triangle = machine.triangle()
    if not fit.has_jacobian:  # a column that rounding made up is none
        triangle = triangle * (machine.vectors[frame.ERROR] < 0.5)

    def variance(rank: int) -> float:
        if kind == "chi2" and not is_robust:
            return 1.0
        if rank >= fit.rows:
            return math.inf
        return (
            objective.method.variance(residuals, rank) if is_robust else at.fun / (fit.rows - rank)
        )

    return covariance.from_jacobian(triangle, norms, fit.error, unmeasured, variance)
