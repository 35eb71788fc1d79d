"""Python values as JSON and a set of named arrays, and back, with their types and bits intact.

What JSON lacks becomes an object whose first key starts with "$". Reading builds only the types
that are named here.
"""

import dataclasses
import math
import reprlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thalweg import schedules
from thalweg.loading import LOADING

type Arrays = dict[str, NDArray[Any]]

_NUMBERS = "?bhilqBHILQefdFD"
_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_AS_THEY_ARE = frozenset({type(None), bool, int, str})


class Packed(NamedTuple):
    tree: Any
    arrays: Arrays


def pack(value: Any, name: str = "") -> Packed:
    """The arrays are not copied, and are named after their places below `name`."""
    arrays: Arrays = {}
    return Packed(_packed(value, name, arrays), arrays)


def unpack(tree: Any, arrays: Arrays) -> Any:
    if isinstance(tree, list):
        return [unpack(item, arrays) for item in tree]
    if not isinstance(tree, dict):
        return tree
    match tree:
        case {"$array": name, "complex": True}:
            pairs = arrays[name]
            return pairs.view(np.result_type(pairs, np.complex64))[..., 0]
        case {"$array": name}:
            return arrays[name]
        case {"$scalar": array}:
            return unpack(array, arrays)[()]
        case {"$float": text}:
            return float(text)
        case {"$tuple": items}:
            return tuple(unpack(items, arrays))
        case {"$items": items}:
            return dict(unpack(items, arrays))
        case {"$generator": {"bit_generator": kind} as state} if kind in _GENERATORS:
            with LOADING:
                from numpy import random

            state = unpack(state, arrays)
            bits = getattr(random, kind)(_seed_sequence(unpack(tree.get("seed"), arrays), state))
            bits.state = state
            return random.Generator(bits)
        case {"$schedule": kind, "settings": settings} if kind in schedules.__all__:
            return getattr(schedules, kind)(**unpack(settings, arrays))
    if not all(map(_is_plain_key, tree)):
        raise ValueError(f"{reprlib.repr(tree)} stands for no value")
    return {key: unpack(item, arrays) for key, item in tree.items()}


def _packed(value: Any, name: str, arrays: Arrays) -> Any:
    kind = type(value)
    if kind in _AS_THEY_ARE:
        return value
    if kind is float:
        return value if math.isfinite(value) else {"$float": repr(value)}
    below = name and f"{name}/"
    if kind is dict:
        if all(map(_is_plain_key, value)):
            return {key: _packed(item, below + key, arrays) for key, item in value.items()}
        return {"$items": _packed(list(map(list, value.items())), name, arrays)}
    if kind is list or kind is tuple:
        items = [_packed(item, f"{below}{i}", arrays) for i, item in enumerate(value)]
        return items if kind is list else {"$tuple": items}
    if isinstance(value, np.generic) and value.dtype.char in _NUMBERS:
        return {"$scalar": _packed(np.asarray(value), name, arrays)}
    if kind in (np.ndarray, np.memmap) and value.dtype.char in _NUMBERS:
        return _array(value, name, arrays)
    if kind.__module__ == schedules.__name__:
        settings = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {"$schedule": kind.__name__, "settings": _packed(settings, name, arrays)}
    if kind is np.random.Generator and type(value.bit_generator).__name__ in _GENERATORS:
        bits = value.bit_generator
        seed = bits.seed_seq.state if type(bits.seed_seq) is np.random.SeedSequence else None
        state = _packed(bits.state, name, arrays)
        return {"$generator": state, "seed": _packed(seed, f"{below}seed", arrays)}
    raise TypeError(
        f"a checkpoint cannot hold {name}, which is {reprlib.repr(value)}. It holds JSON values, "
        "tuples, NumPy's numeric arrays and generators, and the schedules of thalweg.schedules"
    )


def _seed_sequence(seed: dict[str, Any] | None, state: dict[str, Any]) -> Any:
    """What a generator spawns its children from. If that was not saved, one that is its own."""
    if seed is not None:
        return np.random.SeedSequence(**seed)
    bits = getattr(np.random, state["bit_generator"])(0)
    bits.state = state
    return np.random.SeedSequence(bits.random_raw(4))


def _array(value: NDArray[Any], name: str, arrays: Arrays) -> dict[str, Any]:
    while name in arrays:  # a key may hold a slash
        name += "'"
    array = np.asarray(value, value.dtype.newbyteorder("="), order="C")
    if array.dtype.kind != "c":
        arrays[name] = array
        return {"$array": name}
    arrays[name] = array[..., None].view(array.real.dtype)
    return {"$array": name, "complex": True}


def _is_plain_key(key: Any) -> bool:
    return type(key) is str and key[:1] != "$"
