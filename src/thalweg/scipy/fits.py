"""`least_squares` and `curve_fit`, as SciPy has them."""

import functools
import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import OptimizeResult, OptimizeWarning

from thalweg.backends.base import Backend
from thalweg.box import Bounds
from thalweg.drivers.callbacks import Run
from thalweg.drivers.least_squares import fit
from thalweg.drivers.result import Result
from thalweg.problem.residuals import Residuals, scaled_rows
from thalweg.scipy.methods import adapted
from thalweg.settings import POSITIVE_COUNT, one_of
from thalweg.solver.endings import Reason

_STATUS = {Reason.CONVERGED: 1, Reason.PRECISION: 2, Reason.STOPPED: -2}
_UNBOUNDED = -math.inf, math.inf
_OF_MINPACK = "epsfcn", "factor", "diag"


def least_squares(
    fun: Callable[..., Any],
    x0: ArrayLike,
    jac: Any = "2-point",
    bounds: Any = _UNBOUNDED,
    method: str = "trf",
    ftol: float | None = 1e-8,
    xtol: float | None = 1e-8,
    gtol: float | None = 1e-8,
    x_scale: Any = None,
    loss: Any = "linear",
    f_scale: float = 1.0,
    diff_step: Any = None,
    tr_solver: str | None = None,
    tr_options: Any = None,
    jac_sparsity: Any = None,
    max_nfev: int | None = None,
    verbose: int = 0,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    callback: Callable[..., Any] | None = None,
    workers: Any = None,
) -> Any:
    """One method serves for all three, and sets its own scales, steps and tolerances. So `method`,
    `ftol`, `xtol`, `gtol`, `x_scale`, `diff_step`, `tr_solver` and `tr_options` have no effect."""
    one_of("trf", "dogbox", "lm")("method", method)
    fun, jac = (functools.partial(f, **kwargs) if kwargs and callable(f) else f for f in (fun, jac))
    result, objective = _fit(
        fun,
        x0,
        jac,
        bounds,
        None,
        loss=loss,
        f_scale=f_scale,
        jac_sparsity=jac_sparsity,
        max_nfev=max_nfev,
        args=tuple(args),
        callback=callback and adapted(callback, _so_far),
        workers=workers,
    )
    if one_of(0, 1, 2)("verbose", verbose):
        print(result)
    jacobian, box, x = objective.jacobian_at(result.x), objective.landscape.box, result.x
    if objective.method.loss != "linear":  # so that JᵀJ is the loss's own curvature
        _, slope, bend = objective.method.rho(result.residuals)
        weights = slope + 2 * bend * np.square(result.residuals / f_scale)
        jacobian = scaled_rows(jacobian, np.sqrt(np.maximum(weights, np.finfo(float).eps)))
    return OptimizeResult(
        x=x,
        cost=result.fun / 2,
        fun=result.residuals,
        jac=jacobian.tocsr() if scipy.sparse.issparse(jacobian) else jacobian,
        grad=result.jac / 2,
        optimality=result.grad_norm / 2,
        active_mask=1 * (x >= box.upper) - (x <= box.lower) if box else np.zeros(x.size, int),
        nfev=result.nfev if callable(jac) else objective.trials,
        njev=result.njev,
        status=_STATUS.get(result.reason, 0),
        message=result.message,
        success=result.success,
        reason=result.reason,
    )


def curve_fit(
    f: Callable[..., Any],
    xdata: Any,
    ydata: ArrayLike,
    p0: ArrayLike | None = None,
    sigma: ArrayLike | None = None,
    absolute_sigma: bool = False,
    check_finite: bool | None = None,
    bounds: Any = _UNBOUNDED,
    method: str | None = None,
    jac: Any = None,
    *,
    full_output: bool = False,
    nan_policy: str | None = None,
    **options: Any,
) -> Any:
    """Fit `f(xdata, *p)` to `ydata`. Returns the parameters and their covariance.

    A parameter that has no error gets infinity there, and a warning names it. A fit that stalls,
    as at a kink, is returned with a warning and no errors; one that runs out of calls raises.
    """
    one_of(None, "trf", "dogbox", "lm")("method", method)
    if "args" in options:
        raise ValueError("curve_fit takes no args: give f the rest with functools.partial")
    must_be_finite = nan_policy is None if check_finite is None else check_finite
    xdata, y, sigma = _data(xdata, ydata, sigma, must_be_finite, nan_policy)
    whiten, jac = _whitener(sigma, y.size), options.pop("Dfun", jac)
    is_transposed = options.pop("col_deriv", False)

    def residuals(p: NDArray[Any]) -> Any:
        return whiten(f(xdata, *p) - y)

    def jacobian(p: NDArray[Any]) -> Any:
        found = np.asarray(jac(xdata, *p))
        return whiten(found.T if is_transposed else found)

    if options:
        ignored = *_OF_MINPACK, *list(inspect.signature(least_squares).parameters)[5:9], "verbose"
        ignored += "diff_step", "tr_solver", "tr_options"
        options = {name: value for name, value in options.items() if name not in ignored}
        options["max_evals"] = options.pop("maxfev", None) or None
        if callback := options.get("callback"):
            options["callback"] = adapted(callback, _so_far)
    start = _first_guess(f, bounds) if p0 is None else np.ravel(p0)
    errors = "chi2" if absolute_sigma else "scatter"
    result, _ = _fit(
        residuals, start, jacobian if callable(jac) else jac, bounds, errors, **options
    )
    if not (result.success or result.reason is Reason.STALLED):
        raise RuntimeError(f"Optimal parameters not found: {result.message}")
    covariance = result.covariance
    if covariance is None or result.unmeasured:
        lack = "Covariance of the parameters could not be estimated"  # which filters match
        warnings.warn(f"{lack}. {result.message}", OptimizeWarning, stacklevel=2)
        blank = np.full((start.size,) * 2, math.inf)
        covariance = blank if covariance is None else np.fmin(covariance, blank)
    if not full_output:
        return result.x, covariance
    details = {"nfev": result.nfev, "fvec": result.residuals}
    return result.x, covariance, details, result.message, _STATUS.get(result.reason, 0)


