"""Bounds on the variables: as users give them, and as the methods use them."""

import contextlib
import math
from collections.abc import Iterable, Mapping, Set
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from thalweg.given import as_array
from thalweg.ops import Real, where

_FORMS = (
    "bounds must be two numbers, a (lower, upper) pair for each variable, or Bounds(lower, upper)"
)


class Bounds(NamedTuple):
    """Lower and upper bounds, each a number or an array that broadcasts to the shape of x0.

    None, like an infinity, is no bound.
    """

    lower: ArrayLike | None = None
    upper: ArrayLike | None = None


def is_held(x: Real, g: Real, lower: Real, upper: Real) -> Real:
    """Whether a variable is on a bound that its gradient does not lead away from."""
    return ((x <= lower) & (g >= 0)) | ((x >= upper) & (g <= 0))


def projected(x: Real, g: Real, lower: Real, upper: Real) -> Real:
    """The gradient, with zero for the variables that a bound holds."""
    return where(is_held(x, g, lower, upper), 0, g)


class Box:
    """Checked bounds for a flat vector. Both are 0-d if all variables share them."""

    def __init__(self, lower: NDArray[Any], upper: NDArray[Any]) -> None:
        self.lower, self.upper = lower, upper
        self.is_uniform = lower.ndim == 0

    def clip(self, x: NDArray[Any]) -> NDArray[Any]:
        """In place."""
        return np.minimum(np.maximum(x, self.lower, out=x), self.upper, out=x)  # type: ignore[no-any-return]

    def holds(self, x: NDArray[Any]) -> bool:
        return not np.count_nonzero((x < self.lower) | (x > self.upper))

    def at(self, i: int) -> tuple[float, float]:
        index = () if self.is_uniform else i
        return float(self.lower[index]), float(self.upper[index])


