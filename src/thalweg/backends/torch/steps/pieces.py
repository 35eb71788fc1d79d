"""Tensors in pieces of bounded size, and half precision in and out of float32, in few passes."""

import random
from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from thalweg.backends.torch.internals import foreach
from thalweg.program.rounding import LEAST_NORMAL_FLOAT16

PIECE = 1 << 24
"""Elements: enough to hide the launches on a GPU, and few enough to need little memory."""
STACK_ON_A_CPU = 1 << 19
"""Larger stacks of parameters would cost more to copy than their calls do."""
_PERIOD = 1 << 10
"""Of the noise along a tensor. Within it any two elements are about independent, as steps are."""
_EXPONENT, _QUIET_NAN = 0x7F800000, 0x7FC00000


def pieces(members: Sequence[Sequence[Tensor]]) -> Iterator[list[list[Tensor]]]:
    """Each member has a tensor for each column. A piece has a list of views for each column."""
    parts = [part for member in members for part in _cut(member)]
    for which in bundles([_padded(part[0]) for part in parts], PIECE):
        yield list(map(list, zip(*parts[which], strict=True)))


def bundles(sizes: Sequence[int], most: int) -> Iterator[slice]:
    """Runs of items that add up to `most` or less, or else are alone."""
    first = total = 0
    for i, size in enumerate(sizes):
        if i > first and total + size > most:
            yield slice(first, i)
            first, total = i, 0
        total += size
    yield slice(first, len(sizes))


class Widened:
    """Copies of tensors in another precision, as `views` of one buffer."""

    def __init__(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> None:
        self._tensors = tensors
        *self._starts, size = accumulate(map(_padded, tensors), initial=0)
        self._flat = tensors[0].new_empty(size, dtype=dtype)
        self.views = self._views(self._flat)
        foreach("copy_")(self.views, tensors)

    def store(self, step: int, column: int) -> None:
        """Copy the views back, and spoil them. Rounding to half precision is stochastic."""
        flat, dtype = self._flat, self._tensors[0].dtype
        if dtype.itemsize == 2:
            slope, offset = random.Random(step << 8 | column).choices(range(1 << 16), k=2)
            places = torch.arange(_PERIOD, dtype=torch.int32, device=flat.device)
            noise, rows = (places * slope + offset) & 0xFFFF, flat.float().view(-1, _PERIOD)
            flat = (_to_bfloat16 if dtype is torch.bfloat16 else _to_float16)(rows, noise).view(-1)
        foreach("copy_")(self._tensors, self.views if flat is self._flat else self._views(flat))

    def _views(self, flat: Tensor) -> list[Tensor]:
        pairs = zip(self._tensors, self._starts, strict=True)
        return [flat[start : start + like.numel()].view(like.shape) for like, start in pairs]


def _to_bfloat16(rows: Tensor, noise: Tensor) -> Tensor:
    """The upper halves, once the noise has been added to the lower. A NaN must not wrap around."""
    return rows.view(torch.int32).clamp_max_(_QUIET_NAN).add_(noise).view(torch.bfloat16)[:, 1::2]


def _to_float16(rows: Tensor, noise: Tensor) -> Tensor:
    """A whole number of last places, which are alike for all subnormal numbers."""
    powers = (rows.view(torch.int32) & _EXPONENT).view(torch.float32)
    powers.clamp_(LEAST_NORMAL_FLOAT16, 2.0**16)
    torch.addcdiv((noise >> 4) * 2.0**-12, rows, powers, value=1024, out=rows).floor_()
    return torch.addcmul(rows.new_zeros(()), rows, powers, value=1 / 1024, out=rows)


def _cut(member: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
    """Along the outermost axis, in a way that depends on this member alone."""
    x = member[0]
    if x.numel() <= PIECE or type(x) not in (Tensor, torch.nn.Parameter):
        yield member
        return
    axis = max((i for i in range(x.ndim) if x.shape[i] > 1), key=x.stride)
    length = max(PIECE // (x.numel() // x.shape[axis]), 1)
    for part in zip(*(tensor.split(length, axis) for tensor in member), strict=True):
        yield from _cut(part)


def _padded(tensor: Tensor) -> int:
    return tensor.numel() + -tensor.numel() % _PERIOD
