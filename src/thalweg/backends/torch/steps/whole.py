"""A rule's functions of whole arrays, on a stack of parameters of one shape."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from thalweg.backends.torch.flat import own_part, whole_of
from thalweg.backends.torch.internals import foreach
from thalweg.backends.torch.tensors import is_distributed
from thalweg.rules.whole import Whole


class Slots(dict[str, Tensor]):
    """Each is stacked when it is first read."""

    def __init__(self, entries: Sequence[dict[str, Any]]) -> None:
        self._entries, self._read = entries, dict[str, Tensor]()

    def __missing__(self, name: str) -> Tensor:
        self[name] = self._read[name] = _stacked([entry[name] for entry in self._entries])
        return self[name]

    def store(self) -> None:
        for name, stack in self.items():
            if stack is not self._read.get(name):
                foreach("copy_")([entry[name] for entry in self._entries], stack.unbind())


class TensorWhole(Whole):
    """Shards are gathered, and every rank computes the whole, so that they all agree."""

    xp = torch
    slots: Slots

    def __init__(
        self, params: Sequence[Tensor], entries: Sequence[Any], dtype: torch.dtype
    ) -> None:
        super().__init__(tuple(params[0].shape), torch.finfo(dtype).eps, Slots(entries))
        self._params, self._dtype = params, dtype

    def call(self, function: Callable[..., Any], *operands: Any) -> Any:
        """From lists of each parameter's values, and numbers, to the same. The result shares no
        memory with the operands, and must not be changed."""
        given = [self._joined(a) if isinstance(a, list) else float(a) for a in operands]
        if not isinstance(found := function(self, *given), Tensor):
            return found
        memory = found.untyped_storage()
        is_shared = any(isinstance(a, Tensor) and a.untyped_storage() is memory for a in given)
        stack = found.to(self._dtype, memory_format=torch.contiguous_format, copy=is_shared)
        stack = stack.expand(len(self._params), *self.shape).contiguous()
        return list(map(own_part, stack.unbind(), self._params, strict=True))

    def capped(self, x: Tensor, most: float) -> Tensor:
        return x.clamp_max_(most)

    def narrowed(self, x: Tensor, dtype: str | None) -> Tensor:
        if dtype is None and x.dtype is not torch.float64 and has_fast_bfloat16(x.device):
            dtype = "bfloat16"
        return x if dtype is None else x.to(getattr(torch, dtype))

    def add_product(self, weight: float, x: Tensor, factor: float, a: Tensor, b: Tensor) -> Tensor:
        return torch.baddbmm(*map(_quick, (x, a, b)), beta=weight, alpha=factor).to(x.dtype)

    def gram(self, x: Tensor) -> Tensor:
        quick = _quick(x)
        return (quick @ quick.mT).to(x.dtype)

    def _sum_of_squares(self, x: Tensor, axis: int) -> Tensor:
        return torch.linalg.vector_norm(x, dim=axis, keepdim=True).square_()  # type: ignore[no-any-return]

    def _identity(self, like: Tensor) -> Tensor:
        return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)

    def _take_along(self, x: Tensor, order: Tensor, axis: int) -> Tensor:
        return torch.take_along_dim(x, order, axis)

    def _joined(self, parts: list[Tensor]) -> Tensor:
        pairs = zip(parts, self._params, strict=True)
        return _stacked(
            [whole_of(part.contiguous(), p) if is_distributed(p) else part for part, p in pairs]
        )


def _stacked(tensors: list[Tensor]) -> Tensor:
    return tensors[0][None] if len(tensors) == 1 else torch.stack(tensors)


def _quick(x: Tensor) -> Tensor:
    """Products of bfloat16 are summed in float32 anyway, and some CPUs take 70 times as long."""
    return x.float() if x.dtype is torch.bfloat16 and not has_fast_bfloat16(x.device) else x


@functools.cache
def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    features = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
