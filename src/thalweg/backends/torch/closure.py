"""A closure over a model, as the objective of a run: the same one on every rank."""

import reprlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from thalweg.backends.base import Backend
from thalweg.backends.torch import tensors
from thalweg.backends.torch.flat import FlatParameters
from thalweg.backends.torch.projection import Projection
from thalweg.backends.torch.ranks import Spread, gathered
from thalweg.backends.torch.spaces import DeviceDense, TensorHome
from thalweg.backends.torch.tensors import enlist, is_distributed
from thalweg.given import Layout, as_array
from thalweg.kernels.memory import Vector
from thalweg.quasi_newton import BFGS, LBFGS
from thalweg.quasi_newton.dense import revisits_for
from thalweg.quasi_newton.home import Home
from thalweg.quasi_newton.limited import LimitedMemory
from thalweg.quasi_newton.space import Space
from thalweg.solver.base import Point
from thalweg.solver.landscape import Landscape


class Closure(Backend):
    """`closure` returns the loss and leaves its gradient on the parameters.

    Ranks must search alike, so each sees the mean of their losses. The ranks are those of a
    DTensor's mesh, of a `DistributedDataParallel` that the closure calls, or of `data_spread`,
    over which the gradient is averaged here too.
    """

    home = Home(enlist)
    names: Layout | None = None
    closure: Callable[[], Any]
    loss: Any
    """What the closure last returned."""
    maximize = False
    projection: Projection | None = None
    """If the closure may change the parameters."""

    def __init__(self, flat: FlatParameters, data_spread: Spread) -> None:
        self.flat, self._data_spread = flat, data_spread
        meshes = (p.device_mesh for p in flat.params if is_distributed(p))  # type: ignore[attr-defined]
        groups = (group for mesh in meshes for group in mesh.get_all_groups())
        self.spread: Spread = tuple(dict.fromkeys((*data_spread, *groups)))
        self._looks_for_ranks = not self.spread and dist.is_available() and dist.is_initialized()
        # An error on one rank alone would leave the others waiting in a collective.
        is_alone = not (self.spread or self._looks_for_ranks)
        singular = torch.linalg.LinAlgError  # type: ignore[attr-defined]
        self.tolerable = (*self.tolerable, singular) if is_alone else ()

    def __call__(self, x: Vector | Tensor) -> tuple[float, Vector | Tensor]:
        """The loss and the gradient, which is a whole or a part as x is."""
        flat = self.flat
        flat.assign(x)
        if projection := None if self.spread else self.projection:
            point = flat.point()
            if (given := projection.holding(point)) is not None:
                flat.assign(given)
        self.loss = self._find_ranks() if self._looks_for_ranks else self.closure()
        value, g = _number(self.loss), flat.gradient()
        if self.maximize:
            value, g = -value, -g
        if projection and not self.spread:
            g = projection.gradient(point, point if given is None else given, flat.point(), g)
        for group in self._data_spread:
            dist.all_reduce(g, group=group)
            g /= dist.get_world_size(group)
        if self.spread:
            value = gathered(g.new_tensor(value, dtype=torch.float64), self.spread).mean().item()
        if isinstance(x, Tensor):
            return value, g.clone()
        return value, flat.to_host(g.clone() if self.spread else g)  # DDP reuses its buckets

    def start(self) -> Vector:
        return self.flat.to_host(self.flat.point())

    def space(self, method: LBFGS | BFGS, start: Point, landscape: Landscape) -> Space:
        """A box and a dense matrix over shards need whole vectors on the host. A small matrix is
        faster there, and MPS has no float64 for the sums."""
        flat, given = self.flat, (*start, None, landscape.evaluate)
        like = flat.params[0]
        if not (
            flat.is_at_hand
            or landscape.box
            or len(flat.spreads) > 1
            or not tensors.has_float64(like.device)
        ):
            if isinstance(method, LBFGS):
                return LimitedMemory(*given, method, TensorHome(flat))
            if flat.spreads == [()] and not revisits_for(start.x.size):
                return DeviceDense(like.detach(), *given, method, self.home)
        return super().space(method, start, landscape)

    def leave_at(self, position: Vector | Tensor) -> None:
        self.flat.assign(position)

    def made_for(self) -> dict[str, str]:
        return {"function": "thalweg.torch.minimize", "shape": self.flat.describe()}

    def layout(self) -> Layout | None:
        return self.names

    def _find_ranks(self) -> Any:
        # A parameter does not show that it is replicated, and a fit on one rank alone is common.
        def notice(module: torch.nn.Module, _: Any) -> None:
            if isinstance(module, DistributedDataParallel) and not own.isdisjoint(
                module.parameters()
            ):
                self.spread = (module.process_group,)

        own = set(self.flat.params)
        with torch.nn.modules.module.register_module_forward_pre_hook(notice):
            loss = self.closure()
        self._looks_for_ranks = False
        return loss


def _number(loss: Any) -> float:
    if isinstance(loss, Tensor) and loss.numel() == 1:
        is_whole = type(loss) is Tensor or not is_distributed(loss)
        loss = (loss if is_whole else loss.full_tensor()).item()  # type: ignore[attr-defined]
    if isinstance(loss, float):
        return float(loss)
    if not isinstance(loss, Tensor | tuple | list):
        array = as_array(loss)
        if array.size == 1 and array.dtype.kind in "fiu":
            return float(array.item())
    raise TypeError(f"the loss must be one real number, not {reprlib.repr(loss)}")
