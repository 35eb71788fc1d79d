"""A closure that changes the parameters is taken to project them onto a set.

If it puts many values back to few, it clamps. A variable that rests against a clamp is then held
there for an iteration. Any other change is taken to be along the normal of a surface.
"""

import torch
from torch import Tensor

_SAMPLE = 1000


class Projection:
    """`moved` is where the last call left the point, if that is not where the solver put it."""

    def __init__(self) -> None:
        self.moved: Tensor | None = None
        self._sides: Tensor | None = None
        """For a clamp: 1 or −1 for each variable that it has put back, to its `_landings`."""
        self._is_held: Tensor | None = None

    def holding(self, point: Tensor) -> Tensor | None:
        """The point to evaluate in place of this one, if any variable is held."""
        return None if self._is_held is None else torch.where(self._is_held, self._landings, point)

    def gradient(self, point: Tensor, given: Tensor, left: Tensor, g: Tensor) -> Tensor:
        """Of the loss at the solver's `point`, which the closure was `given` with some held."""
        self._left, self._g, self.moved = left, g, None
        if torch.equal(point, left) or not left.isfinite().all():
            return g if self._is_held is None else g.masked_fill(self._is_held, 0)
        self.moved, normal = left, given - left
        is_changed = normal.abs() > 4 * torch.finfo(g.dtype).eps * left.abs()
        if self._sides is None and _is_a_clamp(given[is_changed], left[is_changed]):
            self._sides, self._landings = torch.zeros_like(g), left
        if self._sides is None:
            normal = torch.nn.functional.normalize(normal * is_changed, dim=0, eps=1e-30)
            return g - (g @ normal).clamp_max(0) * normal
        self._sides = torch.where(is_changed, normal.sign(), self._sides)
        self._landings = torch.where(is_changed, left, self._landings)
        return g.masked_fill(is_changed if self._is_held is None else is_changed | self._is_held, 0)

    def settle(self) -> Tensor | None:
        """The last call's point is accepted. Under a clamp, returns the gradient to go on with."""
        if self._sides is None:
            return None
        self._is_held = (self._left == self._landings) & (self._sides * self._g < 0)
        return self._g.masked_fill(self._is_held, 0)

    def release(self) -> None:
        """For a point that the user may have changed."""
        self._is_held = None


def _is_a_clamp(before: Tensor, after: Tensor) -> bool:
    distinct = [len(set(each[:_SAMPLE].tolist())) for each in (before, after)]
    return len(before) == 1 or 0 < 2 * distinct[1] <= distinct[0]
