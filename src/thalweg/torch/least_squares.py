"""`least_squares` for residuals that torch differentiates."""

from collections.abc import Callable
from typing import Any

import torch

from thalweg.backends.torch.flat import FlatParameters
from thalweg.backends.torch.residuals import ResidualFunction
from thalweg.drivers.least_squares import fit
from thalweg.drivers.result import Result
from thalweg.torch.minimize import free_groups, names_of


@torch.enable_grad()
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
    """Change `params` in place to minimise the squares of `residuals(*args)`, one tensor or more.

    `params` and `bounds` are as in `thalweg.torch.minimize`. Give the data in `args`: if each
    residual depends on one row of them, a Jacobian takes a few passes, and not one for each
    parameter. The `options` are those of `thalweg.least_squares`, from `gtol` to `checkpoint`.
    """
    if not callable(residuals) or isinstance(residuals, torch.nn.Module):
        raise TypeError("residuals must be a function that returns them, from args")
    groups = free_groups(params, bounds)
    flat = FlatParameters([param for group in groups for param in group["params"]])
    args = args if isinstance(args, tuple) else (args,)
    function = ResidualFunction(residuals, flat, args, names_of(groups))
    given = {"jac": function.jacobian, "bounds": flat.bounds(groups), "errors": errors}
    return fit(
        function, flat.to_host(flat.point()), function, loss, f_scale, None, **given, **options
    )[0]
