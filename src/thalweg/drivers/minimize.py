"""`minimize`: check what the user asked for, and hand it to the loop."""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter
from typing import Any

from thalweg.backends.base import Backend
from thalweg.drivers.callbacks import Run
from thalweg.drivers.errors import checked_errors
from thalweg.drivers.loop import Limits, Loop
from thalweg.drivers.progress import Progress
from thalweg.drivers.result import Result
from thalweg.drivers.resumable_loop import ResumableLoop
from thalweg.drivers.stages import describe, identify, planned, stages_of
from thalweg.problem.objective import Objective
from thalweg.problem.variables import Variables
from thalweg.problem.workers import Workers
from thalweg.quasi_newton import LBFGS
from thalweg.record.checkpoint import Checkpoint, CheckpointFile, as_checkpoint
from thalweg.record.trace_writer import TraceWriter
from thalweg.settings import COUNT, FINITE, NON_NEGATIVE, POSITIVE_COUNT, Range
from thalweg.solver.base import Point
from thalweg.solver.stationarity import Stationarity
from thalweg.storage import lock
from thalweg.storage.file import FilePath
from thalweg.storage.schedule_values import ScheduleValues

Callback = Callable[[Run], object]


def minimize(
    fun: Callable[..., Any],
    x0: Any,
    method: Any = LBFGS(),  # noqa: B008 (methods are immutable)
    *,
    jac: Any = None,
    args: Any = (),
    bounds: Any = None,
    errors: str | None = None,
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
    """Find a local minimum of `fun(x, *args)`, starting from `x0`.

    Parameters
    ----------
    x0
        An array of any shape, a list or a number; or a dict of them, whose names `x` and `bounds`
        then have. It is never changed. float32 and complex arrays keep their type.
    method
        A method such as `LBFGS()` or `Adam(0.01)`, the name of one, or a list of stages.
    jac
        True if `fun` returns `(value, gradient)`, or a function that returns the gradient. None
        and "2-point" use forward differences, then central ones; "3-point", central throughout.
    bounds
        Two numbers for all variables, a `(lower, upper)` pair for each, or `Bounds` (this
        package's or SciPy's). None is no bound. `fun` is never called outside them.
    errors
        "likelihood" if `fun` is −log L, or "chi2" if it is χ²: the result then has a `covariance`
        and a `stderr`, from the curvature at the answer.
    gtol
        Converge when no component of the projected gradient exceeds this. The default is a test
        that does not depend on the units or origins of `fun` and its variables.
    max_steps, max_evals, max_time
        Budgets for the whole run: steps, calls of `fun`, and seconds. None is no limit.
    target
        Succeed as soon as `fun` is at or below this.
    callback
        A function of a `Run`, or a list of them, called at the start and after each step.
    progress
        Whether to show a bar. By default one appears on a terminal after two seconds.
    trace
        A file to record every step in. If it exists, the run must start where that trace ends.
    checkpoint
        A file to save the run in, at intervals and however it ends. If it exists, the run goes on
        from there, and not from `x0`; only `max_time` then counts afresh.
    workers
        For finite differences: a map such as `pool.map`, or a count of processes (-1: one a core).
    """
    return solve(
        fun,
        x0,
        method,
        Backend(),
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
    )


def solve(
    fun: Callable[..., Any],
    x0: Any,
    method: Any,
    backend: Backend,
    *,
    jac: Any,
    args: Any = (),
    bounds: Any,
    gtol: float | None = None,
    max_steps: int | None = 15_000,
    max_evals: int | None = None,
    max_time: float | None = None,
    target: float | None = None,
    callback: Any = None,
    progress: bool | None = None,
    trace: FilePath | None = None,
    checkpoint: FilePath | Checkpoint | None = None,
    workers: Any = None,
    errors: str | None = None,
    kind: Callable[..., Objective] = Objective,
    least_steps: tuple[Any, Any] = (None, None),
    has_slowed: Callable[[Point, Point], bool] | None = None,
) -> Result:
    """`minimize`, for front ends.

    `least_steps` are those of finite differences: as they are, and relative to max(|x|, 1). From
    the points before and after a step, `has_slowed` says whether to try the default test now, and
    to end if it passes, whatever `gtol` is.
    """
    started = perf_counter()
    limits = checked_limits(gtol, max_steps, max_evals, max_time, target)
    callbacks = _callbacks(callback)
    bar = Progress(progress, None if limits.max_steps == math.inf else int(limits.max_steps))
    variables = Variables.of(x0)
    box = variables.box(bounds)
    if box:
        box.clip(variables.start)
    deadline = started + limits.max_time
    team = None if workers is None else Workers(workers)
    objective = kind(fun, jac, args, variables, box, limits.max_evals, deadline, team, least_steps)
    objective.trust(backend.is_tidy, backend.tolerable, backend.foresee)
    test = Stationarity(objective.landscape, limits.gtol, has_slowed)
    writer = None if trace is None else TraceWriter(trace, describe(method))
    stages = planned(method, objective, test, backend)
    parts = (
        objective,
        limits,
        callbacks,
        bar,
        writer,
        started,
        backend,
        checked_errors(errors, objective),
    )
    if checkpoint is None and writer is None and team is None:
        return Loop(*parts).run(stages)
    saving = None if checkpoint is None else as_checkpoint(checkpoint)
    paths = [Path(each.path) for each in (saving, writer) if each]
    if len(set(map(os.path.realpath, paths))) < len(paths):
        raise ValueError(f"trace and checkpoint must be two files, and both are {trace}")
    with team or ExitStack() as opened:
        for path in paths:
            opened.enter_context(lock.writing(path))
        if saving is None:
            return Loop(*parts).run(stages)
        made_for = {"method": identify(method), **backend.made_for()}
        file = CheckpointFile(saving, objective, made_for, ScheduleValues(stages_of(method)))
        return ResumableLoop(file, *parts).run(stages)


def checked_limits(gtol: Any, max_steps: Any, max_evals: Any, max_time: Any, target: Any) -> Limits:
    return Limits(
        NON_NEGATIVE.or_none("gtol", gtol),
        _limit(COUNT, "max_steps", max_steps),
        _limit(POSITIVE_COUNT, "max_evals", max_evals),
        _limit(NON_NEGATIVE, "max_time", max_time),
        -math.inf if target is None else FINITE("target", target),
    )


def _limit(allowed: Range, name: str, value: Any) -> float:
    return math.inf if value is None or value == math.inf else allowed(name, value)


def _callbacks(given: Any) -> Sequence[Callback]:
    callbacks = () if given is None else given if isinstance(given, list | tuple) else (given,)
    if not all(map(callable, callbacks)):
        raise TypeError(f"callback must be a function of the run, or a list of them, not {given!r}")
    return callbacks
