"""Methods for `scipy.optimize.minimize(..., method=thalweg.scipy.lbfgsb)`, with SciPy's options."""

import dataclasses
import inspect
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import OptimizeResult, OptimizeWarning
from scipy.sparse.linalg import LinearOperator

from thalweg.backends.base import Backend
from thalweg.box import Bounds
from thalweg.drivers.callbacks import Run
from thalweg.drivers.minimize import solve
from thalweg.quasi_newton import BFGS, LBFGS
from thalweg.quasi_newton.dense import Dense
from thalweg.quasi_newton.limited import InverseHessian
from thalweg.quasi_newton.space import Space
from thalweg.rules import Adam
from thalweg.settings import NON_NEGATIVE, Range
from thalweg.solver.endings import Reason

_NORM = Range("a number of at least 1", lambda v: v >= 1)
_STATUS = {
    Reason.MAX_STEPS: 1,
    Reason.MAX_EVALS: 1,
    Reason.PRECISION: 2,
    Reason.STALLED: 2,
    Reason.NON_FINITE: 3,
    Reason.STOPPED: 99,
}
_WITHOUT_EFFECT = frozenset({"iprint", "maxls"})


def lbfgsb(
    fun: Callable[..., Any],
    x0: ArrayLike,
    *,
    maxcor: int | None = None,
    ftol: float | None = None,
    maxiter: int | None = 15_000,
    maxfun: int | None = 15_000,
    **rest: Any,
) -> Any:
    """In place of `method="L-BFGS-B"`."""
    ftol = NON_NEGATIVE.or_none("ftol", rest.get("tol") if ftol is None else ftol)

    def has_slowed(before: Any, now: Any) -> bool:
        return bool(before.fun - now.fun <= ftol * max(abs(before.fun), abs(now.fun), 1))

    slowed = has_slowed if ftol else None
    return _minimize(
        fun, x0, LBFGS(maxcor), Backend(), slowed, maxiter=maxiter, maxfun=maxfun, **rest
    )


def fmin_l_bfgs_b(
    func: Callable[..., Any],
    x0: ArrayLike,
    fprime: Callable[..., Any] | None = None,
    args: Any = (),
    approx_grad: Any = False,
    bounds: Any = None,
    m: int | None = None,
    factr: float | None = None,
    pgtol: float | None = None,
    epsilon: float | None = None,
    iprint: Any = None,
    maxfun: int = 15_000,
    maxiter: int = 15_000,
    disp: Any = None,
    callback: Callable[..., Any] | None = None,
    maxls: int = 20,
) -> tuple[Any, float, dict[str, Any]]:
    """`lbfgsb` through SciPy's older interface. Returns x, the value, and a dict of the rest."""
    result = lbfgsb(
        func,
        np.ravel(np.asarray(x0, float)),
        maxcor=m,
        ftol=None if factr is None else factr * float(np.finfo(float).eps),
        gtol=pgtol,
        jac=None if approx_grad else fprime or True,
        args=tuple(args),
        bounds=bounds,
        eps=epsilon,
        maxfun=maxfun,
        maxiter=maxiter,
        callback=callback,
    )
    rest = {"grad": result.jac, "task": result.message, "funcalls": result.nfev, "nit": result.nit}
    return result.x, result.fun, rest | {"warnflag": min(result.status, 2)}


def bfgs(
    fun: Callable[..., Any],
    x0: ArrayLike,
    *,
    xrtol: float = 0,
    c1: float = BFGS.c1,
    c2: float = BFGS.c2,
    hess_inv0: ArrayLike | None = None,
    self_scaling: bool = True,
    maxiter: int | None = None,
    **rest: Any,
) -> Any:
    """In place of `method="BFGS"`."""
    xrtol = NON_NEGATIVE("xrtol", xrtol)

    def has_slowed(before: Any, now: Any) -> bool:
        return bool(np.linalg.norm(now.x - before.x) <= xrtol * (xrtol + np.linalg.norm(now.x)))

    backend = Backend() if hess_inv0 is None else _Primed(hess_inv0, np.size(x0))
    method, slowed = BFGS(self_scaling, c1=c1, c2=c2), has_slowed if xrtol else None
    maxiter = 200 * np.size(x0) if maxiter is None else maxiter
    return _minimize(fun, x0, method, backend, slowed, maxiter=maxiter, **rest)


def adam(
    fun: Callable[..., Any], x0: ArrayLike, *, maxiter: int | None = 15_000, **rest: Any
) -> Any:
    """Takes the settings of `thalweg.Adam` as options. So `eps` is Adam's, and no step length."""
    names = {field.name for field in dataclasses.fields(Adam)} & rest.keys()
    method = Adam(**{name: rest.pop(name) for name in names})
    return _minimize(fun, x0, method, Backend(), None, maxiter=maxiter, **rest)


