"""Dense BFGS on NumPy vectors."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thalweg.box import Box
from thalweg.kernels.memory import Vector
from thalweg.kernels.team import Enlist
from thalweg.quasi_newton.box_step import box_step
from thalweg.quasi_newton.frame import AS_IT_IS
from thalweg.quasi_newton.inverse import DenseInverse
from thalweg.quasi_newton.methods import BFGS
from thalweg.quasi_newton.vectors import Evaluate, Vectors

_ELEMENTS_IN_CACHE = 1 << 15


class Dense(Vectors):
    is_dense = True
    _kept, _parts = "d", ("_inverse",)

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
        matrix = np.zeros((x.size, x.size))
        self._inverse = DenseInverse(np, matrix, method.self_scaling, _ELEMENTS_IN_CACHE)

    @property
    def has_curvature(self) -> bool:
        return self._inverse.is_known

    @property
    def widths(self) -> Vector:
        self._learn()
        inverse = self._inverse
        with np.errstate(all="ignore"):
            if inverse.is_known:
                return np.sqrt(inverse.matrix.diagonal())  # type: ignore[no-any-return]
            return inverse.widths * math.sqrt(self._state.first_scale)

    def restart(self, scale: float, widths: Vector | None = None) -> None:
        super().restart(scale)
        self._inverse.forget()
        if widths is not None:
            self._inverse.widths = widths.astype(float)

    def assume(self, inverse: NDArray[Any]) -> None:
        """Go on from an estimate of the inverse Hessian."""
        super().restart(self._state.first_scale)
        self._inverse.assume(inverse)

    def promise(self) -> float:
        """The fall that the model expects of its next step."""
        if not self._is_aimed:
            self._aim()
        return -self._state.slope / 2  # type: ignore[no-any-return]

    def inverse_hessian(self) -> NDArray[Any]:
        self._learn()
        return self._inverse.matrix if self.has_curvature else np.diag(self.widths**2)

    def _begin_search(self, copy: int) -> int:
        self._aim()
        return self._routines.start(self._address, AS_IT_IS, copy)  # type: ignore[no-any-return]

    @np.errstate(all="ignore")
    def _aim(self) -> None:
        self._absorb()
        g, inverse, box = self.g, self._inverse, self._box
        if not inverse.is_known:
            d = -self._state.first_scale * inverse.widths * (inverse.widths * g)
            d = np.clip(d, box.lower - self.x, box.upper - self.x) if box else d
        else:
            d = box_step(inverse.matrix, g, self.x, box)[0] if box else -(inverse.matrix @ g)
        self.aim_along(d)

    @np.errstate(all="ignore")
    def _learn(self) -> None:
        self._absorb()

    def _absorb(self) -> None:
        state = self._state
        if state.pending:
            state.pending = False
            s = np.subtract(self.x, self._trial, dtype=float)
            y = np.subtract(self.g, self._last_g, dtype=float)
            y *= state.y_scale
            if self._box and state.held:
                y[s == 0] = 0  # the model is of the variables that are free to move
            self._inverse.learn(s, y, -state.step * (s @ self._last_g))
