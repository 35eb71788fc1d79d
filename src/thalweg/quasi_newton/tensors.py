"""`Space` on torch tensors that stay where they are: on a device, or in shards over ranks.

An iteration brings only scalars to the host. Whole vectors come when a run asks for them, which
it does at its start, after a failed search, and once its steps have become tiny.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from thalweg import snapshot
from thalweg.asking import Asking, Trial
from thalweg.kernels.memory import Vector
from thalweg.quasi_newton import line_search, scales
from thalweg.quasi_newton.frame import KEPT
from thalweg.quasi_newton.inverse import factors, first_scale, growth_of
from thalweg.quasi_newton.limited import RING, require_ring
from thalweg.quasi_newton.line_search import Sample, Wolfe
from thalweg.quasi_newton.methods import BFGS, LBFGS, SHORT_MEMORY
from thalweg.quasi_newton.recursion import weights
from thalweg.quasi_newton.space import Failure, Report


class Home(Protocol):
    """Where the vectors live."""

    def to_host(self, part: Tensor) -> Vector: ...

    def from_host(self, whole: Vector) -> Tensor: ...

    def totals(self, values: Tensor, sums: int) -> list[float]:
        """Over all shards: the sums of the first values, and the largest of each other one."""


class Tensors(snapshot.Resumable, ABC):
    is_dense = False
    _kept = "_d _first_scale"

    def __init__(self, x: Vector, value: float, g: Vector, wolfe: Wolfe, home: Home) -> None:
        self._wolfe, self._home, self._first_scale = wolfe, home, 1.0
        self._widths: Tensor | None = None
        self.relocate(x, value, g)
        self._d = torch.zeros_like(self._g)

    @property
    def x(self) -> Vector:
        return self._on_host("position")

    @property
    def g(self) -> Vector:
        return self._on_host("_g")

    @property
    def d(self) -> Vector:
        return self._home.to_host(self._d)

    @abstractmethod
    def _direction(self) -> Tensor:
        """For a model that has curvature."""

    @abstractmethod
    def _learn(self, s: Tensor, y: Tensor, promise: float) -> None: ...

    @property
    @abstractmethod
    def has_curvature(self) -> bool: ...

    def restart(self, scale: float, widths: Vector | None = None) -> None:
        self._first_scale, self._is_aimed = scale, False
        if widths is not None:
            self._widths = self._home.from_host(widths)

    def doubts_widths(self) -> bool:
        """A dense model mends its own."""
        return False

    def assume(self, inverse: Vector) -> None:
        raise TypeError("only a dense model takes a matrix")

    def aim_along(self, d: Vector) -> None:
        self._d, self._is_aimed = self._home.from_host(d), True

    def jump(self, x: Vector, value: float, g: Vector) -> None:
        self.relocate(x, value, g)

    def snapshot(self) -> snapshot.Snapshot:
        return super().snapshot() | {"widths": self._widths, "is_aimed": self._is_aimed}

    def restore(self, saved: Mapping[str, Any]) -> None:
        super().restore(saved)
        self._is_aimed = bool(saved.get("is_aimed"))
        if (widths := saved.get("widths")) is not None:
            self._widths = snapshot.fill(torch.empty_like(self._g), widths, "widths")

    def take_gradient(self, g: Vector) -> None:
        self.relocate(self.position, self._value, g)

    def relocate(self, x: Tensor | Vector, value: float, g: Tensor | Vector) -> None:
        x, g = (v if isinstance(v, Tensor) else self._home.from_host(v) for v in (x, g))
        self.position, self._value, self._g = x, value, g
        self._fetched: dict[str, Vector] = {}
        self._is_aimed = False
        (self.grad_norm,) = self._totals([], g)

    def step(self, noise: float) -> Asking[Report | Failure]:
        x, g = self.position, self._g
        self._aim()
        d = self._d
        (first_slope,) = self._totals([(g, d)])
        refused: list[Sample] = []
        search = line_search.begin(self._wolfe, self._value, first_slope, noise)
        is_open = -math.inf < first_slope < 0
        while is_open:
            trial = x + d * search.step
            s = trial - x
            (move,) = self._totals([], s)
            value, slope = self._value if move == 0 else math.nan, first_slope
            if 0 < move < math.inf:
                value, trial_g = yield Trial(trial, trial, math.inf)
                slope, grad_norm = self._totals([(trial_g, d)], trial_g)
                if line_search.accepts(search, value, slope):
                    end = Sample(search.step, value, slope)
                    surplus, curvature, y_scale = line_search.lessons(search, end)
                    self._first_scale = line_search.next_scale(
                        end.step, curvature, self._first_scale
                    )
                    self._learn(s, (trial_g - g) * y_scale, -(end.step**2) * first_slope)
                    self.position, self._value, self._g, self._fetched = trial, value, trial_g, {}
                    self._is_aimed = False
                    return end.step, len(refused), surplus, value, grad_norm
            elif move == 0 and search.high.step < math.inf:
                break
            refused.append(Sample(search.step, value, slope))
            search = line_search.advance(search, value, slope)
            is_open = line_search.is_open(search)
        return Failure(first_slope, refused)

    def _totals(self, pairs: list[tuple[Tensor, Tensor]], *peaks: Tensor) -> list[float]:
        """Inner products in float64, and largest magnitudes."""
        sums = [a.double() @ b.double() for a, b in pairs]
        largest = [v.abs().max() if len(v) else v.sum() for v in peaks]
        return self._home.totals(torch.stack(sums + [v.double() for v in largest]), len(sums))

    def promise(self) -> float:
        self._aim()
        return -self._totals([(self._g, self._d)])[0] / 2

    def _aim(self) -> None:
        if self._is_aimed:
            return
        if self.has_curvature:
            self._d = self._direction()
        else:
            self._d = self._scaled(self._scaled(self._g)) * -self._first_scale
        self._is_aimed = True

    def _scaled(self, v: Tensor) -> Tensor:
        return v if self._widths is None else v * self._widths

    def _times_widths(self, scale: float) -> Vector | float:
        return math.sqrt(scale) * (
            1.0 if self._widths is None else self._home.to_host(self._widths)
        )

    def _on_host(self, name: str) -> Vector:
        if name not in self._fetched:
            self._fetched[name] = self._home.to_host(getattr(self, name))
        return self._fetched[name]


class LimitedMemoryTensors(Tensors):
    def __init__(self, x: Vector, value: float, g: Vector, method: LBFGS, home: Home) -> None:
        super().__init__(x, value, g, Wolfe(method.c1, method.c2), home)
        self.memory = method.memory or SHORT_MEMORY
        width = 2 * self.memory
        self._history, self._gram = self._g.new_empty(width, len(self._g)), np.zeros((width, width))
        self.scale, self._size = 1.0, x.size
        self.restart(1.0)

    @property
    def has_curvature(self) -> bool:
        return self.count > 0

    @property
    def widths(self) -> Vector | float:
        return self._times_widths(self.scale if self.count else self._first_scale)

    def doubts_widths(self) -> bool:
        def sample(k: int) -> Vector:
            return self._home.to_host(self._history[k])[:: self._size // scales.SAMPLE | 1].copy()

        slots = [2 * ((self.newest - age) % self.memory) for age in range(min(self.count, 10))]
        return scales.look_wrong(sample, self._gram, slots)

    def restart(self, scale: float, widths: Vector | None = None) -> None:
        super().restart(scale, widths)
        self.count, self.ranks, self.newest = 0, 0, -1

    def inverse_hessian(self) -> None:
        """It would bring the whole history to the host."""

    def snapshot(self) -> snapshot.Snapshot:
        history = self._history[: 2 * self.ranks]
        return super().snapshot() | snapshot.take(self, f"{RING} _gram") | {"history": history}

    def restore(self, saved: Mapping[str, Any]) -> None:
        require_ring(saved, self.memory)
        super().restore(saved)
        snapshot.put_back(self, f"{RING} _gram", saved)
        snapshot.fill(self._history[: 2 * self.ranks], saved["history"], "history")

    def _direction(self) -> Tensor:
        used = 2 * self.ranks
        history, gram = self._history[:used], self._gram[:used, :used]
        g = self._scaled(self._g)
        products = np.array(self._home.totals(history @ g, used))
        with np.errstate(all="ignore"):
            found = weights(gram, products, self.newest, self.count, self.scale, np.zeros(used))
        return self._scaled(g.new_tensor(found) @ history - self.scale * g)

    def _learn(self, s: Tensor, y: Tensor, promise: float) -> None:
        s, y = s if self._widths is None else s / self._widths, self._scaled(y)
        curvature, change = self._totals([(s, y), (y, y)])
        if not (change > 0 and 0 < curvature / change < math.inf):
            return
        self.newest, self.scale = (self.newest + 1) % self.memory, curvature / change
        self.count, self.ranks = min(self.count + 1, self.memory), max(self.ranks, self.newest + 1)
        slot, used = 2 * self.newest, 2 * self.ranks
        self._history[slot], self._history[slot + 1] = s, y
        # The recursion reads no product of this s with an older vector.
        products = self._home.totals(self._history[:used] @ y, used)
        products[slot : slot + 2] = curvature, change
        self._gram[slot + 1, :used] = self._gram[:used, slot + 1] = products


class DenseTensors(Tensors):
    """For vectors that are not sharded, and too long for `Dense` to learn earlier steps again."""

    is_dense = True

    def __init__(self, x: Vector, value: float, g: Vector, method: BFGS, home: Home) -> None:
        super().__init__(x, value, g, Wolfe(method.c1, method.c2), home)
        self._matrix = self._g.new_zeros((x.size, x.size), dtype=torch.float64)
        self._self_scaling, self._is_known = method.self_scaling, False
        self._first_pairs: Any = np.empty((0, 2, x.size))
        """On the host, as `Dense` keeps them; or None once the scales are settled."""

    @property
    def has_curvature(self) -> bool:
        return self._is_known

    @property
    def widths(self) -> Vector | float:
        if not self._is_known:
            return self._times_widths(self._first_scale)
        return self._matrix.diagonal().sqrt().cpu().numpy()

    def restart(self, scale: float, widths: Vector | None = None) -> None:
        super().restart(scale, widths)
        self._is_known = False
        self._first_pairs = np.empty((0, 2, len(self._g))) if widths is None else None

    def assume(self, inverse: Vector) -> None:
        self._matrix = self._matrix.new_tensor(inverse)
        self._is_known, self._is_aimed, self._first_pairs = True, False, None

    def inverse_hessian(self) -> Any:
        return self._matrix.cpu().numpy() if self._is_known else np.eye(len(self._g))

    def snapshot(self) -> snapshot.Snapshot:
        inverse = self._matrix if self._is_known else None
        return super().snapshot() | {"inverse": inverse, "history": self._first_pairs}

    def restore(self, saved: Mapping[str, Any]) -> None:
        super().restore(saved)
        self._is_known, self._first_pairs = saved["inverse"] is not None, saved["history"]
        if self._is_known:
            snapshot.fill(self._matrix, saved["inverse"], "inverse")

    def _direction(self) -> Tensor:
        return (self._matrix @ -self._g.double()).to(self._g.dtype)

    def _learn(self, s: Tensor, y: Tensor, promise: float) -> None:
        pair = torch.stack([s, y]).double()
        if not 0 < (curvature := float(pair[0] @ pair[1])) < math.inf:
            return
        pair /= math.sqrt(curvature)
        growth = growth_of(promise, curvature) if self._self_scaling and self._is_known else 1.0
        if not self._is_known:
            self._begin(pair, is_cautious=True)
        self._update(pair, growth)
        if self._first_pairs is not None:
            self._review(np.concatenate([self._first_pairs, pair.cpu().numpy()[None]]))

    def _review(self, pairs: Any) -> None:
        self._first_pairs = pairs if len(pairs) < KEPT else None
        if not scales.is_review_due(len(pairs)):
            return
        if (widths := scales.reviewed(pairs, self._times_widths(1.0))) is not None:
            self._widths, there = self._g.new_tensor(widths), self._matrix.new_tensor(pairs)
            self._begin(there[-1], is_cautious=False)
            for pair in there:
                self._update(pair, 1.0)

    def _begin(self, pair: Tensor, is_cautious: bool) -> None:
        widths = self._scaled(torch.ones_like(pair[0]))
        s, y = pair[0] / widths, pair[1] * widths
        squares = torch.stack([s @ s, y @ y]).cpu().numpy()
        multiple = first_scale(squares[0], squares[1], is_cautious)
        self._matrix.zero_().diagonal().copy_(widths**2 * multiple)
        self._is_known = True

    def _update(self, pair: Tensor, growth: float) -> None:
        s, y = pair
        self._matrix.addmm_(*factors(torch, self._matrix @ y, s, y, 1.0, growth), beta=growth)
