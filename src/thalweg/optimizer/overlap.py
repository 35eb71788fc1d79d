"""Which arrays share memory. A step is only well defined when no element is written twice."""

from bisect import bisect_right
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray


class Footprint:
    """The byte ranges that named arrays lie in. Refuses arrays that share an element."""

    def __init__(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        placed = sorted((byte_bounds(array), name) for name, array in arrays.items() if array.size)
        spans: list[list[int]] = []
        neighbours: list[str] = []
        for (start, end), name in placed:
            if _overlaps_itself(arrays[name]):
                raise ValueError(f"the elements of {name} overlap each other in memory")
            if not spans or start >= spans[-1][1]:
                spans.append([start, end])
                neighbours = []
            for other in neighbours:
                if np.shares_memory(arrays[name], arrays[other]):
                    raise ValueError(
                        f"{other} and {name} share memory; give tied weights once, "
                        "with the sum of their gradients"
                    )
            spans[-1][1] = max(spans[-1][1], end)
            neighbours.append(name)
        self.spans = np.array(spans, np.int64).reshape(-1, 2)
        self._starts, self._ends = self.spans.T.tolist()

    def meets(self, array: NDArray[Any]) -> bool:
        """Whether `array` reaches into any of the ranges."""
        start, end = byte_bounds(array)
        following = bisect_right(self._ends, start)
        return following < len(self._starts) and self._starts[following] < end


def _overlaps_itself(array: NDArray[Any]) -> bool:
    reach = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and stride < reach:
            return True
        reach += stride * (length - 1)
    return False
