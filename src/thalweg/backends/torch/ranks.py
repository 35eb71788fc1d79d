"""The processes that a model or its data is spread over, and what they must agree on."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from thalweg.backends.torch.tensors import is_distributed

type Spread = tuple[Any, ...]
"""Process groups, whose ranks each hold a different part of something."""


def shards_of(param: Any) -> Spread:
    """The groups that a DTensor is sharded over. Its replicas already have equal gradients."""
    if not is_distributed(param):
        return ()
    sharded = (i for i, placement in enumerate(param.placements) if not placement.is_replicate())
    return tuple(map(param.device_mesh.get_group, sharded))


def gathered(values: Tensor, spread: Spread) -> Tensor:
    """Every rank's values, a row each. Unlike a reduction, it gives all ranks the same bits."""
    rows = values.reshape(1, -1)
    for group in spread:
        parts = [torch.empty_like(rows) for _ in range(dist.get_world_size(group))]
        dist.all_gather(parts, rows, group)
        rows = torch.cat(parts)
    return rows


def combined(values: Tensor, sums: int, spread: Spread) -> Tensor:
    """The sum over ranks of the first `sums` values, and the largest of each other one, or NaN."""
    return folded(gathered(values, spread), sums) if spread else values


def folded(rows: Tensor, sums: int) -> Tensor:
    return torch.cat([rows[:, :sums].sum(0), rows[:, sums:].amax(0)])


def device_of(params: Sequence[Tensor], spread: Spread) -> torch.device:
    """Where the values that `spread` exchanges must lie."""
    if params:
        return params[0].device
    if spread and dist.get_backend(spread[0]) == "nccl":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
