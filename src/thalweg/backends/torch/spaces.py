"""Quasi-Newton runs whose large arrays stay on a device, or in shards over ranks.

The routines are those of any other run, as Python. An iteration of L-BFGS brings only scalars to
the host. Whole vectors come at its start, after a failed search, and when probes need them.
"""

import functools
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thalweg.backends.torch.flat import FlatParameters
from thalweg.backends.torch.tensors import enlist
from thalweg.kernels.chain import Loops
from thalweg.kernels.memory import Vector
from thalweg.kernels.native.routines.portable import REMOTE, matrix, stand_in, vector
from thalweg.quasi_newton import dense
from thalweg.quasi_newton.frame import BY_G, BY_S, BY_Y, PRODUCTS, State
from thalweg.quasi_newton.home import Home
from thalweg.quasi_newton.passes import Passes, VectorKind

_known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""Tensors and homes by their `id`, which serves as an address."""


class TensorHome(Home):
    """Its vectors are parts of `flat`. The methods that take a `State` are its passes."""

    def __init__(self, flat: FlatParameters) -> None:
        super().__init__(enlist)
        self._flat, self._fetched = flat, dict[int, tuple[Tensor, Vector]]()

    @staticmethod
    def address(value: Any) -> int:
        _known[id(value)] = value
        return id(value)

    def passes(self, kind: VectorKind) -> Passes:
        return _TensorPasses(kind, Loops.plain(), self.address(self))

    def trial_and_direction(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return torch.empty_like(x), torch.zeros_like(x)

    def history(self, rows: int, x: Tensor) -> tuple[Tensor, list[int]]:
        self._history = x.new_empty(rows, len(x))
        self._rows = self._history.unbind()
        return self._history, list(map(self.address, self._rows))

    def sample(self, history: Tensor, rows: Any, stride: int) -> Any:
        return np.array([self._flat.to_host(history[k])[::stride].copy() for k in rows])

    def to_give_away(self, trial: Tensor) -> Tensor:
        return trial  # which is only copied into the parameters

    def copy(self, vector: Tensor) -> Tensor:
        return vector.clone()

    def adopt(self, vector: Tensor | Vector) -> Tensor:
        self._fetched = {}
        return vector if isinstance(vector, Tensor) else self._flat.from_host(vector)

    def fetch(self, vector: Tensor) -> Vector:
        if id(vector) not in self._fetched:
            latest = list(self._fetched.items())[-2:]
            self._fetched = dict([*latest, (id(vector), (vector, self._flat.to_host(vector)))])
        return self._fetched[id(vector)][1]

    def place(self, state: State) -> None:
        x = _known[state.x]
        trial = torch.mul(_known[state.d], state.step, out=_known[state.trial]).add_(x)
        (state.move,) = self._totals([], trial - x)

    def measure(self, state: State) -> None:
        g = _known[state.trial_g]
        state.trial_slope, state.trial_grad_norm = self._totals([_dot(g, _known[state.d])], g)

    def learn(self, state: State) -> None:
        s = torch.sub(_known[state.x], _known[state.trial], out=_known[state.s])
        y = torch.sub(_known[state.g], _known[state.trial_g], out=_known[state.y])
        y *= state.y_scale
        if state.width:
            s /= _known[state.width]
            y *= _known[state.width]
        # One product at a time: those of two matrices may be rounded to TensorFloat-32.
        history, own = self._history[: 2 * state.ranks], [_dot(s, s), _dot(s, y), _dot(y, y)]
        found = self._totals([history @ _scaled(state, _known[state.g]), history @ y, *own])
        products, slot = _products(state), (state.newest + 1) % state.memory
        products[:, BY_G], products[:, BY_Y] = np.reshape(found[:-3], (2, -1, 2))
        # The recursion reads no product of this s with an older vector.
        products[slot, BY_S, 0], products[slot, BY_Y] = found[-3], found[-2:]

    def review(self, state: State) -> None:
        found = self._totals([self._history[: 2 * state.ranks] @ _scaled(state, _known[state.g])])
        _products(state)[:, BY_G] = np.reshape(found, (-1, 2))

    def combine(self, state: State) -> None:
        g, d, used = _known[state.g], _known[state.d], 2 * state.ranks
        weights = g.new_tensor(vector(state.weights, used))
        d.copy_(_scaled(state, weights @ self._history[:used] - state.scale * _scaled(state, g)))
        (state.slope,) = self._totals([_dot(g, d)])

    def _totals(self, sums: list[Tensor], *peaks: Tensor) -> list[float]:
        """Over all shards: these sums, and the largest magnitude in each other vector."""
        self._fetched = {}
        largest = [v.abs().max() if len(v) else v.sum() for v in peaks]
        values = torch.cat([part.double().reshape(-1) for part in sums + largest])
        return self._flat.totals(values, len(values) - len(peaks)) if len(values) else []


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return a.double() @ b.double()


def _scaled(state: State, v: Tensor) -> Any:
    return v * _known[state.width] if state.width else v


def _products(state: State) -> NDArray[np.float64]:
    return matrix(state.products, state.ranks, PRODUCTS).reshape(-1, PRODUCTS // 2, 2)


@functools.cache
def _stand_in(method: Callable[[TensorHome, State], None]) -> SimpleNamespace:
    def run(address: int) -> None:
        method(_known[(state := State.from_address(address)).home], state)

    return SimpleNamespace(address=stand_in(run), totals=0)


class _TensorPasses(Passes):
    def _build(self) -> dict[str, Any]:
        names = "place", "measure", "learn", "review", "combine"
        return {name: _stand_in(getattr(TensorHome, name)) for name in names}


class DeviceDense(dense.Dense):
    """Its matrix is on the device of `like`, and its vectors, which are short, on the host."""

    def __init__(self, like: Tensor, *rest: Any) -> None:
        self._like = like
        REMOTE[id(self)] = self
        super().__init__(*rest)

    def multiply(self, v: Vector, out: Vector) -> None:
        out[:] = (self._inverse @ self._inverse.new_tensor(v)).cpu().numpy()

    def set_diagonal(self, diagonal: Vector) -> None:
        self._inverse.zero_().diagonal().copy_(torch.from_numpy(diagonal))

    def update(self, factor: float, a: Vector, b: Vector) -> None:
        rows = self._inverse.new_tensor(np.array([a, b, a]))
        self._inverse.addmm_(rows[:2].T, rows[1:], beta=float(factor))

    def _new_inverse(self) -> None:
        self._inverse = self._like.new_empty((self._model.size,) * 2, dtype=torch.float64)
        self._model.remote = id(self)

    def _model_routines(self) -> SimpleNamespace:
        return dense.ROUTINES.interpreted()
