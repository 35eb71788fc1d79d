"""Many problems whose starts or data are Dask arrays: a task for each chunk of rows."""

from collections.abc import Callable, Mapping
from typing import Any

import dask
import dask.array as da
import numpy as np

from thalweg.box import Bounds
from thalweg.many.batch import Batch
from thalweg.many.results import Columns, Outline, Results


class LazyResults(Columns):
    """As `Results`, with Dask arrays. `compute()` gives the `Results`."""

    def __init__(self, parts: list[Any], counts: tuple[int, ...], outline: Outline) -> None:
        self._parts, self._counts = parts, counts
        super().__init__(self._gathered("table", float, outline.width), outline)

    @property
    def success(self) -> Any:
        return self._gathered("success", bool)

    @property
    def reason(self) -> Any:
        return self._gathered("reason", object)

    def compute(self, **options: Any) -> Results:
        return Results.joined(list(dask.compute(*self._parts, **options)))

    def __repr__(self) -> str:
        return f"{len(self):,} problems in {len(self._parts):,} tasks, not yet computed"

    def _gathered(self, name: str, dtype: type, *shape: int) -> Any:
        pairs = zip(self._parts, self._counts, strict=True)
        return da.concatenate(
            [da.from_delayed(getattr(part, name), (count, *shape), dtype) for part, count in pairs]
        )


def lazily(
    run: Callable[[Batch], Results],
    outline: Callable[[Batch], Outline],
    x0: Any,
    data: Any,
    bounds: Any,
) -> LazyResults:
    names = list(x0) if isinstance(x0, Mapping) else None
    if names is None:
        starts = da.asarray(x0)
    else:
        starts = da.stack(da.broadcast_arrays(*map(da.asarray, x0.values())), -1)
    # A stand-in for the starts, which checks all shapes and computes nothing.
    like = np.broadcast_to(np.zeros((), starts.dtype), starts.shape)
    whole = Batch(like if names is None else dict(zip(names, like.T, strict=True)), data, bounds)
    given = (
        a for a in (*data, starts) if isinstance(a, da.Array) and a.shape[:1] == (whole.count,)
    )
    counts = next(given).chunks[0]

    def chunks(array: Any) -> list[Any]:
        rest = dict.fromkeys(range(1, array.ndim), -1)
        return list(da.asarray(array).rechunk({0: counts} | rest).to_delayed().ravel())

    def task(start: Any, lowers: Any, uppers: Any, *rows: Any) -> Results:
        start = start if names is None else dict(zip(names, start.T, strict=True))
        return run(Batch(start, rows, Bounds(lowers, uppers)))

    def sides(side: Any) -> list[Any]:
        return chunks(side) if side.strides[0] else [side[0]] * len(counts)

    columns = chunks(da.broadcast_to(starts, whole.shape)), sides(whole.lowers), sides(whole.uppers)
    each = zip(*columns, *map(chunks, whole.data), strict=True)
    step = dask.delayed(task, name="thalweg", pure=False)
    return LazyResults([step(*own) for own in each], counts, outline(whole))
