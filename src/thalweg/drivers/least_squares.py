"""`least_squares`: a run of Levenberg–Marquardt, and of L-BFGS where that is in doubt."""

from collections.abc import Callable, Sequence
from typing import Any

from thalweg.backends.base import Backend
from thalweg.drivers.minimize import Callback, solve
from thalweg.drivers.result import Result
from thalweg.fitting.losses import LevenbergMarquardt
from thalweg.problem.residuals import Residuals
from thalweg.quasi_newton import LBFGS
from thalweg.record.checkpoint import Checkpoint
from thalweg.storage.file import FilePath

_PLAIN, _BEHIND = LevenbergMarquardt(), LBFGS()


def least_squares(
    residuals: Callable[..., Any],
    x0: Any,
    jac: Any = None,
    args: Any = (),
    bounds: Any = None,
    loss: Any = "linear",
    errors: str | None = "scatter",
    *,
    f_scale: float = 1.0,
    jac_sparsity: Any = None,
    gtol: float | None = None,
    max_steps: int | None = 15_000,
    max_evals: int | None = None,
    max_time: float | None = None,
    target: float | None = None,
    callback: Callback | Sequence[Callback] | None = None,
    progress: bool | None = None,
    trace: FilePath | None = None,
    checkpoint: FilePath | Checkpoint | None = None,
    workers: int | Callable[..., Any] | None = None,
) -> Result:
    """Find a local minimum of the sum of the squares of `residuals(x, *args)`, from `x0`.

    Parameters
    ----------
    x0
        An array, a list or a number; or a dict of them, whose names `x` and `bounds` then have.
    jac
        A function that returns the Jacobian, with a row for each residual: an array, a SciPy sparse
        matrix or a `LinearOperator`. By default it comes from finite differences.
    loss, f_scale
        "huber", "soft_l1", "cauchy" and "arctan" give less weight to residuals beyond `f_scale`.
    errors
        "scatter" takes the errors of the data from the residuals that are left. "chi2" takes the
        residuals as already divided by their errors. None leaves the result without errors.
    jac_sparsity
        For finite differences: a matrix that is zero wherever the Jacobian always is.

    The rest is as in `minimize`.
    """
    return fit(
        residuals,
        x0,
        Backend(),
        loss,
        f_scale,
        jac_sparsity,
        jac=jac,
        args=args,
        bounds=bounds,
        errors=errors,
        gtol=gtol,
        max_steps=max_steps,
        max_evals=max_evals,
        max_time=max_time,
        target=target,
        callback=callback,
        progress=progress,
        trace=trace,
        checkpoint=checkpoint,
        workers=workers,
    )[0]


def fit(
    residuals: Any,
    x0: Any,
    backend: Backend,
    loss: Any,
    f_scale: float,
    sparsity: Any,
    **options: Any,
) -> tuple[Result, Residuals]:
    """`least_squares`, for front ends, with its objective. The options are those of `solve`."""
    is_plain = isinstance(loss, str) and (loss, f_scale) == ("linear", 1)
    method, made = _PLAIN if is_plain else LevenbergMarquardt(loss, f_scale), []

    def kind(*given: Any) -> Residuals:
        is_strict = options.get("gtol") is not None
        made.append(Residuals(*given, method=method, sparsity=sparsity, is_strict=is_strict))
        return made[0]

    return solve(residuals, x0, (method, _BEHIND), backend, kind=kind, **options), made[0]