def make_box(bounds: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Box | None:
    """The box for variables of `shape`, or None if nothing is bounded."""
    if bounds is None:
        return None
    sides = [
        _side(side, name, absent, shape)
        for side, name, absent in zip(
            _split(bounds, shape), ("lower", "upper"), (-math.inf, math.inf), strict=True
        )
    ]
    lower, upper = (side.reshape(()) if side.size == 1 else side for side in sides)
    empty = (lower > upper) | (lower == math.inf) | (upper == -math.inf)
    if np.count_nonzero(empty):
        i, (lowers, uppers) = int(empty.argmax()), np.broadcast_arrays(lower, upper)
        which = f" of variable {i}" if empty.ndim else ""
        raise ValueError(
            f"the bounds{which} are crossed: no number is at least {lowers.flat[i]} "
            f"and at most {uppers.flat[i]}"
        )
    if not any(np.count_nonzero(side != side.item(0)) for side in (lower, upper)):
        lower, upper = np.asarray(lower.flat[0]), np.asarray(upper.flat[0])
        if lower == -math.inf and upper == math.inf:
            return None
    if dtype.kind == "c":
        raise ValueError("complex variables cannot have bounds")
    if dtype != np.float64 and not lower.dtype == upper.dtype == dtype:
        lower, upper = _round_inward(lower, upper, dtype)
    if lower.ndim or upper.ndim:
        lower, upper = (
            np.require(side, dtype, ["C", "A"])
            if side.ndim
            else np.full(math.prod(shape), side, dtype)
            for side in (lower, upper)
        )
    return Box(np.asarray(lower, dtype), np.asarray(upper, dtype))


def joined(parts: Iterable[tuple[Any, tuple[int, ...], np.dtype[Any]]]) -> Bounds:
    """For arrays laid end to end as real numbers, from the bounds, shape and dtype of each."""
    lowers, uppers = [], []
    for bounds, shape, dtype in parts:
        size = math.prod(shape) * (2 if dtype.kind == "c" else 1)
        box = make_box(bounds, shape, dtype) if size else None
        lowers.append(np.broadcast_to(box.lower if box else -math.inf, size))
        uppers.append(np.broadcast_to(box.upper if box else math.inf, size))
    return Bounds(np.concatenate(lowers), np.concatenate(uppers))


def _split(bounds: Any, shape: tuple[int, ...]) -> tuple[Any, Any]:
    if isinstance(bounds, Bounds):
        return bounds
    if hasattr(bounds, "lb") and hasattr(bounds, "ub"):
        return bounds.lb, bounds.ub
    size, pairs = math.prod(shape), _pairs(bounds, math.prod(shape))
    if pairs.shape in ((2,), (1, 2)):
        return pairs[..., 0], pairs[..., 1]
    if pairs.shape not in ((size, 2), (*shape, 2)):
        raise ValueError(
            f"{_FORMS}; x0 has {size} variables, and the bounds have shape {pairs.shape}"
        )
    if pairs.shape == (2, 2):
        _refuse_two_readings(bounds, pairs)
    return pairs[..., 0], pairs[..., 1]


def _pairs(bounds: Any, size: int) -> NDArray[Any]:
    if isinstance(bounds, Mapping):
        if strays := [key for key in bounds if key not in range(size)]:
            raise ValueError(
                f"a dict of bounds has the numbers of variables as its keys, from 0 to {size - 1}, "
                f"not {strays[0]!r}"
            )
        bounds = [bounds.get(i, (None, None)) for i in range(size)]
    if isinstance(bounds, Set | str):  # whose order means nothing
        raise ValueError(_FORMS)
    try:
        is_table = getattr(bounds, "ndim", 1) > 1  # iterating a DataFrame gives its labels
        items = bounds if is_table else list(bounds)
        with contextlib.suppress(ValueError):  # ragged, if only some of the numbers are arrays
            if (pairs := as_array(items)).shape[-1:] == (2,):
                return pairs
        return as_array(_unwrapped(items))
    except TypeError, ValueError:
        raise ValueError(_FORMS) from None


def _unwrapped(items: Any) -> Any:
    """With numbers in place of the arrays that hold one."""
    if isinstance(items, np.ndarray) and items.size == 1:
        return as_array(items).item()
    return list(map(_unwrapped, items)) if isinstance(items, list | tuple | np.ndarray) else items


def _refuse_two_readings(bounds: Any, pairs: NDArray[Any]) -> None:
    """For two variables, (lowers, uppers), as `curve_fit` takes them, has the shape of two pairs.

    It is suspected if it is written as that usually is, or if the pairs would fix a variable.
    """
    is_sequence = isinstance(bounds, list | tuple)
    are_tuples = is_sequence and all(isinstance(item, tuple) for item in bounds)
    if isinstance(bounds, Mapping) or (are_tuples and isinstance(bounds, list)):
        return
    (a, b), (c, d) = pairs.tolist()
    is_suspect = (isinstance(bounds, tuple) and not are_tuples) or any(
        low == high and low is not None for low, high in ((a, b), (c, d))
    )
    lowers, uppers = _side([a, b], "lower", -math.inf, (2,)), _side([c, d], "upper", math.inf, (2,))
    if is_suspect and (lowers < uppers).all() and lowers[1] != uppers[0]:
        raise ValueError(
            f"these bounds can be read in two ways. For a pair for each variable, write "
            f"{[(a, b), (c, d)]}; for the lower bounds and then the upper ones, write "
            f"Bounds({[a, b]}, {[c, d]})"
        )


def _side(values: Any, name: str, absent: float, shape: tuple[int, ...]) -> NDArray[Any]:
    """One side of the box, as one number or a flat vector."""
    side = as_array(values)
    if side.dtype == object:
        side = as_array(np.where(np.equal(side, None), absent, side))  # type: ignore[call-overload]
    if side.dtype.kind not in "fiu":
        raise TypeError(f"the {name} bounds must be real numbers or None, not {side.dtype}")
    if np.count_nonzero(side != side):
        raise ValueError(f"the {name} bounds hold NaN; write None or an infinity for no bound")
    if side.size != 1 and side.shape != (math.prod(shape),):
        try:
            side = np.broadcast_to(side, shape)
        except ValueError:
            raise ValueError(
                f"the {name} bounds have shape {side.shape}, and x0 has shape {shape}"
            ) from None
    return np.asarray(side, side.dtype if side.dtype == np.float32 else float).reshape(-1)


def _round_inward(
    lower: NDArray[Any], upper: NDArray[Any], dtype: np.dtype[Any]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """So that no point lies outside the bounds as given, unless no number lies inside them."""
    with np.errstate(over="ignore"):
        low, high = lower.astype(dtype), upper.astype(dtype)
    inner_low = np.where(low < lower, np.nextafter(low, dtype.type(math.inf)), low)
    inner_high = np.where(high > upper, np.nextafter(high, dtype.type(-math.inf)), high)
    fits = inner_low <= inner_high
    return np.where(fits, inner_low, low), np.where(fits, inner_high, low)
