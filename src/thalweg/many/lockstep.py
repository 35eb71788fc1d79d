"""Run problems as single calls do, side by side, so that one call of the function answers all.

Each is a greenlet, which is left whenever it needs a value that it has not been given.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from greenlet import getcurrent, greenlet
from numpy.typing import NDArray

from thalweg.backends.base import Backend
from thalweg.kernels.memory import Vector
from thalweg.many.functions import Function

_MOST_AT_ONCE, _MOST_BYTES = 256, 1 << 28


class _Wish(NamedTuple):
    is_derivative: bool
    points: list[Vector]


class Member(Backend):
    """The objective of one problem."""

    holds_signals = False

    def __init__(self, function: Function, hub: greenlet) -> None:
        self._hub, self._size, self._is_pair = hub, function.batch.size, function.jac is True
        self._known: dict[bytes, Vector] = {}

    def __call__(self, x: Vector) -> Any:
        if (key := x.tobytes()) not in self._known:
            self.foresee([x])
        found = self._known.pop(key)
        return (found[0], found[1:].copy()) if self._is_pair else found

    def derivative(self, x: Vector) -> Any:
        return self._hub.switch(_Wish(True, [x]))[0].reshape(-1, self._size).copy()

    def peek(self, x: Vector) -> Vector:
        """The row of values that the next call at x will be given."""
        self.foresee([x])
        return self._known[x.tobytes()]

    def foresee(self, points: Iterable[Vector]) -> list[Vector]:
        listed = list(points)
        if finite := [point for point in listed if np.isfinite(point).all()] or listed:
            found = self._hub.switch(_Wish(False, finite))
            self._known = {point.tobytes(): row for point, row in zip(finite, found, strict=True)}
        return listed


def run_side_by_side(
    function: Function,
    owners: Iterable[int],
    run: Callable[[Member, int], None],
    width: int,
    tick: Callable[[], None],
) -> None:
    """`run` takes a problem to its end. `width` is about the numbers in a row of `values`."""
    size, hub, waiting = function.batch.size, getcurrent(), iter(owners)
    most = min(max(_MOST_BYTES // (64 * size * (size + width)), 1), _MOST_AT_ONCE)
    running: dict[int, tuple[greenlet, _Wish]] = {}

    def resume(owner: int, problem: greenlet, *given: Any) -> None:
        wish = problem.switch(*given)
        if problem.dead:
            running.pop(owner, None)
        else:
            running[owner] = problem, wish

    try:
        while True:
            while len(running) < most and (owner := next(waiting, None)) is not None:
                resume(owner, greenlet(run), Member(function, hub), owner)
            if not running:
                return
            for is_derivative, call in ((False, function.values), (True, function.derivatives)):
                wishes = {k: w.points for k, (_, w) in running.items() if w[0] == is_derivative}
                for owner, found in _answers(call, wishes):
                    resume(owner, running[owner][0], found)
            tick()
    finally:
        for problem, _ in running.values():
            problem.throw()


def _answers(call: Any, wishes: dict[int, list[Vector]]) -> Iterator[tuple[int, NDArray[Any]]]:
    if wishes:
        counts, first = list(map(len, wishes.values())), 0
        points = np.array([point for own in wishes.values() for point in own])
        found = call(points, np.repeat(list(wishes), counts)).copy()
        for owner, count in zip(wishes, counts, strict=True):
            yield owner, found[first : (first := first + count)]
