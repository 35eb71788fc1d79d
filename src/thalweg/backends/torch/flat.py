"""The parameters of a model as one vector, for the methods that search along a line."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thalweg.backends.torch.groups import ParamGroup
from thalweg.backends.torch.internals import flatten, foreach, unflatten
from thalweg.backends.torch.ranks import combined, shards_of
from thalweg.backends.torch.tensors import dtype_name, is_distributed, local, local_gradient, reals
from thalweg.box import Bounds, joined
from thalweg.kernels.memory import Vector


class FlatParameters:
    """A "part" is this rank's elements, as a tensor beside the parameters. A "whole" is those of
    all ranks, as a NumPy vector. Complex numbers count as two."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self.params = list(dict.fromkeys(params))
        for param in self.params:
            if param.layout != torch.strided or dtype_name(param) not in ("float32", "float64"):
                raise TypeError(
                    "a line search needs dense parameters of single or double precision, and one "
                    f"is {param.dtype}, {param.layout}; `model.float()` converts them"
                )
        parts = [reals(local(param)) for param in self.params]
        dtype = torch.float64 if any(p.dtype == torch.float64 for p in parts) else torch.float32
        self._like = torch.empty(0, dtype=dtype, device=parts[0].device)
        self._size = sum(part.numel() for part in parts)
        self._filled = [p for p, part in zip(self.params, parts, strict=True) if part.numel()]
        self._is_plain = not any(p.is_complex() or is_distributed(p) for p in self.params)
        self.spreads = list(dict.fromkeys(map(shards_of, self.params)))

    @property
    def is_at_hand(self) -> bool:
        """Whether a part is a whole, in the host's memory."""
        return self._like.is_cpu and self.spreads == [()]

    def sizes(self) -> tuple[int, int]:
        """Of a whole and of a part."""
        return sum(map(_count, self.params)), self._size

    def describe(self) -> str:
        return ", ".join(f"{dtype_name(param)} {tuple(param.shape)}" for param in self.params)

    def point(self) -> Tensor:
        """A copy of the parameters, as a part."""
        return self._joined([part.detach() for part in self._parts()]).clone()

    def gradient(self) -> Tensor:
        """A part, with zeros where there is none. It may share memory with a gradient."""
        return self._joined(list(map(_gradient, self._filled)))

    def assign(self, x: Vector | Tensor) -> None:
        """Set the parameters from a whole or a part."""
        if not isinstance(x, Tensor):
            x = torch.from_numpy(x) if self.is_at_hand else self.from_host(x)
        if parts := self._parts():
            with torch.set_grad_enabled(False):
                foreach("copy_")(parts, unflatten(x, parts))

    def to_host(self, part: Tensor) -> Vector:
        """It may share memory with `part`."""
        if self.spreads != [()]:
            pieces = part.split([reals(local(param)).numel() for param in self.params])
            part = torch.cat([whole.reshape(-1) for whole in map(whole_of, pieces, self.params)])
        return part.numpy(force=True)

    def from_host(self, whole: Vector) -> Tensor:
        vector = self._like.new_tensor(whole)
        if self.spreads == [()]:
            return vector
        pieces = vector.split(list(map(_count, self.params)))
        return torch.cat([part.reshape(-1) for part in map(own_part, pieces, self.params)])

    def totals(self, values: Tensor, sums: int) -> list[float]:
        return combined(values.double(), sums, self.spreads[0]).tolist()

    def bounds(self, groups: Sequence[ParamGroup]) -> Bounds | None:
        """Those of the groups, for a whole."""
        given = {p: group.get("bounds") for group in groups for p in group["params"]}
        if all(given[param] is None for param in self.params):
            return None
        return joined(_part(given[param], param) for param in self.params)

    def _parts(self) -> list[Tensor]:
        return self._filled if self._is_plain else [reals(local(p)) for p in self._filled]

    def _joined(self, tensors: list[Tensor]) -> Tensor:
        part = flatten(tensors) if tensors else self._like
        return part if part.dtype is self._like.dtype else part.to(self._like)


def checked_bounds(bounds: Any, params: Sequence[Tensor]) -> tuple[Any, Any] | None:
    """A group's bounds as a pair of numbers or tensors, which any checkpoint can hold."""
    if bounds is None:
        return None
    is_pair = isinstance(bounds, tuple | list) and len(bounds) == 2
    if not isinstance(bounds, Bounds) and (
        not is_pair or any(isinstance(side, tuple | list) for side in bounds)
    ):
        raise ValueError(
            f"bounds must be (lower, upper), each None, a number or a tensor, not {bounds!r}"
        )
    lower, upper = map(_plain_side, bounds)
    for param in params:
        joined([_part((lower, upper), param)])
    return lower, upper


def _plain_side(side: Any) -> Any:
    if isinstance(side, numbers.Real):
        return float(side)
    if isinstance(side, tuple | list | np.ndarray):
        return torch.tensor(np.asarray(side))
    return side.detach().to("cpu", copy=True) if isinstance(side, Tensor) else side


def _part(bounds: tuple[Any, Any] | None, param: Tensor) -> tuple[Bounds, tuple[int, ...], Any]:
    dtype = torch.empty(0, dtype=param.dtype, device="cpu").numpy().dtype
    sides = (s.cpu().numpy() if isinstance(s, Tensor) else s for s in bounds or (None, None))
    return Bounds(*sides), tuple(param.shape), dtype


def _count(param: Tensor) -> int:
    return param.numel() * (2 if param.is_complex() else 1)


def _gradient(param: Tensor) -> Tensor:
    grad = local_gradient(param)
    if grad is None:
        grad = torch.zeros_like(local(param))
    elif grad.requires_grad or grad.layout != torch.strided:
        grad = grad.detach().to_dense()
    return torch.view_as_real(grad.resolve_conj()) if grad.is_complex() else grad


def whole_of(piece: Tensor, param: Any) -> Tensor:
    if not is_distributed(param):
        return piece
    from torch.distributed.tensor import DTensor

    mesh, placements = param.device_mesh, param.placements
    shard = DTensor.from_local(
        piece.view(local(param).shape), mesh, placements, shape=param.shape, stride=param.stride()
    )
    return shard.full_tensor()


def own_part(piece: Tensor, param: Any) -> Tensor:
    if not is_distributed(param):
        return piece
    from torch.distributed.tensor import distribute_tensor

    whole = piece.view(param.shape)
    return local(distribute_tensor(whole, param.device_mesh, param.placements, src_data_rank=None))
