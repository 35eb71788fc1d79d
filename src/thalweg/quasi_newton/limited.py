"""L-BFGS-B: a ring of the last few steps as the model of the curvature."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from thalweg import snapshot
from thalweg.box import Box
from thalweg.kernels.memory import Vector, address
from thalweg.kernels.native.tiers import Routines
from thalweg.quasi_newton import scales
from thalweg.quasi_newton.frame import AIM, AS_IT_IS, COMBINE, FAILED, NEEDS_BOX
from thalweg.quasi_newton.home import Home
from thalweg.quasi_newton.methods import LBFGS
from thalweg.quasi_newton.recursion import weights
from thalweg.quasi_newton.space import Evaluate, Space

MAX_BOUNDED_VARIABLES = 2**31 - 1

BOX_ROUTINES = Routines("quasi_newton.routines.subspace", weigh_in_box=1)


_RING = {name: name for name in ("newest", "count", "ranks", "scale")}
"""The slot of the last pair, the pairs in use, the slots ever filled, and the last sᵀy / yᵀy."""


class LimitedMemory(Space):
    def __init__(
        self,
        x: Vector,
        value: float,
        g: Vector,
        box: Box | None,
        evaluate: Evaluate,
        method: LBFGS,
        home: Home,
    ) -> None:
        if box is not None and x.size > MAX_BOUNDED_VARIABLES:
            raise ValueError(f"LBFGS takes at most {MAX_BOUNDED_VARIABLES:,} variables with bounds")
        super().__init__(x, value, g, box, evaluate, method, home)
        state, width = self._state, 2 * self._passes.kind.memory
        self._widths: Any = None
        self._history, rows = home.history(width, self.position)
        self._part("history").view(np.int64)[:] = rows
        state.s, state.y = map(int, rows[:2])  # a restored history is read before any pair is new
        self._arrays: dict[str, NDArray[Any]] = {"gram": self._part("gram").reshape(width, width)}
        """Those that change in place between two steps."""
        if box is not None:
            fixed, self._heap = np.zeros(x.size, np.int8), np.empty(x.size + 1, np.int32)
            self._arrays |= {
                "fixed": fixed,
                "fixed_gram": self._part("fixed_gram").reshape(width, -1),
            }
            state.fixed, state.heap = address(fixed), address(self._heap)

    @property
    def has_curvature(self) -> bool:
        self._learn()
        return bool(self._state.count)

    @property
    def widths(self) -> Vector | float:
        root = math.sqrt(self._scale())
        return root if self._widths is None else root * self._home.fetch(self._widths)

    def doubts_widths(self) -> bool:
        """Whether the last steps suggest that the variables' scales should be measured."""
        self._learn()
        state, stride = self._state, self._state.size // scales.SAMPLE | 1
        if state.count < 4:
            return False
        slots = 2 * ((state.newest - np.arange(min(state.count, 10))) % state.memory)
        sample = self._home.sample(self._history, (slots[:, None] + (0, 1)).ravel(), stride)
        pairs = sample.reshape(len(slots), 2, -1)
        return scales.look_wrong(pairs, self._whole_gram()[slots, slots + 1])

    def restart(self, scale: float, widths: Vector | None = None) -> None:
        super().restart(scale)
        if widths is not None:
            self._scale_by(self._home.adopt(np.ascontiguousarray(widths, self._passes.kind.dtype)))
        if (state := self._state).ranks:
            state.count, state.ranks, state.newest = 0, 0, -1
            for name in ("gram", "fixed_gram", "products", "projections", "weights"):
                self._part(name)[:] = 0

    def inverse_hessian(self) -> InverseHessian | None:
        """None if that would bring the whole history to the host."""
        if not isinstance(self._history, np.ndarray):
            return None
        state, scale = self._state, self._scale()
        history, gram = self._history[: 2 * state.ranks], self._whole_gram()
        return InverseHessian(history, gram, state.newest, state.count, scale, self._widths)

    def snapshot(self) -> snapshot.Snapshot:
        saved = super().snapshot() | snapshot.take(self._state, _RING)
        saved.update((name, array.copy()) for name, array in self._arrays.items())
        return saved | {"history": self._history[: 2 * self._state.ranks], "widths": self._widths}

    def restore(self, saved: Mapping[str, Any]) -> None:
        state, found = self._state, len(saved["gram"]) // 2
        if found != state.memory:
            raise ValueError(f"the saved memory is {found}, and this one is {state.memory}")
        if not (
            0 <= saved["count"] <= saved["ranks"] <= found
            and -1 <= saved["newest"] < saved["ranks"]
        ):
            raise ValueError("the saved history is damaged")
        super().restore(saved)
        snapshot.put_back(state, _RING, saved)
        snapshot.fill(self._history[: 2 * state.ranks], saved["history"], "history")
        for name, array in self._arrays.items():
            if saved.get(name) is not None:
                snapshot.fill(array, saved[name], name)
        if (widths := saved.get("widths")) is not None:
            self._scale_by(snapshot.fill(self._home.copy(self.position), widths, "widths"))
        if (fixed := self._arrays.get("fixed")) is not None:
            fixed[:] = fixed != 0
            state.fixed_count = np.count_nonzero(fixed)

    def _begin_search(self, copy: int) -> int:
        start = self._routines.start
        status: int = start(self._address, AIM, copy)
        if status == NEEDS_BOX:
            (BOX_ROUTINES.compiled() or BOX_ROUTINES.interpreted()).weigh_in_box(self._address)
            status = start(self._address, COMBINE, copy)
            if status == FAILED and not self._state.slope < 0:
                self._retreat()
                status = start(self._address, AS_IT_IS, copy)
        return status

    def _scale(self) -> float:
        return self._state.scale if self.has_curvature else self._state.first_scale  # type: ignore[no-any-return]

    def _scale_by(self, widths: Any) -> None:
        self._widths, self._state.width = widths, self._home.address(widths)
        self._passes = self._home.passes(self._passes.kind._replace(is_scaled=True))
        self._passes.take_over(self._state)
        self._state.threads = 0
        self._take_best_routines()

    def _whole_gram(self) -> NDArray[np.float64]:
        return np.asarray(self._arrays["gram"] + self._arrays.get("fixed_gram", 0), float)

    def _learn(self) -> None:
        if self._state.pending:
            d = self.d.copy() if self._box else None  # which learning in a box writes over
            self._routines.learn(self._address)
            if d is not None:
                self.d[:] = d

    def _retreat(self) -> None:
        """The projection leads uphill, so stop at the first bound past the Cauchy point."""
        measure, shorten = self._passes.retreat()
        self._routines.run(self._address, measure.address)
        self._state.step = 1 / max(self._state.reach, 1.0)
        self._routines.run(self._address, shorten.address)


