"""A closure that changes the parameters, as by a clamp, is taken to project them onto a set."""

import torch
from torch import Tensor


class Projection:
    """What has been seen of it. `moved` is where the last call left the point, if elsewhere."""

    def __init__(self) -> None:
        self.moved: Tensor | None = None
        self._landings: Tensor | None = None

    def gradient(self, given: Tensor, left: Tensor, g: Tensor) -> Tensor:
        """Without its part that leads out of the set.

        A variable that is twice put back to one value has met a bound. Any other change is along
        the normal of a surface.
        """
        self.moved = None
        if not torch.equal(given, left) and bool(left.isfinite().all()):
            self.moved = left
            if self._landings is None:
                self._landings, self._sides = torch.full_like(left, torch.nan), torch.zeros_like(g)
        if self._landings is None:
            return g
        normal = torch.zeros_like(g) if self.moved is None else given - left
        is_changed, is_there = normal != 0, left == self._landings
        is_clear = normal.abs() > 4 * torch.finfo(g.dtype).eps * left.abs()
        sides = torch.where(is_clear & is_there, normal.sign(), self._sides)
        self._sides = torch.where(is_changed & ~is_there, 0, sides)
        self._landings = torch.where(is_changed, left, self._landings)
        is_held = (left == self._landings) & (self._sides * g < 0)
        g, normal = torch.where(is_held, 0, g), torch.where(is_held | ~is_clear, 0, normal)
        normal = torch.nn.functional.normalize(normal, dim=0, eps=torch.finfo(g.dtype).tiny)
        return g - (g @ normal).clamp_max(0) * normal
