"""`minimize` for a loss that torch differentiates."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from thalweg.backends.torch.closure import Closure
from thalweg.backends.torch.flat import FlatParameters, checked_bounds
from thalweg.backends.torch.groups import ParamGroup
from thalweg.drivers.minimize import Callback, solve
from thalweg.drivers.result import Result
from thalweg.given import Layout
from thalweg.quasi_newton import LBFGS
from thalweg.record.checkpoint import Checkpoint
from thalweg.storage.file import FilePath
from thalweg.torch.ranks import Borrowed


@torch.enable_grad()
def minimize(
    loss: Callable[[], Tensor],
    params: Any,
    method: Any = LBFGS(),  # noqa: B008 (methods are immutable)
    *,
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
    process_group: Any = None,
) -> Result:
    """Change `params` in place to minimise `loss()`, which returns a tensor.

    `params` is a module, a tensor, tensors, or groups of them with `bounds` of their own. Those
    that require no gradient stay as they are. `bounds` is `(lower, upper)`, each None, a number or
    a tensor. `process_group` has ranks whose losses are to be averaged; DDP and DTensors need none.

    The rest is as in `thalweg.minimize`. The vectors of the result and of a callback's `run` are
    flat NumPy arrays, in the order of `params`. However the run ends, `params` hold the last point
    that it accepted.
    """
    if not callable(loss) or isinstance(loss, torch.nn.Module):
        raise TypeError("loss must be a function of no arguments that returns the loss")
    groups = free_groups(params, bounds)
    free = [param for group in groups for param in group["params"]]
    problem = Closure(FlatParameters(free), Borrowed(process_group).spread)

    def refuse_ranks() -> None:
        if problem.spread and max_time is not None:
            raise ValueError(
                "ranks would not stop together on max_time; set max_steps or max_evals"
            )
        if problem.spread and checkpoint is not None:
            raise ValueError(
                "ranks would not save a checkpoint together; step one of thalweg.torch's "
                "optimizers, and save its state with torch.distributed.checkpoint"
            )

    def closure() -> Tensor:
        _clear(free)
        value = loss()
        refuse_ranks()  # DDP shows itself only in a forward pass
        if not (isinstance(value, Tensor) and value.numel() == 1 and value.requires_grad):
            raise TypeError(
                f"loss() must return a tensor of one number, computed from params, not {value!r}"
            )
        # FSDP computes with other tensors than the parameters, so it needs the whole pass.
        value.backward(inputs=None if problem.spread else free)
        return value

    refuse_ranks()
    problem.closure, problem.is_tidy, problem.names = closure, True, names_of(groups)
    try:
        return solve(
            problem,
            problem.start(),
            method,
            problem,
            jac=True,
            errors=errors,
            bounds=problem.flat.bounds(groups),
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
    finally:
        _clear(free)


def _clear(params: list[Tensor]) -> None:
    for param in params:
        param.grad = None


def names_of(groups: list[ParamGroup]) -> Layout:
    named = {
        p: name
        for g in groups
        for p, name in zip(g["params"], g.get("param_names", ()), strict=False)
    }
    params = dict.fromkeys(param for group in groups for param in group["params"])
    return {
        named.get(param, f"params[{i}]" if len(params) > 1 else "x"): (*param.shape, 2)
        if param.is_complex()
        else tuple(param.shape)
        for i, param in enumerate(params)
    }


def free_groups(params: Any, bounds: Any) -> list[ParamGroup]:
    """With only the parameters that require a gradient."""
    if isinstance(params, torch.nn.Module):
        params = params.named_parameters()
    # torch's base class checks the parameters, and knows every way to give them.
    given = [params] if isinstance(params, Tensor) else params
    given = [dict(item) if isinstance(item, dict) else item for item in given]
    groups = torch.optim.Optimizer(given, {"bounds": bounds}).param_groups
    for group in groups:
        if unknown := group.keys() - {"params", "param_names", "bounds"}:
            raise ValueError(f"a group has only params and bounds here, not {min(unknown)}")
        if "param_names" in group:
            pairs = zip(group["param_names"], group["params"], strict=True)
            group["param_names"] = [name for name, param in pairs if param.requires_grad]
        group["params"] = [param for param in group["params"] if param.requires_grad]
        group["bounds"] = checked_bounds(group["bounds"], group["params"])
    if not any(group["params"] for group in groups):
        raise ValueError("no parameter requires a gradient")
    return groups