class InverseHessian:
    """L-BFGS's estimate of the inverse Hessian, as an operator on flat vectors.

    It rests on the last few steps, and is diagonal across the directions that
    they left out. `scipy.sparse.linalg.aslinearoperator` takes it.
    """

    def __init__(
        self,
        history: NDArray[Any],
        gram: NDArray[Any],
        newest: int,
        count: int,
        scale: float,
        widths: Vector | None = None,
    ) -> None:
        self._history, self._recursion = history, (gram, newest, count, scale)
        self._widths = np.ones(1) if widths is None else widths
        self.shape, self.dtype = (history.shape[1],) * 2, history.dtype

    def __matmul__(self, other: ArrayLike) -> NDArray[Any]:
        v, history = np.asarray(other), self._history
        widths = self._widths.reshape(-1, *[1] * (v.ndim - 1))
        v = widths * v
        return widths * (self._recursion[-1] * v - history.T @ (self._middle @ (history @ v)))  # type: ignore[no-any-return]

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
        (gram, newest, count, scale), used = self._recursion, len(self._history)
        middle = np.empty((used, used))
        for k, unit in enumerate(np.eye(used, len(gram))):
            middle[:, k] = weights(gram, unit, newest, count, scale, np.zeros(len(gram)))[:used]
        return middle


class DenseInverseHessian(InverseHessian):
    """The same interface, for an L-BFGS that has kept all of its steps."""

    def __init__(self, matrix: NDArray[Any]) -> None:
        self._matrix, self.shape, self.dtype = matrix, matrix.shape, matrix.dtype

    def __matmul__(self, other: ArrayLike) -> NDArray[Any]:
        return self._matrix @ np.asarray(other)  # type: ignore[no-any-return]

    dot = matvec = rmatvec = matmat = __matmul__

    def __repr__(self) -> str:
        return f"<InverseHessian of shape {self.shape}>"
