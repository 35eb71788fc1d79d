"""State in 8 bits, by torch's own operations. Its blocks follow the order of its memory."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from thalweg.backends.torch.tensors import is_distributed, local
from thalweg.program import encoding
from thalweg.program.rounding import uniform

_XP = SimpleNamespace(
    where=torch.where,
    block_max=lambda x: x.amax(-1, keepdim=True),
    bits=lambda x: torch.as_tensor(x, dtype=torch.float32).view(torch.int32),
    real=lambda word: word.view(torch.float32),
)


class Decoded:
    """As `pieces.Widened`, for codes and their scales."""

    def __init__(self, codes: list[Tensor], scales: list[Tensor], dtype: torch.dtype) -> None:
        self._pairs = list(zip(codes, scales, strict=True))
        self.views = [decoded(*pair, dtype) for pair in self._pairs]

    def store(self, step: int, column: int) -> None:
        for values, pair in zip(self.views, self._pairs, strict=True):
            encode(values, *pair, step + 1, column)


def new_scales(param: Any) -> Tensor:
    """Zeros. Shards have as many on each rank, and are marked as shards, for a checkpoint."""
    if not is_distributed(param):
        return param.new_zeros(encoding.blocks_for(param.numel()), dtype=torch.float32)  # type: ignore[no-any-return]
    from torch.distributed.tensor import DTensor, Shard

    mesh, shape = param.device_mesh, list(param.shape)
    for i, placement in enumerate(param.placements):
        if not placement.is_replicate():
            shape[placement.dim] = -(-shape[placement.dim] // mesh.size(i))
    own = local(param).new_zeros(
        encoding.blocks_for(torch.Size(shape).numel()), dtype=torch.float32
    )
    placements = [each if each.is_replicate() else Shard(0) for each in param.placements]
    return DTensor.from_local(own, mesh, placements)


def as_run(dense: Tensor) -> Tensor:
    """A flat view, in the order of memory."""
    return dense.as_strided((dense.numel(),), (1,))


def decoded(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Laid out as the codes are."""
    rows = encoding.in_blocks(as_run(codes), pad).to(dtype)
    flat: Tensor = encoding.decoded(_XP, rows, scales[: len(rows), None]).to(dtype).view(-1)
    return flat.as_strided(codes.shape, codes.stride())


def encode(values: Tensor, codes: Tensor, scales: Tensor, step: int, column: int) -> None:
    """From values that are laid out as the codes are."""
    rows = encoding.in_blocks(as_run(values), pad)
    places = torch.arange(rows.numel(), dtype=torch.int32, device=rows.device).view(rows.shape)
    found, own = encoding.encoded(_XP, rows, uniform(_XP, places, step, column))
    as_run(codes).copy_(found.view(-1)[: codes.numel()])
    scales[: len(own)] = own[:, 0]
