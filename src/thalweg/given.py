"""Numbers as users give them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Layout = dict[str, tuple[int, ...]]
"""The names and shapes of the arrays that make up a flat vector."""


def labels(layout: Layout) -> list[str]:
    """A name for each number, such as "rate" or "w[0, 1]"."""
    return [
        name + (str(list(at)) if at else "")
        for name, shape in layout.items()
        for at in np.ndindex(shape)
    ]


def as_array(given: Any) -> NDArray[Any]:
    """As `np.asarray`, but a masked entry is NaN, and a Fraction, a Decimal, or a number of mpmath
    or SymPy is a float. If anything else is among those, the dtype stays `object`."""
    array = np.asarray(given)
    if array.dtype == object:
        array = _as_floats(array)
    if array is not given and hasattr(type(given), "mask") and isinstance(given, np.ndarray):
        mask = given.mask  # type: ignore[attr-defined]
        if array.dtype.kind in "fiuc" and mask.any():
            return np.where(mask, np.nan, array)
    return array


def _as_floats(objects: NDArray[Any]) -> NDArray[Any]:
    # `float` would parse text, and NumPy would take None for NaN.
    if not any(item is None or isinstance(item, str | bytes) for item in objects.flat):
        for kind in (float, complex):
            try:
                return np.array(list(map(kind, objects.ravel().tolist()))).reshape(objects.shape)
            except TypeError, ValueError, OverflowError:
                continue
    return objects
