"""The user's array of variables, and the flat real vector that the methods work on."""

import reprlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thalweg.given import as_array
from thalweg.kernels.memory import Vector

_WORKING_TYPES = {"e": "f", "f": "f", "d": "d", "F": "F", "D": "D"}


class Variables:
    """`start` is a private copy of x0, flat and real."""

    def __init__(self, x0: Any, name: str = "x0") -> None:
        try:
            given = as_array(x0)
        except ValueError:
            raise ValueError(f"{name} must be one array, but its rows differ in length") from None
        code = "d" if given.dtype.kind in "biu" else _WORKING_TYPES.get(given.dtype.char)
        if code is None:
            raise TypeError(
                f"{name} must hold numbers of at most double precision, not {reprlib.repr(x0)}"
            )
        if not given.size:
            raise ValueError(f"{name} is empty")
        self.shape, self.dtype = given.shape, np.dtype(code)
        self.real_dtype = np.dtype(code.lower())
        self.is_flat = given.ndim == 1 and self.dtype.kind == "f"
        self.start: Vector = self._flatten(given)
        finite = np.isfinite(given)
        if not finite.all():
            at = [int(i) for i in np.unravel_index(finite.argmin(), self.shape)]
            raise ValueError(f"{name} must be finite, but {name}{at or ''} is {given[tuple(at)]}")

    def shaped(self, x: Vector) -> NDArray[Any]:
        """A view of a flat vector, as the user knows it."""
        return x if self.is_flat else x.view(self.dtype).reshape(self.shape)

    def gradient(self, given: Any) -> Vector:
        """A flat copy of a gradient that the user returned."""
        try:
            g = as_array(given.toarray() if hasattr(given, "toarray") else given)
        except ValueError:
            raise ValueError("the gradient must be one array, of the shape of x0") from None
        if g.dtype.kind not in "fiu" + self.dtype.kind:
            raise TypeError(
                f"the gradient must be an array that fits {self.dtype}, not {reprlib.repr(given)}"
            )
        if g.shape != self.shape and _squeezed(g.shape) not in (
            _squeezed(self.shape),
            (int(np.prod(self.shape)),),
        ):
            raise ValueError(f"the gradient has shape {g.shape}, and x0 has shape {self.shape}")
        if g.dtype == self.dtype:
            return self._flatten(g)
        with np.errstate(over="ignore"):
            return self._flatten(g)

    def _flatten(self, array: NDArray[Any]) -> Vector:
        flat = np.array(array, self.dtype, order="C").reshape(-1)
        return flat.view(self.real_dtype) if self.dtype.kind == "c" else flat


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1)
