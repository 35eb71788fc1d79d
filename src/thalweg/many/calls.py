"""`minimize_many` and `least_squares_many`."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from thalweg.drivers.errors import OF_A_FIT, OF_A_VALUE
from thalweg.drivers.least_squares import fit
from thalweg.drivers.minimize import checked_limits, solve
from thalweg.drivers.result import Result
from thalweg.drivers.stages import identify
from thalweg.fitting.losses import LevenbergMarquardt
from thalweg.kernels.native.team import get_num_threads
from thalweg.loading import LOADING
from thalweg.many.batch import Batch
from thalweg.many.functions import Function
from thalweg.many.results import Results
from thalweg.many.task import Task
from thalweg.quasi_newton import LBFGS
from thalweg.record.checkpoint import Checkpoint
from thalweg.settings import one_of
from thalweg.storage.file import FilePath


def minimize_many(
    fun: Callable[..., Any],
    x0: Any,
    method: Any = LBFGS(),  # noqa: B008 (methods are immutable)
    data: Any = (),
    args: Any = (),
    jac: Any = None,
    bounds: Any = None,
    *,
    errors: str | None = None,
    gtol: float | None = None,
    max_steps: int | None = 15_000,
    max_evals: int | None = None,
    max_time: float | None = None,
    target: float | None = None,
    progress: bool | None = None,
    checkpoint: FilePath | Checkpoint | None = None,
) -> Results:
    """`minimize` for many problems, or for one from many starts. See `least_squares_many`.

    `fun` returns a number for each point, and with `jac=True` a gradient for each too.
    """
    task = minimizing(method, errors, gtol, max_steps, max_evals, max_time, target)
    return run_all(_bound(fun, jac, args), task, x0, data, bounds, progress, checkpoint)


def least_squares_many(
    residuals: Callable[..., Any],
    x0: Any,
    data: Any = (),
    args: Any = (),
    jac: Any = None,
    bounds: Any = None,
    loss: Any = "linear",
    errors: str | None = "scatter",
    *,
    f_scale: float = 1.0,
    gtol: float | None = None,
    max_steps: int | None = 15_000,
    max_evals: int | None = None,
    max_time: float | None = None,
    target: float | None = None,
    progress: bool | None = None,
    checkpoint: FilePath | Checkpoint | None = None,
) -> Results:
    """`least_squares` for B problems of n variables. Each has the result of a call of its own.

    Parameters
    ----------
    residuals
        `residuals(x, *rows, *args)` gets k points as an array (k, n), with the rows of `data` for
        each, and returns (k, m). One that `numba.njit` has compiled is written for one point.
    x0
        (B, n), or (n,) for all; or a dict with one number or B for each name.
    data, args
        Arrays with a row for each problem, and what all share. Dask arrays give lazy results.
    jac
        A function like `residuals` that returns (k, m, n). By default, finite differences.
    bounds
        As for one problem; or `Bounds` whose sides are (B, n).
    max_time, checkpoint
        These are for the whole call. The other budgets are for each problem.
    """
    if jac is True:
        raise ValueError("for least squares, jac must be a function that returns the Jacobian")
    task = fitting(loss, f_scale, errors, gtol, max_steps, max_evals, max_time, target)
    return run_all(_bound(residuals, jac, args), task, x0, data, bounds, progress, checkpoint)


def minimizing(
    method: Any,
    errors: str | None = None,
    gtol: float | None = None,
    max_steps: int | None = 15_000,
    max_evals: int | None = None,
    max_time: float | None = None,
    target: float | None = None,
) -> Task:
    def run(member: Any, start: Any, **given: Any) -> Result:
        return solve(member, start, method, member, **given, **options)

    limits = checked_limits(gtol, max_steps, max_evals, max_time, target)
    options = _each(OF_A_VALUE("errors", errors), gtol, max_steps, max_evals, target)
    return Task(run, f"{identify(method)}, {options}", limits, errors)


def fitting(
    loss: Any = "linear",
    f_scale: float = 1.0,
    errors: str | None = "scatter",
    gtol: float | None = None,
    max_steps: int | None = 15_000,
    max_evals: int | None = None,
    max_time: float | None = None,
    target: float | None = None,
) -> Task:
    def run(member: Any, start: Any, **given: Any) -> Result:
        return fit(member, start, member, loss, f_scale, None, **given, **options)[0]

    limits = checked_limits(gtol, max_steps, max_evals, max_time, target)
    options = _each(OF_A_FIT("errors", errors), gtol, max_steps, max_evals, target)
    method = LevenbergMarquardt(loss, f_scale)
    return Task(run, f"{identify(method)}, {options}", limits, errors, method)


def run_all(
    make: Callable[[Batch], Function],
    task: Task,
    x0: Any,
    data: Any,
    bounds: Any,
    progress: bool | None = None,
    checkpoint: Any = None,
) -> Results:
    """For front ends. `make` gives the function for a batch."""
    given = *(x0.values() if isinstance(x0, Mapping) else [x0]), *_as_tuple(data)
    if not any(hasattr(array, "__dask_graph__") for array in given):
        return _run(make, task, get_num_threads(), progress, checkpoint, Batch(x0, data, bounds))
    if checkpoint is not None or task.limits.max_time < np.inf:
        raise ValueError("with Dask arrays there is no checkpoint or max_time: Dask runs the tasks")
    with LOADING:
        from thalweg.many.lazy import lazily

    run = functools.partial(_run, make, task, 1, False, None)  # Dask has the other threads
    return lazily(run, task.outline, x0, _as_tuple(data), bounds)  # type: ignore[return-value]


def _run(
    make: Any, task: Task, threads: int, progress: bool | None, checkpoint: Any, batch: Batch
) -> Results:
    with LOADING:
        from thalweg.many.job import Job

    return Job(make(batch), task, threads, progress).run(checkpoint)


def _bound(fun: Any, jac: Any, args: Any) -> Callable[[Batch], Function]:
    if not callable(jac):
        one_of(None, False, True, "2-point", "3-point")("jac", jac)
    kind = Function
    if (numba := sys.modules.get("numba")) and numba.extending.is_jitted(fun):
        with LOADING:
            from thalweg.many.compiled import CompiledFunction

        kind = CompiledFunction
    return functools.partial(kind, fun, jac, args)


def _each(*values: Any) -> dict[str, Any]:
    """The options of each problem's own run."""
    names = "errors", "gtol", "max_steps", "max_evals", "target"
    return dict(zip(names, values, strict=True), progress=False)


def _as_tuple(data: Any) -> tuple[Any, ...]:
    return data if isinstance(data, tuple) else (data,)
