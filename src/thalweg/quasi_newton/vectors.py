"""A point, a direction and a trial point as NumPy vectors: the part of `Space` along a line."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from thalweg.box import Box
from thalweg.kernels import team
from thalweg.kernels.memory import address, empty_above_a_gap
from thalweg.kernels.records import CHAIN_BLOCK, LINK_SCRATCH
from thalweg.kernels.tiers import Tiered
from thalweg.quasi_newton.frame import State
from thalweg.quasi_newton.passes import Kind, Passes

Vector: TypeAlias = NDArray[Any]
Evaluate: TypeAlias = Callable[[Vector, Vector, float], tuple[float, Vector | None]]
"""From a point, a copy of it to give away and a ceiling, to the value and maybe the gradient."""

ROUTINES = Tiered("thalweg.quasi_newton.routines.history", run=2, block=2, aim=1, learn=1)
_ELEMENTS_FOR_A_THREAD = 3 * CHAIN_BLOCK


class Vectors:
    """`x` and `g` are the present point and its gradient, and `grad_norm` its projected size."""

    def __init__(
        self, x: Vector, g: Vector, box: Box | None, evaluate: Evaluate, memory: int
    ) -> None:
        self.x, self._box, self._evaluate = x, box, evaluate
        self.trial, self.d = empty_above_a_gap(x), np.zeros(x.size, x.dtype)
        sides = "none" if box is None else "uniform" if box.is_uniform else "each"
        self._passes = passes = Passes.of(Kind(_NAMES[x.itemsize], sides, memory))  # type: ignore[arg-type]
        scratch = passes.layout.end // 8
        partials = scratch + passes.most_links * LINK_SCRATCH
        self._block = np.zeros(partials + (x.size // CHAIN_BLOCK + 1) * passes.most_totals)
        self._address = start = address(self._block)
        self._state = state = State.from_address(start)
        state.size, state.scratch, state.partials = x.size, start + 8 * scratch, start + 8 * partials
        state.x, state.trial, state.d = address(x), address(self.trial), address(self.d)
        if box is not None:
            state.low, state.high = box.at(0)
            state.lower, state.upper = address(box.lower), address(box.upper)

        self._is_small = x.size <= CHAIN_BLOCK
        self._run = ROUTINES.function("run", self._is_small)
        self._threads = x.size // _ELEMENTS_FOR_A_THREAD
        if self._threads > 1:
            state.board, state.block = team.BOARD, ROUTINES.addresses["block"]
            state.threads, state.share = team.enlist(self._threads)
        self._place, self._measure = passes.place.address, passes.measure.address
        self.take_gradient(g)

    def take_gradient(self, g: Vector) -> None:
        """Set the gradient at x. The last step is not learnt from."""
        state = self._state
        self.g = self._trial_g = g
        state.g = state.trial_g = address(g)
        state.trial, state.pending = state.x, False
        self._run(self._address, self._measure)
        state.trial = address(self.trial)
        self.grad_norm, self._held = state.grad_norm, state.held

    def place(self, step: float) -> float:
        state = self._state
        self._copy = copy = np.empty(self.x.size, self.x.dtype)
        state.copy, state.step = address(copy), step
        self._run(self._address, self._place)
        self.move: float = state.move
        return self.move

    def evaluate(self, ceiling: float) -> tuple[float, float]:
        self._trial_g = self.g  # lets go of the one before
        value, g = self._evaluate(self.trial, self.__dict__.pop("_copy"), ceiling)
        if g is None:
            return value, math.nan
        state, self._trial_g = self._state, g
        state.trial_g = address(g)
        self._run(self._address, self._measure)
        return value, state.trial_slope

    def longest_step(self) -> float:
        if self._box is None:
            return math.inf
        self._run(self._address, self._passes.reach.address)
        return 1 / self._state.reach if self._state.reach > 0 else math.inf

    def accept(self, y_scale: float) -> None:
        state = self._state
        self.x, self.trial, self.g, self._trial_g = self.trial, self.x, self._trial_g, self.g
        state.x, state.trial, state.g, state.trial_g = state.trial, state.x, state.trial_g, state.g
        state.pending, state.y_scale = True, y_scale
        self.grad_norm, self._held = state.grad_norm, state.held


_NAMES = {4: "float32", 8: "float64"}
