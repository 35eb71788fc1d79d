"""`Space` on NumPy vectors, but for the direction, which a subclass chooses."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from thalweg import snapshot
from thalweg.asking import Answer, Asking, Trial
from thalweg.box import Box
from thalweg.kernels.memory import Vector, address, empty_above_a_gap
from thalweg.kernels.native import team
from thalweg.kernels.native.tiers import Routines
from thalweg.kernels.records import CHAIN_BLOCK
from thalweg.quasi_newton.frame import AS_IT_IS, EVALUATE, MOVED, State
from thalweg.quasi_newton.line_search import Sample
from thalweg.quasi_newton.methods import BFGS, LBFGS
from thalweg.quasi_newton.passes import Passes, VectorKind
from thalweg.quasi_newton.space import Failure, Report

Evaluate: TypeAlias = Callable[[Trial], Asking[Answer]]
"""Asks for a trial, and for whatever else its gradient takes."""

ROUTINES = Routines("quasi_newton.routines.iteration", run=2, block=2, learn=1, start=3, respond=3)
_ELEMENTS_FOR_A_THREAD = 3 * CHAIN_BLOCK
_PRECISIONS = {4: "float32", 8: "float64"}


class Vectors(snapshot.Resumable, ABC):
    """Once it `_is_aimed`, `d` leads from the present point. In a box, finding it again would give
    other bits."""

    is_dense = False
    g: Any
    _last_g: Any
    _is_aimed: bool
    grad_norm: float

    def __init__(
        self,
        x: Vector,
        value: float,
        g: Vector,
        box: Box | None,
        evaluate: Evaluate,
        method: LBFGS | BFGS,
        enlist: team.Enlist,
    ) -> None:
        self.x, self._evaluate = x, evaluate
        self._trial, self.d = empty_above_a_gap(x), np.zeros(x.size, x.dtype)
        memory = (method.memory or 0) if isinstance(method, LBFGS) else 0
        sides = "none" if box is None else "uniform" if box.is_uniform else "each"
        ROUTINES.compiled()  # so that the compiler is at work while the loops are made
        self._passes = passes = Passes.of(VectorKind(_PRECISIONS[x.itemsize], sides, memory))
        self._block, self._address = passes.new_frame(x.size)
        self._state = state = State.from_address(self._address)
        state.x, state.trial, state.d = address(x), address(self._trial), address(self.d)
        state.value, state.c1, state.c2, self._box = value, method.c1, method.c2, box
        if box is not None:
            state.low, state.high = box.at(0)
            state.lower, state.upper = address(box.lower), address(box.upper)

        self._enlist, self._has_best_routines = enlist, False
        self._take_best_routines()
        self.take_gradient(g)

    @property
    def position(self) -> Vector:
        return self.x

    @property
    def _beyond(self) -> float:
        return 1 + 4 * float(np.finfo(self.d.dtype).eps)

    @abstractmethod
    def _learn(self) -> None:
        """From the last step, if that is still to do."""

    @abstractmethod
    def _begin_search(self, copy: int) -> int:
        """Set `d` and its slope, and return what the `start` routine does."""

    def step(self, noise: float) -> Asking[Report | Failure]:
        if not self._has_best_routines:
            self._take_best_routines()
        state, x, routines = self._state, self.x, self._routines
        state.noise, copy = noise, np.empty(x.size, x.dtype)
        if self._is_aimed:
            status = routines.start(self._address, AS_IT_IS, address(copy))
        else:
            status, self._is_aimed = self._begin_search(address(copy)), True
        while status == EVALUATE:
            self._last_g = g = None  # frees a vector for the objective
            value, g = yield from self._evaluate(Trial(self._trial, copy, state.ceiling))
            state.trial_value, copy = value, np.empty(x.size, x.dtype)
            status = routines.respond(self._address, 0 if g is None else address(g), address(copy))
        if status == MOVED:
            self.x, self._trial, self.g, self._last_g = self._trial, x, g, self.g
            self._is_aimed = False
            return state.step, state.trials, state.surplus, state.value, state.grad_norm
        log = self._part(self._passes.layout.refused, 3 * state.trials).reshape(-1, 3)
        return Failure(state.slope, [Sample(*trial) for trial in log.tolist()])

    def aim_along(self, d: Vector) -> None:
        self.d[:] = d
        if box := self._box:  # a hair beyond a bound that it reaches, so that clipping lands on it
            lands = (d <= box.lower - self.x) | (d >= box.upper - self.x)
            self.d[lands] *= self._beyond
        self._state.slope, self._is_aimed = d @ self.g, True

    def jump(self, x: Vector, value: float, g: Vector) -> None:
        self._learn()
        state, (self.x, self._trial) = self._state, (self._trial, self.x)
        state.x, state.trial = state.trial, state.x
        self.relocate(x, value, g)

    def doubts_widths(self) -> bool:
        """A dense model mends its own."""
        return False

    def promise(self) -> float:
        raise TypeError("only a dense model knows its next step before the search")

    def assume(self, inverse: NDArray[Any]) -> None:
        raise TypeError("only a dense model takes a matrix")

    def restart(self, scale: float, widths: Vector | None = None) -> None:
        self._state.first_scale, self._state.pending, self._is_aimed = scale, False, False

    def take_gradient(self, g: Vector) -> None:
        self._learn()  # while the two gradients of the last step are alike
        state = self._state
        self.g, self._last_g, self._is_aimed = g, None, False
        state.g = state.trial_g = address(g)
        state.trial = state.x
        self._routines.run(self._address, state.measure)
        state.trial, state.held = address(self._trial), state.trial_held
        self.grad_norm = state.trial_grad_norm

    def relocate(self, x: Vector, value: float, g: Vector) -> None:
        self._learn()
        self.x[:], self._state.value = x, value
        self.take_gradient(g)

    def snapshot(self) -> snapshot.Snapshot:
        self._learn()
        slope = self._state.slope if self._is_aimed else None
        return super().snapshot() | {"first_scale": self._state.first_scale, "slope": slope}

    def restore(self, saved: Mapping[str, Any]) -> None:
        super().restore(saved)
        snapshot.put_back(self._state, "first_scale", saved, signed="")
        if saved.get("slope") is not None:
            self._state.slope, self._is_aimed = saved["slope"], True

    def _take_best_routines(self) -> None:
        """Interpreted, compiled, or compiled and threaded: as far as the compiler has got."""
        is_native, state = self._passes.loops.is_native, self._state
        compiled = ROUTINES.compiled() if is_native else None
        self._routines = compiled or ROUTINES.interpreted()
        self._has_best_routines = compiled is not None or not is_native
        if compiled and state.size >= 2 * _ELEMENTS_FOR_A_THREAD:
            state.block, wanted = ROUTINES.addresses["block"], state.size // _ELEMENTS_FOR_A_THREAD
            state.threads, state.share, state.board = self._enlist(wanted)
            self._has_best_routines = team.ROUTINES.compiled() is not None

    def _part(self, offset: int, size: int) -> NDArray[np.float64]:
        return self._block[offset // 8 : offset // 8 + size]
