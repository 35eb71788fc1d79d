"""`least_squares` for residuals that JAX differentiates."""

from collections.abc import Callable
from typing import Any

from thalweg.backends.jax.loss import Loss
from thalweg.backends.jax.residuals import ResidualFunction
from thalweg.drivers.least_squares import fit
from thalweg.drivers.result import Result


def least_squares(
    residuals: Callable[..., Any],
    params: Any,
    *,
    args: Any = (),
    bounds: Any = None,
    loss: Any = "linear",
    f_scale: float = 1.0,
    errors: str | None = "scatter",
    **options: Any,
) -> Result:
    """Minimise the squares of `residuals(params, *args)`, an array or a pytree, compiled here.

    `params` and `bounds` are as in `thalweg.jax.minimize`. Give the data in `args`: if each
    residual depends on one row of them, a Jacobian takes a few passes, and not one for each
    parameter. The `options` are those of `thalweg.least_squares`, from `gtol` to `checkpoint`.
    """
    if not callable(residuals):
        raise TypeError(f"residuals must be a function of the parameters, not {residuals!r}")
    problem = Loss(residuals, params, args if isinstance(args, tuple) else (args,))
    function = ResidualFunction(problem)
    given = {"jac": function.jacobian, "bounds": problem.bounds(bounds), "errors": errors}
    return fit(function, problem.start, function, loss, f_scale, None, **given, **options)[0]