def _minimize(
    fun: Any,
    x0: ArrayLike,
    method: Any,
    backend: Backend,
    has_slowed: Any,
    /,
    *,
    args: Any = (),
    jac: Any = None,
    hess: Any = None,
    hessp: Any = None,
    bounds: Any = None,
    constraints: Any = (),
    callback: Callable[..., Any] | None = None,
    tol: float | None = None,
    gtol: float | None = None,
    norm: float = math.inf,
    eps: ArrayLike | None = None,
    finite_diff_rel_step: ArrayLike | None = None,
    maxiter: int | None,
    maxfun: int | None = None,
    return_all: bool = False,
    disp: Any = False,
    workers: Any = None,
    **unknown: Any,
) -> Any:
    name, x0 = type(method).__name__, np.atleast_1d(x0)
    if constraints:
        raise ValueError(f"{name} takes no constraints")
    if hess is not None or hessp is not None:
        warnings.warn(f"{name} does not use the Hessian", RuntimeWarning, stacklevel=4)
    if names := sorted(unknown.keys() - _WITHOUT_EFFECT):
        warnings.warn(f"Unknown solver options: {', '.join(names)}", OptimizeWarning, stacklevel=4)
    if (
        type(fun).__name__ == "MemoizeJac"
    ):  # SciPy's wrapper for jac=True, which copies and compares
        fun, jac = fun.fun, True
    bounds = _as_pairs(bounds)
    gtol = NON_NEGATIVE.or_none("gtol", tol if gtol is None else gtol)
    if gtol is not None:  # enough for the largest component to keep any norm within gtol
        gtol /= x0.size ** (1 / _NORM("norm", norm))

    path: list[NDArray[Any]] = []
    callbacks = [lambda run: path.append(run.x.copy())] if return_all else []
    if callback is not None:
        callbacks.append(adapted(callback, lambda run: {"fun": run.fun}))
    result = solve(
        fun,
        x0,
        method,
        backend,
        jac=jac,
        args=args,
        bounds=bounds,
        gtol=gtol,
        max_steps=maxiter,
        max_evals=maxfun,
        callback=callbacks,
        progress=False,
        workers=workers,
        least_steps=(eps, finite_diff_rel_step),
        has_slowed=has_slowed,
    )
    if disp:
        print(result)

    # An objective that rounding keeps from falling has met any ftol or xrtol.
    success = result.success or (result.reason is Reason.PRECISION and bool(has_slowed))
    fields = ("x", "fun", "jac", "nit", "nfev", "njev", "message", "reason", "hess_inv", "averaged")
    found = {field: value for field in fields if (value := getattr(result, field)) is not None}
    if isinstance(result.hess_inv, InverseHessian):
        found["hess_inv"] = _InverseHessianOperator(result.hess_inv)
    if return_all:
        found["allvecs"] = path
    return OptimizeResult(found, success=success, status=0 if success else _STATUS[result.reason])


def _as_pairs(bounds: Any) -> Any:
    """SciPy reads two rows as two pairs. That is doubted only where it would fix both variables."""
    match bounds.tolist() if isinstance(bounds, np.ndarray) else bounds:
        case Bounds():
            return bounds
        case [first, second] if np.iterable(first) and np.iterable(second):
            pairs = [tuple(first), tuple(second)]
            return bounds if all(pair[:1] == pair[1:] for pair in pairs) else pairs
    return bounds


def adapted(callback: Callable[..., Any], fields: Callable[[Run], Any]) -> Callable[[Run], None]:
    """One of SciPy's callbacks, which takes x, or a result with x and these fields."""
    try:
        takes_result = set(inspect.signature(callback).parameters) == {"intermediate_result"}
    except ValueError:  # a built-in that has no signature
        takes_result = False

    def after_each_step(run: Run) -> None:
        if run.step == 0:
            return
        try:
            if takes_result:
                callback(intermediate_result=OptimizeResult(x=run.x.copy(), **fields(run)))
            else:
                callback(run.x.copy())
        except StopIteration:
            run.stop()

    return after_each_step


class _Primed(Backend):
    """Its BFGS starts from `hess_inv0`."""

    def __init__(self, given: ArrayLike, size: int) -> None:
        matrix = np.asarray(given, float)
        if matrix.shape != (size, size):
            raise ValueError(f"hess_inv0 must have shape {(size, size)}, not {matrix.shape}")
        self._inverse = (matrix + matrix.T) / 2
        try:
            np.linalg.cholesky(self._inverse)
        except np.linalg.LinAlgError:
            raise ValueError("hess_inv0 must be positive definite") from None

    def space(self, *arguments: Any) -> Space:
        space = super().space(*arguments)
        assert isinstance(space, Dense)
        space.assume(self._inverse)
        return space


class _InverseHessianOperator(LinearOperator):  # type: ignore[misc]
    def __init__(self, inverse: InverseHessian) -> None:
        super().__init__(inverse.dtype, inverse.shape)
        self._inverse = inverse

    def _matmat(self, other: NDArray[Any]) -> NDArray[Any]:
        return self._inverse @ other

    def _adjoint(self) -> _InverseHessianOperator:
        return self

    def todense(self) -> NDArray[Any]:
        return self._inverse.todense()
