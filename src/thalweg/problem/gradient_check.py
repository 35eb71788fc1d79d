"""Whether a gradient belongs to its function."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thalweg.given import labels
from thalweg.problem.objective import Objective
from thalweg.problem.variables import NamedVariables, Variables
from thalweg.settings import NON_NEGATIVE

_SAFETY = 10
"""How far the error of a finite difference may exceed its estimate."""


@dataclass(frozen=True, eq=False, repr=False)
class GradientCheck:
    """True if the gradient agrees with finite differences. Print it for the worst component."""

    ok: bool
    message: str
    given: NDArray[Any]
    estimate: NDArray[Any]
    wrong: NDArray[np.bool_]

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self.message


def check_gradient(
    fun: Callable[..., Any],
    x: Any,
    jac: Any = True,
    *,
    args: Any = (),
    bounds: Any = None,
    rtol: float = 1e-4,
) -> GradientCheck:
    """Compare a gradient with central differences at `x`, for about two calls a variable.

    `fun`, `jac`, `args` and `bounds` are as in `minimize`. A component is wrong if it is off by
    more than `rtol` of its size, beyond what the differences themselves may be off by.
    """
    if jac is not True and not callable(jac):
        raise ValueError(f"jac must be True or a function, for there to be a gradient, not {jac!r}")
    rtol = NON_NEGATIVE("rtol", rtol)
    variables = Variables.of(x, "x")
    box = variables.box(bounds)
    point = box.clip(variables.start) if box else variables.start
    objective = Objective(fun, jac, args, variables, box)
    value, given = objective.evaluate(point)
    if given is None or not math.isfinite(value):
        raise ValueError(f"fun is {value} at x, so it has no gradient there")

    # The second estimate has shorter steps, and the gap between the two shows the truncation.
    by_values = Objective(
        lambda x: objective.value(variables.gradient(x)), "3-point", (), variables, box
    )
    landscape = by_values.landscape
    landscape.eps, differences = objective.landscape.eps, landscape.differences
    assert differences is not None
    estimate = by_values.answer(landscape.gradient(point, value))
    tolerance = rtol * np.abs(estimate) + _SAFETY * differences.error
    if not (np.abs(given - estimate) <= tolerance).all():
        site = landscape.site(point, value, None)
        site = site if site.energy else site._replace(eps=site.eps / 256)  # which sizes its steps
        rough, estimate = (
            estimate,
            by_values.answer(differences.gradient(site._replace(energy=site.energy / 1e3))),
        )
        tolerance = rtol * np.abs(estimate) + _SAFETY * differences.error + np.abs(rough - estimate)
    if box:
        tolerance[np.broadcast_to(box.lower == box.upper, point.shape)] = math.inf
    gap = np.abs(given - estimate)
    wrong = ~(gap <= tolerance)
    worst = int(np.argmax(np.where(wrong, gap, -1)))

    is_named = isinstance(variables, NamedVariables)
    if not is_named:
        given, estimate = variables.shaped(given), variables.shaped(estimate)
    assert given is not None
    reals = point.size // given.size
    wrong = wrong.reshape(*variables.shape, reals).any(axis=-1)
    if not wrong.any():
        message = f"The gradient matches finite differences in all {given.size:,} components."
    else:
        at = tuple(int(i) for i in np.unravel_index(worst // reals, variables.shape))
        name = labels(variables.layout)[worst] if is_named else list(at)
        message = (
            f"The gradient does not match the function in {wrong.sum():,} of {given.size:,} "
            f"components. The worst is {name}: it is {given[at]:.8g}, and finite differences "
            f"give {estimate[at]:.8g}."
        )
    return GradientCheck(not wrong.any(), message, given, estimate, wrong)
