"""Evaluate the points of finite differences side by side."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from itertools import islice
from typing import Any, NamedTuple

from thalweg.loading import LOADING
from thalweg.settings import Range

_COUNT = Range("a map, a whole number of at least 1, or -1", lambda v: v >= 1 or v == -1, True)
_BATCH_BYTES = 1 << 26


class Call(NamedTuple):
    """The objective as a worker gets it. An error that only shortens a step is returned."""

    fun: Callable[..., Any]
    args: tuple[Any, ...]
    tolerated: tuple[type[Exception], ...]

    def __call__(self, x: Any) -> Any:
        try:
            return self.fun(x, *self.args)
        except self.tolerated as error:
            return error


class Workers(ExitStack):
    """From a map, or a count of processes, which are started when first needed."""

    def __init__(self, given: Any) -> None:
        super().__init__()
        self._map: Any = given if callable(given) else None
        self._count = 0 if callable(given) else _COUNT("workers", given)

    def map(self, call: Call, points: Iterable[Any], point_bytes: int) -> list[Any]:
        if self._map is None:
            with LOADING:
                from concurrent.futures.process import ProcessPoolExecutor
                from multiprocessing import get_context

            count = (os.cpu_count() or 1) if self._count == -1 else self._count
            context = get_context("spawn")  # a fork can deadlock beside JAX's or torch's threads
            self._map = (
                map if count == 1 else self.enter_context(ProcessPoolExecutor(count, context)).map
            )
        results, points = list[Any](), iter(points)
        while batch := list(islice(points, max(64, _BATCH_BYTES // point_bytes))):
            results += self._map(call, batch)
        return results
