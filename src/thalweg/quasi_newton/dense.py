"""Dense BFGS on NumPy vectors."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from thalweg.kernels.memory import Vector
from thalweg.kernels.team import Enlist
from thalweg.quasi_newton.frame import AS_IT_IS
from thalweg.quasi_newton.inverse import DenseInverse
from thalweg.quasi_newton.methods import BFGS
from thalweg.quasi_newton.vectors import Evaluate, Vectors

_ELEMENTS_IN_CACHE = 1 << 15


class Dense(Vectors):
    _kept, _parts = "d", ("_inverse",)

    def __init__(
        self, x: Vector, value: float, g: Vector, evaluate: Evaluate, method: BFGS, enlist: Enlist
    ) -> None:
        super().__init__(x, value, g, None, evaluate, method, enlist)
        matrix = np.zeros((x.size, x.size))
        self._inverse = DenseInverse(np, matrix, method.self_scaling, _ELEMENTS_IN_CACHE)

    @property
    def has_curvature(self) -> bool:
        return self._inverse.is_known

    def restart(self, scale: float) -> None:
        super().restart(scale)
        self._inverse.is_known = False

    def assume(self, inverse: NDArray[Any]) -> None:
        """Start from an estimate of the inverse Hessian."""
        self._inverse.matrix[:], self._inverse.is_known = inverse, True

    def inverse_hessian(self) -> NDArray[Any]:
        self._learn()
        return self._inverse.matrix if self.has_curvature else np.eye(self.x.size)

    def _begin_search(self, copy: int) -> int:
        state, g, inverse = self._state, self.g, self._inverse
        with np.errstate(all="ignore"):
            self._absorb()
            direction = -(inverse.matrix @ g) if inverse.is_known else -state.first_scale * g
            self.d[:], state.slope = direction, direction @ g
        return self._routines.start(self._address, AS_IT_IS, copy)  # type: ignore[no-any-return]

    def _learn(self) -> None:
        with np.errstate(all="ignore"):
            self._absorb()

    def _absorb(self) -> None:
        state = self._state
        if state.pending:
            state.pending = False
            s = np.subtract(self.x, self._trial, dtype=float)
            y = np.subtract(self.g, self._last_g, dtype=float)
            y *= state.y_scale
            self._inverse.learn(s, y, -state.step * (s @ self._last_g))
