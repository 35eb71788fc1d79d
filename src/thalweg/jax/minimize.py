"""`minimize` for a loss that JAX differentiates."""

from collections.abc import Callable, Sequence
from typing import Any

from thalweg.backends.jax.descent import Stages
from thalweg.backends.jax.loss import Loss
from thalweg.drivers.minimize import Callback, solve
from thalweg.drivers.result import Result
from thalweg.drivers.stages import stages_of
from thalweg.quasi_newton import LBFGS
from thalweg.record.checkpoint import Checkpoint
from thalweg.storage.file import FilePath


def minimize(
    loss: Callable[..., Any],
    params: Any,
    method: Any = LBFGS(),  # noqa: B008 (methods are immutable)
    *,
    args: Any = (),
    has_aux: bool = False,
    batch: Callable[..., Any] | None = None,
    key: Any = None,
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
) -> Result:
    """Find a local minimum of `loss(params, *args)`, which is compiled here.

    Parameters
    ----------
    params
        A pytree, or an NNX or Equinox module. It is never changed; `result.x` is another like it.
    has_aux
        Whether `loss` returns `(loss, terms)`, where `terms` is a dict of numbers for the history.
    batch, key
        `batch(key, step, *args)` returns the `args` of each step, from a key of that step's own.
        A quasi-Newton stage keeps the batch that it begins with.
    bounds
        `(lower, upper)`, each None, a number, or a pytree like `params`.

    The rest is as in `thalweg.minimize`.
    """
    if not callable(loss):
        raise TypeError(f"loss must be a function of the parameters, not {loss!r}")
    if (batch is None) != (key is None):
        raise ValueError("batch and key go together: give both, or neither")
    problem = Loss(loss, params, args if isinstance(args, tuple) else (args,), has_aux, batch, key)
    bounds = problem.bounds(bounds)
    run = Stages(problem, stages_of(method)[0][0], bounds, target, bool(callback))
    return solve(
        run.evaluate,
        problem.start,
        method,
        run,
        jac=True,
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
    )