def _fit(
    fun: Any,
    x0: Any,
    jac: Any,
    bounds: Any,
    errors: str | None,
    *,
    loss: Any = "linear",
    f_scale: float = 1.0,
    jac_sparsity: Any = None,
    max_nfev: int | None = None,
    max_evals: int | None = None,
    args: Any = (),
    callback: Any = None,
    workers: Any = None,
) -> tuple[Result, Residuals]:
    start = np.atleast_1d(x0)
    if start.ndim > 1 or start.dtype.kind == "c":
        raise ValueError(f"x0 must be a real number or vector, not {start.dtype} {start.shape}")
    start, sides = start.astype(float), _sides(bounds, start.size)
    if sides and not ((sides[0] <= start) & (start <= sides[1])).all():
        raise ValueError("Initial guess is outside of provided bounds")
    most = POSITIVE_COUNT.or_none("max_nfev", max_nfev)
    return fit(
        fun,
        start,
        Backend(),
        loss,
        f_scale,
        None if callable(jac) else jac_sparsity,
        jac="3-point" if isinstance(jac, str) and jac == "cs" else jac,
        args=args,
        bounds=sides,
        errors=errors,
        gtol=None,
        max_steps=1000 + 100 * start.size if most is None else most - 1,
        max_evals=most if callable(jac) and most else max_evals,
        callback=callback,
        progress=False,
        workers=workers,
    )


def _sides(bounds: Any, size: int) -> Any:
    if bounds is _UNBOUNDED:
        return None
    sides = (bounds.lb, bounds.ub) if hasattr(bounds, "lb") else tuple(bounds)
    if len(sides) != 2:
        raise ValueError("bounds must be two items: the lower bounds, and the upper ones")
    lower, upper = (np.asarray(side, float) for side in sides)
    is_lone = hasattr(bounds, "lb") and lower.size == 1
    if not is_lone and {lower.shape, upper.shape} - {(), (size,)}:
        raise ValueError(f"each side of bounds must be one number, or {size}")
    return Bounds(lower, upper)


def _so_far(run: Run) -> dict[str, Any]:
    objective = run._objective
    assert isinstance(objective, Residuals)
    return {"fun": objective.at(run.x), "cost": run.fun / 2, "nit": run.step, "nfev": run.nfev}


def _first_guess(f: Callable[..., Any], bounds: Any) -> Any:
    """1 for each parameter; or the middle of its bounds, or 1 inside a lone one."""
    kinds = [parameter.kind.name for parameter in inspect.signature(f).parameters.values()]
    if (size := sum(kind.startswith("POSITIONAL") for kind in kinds) - 1) < 1:
        raise ValueError("f's signature does not show its parameters, so give p0")
    lower, upper = (np.broadcast_to(side, size) for side in _sides(bounds, size) or _UNBOUNDED)
    has_lower, has_upper = lower > -math.inf, upper < math.inf
    with np.errstate(invalid="ignore"):
        choices = [(lower + upper) / 2, lower + 1, upper - 1]
    return np.select([has_lower & has_upper, has_lower, has_upper], choices, 1.0)


def _data(xdata: Any, ydata: Any, sigma: Any, must_be_finite: bool, nan_policy: Any) -> Any:
    y, is_array = np.asarray(ydata, float), isinstance(xdata, list | tuple | np.ndarray)
    x = np.asarray(xdata, float) if is_array else xdata
    if not y.size:
        raise ValueError("ydata is empty")
    policy = one_of(None, "raise", "omit")("nan_policy", nan_policy)
    if must_be_finite or policy == "raise":
        for name, values in (("ydata", y), ("xdata", x))[: 1 + is_array]:
            if not (is_good := np.isfinite(values) if must_be_finite else values == values).all():
                place = np.argwhere(~is_good)[0].tolist()
                raise ValueError(f"{name} must not contain infs or NaNs, and does at {place}")
    elif policy == "omit":
        x = np.asarray(x, float)
        keep = ~(np.isnan(y) | np.isnan(x).reshape(-1, x.shape[-1]).any(0))
        if np.ndim(sigma) and np.size(sigma) > 1:
            sigma = np.asarray(sigma)[np.ix_(*[keep] * np.ndim(sigma))]
        x, y = x[..., keep], y[keep]
    return x, y, sigma


def _whitener(sigma: Any, size: int) -> Callable[[Any], Any]:
    """What makes residuals, or the rows of a Jacobian, independent and of variance 1."""
    if sigma is None:
        return lambda values: values
    sigma = np.asarray(sigma, float)
    if sigma.size == 1 or sigma.shape == (size,):
        return lambda values: (np.transpose(values) / sigma.ravel()).T
    if sigma.shape != (size, size):
        raise ValueError(f"sigma has shape {sigma.shape}, for {size} values of ydata")
    try:
        root = np.linalg.cholesky(sigma)
    except np.linalg.LinAlgError:
        raise ValueError("a matrix as sigma must be positive definite") from None
    return functools.partial(scipy.linalg.solve_triangular, root, lower=True, check_finite=False)
