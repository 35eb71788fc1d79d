"""Many problems at once, with derivatives from torch."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thalweg.backends.torch.tensors import has_float64, reals
from thalweg.box import Bounds
from thalweg.many.batch import Batch
from thalweg.many.calls import fitting, minimizing, run_all
from thalweg.many.functions import Function, Owners, flat_rows
from thalweg.many.results import Results
from thalweg.many.task import Task
from thalweg.quasi_newton import LBFGS


def minimize_many(
    fun: Callable[..., Tensor],
    x0: Any,
    method: Any = LBFGS(),  # noqa: B008 (methods are immutable)
    data: Any = (),
    args: Any = (),
    *,
    bounds: Any = None,
    progress: bool | None = None,
    checkpoint: Any = None,
    **options: Any,
) -> Results:
    """As `thalweg.minimize_many`, for a function of tensors. The results are NumPy arrays."""
    return _run(fun, args, minimizing(method, **options), x0, data, bounds, progress, checkpoint)


def least_squares_many(
    residuals: Callable[..., Tensor],
    x0: Any,
    data: Any = (),
    args: Any = (),
    *,
    bounds: Any = None,
    progress: bool | None = None,
    checkpoint: Any = None,
    **options: Any,
) -> Results:
    """As `thalweg.least_squares_many`, for a function of tensors. The results are NumPy arrays."""
    return _run(residuals, args, fitting(**options), x0, data, bounds, progress, checkpoint)


class TensorFunction(Function):
    tolerable = (*Function.tolerable, torch.linalg.LinAlgError)  # type: ignore[attr-defined]
    entries_a_round = 1 << 18  # since each of torch's operations costs more to start

    def __init__(self, fun: Any, is_fit: bool, args: Any, device: Any, batch: Batch) -> None:
        super().__init__(fun, self._derivatives if is_fit else True, args, batch)
        self._device = device

    def load(self, places: NDArray[np.intp]) -> None:
        rows = self.batch.rows_at(places)
        self.rows = tuple(a if isinstance(a, Tensor) else self._tensor(a) for a in rows)

    @torch.enable_grad()
    def _values(self, points: Any, owners: Owners) -> NDArray[Any]:
        x, found = self._evaluate(points, owners)
        if self.jac is True:
            (gradients,) = torch.autograd.grad(found.sum(), x)
            return np.hstack([found.numpy(force=True), gradients.numpy(force=True)])
        return found.numpy(force=True)

    @torch.enable_grad()
    def _derivatives(self, points: Any, owners: Owners) -> NDArray[Any]:
        """Jᵀv is linear in v, and a pass back through it gives one column of every Jacobian."""
        x, found = self._evaluate(points, owners)
        v = torch.zeros_like(found, requires_grad=True)
        (pulls,) = torch.autograd.grad(found, x, v, create_graph=True)
        back = functools.partial(torch.autograd.grad, retain_graph=True, materialize_grads=True)
        columns = [back(pull.sum(), v)[0] for pull in pulls.T]
        return flat_rows(torch.stack(columns, -1).numpy(force=True), len(points))

    def _tensor(self, array: NDArray[Any]) -> Tensor:
        tensor, device = torch.tensor(array), self._device or torch.device("cpu")
        is_too_wide = tensor.dtype is torch.float64 and not has_float64(device)
        return (tensor.float() if is_too_wide else tensor).to(device)

    def _evaluate(self, points: Any, owners: Owners) -> tuple[Tensor, Tensor]:
        x = torch.from_numpy(points).to(self._device).requires_grad_()
        rows = (array[torch.from_numpy(owners).to(array.device)] for array in self.rows)
        found = self.fun(self.batch.shaped(x), *rows, *self.args)
        if not (isinstance(found, Tensor) and found.requires_grad):
            raise TypeError("the function must return a tensor that it has computed from x")
        flat_rows(np.empty((*found.shape[:1], 1)) if found.ndim else 0, len(points))
        return x, reals(found.resolve_conj()).reshape(len(points), -1)


def _run(fun: Any, args: Any, task: Task, x0: Any, data: Any, bounds: Any, *rest: Any) -> Results:
    given = (
        *(x0.values() if isinstance(x0, Mapping) else [x0]),
        *(data if isinstance(data, tuple) else [data]),
    )
    device = next((each.device for each in given if isinstance(each, Tensor)), None)
    make = functools.partial(TensorFunction, fun, task.fit is not None, args, device)
    is_sides = isinstance(bounds, tuple) and any(isinstance(side, Tensor) for side in bounds)
    bounds = Bounds(*map(_on_host, bounds)) if is_sides else _on_host(bounds)
    return run_all(make, task, _on_host(x0), data, bounds, *rest)


def _on_host(given: Any) -> Any:
    if isinstance(given, Mapping):
        return {name: _on_host(value) for name, value in given.items()}
    return given.numpy(force=True) if isinstance(given, Tensor) else given
