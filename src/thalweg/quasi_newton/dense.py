"""Dense BFGS: a whole inverse Hessian as the model of the curvature."""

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
from thalweg.kernels.native.tiers import Routines
from thalweg.quasi_newton import scales
from thalweg.quasi_newton.frame import AS_IT_IS, GRADIENT, HIGH, KEPT, LOW, ROWS, STEP, Model
from thalweg.quasi_newton.home import Home
from thalweg.quasi_newton.methods import BFGS
from thalweg.quasi_newton.space import Evaluate, Space
from thalweg.settings import COUNT

ROUTINES = Routines("quasi_newton.routines.dense", learn=2, relearn=1, aim=2, step_in_box=1)

MOST_REVISITS = 10


def revisits_for(size: int) -> int:
    """The earlier steps that are learned again with each new one. Each costs a pass or two over
    the matrix, so from 317 variables there are none."""
    return min(MOST_REVISITS, 100_000 // size**2)


class Dense(Space):
    """The matrix and the widths are replaced, not changed, unless a step is being learned from."""

    is_dense = True
    _inverse: Any

    def __init__(
        self,
        x: Vector,
        value: float,
        g: Vector,
        box: Box | None,
        evaluate: Evaluate,
        method: BFGS,
        home: Home,
    ) -> None:
        super().__init__(x, value, g, box, evaluate, method, home)
        size, self._is_reviewing = x.size, True
        revisits = revisits_for(size) if method.self_scaling else 0
        self._model = model = Model(size, method.self_scaling, revisits)
        self._model_address = ctypes.addressof(model)
        self._arrays: dict[str, NDArray[np.float64]] = {}
        self._new_inverse()
        self._point(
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
            return np.sqrt(np.abs(snapshot.on_host(self._inverse.diagonal())))  # type: ignore[no-any-return]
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
        self._new_inverse()
        snapshot.fill(self._inverse, inverse, "inverse")

    def promise(self) -> float:
        """The fall that the model expects of its next step."""
        if not self._is_aimed:
            self._aim()
        return -self._state.slope / 2  # type: ignore[no-any-return]

    def inverse_hessian(self) -> NDArray[Any]:
        self._learn()
        return snapshot.on_host(self._inverse) if self.has_curvature else np.diag(self.widths**2)

    def snapshot(self) -> snapshot.Snapshot:
        saved, arrays, count = super().snapshot(), self._arrays, self._model.count
        return saved | {
            "inverse": self._inverse if self.has_curvature else None,
            "widths": arrays["widths"],
            "history": arrays["pairs"][:count],
            "is_reviewing": self._is_reviewing,
            "count": count,
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        super().restore(saved)
        model, arrays = self._model, self._arrays
        model.count, model.is_known = COUNT("count", saved["count"]), saved["inverse"] is not None
        snapshot.fill(arrays["pairs"][: model.count], saved["history"], "history")
        self._is_reviewing = bool(saved["is_reviewing"]) and model.count < KEPT
        snapshot.fill(arrays["widths"], saved["widths"], "widths")
        if model.is_known:
            snapshot.fill(self._inverse, saved["inverse"], "inverse")

    def _new_inverse(self) -> None:
        self._inverse = np.empty((self._model.size,) * 2)
        self._model.inverse = address(self._inverse)

    def _model_routines(self) -> SimpleNamespace:
        return _routines()

    def _point(self, **arrays: NDArray[np.float64]) -> None:
        self._arrays |= arrays
        for name, array in arrays.items():
            setattr(self._model, name, address(array))

    def _begin_search(self, copy: int) -> int:
        self._aim()
        return self._routines.start(self._address, AS_IT_IS, copy)  # type: ignore[no-any-return]

    def _aim(self) -> None:
        self._learn()
        self._model_routines().aim(self._address, self._model_address)
        self._is_aimed = True

    def _learn(self) -> None:
        if not self._state.pending:
            return
        if not self._model_routines().learn(self._address, self._model_address):
            return
        if self._is_reviewing and scales.is_review_due(count := self._model.count):
            arrays = self._arrays
            if (widths := scales.reviewed(arrays["pairs"][:count], arrays["widths"])) is not None:
                self._point(widths=widths)
                self._model_routines().relearn(self._model_address)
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
