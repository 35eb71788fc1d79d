"""Dense BFGS on NumPy vectors."""

import ctypes
import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thalweg import snapshot
from thalweg.box import Box
from thalweg.kernels.memory import Vector, address
from thalweg.kernels.native.team import Enlist
from thalweg.kernels.native.tiers import Routines
from thalweg.quasi_newton import scales
from thalweg.quasi_newton.frame import AS_IT_IS, GRADIENT, HIGH, KEPT, LOW, ROWS, STEP, Model
from thalweg.quasi_newton.methods import BFGS
from thalweg.quasi_newton.vectors import Evaluate, Vectors
from thalweg.settings import COUNT

ROUTINES = Routines("quasi_newton.routines.dense", learn=2, relearn=1, aim=2, step_in_box=1)

MOST_REVISITS = 10


def revisits_for(size: int) -> int:
    """The earlier steps that are learned again with each new one. Each costs a pass or two over
    the matrix, so from 317 variables there are none."""
    return min(MOST_REVISITS, 100_000 // size**2)


class Dense(Vectors):
    """The matrix and the widths are replaced, not changed, unless a step is being learned from."""

    is_dense = True
    _kept = "d _is_reviewing"

    def __init__(
        self,
        x: Vector,
        value: float,
        g: Vector,
        box: Box | None,
        evaluate: Evaluate,
        method: BFGS,
        enlist: Enlist,
    ) -> None:
        super().__init__(x, value, g, box, evaluate, method, enlist)
        size, self._is_reviewing = x.size, True
        revisits = revisits_for(size) if method.self_scaling else 0
        self._model = model = Model(size, method.self_scaling, revisits)
        self._model_address = ctypes.addressof(model)
        self._arrays: dict[str, NDArray[np.float64]] = {}
        self._point(
            inverse=np.empty((size, size)),
            widths=np.ones(size),
            pairs=np.empty((KEPT, 2, size)),
            recent=np.empty((revisits + 1, 2, size)),
            rows=np.empty((ROWS, size)),
        )
        if box:
            self._point(sides=np.empty((2, size)), columns=np.empty((size, size)))
            self._arrays["sides"][0], self._arrays["sides"][1] = box.lower, box.upper
            model.beyond = self._beyond

    @property
    def has_curvature(self) -> bool:
        return bool(self._model.is_known)

    @property
    def widths(self) -> Vector:
        self._learn()
        if self._model.is_known:
            return np.sqrt(np.abs(self._arrays["inverse"].diagonal()))
        with np.errstate(all="ignore"):
            return self._arrays["widths"] * math.sqrt(self._state.first_scale)

    def restart(self, scale: float, widths: Vector | None = None) -> None:
        super().restart(scale)
        self._model.is_known, self._model.count = False, 0
        self._is_reviewing = widths is None  # any that are given have been measured
        if widths is not None:
            self._point(widths=widths.astype(float))

    def assume(self, inverse: NDArray[Any]) -> None:
        """Go on from an estimate of the inverse Hessian."""
        super().restart(self._state.first_scale)
        self._model.is_known, self._model.count, self._is_reviewing = True, 0, False
        self._point(inverse=np.array(inverse, float, order="C"))

    def promise(self) -> float:
        """The fall that the model expects of its next step."""
        if not self._is_aimed:
            self._aim()
        return -self._state.slope / 2  # type: ignore[no-any-return]

    def inverse_hessian(self) -> NDArray[Any]:
        self._learn()
        return self._arrays["inverse"] if self.has_curvature else np.diag(self.widths**2)

    def snapshot(self) -> snapshot.Snapshot:
        saved, arrays, count = super().snapshot(), self._arrays, self._model.count
        inverse = arrays["inverse"] if self.has_curvature else None
        history = arrays["pairs"][:count]
        return saved | {
            "inverse": inverse,
            "widths": arrays["widths"],
            "history": history,
            "count": count,
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        super().restore(saved)
        model, arrays = self._model, self._arrays
        model.count, model.is_known = COUNT("count", saved["count"]), saved["inverse"] is not None
        snapshot.fill(arrays["pairs"][: model.count], saved["history"], "history")
        self._is_reviewing &= 0 <= model.count < KEPT  # a review reads that many pairs
        for name in ("widths", "inverse")[: 1 + model.is_known]:
            snapshot.fill(arrays[name], saved[name], name)

    def _point(self, **arrays: NDArray[np.float64]) -> None:
        self._arrays |= arrays
        for name, array in arrays.items():
            setattr(self._model, name, address(array))

    def _begin_search(self, copy: int) -> int:
        self._aim()
        return self._routines.start(self._address, AS_IT_IS, copy)  # type: ignore[no-any-return]

    def _aim(self) -> None:
        self._learn()
        _routines().aim(self._address, self._model_address)
        self._is_aimed = True

    def _learn(self) -> None:
        if not (self._state.pending and _routines().learn(self._address, self._model_address)):
            return
        if self._is_reviewing and scales.is_review_due(count := self._model.count):
            arrays = self._arrays
            if (widths := scales.reviewed(arrays["pairs"][:count], arrays["widths"])) is not None:
                self._point(widths=widths)
                _routines().relearn(self._model_address)
            self._is_reviewing = count < KEPT


def box_step(inverse: NDArray[Any], g: Vector, x: Vector, box: Box) -> tuple[Vector, float]:
    """The step to a quadratic model's minimum within the box, and the fall that it promises."""
    rows, columns = np.empty((ROWS, x.size)), np.empty((x.size, x.size))
    inverse, rows[GRADIENT] = np.ascontiguousarray(inverse, float), g
    rows[LOW], rows[HIGH] = (np.subtract(side, x, dtype=float) for side in (box.lower, box.upper))
    model = Model(x.size, inverse=address(inverse), rows=address(rows), columns=address(columns))
    _routines().step_in_box(ctypes.addressof(model))
    return rows[STEP], model.fall


def _routines() -> SimpleNamespace:
    return ROUTINES.compiled() or ROUTINES.interpreted()
