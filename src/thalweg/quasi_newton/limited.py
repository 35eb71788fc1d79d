"""L-BFGS-B on NumPy vectors."""

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from thalweg.box import Box
from thalweg.kernels.memory import address
from thalweg.kernels.tiers import Tiered
from thalweg.quasi_newton.frame import NEEDS_BOX
from thalweg.quasi_newton.recursion import weights
from thalweg.quasi_newton.vectors import ROUTINES, Evaluate, Vector, Vectors

MAX_BOUNDED_VARIABLES = 2**31 - 1

_BOX_ROUTINES = Tiered("thalweg.quasi_newton.routines.subspace", weigh_in_box=1)


class LimitedMemory(Vectors):
    def __init__(self, x: Vector, g: Vector, box: Box | None, evaluate: Evaluate, memory: int):
        if box is not None and x.size > MAX_BOUNDED_VARIABLES:
            raise ValueError(f"LBFGS takes at most {MAX_BOUNDED_VARIABLES:,} variables with bounds")
        super().__init__(x, g, box, evaluate, memory)
        state, layout = self._state, self._passes.layout
        state.memory, state.itemsize, state.newest = memory, x.itemsize, -1
        for name, offset in zip(layout._fields[:-1], layout, strict=False):
            setattr(state, name, self._address + offset)
        for name, chain in self._passes.for_routines.items():
            setattr(state, name, chain.address)
        self._history = np.empty((2 * memory, x.size), x.dtype)
        first, stride = address(self._history), x.nbytes
        self._part(layout.history, 2 * memory).view(np.int64)[:] = np.arange(
            first, first + 2 * memory * stride, stride
        )
        if box is not None:
            self._fixed, self._heap = np.zeros(x.size, np.int8), np.empty(x.size, np.int32)
            state.fixed, state.heap = address(self._fixed), address(self._heap)
        self._aim = ROUTINES.function("aim", self._is_small)

    @property
    def has_curvature(self) -> bool:
        return bool(self._state.count)

    def aim(self, first_scale: float) -> float:
        state = self._state
        state.first_scale, state.held = first_scale, self._held
        if self._aim(self._address) == NEEDS_BOX:
            self._weigh_in_box(self._address)
            self._run(self._address, state.combine)
            if not state.slope < 0:
                self._retreat()
        return state.slope  # type: ignore[no-any-return]

    def forget(self) -> None:
        state, layout = self._state, self._passes.layout
        state.count = state.ranks = state.pending = 0
        state.newest = -1
        self._block[layout.gram // 8 : layout.factor // 8] = 0

    def inverse_hessian(self) -> "InverseHessian":
        state, layout = self._state, self._passes.layout
        if state.pending:
            state.held = self._held
            ROUTINES.function("learn", self._is_small)(self._address)
        width, used = 2 * state.memory, 2 * state.ranks
        gram = self._part(layout.gram, width * width)
        if self._box is not None:
            gram = gram + self._part(layout.fixed_gram, width * width)
        scale = state.scale if state.count else 1.0
        gram = gram.reshape(width, width)
        return InverseHessian(self._history[:used], gram, state.newest, state.count, scale)

    @functools.cached_property
    def _weigh_in_box(self) -> Any:
        return _BOX_ROUTINES.function("weigh_in_box", self._is_small)

    def _retreat(self) -> None:
        """The projection leads uphill, so stop at the first bound past the Cauchy point."""
        measure, shorten = self._passes.retreat
        self._run(self._address, measure.address)
        self._state.step = 1 / max(self._state.reach, 1.0)
        self._run(self._address, shorten.address)

    def _part(self, offset: int, size: int) -> NDArray[np.float64]:
        return self._block[offset // 8 : offset // 8 + size]


class InverseHessian:
    """L-BFGS's estimate of the inverse Hessian, as an operator on flat vectors.

    It rests on the last few steps, and is a multiple of the identity across the directions that
    they left out. `scipy.sparse.linalg.aslinearoperator` takes it.
    """

    def __init__(
        self, history: NDArray[Any], gram: NDArray[Any], newest: int, count: int, scale: float
    ) -> None:
        self._history, self._recursion = history, (gram, newest, count, scale)
        self.shape, self.dtype = (history.shape[1],) * 2, history.dtype

    def __matmul__(self, other: ArrayLike) -> NDArray[Any]:
        v, history = np.asarray(other), self._history
        return self._recursion[-1] * v - history.T @ (self._middle @ (history @ v))  # type: ignore[no-any-return]

    dot = matvec = rmatvec = matmat = __matmul__

    def todense(self) -> NDArray[Any]:
        return self @ np.eye(self.shape[0])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.todense(), dtype)

    def __repr__(self) -> str:
        return f"<InverseHessian of shape {self.shape}, from {self._recursion[2]} steps>"

    @functools.cached_property
    def _middle(self) -> NDArray[np.float64]:
        """The recursion is linear in the products, so this matrix stands for it."""
        (gram, *rest), used = self._recursion, len(self._history)
        middle = np.empty((used, used))
        for k, unit in enumerate(np.eye(used, len(gram))):
            middle[:, k] = weights(gram, unit, *rest, np.zeros(len(gram)))[:used]
        return middle
