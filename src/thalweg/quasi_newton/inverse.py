"""BFGS's dense estimate of the inverse Hessian, on any kind of array."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from thalweg.kernels.memory import Vector
from thalweg.ops import Real, maximum
from thalweg.quasi_newton import scales
from thalweg.snapshot import Resumable, Snapshot, fill

_REMEMBERED = 64
"""The first steps, which are learned from again if they show that the scales were wrong."""


def growth_of(promise: Real, curvature: Real) -> Real:
    """The σ of self-scaling. `promise` is sᵀH⁻¹s, the model's own curvature along the step."""
    return maximum(1.0, promise / curvature)


def factors(xp: Any, image: Any, s: Any, y: Any, curvature: Real, growth: Real) -> tuple[Any, Any]:
    """Matrices whose product, added to σH, gives σ (I − ρ s yᵀ) H (I − ρ y sᵀ) + ρ s sᵀ.

    `image` is Hy, `growth` is σ, and `curvature` is sᵀy = 1 / ρ.
    """
    image = image * (growth / curvature)
    w = (y @ image + 1) / (2 * curvature) * s - image
    rows = xp.concatenate([s, w, s]).reshape(3, -1)
    return rows[:2].T, rows[1:]


class DenseInverse(Resumable):
    """`matrix` is square, float64 and of the namespace `xp`, as the vectors given to it must be.

    An update passes over it in blocks of about `block` elements. Before the first, it is a multiple
    of the squares of `widths`, which is a NumPy vector.
    """

    _kept = "matrix is_known widths"

    def __init__(self, xp: Any, matrix: Any, self_scaling: bool, block: int) -> None:
        self._xp, self.matrix, self._self_scaling = xp, matrix, self_scaling
        self._rows, self.is_known = max(1, block // len(matrix)), False
        self.widths: Vector = np.ones(len(matrix))
        self._pairs: list[tuple[Any, Any, float]] | None = []
        self._on_host: Callable[[Any], Vector] = (
            np.asarray if xp is np else lambda v: v.cpu().numpy()
        )

    def beside(self, vector: Vector) -> Any:
        """A NumPy array, where the matrix is."""
        return vector if self._xp is np else self.matrix.new_tensor(vector)

    def forget(self) -> None:
        self.is_known, self._pairs = False, []

    def assume(self, matrix: Vector) -> None:
        """Start from a measured inverse. The last matrix is left as it was, for a snapshot."""
        self.matrix, self.is_known, self._pairs = self.beside(np.array(matrix, float)), True, None

    def learn(self, s: Any, y: Any, promise: Any) -> None:
        curvature = float(s @ y)
        if not 0 < curvature < math.inf:
            return
        if not self.is_known:
            self._begin(s, y, is_cautious=True)
        growth = (
            growth_of(float(promise), curvature) if self._self_scaling and self.is_known else 1.0
        )
        self._update(s, y, curvature, growth)
        self.is_known = True
        if self._pairs is not None:
            self._pairs = [*self._pairs, (s, y, curvature)]
            if scales.is_review_due(len(self._pairs)):
                self._review(self._pairs)
            if len(self._pairs) == _REMEMBERED:
                self._pairs = None

    def snapshot(self) -> Snapshot:
        pairs = self._pairs and np.array(
            [list(map(self._on_host, pair[:2])) for pair in self._pairs]
        )
        return super().snapshot() | {"pairs": pairs}

    def restore(self, saved: Mapping[str, Any]) -> None:
        super().restore({"widths": None} | dict(saved))
        self._pairs = None
        if (pairs := saved.get("pairs")) is not None:
            pairs = (
                fill(np.empty((len(pairs), 2, len(self.matrix))), pairs, "steps")
                if len(pairs)
                else []
            )
            self._pairs = [(s, y, float(s @ y)) for s, y in map(self.beside, pairs)]

    def _begin(self, s: Any, y: Any, is_cautious: bool) -> None:
        """The larger multiple suits a model that is about to learn from many steps."""
        widths = self.beside(self.widths)
        s, y = s / widths, y * widths
        scale = (s @ y) / (y @ y) if is_cautious else (s @ s) ** 0.5 / (y @ y) ** 0.5
        self.matrix[:] = 0
        self.matrix.reshape(-1)[:: len(s) + 1] = widths * widths * scale

    def _update(self, s: Any, y: Any, curvature: float, growth: float) -> None:
        left, right = factors(self._xp, self.matrix @ y, s, y, curvature, growth)
        for start in range(0, len(s), self._rows):
            rows = self.matrix[start : start + self._rows]
            if growth != 1:
                rows *= growth
            rows += left[start : start + self._rows] @ right

    def _review(self, pairs: list[tuple[Any, Any, float]]) -> None:
        on_host = ((self._on_host(s), self._on_host(y), curvature) for s, y, curvature in pairs)
        change = scales.from_pairs(on_host) / self.widths
        if scales.are_unlike(change):
            self.widths = self.widths * scales.filled(change)
            self._begin(*pairs[-1][:2], is_cautious=False)
            for s, y, curvature in pairs:
                self._update(s, y, curvature, 1.0)
