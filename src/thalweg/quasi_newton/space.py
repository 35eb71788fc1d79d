"""A point and the search from it. A subclass models the curvature, and so chooses the direction."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thalweg import snapshot
from thalweg.asking import Answer, Asking, Trial
from thalweg.box import Box
from thalweg.kernels.memory import Vector, address
from thalweg.kernels.native import team
from thalweg.kernels.native.tiers import Routines
from thalweg.kernels.records import CHAIN_BLOCK
from thalweg.quasi_newton.frame import AS_IT_IS, EVALUATE, MOVED, State
from thalweg.quasi_newton.home import Home
from thalweg.quasi_newton.line_search import Sample
from thalweg.quasi_newton.methods import BFGS, LBFGS
from thalweg.quasi_newton.passes import VectorKind

type Evaluate = Callable[[Trial], Asking[Answer]]
"""Asks for a trial, and for whatever else its gradient takes."""
type Report = tuple[float, int, float, float, float]
"""Of a step: its length along d; the trials that were refused; the `surplus` over what the slopes
promised; and the value and the size of the projected gradient at its end."""

ROUTINES = Routines("quasi_newton.routines.iteration", run=2, block=2, learn=1, start=3, respond=3)
_ELEMENTS_FOR_A_THREAD = 3 * CHAIN_BLOCK
_PRECISIONS = {4: "float32", 8: "float64"}


class Failure(NamedTuple):
    """A search that found nothing: the slope that it started with, and the trials that it made."""

    slope: float
    trials: list[Sample]


class Space(ABC):
    """`position` and `gradient` live in the `Home`. `x`, `g` and `d` are NumPy's, and may have to
    be fetched. `grad_norm` is as of the last `take_gradient`; a step reports its own."""

    is_dense = False
    """Whether the model is a whole matrix."""
    gradient: Any
    grad_norm: float
    _last_gradient: Any
    _is_aimed: bool
    """Whether `d` leads from the present point."""

    def __init__(
        self,
        x: Vector,
        value: float,
        g: Vector,
        box: Box | None,
        evaluate: Evaluate,
        method: LBFGS | BFGS,
        home: Home,
    ) -> None:
        self.position, self._evaluate, self._home = home.adopt(x), evaluate, home
        self._trial, self._direction = home.trial_and_direction(self.position)
        memory = (method.memory or 0) if isinstance(method, LBFGS) else 0
        sides = "none" if box is None else "uniform" if box.is_uniform else "each"
        ROUTINES.compiled()  # so that the compiler is at work while the loops are made
        self._passes = passes = home.passes(VectorKind(_PRECISIONS[x.itemsize], sides, memory))
        self._block, self._address = passes.new_frame(x.size)
        self._state = state = State.from_address(self._address)
        vectors = self.position, self._trial, self._direction
        state.x, state.trial, state.d = map(home.address, vectors)
        state.value, state.c1, state.c2, self._box = value, method.c1, method.c2, box
        self.limit_steps(math.inf)
        if box is not None:
            state.low, state.high = box.at(0)
            state.lower, state.upper = address(box.lower), address(box.upper)
        self._take_best_routines()
        self.take_gradient(g)

    @property
    def x(self) -> Vector:
        return self._home.fetch(self.position)

    @property
    def g(self) -> Vector:
        return self._home.fetch(self.gradient)

    @property
    def d(self) -> Vector:
        """The direction of the last search."""
        return self._home.fetch(self._direction)

    @property
    @abstractmethod
    def has_curvature(self) -> bool:
        """Whether the direction rests on any earlier step."""

    @property
    @abstractmethod
    def widths(self) -> Any:
        """The model's 1 / √curvature: a NumPy vector, or one number for all variables."""

    @abstractmethod
    def inverse_hessian(self) -> Any: ...

    @abstractmethod
    def _learn(self) -> None:
        """From the last step, if that is still to do."""

    @abstractmethod
    def _begin_search(self, copy: int) -> int:
        """Set `d` and its slope, and return what the `start` routine does."""

    def step(self, noise: float) -> Asking[Report | Failure]:
        """Learn from the last step, choose a direction, search along it and move there.

        `noise` is the rounding error of the objective's values.
        """
        if not self._has_best_routines:
            self._take_best_routines()
        state, trial, routines = self._state, self._trial, self._routines
        address, to_give_away = self._home.address, self._home.to_give_away
        state.noise, copy = noise, to_give_away(trial)
        if self._is_aimed:
            status = routines.start(self._address, AS_IT_IS, address(copy))
        else:
            status, self._is_aimed = self._begin_search(address(copy)), True
        while status == EVALUATE:
            self._last_gradient = g = None  # frees a vector for the objective
            value, g = yield from self._evaluate(Trial(trial, copy, state.ceiling))
            state.trial_value, copy = value, to_give_away(trial)
            status = routines.respond(self._address, 0 if g is None else address(g), address(copy))
        if status == MOVED:
            self.position, self._trial, self._is_aimed = trial, self.position, False
            self.gradient, self._last_gradient = g, self.gradient
            return state.step, state.trials, state.surplus, state.value, state.grad_norm
        log = self._part("refused")[: 3 * state.trials].reshape(-1, 3)
        return Failure(state.slope, [Sample(*trial) for trial in log.tolist()])

    def limit_steps(self, share: float) -> None:
        """To this share of what the model proposes."""
        self._state.most_step = share

    def aim_along(self, d: Vector) -> None:
        """Search along this vector next."""
        self._learn()
        aimed = d.astype(self.x.dtype)
        if box := self._box:  # a hair beyond a bound that it reaches, so that clipping lands on it
            aimed[(d <= box.lower - self.x) | (d >= box.upper - self.x)] *= self._beyond
        self._state.slope, self._is_aimed = d @ self.g, True
        self._direction[:] = self._home.adopt(aimed)

    def jump(self, x: Vector, value: float, g: Vector) -> None:
        """Move to a point, as a step does."""
        self._learn()
        state, (self.position, self._trial) = self._state, (self._trial, self.position)
        state.x, state.trial = state.trial, state.x
        self.relocate(x, value, g)

    def restart(self, scale: float, widths: Vector | None = None) -> None:
        """Drop all that is known of the curvature. The next direction is −scale · widths² · g,
        projected. The widths stay as they were unless new ones are given."""
        state = self._state
        state.first_scale, state.pending, state.has_products, self._is_aimed = scale, 0, 0, False

    def take_gradient(self, g: Any) -> None:
        """Replace the gradient at x."""
        self._learn()  # while the two gradients of the last step are alike
        state, home = self._state, self._home
        self.gradient, self._last_gradient, self._is_aimed = home.adopt(g), None, False
        state.g = state.trial_g = home.address(self.gradient)
        trial, state.trial, state.has_products = state.trial, state.x, 0
        self._routines.run(self._address, state.measure)
        state.trial, state.held, self.grad_norm = trial, state.trial_held, state.trial_grad_norm

    def relocate(self, x: Any, value: float, g: Any) -> None:
        """Keep the curvature, and go on from another point."""
        self._learn()
        self.position[:], self._state.value = self._home.adopt(x), value
        self.take_gradient(g)

    def snapshot(self) -> snapshot.Snapshot:
        """All but the point. It stays true until the next step is accepted."""
        self._learn()
        return {"d": self._home.copy(self._direction), "first_scale": self._state.first_scale}

    def restore(self, saved: Mapping[str, Any]) -> None:
        snapshot.fill(self._direction, saved["d"], "d")
        snapshot.put_back(self._state, {"first_scale": "first_scale"}, saved, signed="")

    @property
    def _beyond(self) -> float:
        return 1 + 4 * float(np.finfo(self._passes.kind.dtype).eps)

    def _take_best_routines(self) -> None:
        """Interpreted, compiled, or compiled and threaded: as far as the compiler has got."""
        is_native, state = self._passes.loops.is_native, self._state
        compiled = ROUTINES.compiled() if is_native else None
        self._routines = compiled or ROUTINES.interpreted()
        self._has_best_routines = compiled is not None or not is_native
        if compiled and state.size >= 2 * _ELEMENTS_FOR_A_THREAD:
            state.block, wanted = ROUTINES.addresses["block"], state.size // _ELEMENTS_FOR_A_THREAD
            state.threads, state.share, state.board = self._home.enlist(wanted)
            self._has_best_routines = team.ROUTINES.compiled() is not None

    def _part(self, name: str) -> NDArray[np.float64]:
        """One of the frame's arrays."""
        return self._block[self._passes.layout[name]]
