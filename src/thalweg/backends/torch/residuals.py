"""Residuals that torch computes from parameters, and their Jacobian in pieces of bounded size."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thalweg.backends.base import Backend
from thalweg.backends.rows import ByRowsIfSound
from thalweg.backends.torch.flat import FlatParameters
from thalweg.backends.torch.tensors import reals
from thalweg.given import Layout
from thalweg.kernels.memory import Vector
from thalweg.problem.residuals import require_room

_PIECE, _COPIES = 1 << 20, 32
"""The most entries of the Jacobian at a time, and copies of the function's intermediate values."""


class ResidualFunction(Backend):
    tolerable = (*Backend.tolerable, torch.linalg.LinAlgError)  # type: ignore[attr-defined]

    def __init__(
        self,
        function: Callable[..., Any],
        flat: FlatParameters,
        args: tuple[Any, ...],
        names: Layout,
    ) -> None:
        if flat.spreads != [()]:
            raise ValueError("least_squares needs whole parameters, and these are sharded")
        self._function, self._flat, self._args, self._names = function, flat, args, names
        self._last: tuple[bytes, Vector] | None = None

    def __call__(self, x: Vector) -> Vector:
        self._flat.assign(x)
        self._last = x.tobytes(), self._residuals(self._args).numpy(force=True).copy()
        return self._last[1]

    def jacobian(self, x: Vector) -> Any:
        residuals = self._last[1] if self._last and self._last[0] == x.tobytes() else self(x)
        require_room(len(residuals), len(x))
        self._flat.assign(x)
        return self._source.jacobian(x, residuals)

    def leave_at(self, position: Vector) -> None:
        self._flat.assign(position)

    def layout(self) -> Layout:
        return self._names

    def made_for(self) -> dict[str, str]:
        return {"function": "thalweg.torch.least_squares", "shape": self._flat.describe()}

    @functools.cached_property
    def _source(self) -> ByRowsIfSound:
        assert self._last is not None
        rows, size = len(self._last[1]), self._flat.sizes()[0]
        lengths = (len(a) for a in self._args if isinstance(a, Tensor) and a.ndim and len(a))
        length = max((each for each in lengths if rows % each == 0), default=0)
        pays = length > _COPIES and size > 3 * max(_COPIES, rows // length)
        by_rows = functools.partial(self._by_rows, length, rows) if pays else None
        return ByRowsIfSound(by_rows, self._whole)

    def _residuals(self, args: Sequence[Any]) -> Tensor:
        found = self._function(*args)
        parts = found if isinstance(found, tuple | list) else [found]
        if not (parts and all(isinstance(part, Tensor) for part in parts)):
            raise TypeError(
                f"residuals must return a tensor or several, not {type(found).__name__}"
            )
        flat = torch.cat([reals(part.resolve_conj()).reshape(-1) for part in parts])
        if not flat.requires_grad:
            raise TypeError("the residuals were not computed from params, or were detached")
        return flat

    def _whole(self, _: Vector) -> Any:
        residuals, params = self._residuals(self._args), self._flat.params
        if len(residuals) <= self._flat.sizes()[0]:
            return _rows_of(residuals, params)
        # Jᵀv is linear in v, and its own Jacobian is Jᵀ.
        v = torch.zeros_like(residuals, requires_grad=True)
        pulls = torch.autograd.grad(residuals, params, v, create_graph=True, materialize_grads=True)
        return _rows_of(torch.cat([reals(pull).reshape(-1) for pull in pulls]), [v]).T

    def _by_rows(self, length: int, rows: int, x: Vector) -> tuple[Vector, Any]:
        found, jacobian, each = np.empty(rows, x.dtype), np.empty((rows, len(x))), rows // length
        for start in range(0, length, at_once := max(_COPIES // each, 1)):
            own = [_piece(arg, length, slice(start, start + at_once)) for arg in self._args]
            residuals, place = self._residuals(own), slice(start * each, (start + at_once) * each)
            found[place] = residuals.numpy(force=True)
            jacobian[place] = _rows_of(residuals, self._flat.params)
        return found, jacobian


def _piece(arg: Any, length: int, which: slice) -> Any:
    if isinstance(arg, Tensor) and arg.ndim and len(arg) == length:
        return arg[which].detach().requires_grad_(arg.requires_grad)
    return arg


def _rows_of(outputs: Tensor, inputs: Sequence[Tensor]) -> Any:
    """The Jacobian of a vector by tensors laid end to end, by backward passes."""
    widths = [reals(each).numel() for each in inputs]
    found = np.zeros((len(outputs), sum(widths)))
    copies = min(max(_PIECE // max(found.shape), 1), _COPIES)
    for start in range(0, len(outputs), copies):
        part = outputs[start : start + copies]
        units = torch.eye(len(part), dtype=part.dtype, device=part.device)
        grads = torch.autograd.grad(
            part, inputs, units, retain_graph=True, allow_unused=True, is_grads_batched=True
        )
        for grad, end, width in zip(grads, np.cumsum(widths), widths, strict=True):
            if grad is not None:
                block = reals(grad.resolve_conj()).reshape(len(part), width).numpy(force=True)
                found[start : start + copies, end - width : end] = block
    return found
