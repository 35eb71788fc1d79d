"""The copy of `run.user` that a checkpoint holds, which is brought up to date at every step.

Callbacks often append to a list. What such a list held before is compared, at a nanosecond an
item, and not copied again.
"""

import copy
from typing import Any

import numpy as np

from thalweg.storage.values import pack

MAX_COPIED_ARRAYS = 20_000
_LONG = 32  # items
_IMMUTABLE = frozenset({type(None), bool, int, float, str, np.float64, np.float32, np.int64})


def copied(value: Any, before: Any) -> Any:
    """`before` is the last copy, which this may change and reuse."""
    kind = type(value)
    if kind in _IMMUTABLE or _is_frozen(value):
        return value
    if kind is dict:
        old = before if type(before) is dict else {}
        return {key: copied(item, old.get(key)) for key, item in value.items()}
    if kind is list and (known := _known_length(value, before)):
        before += (copied(item, None) for item in value[known:])
        if _are_equal(before, value):
            return before
    if kind is list or kind is tuple:
        return kind(copied(item, None) for item in value)
    return value.copy() if isinstance(value, np.ndarray) else copy.deepcopy(value)


def require_storable(value: Any, before: Any, name: str) -> None:
    """Look at all of `value` but the part of a long list that its last copy has."""
    if type(value) is dict:
        old = before if type(before) is dict else {}
        for key, item in value.items():
            if type(key) is not str:
                pack(key, f"a key of {name}")
            require_storable(item, old.get(key), f"{name}/{key}")
    elif type(value) is list and value:
        last = value[-1]
        if len(value) > MAX_COPIED_ARRAYS and isinstance(last, np.ndarray) and not _is_frozen(last):
            raise ValueError(
                f"{name} has over {MAX_COPIED_ARRAYS:,} writable arrays, which a checkpoint copies "
                "at every step; keep read-only ones, such as run.x"
            )
        for i in range(_known_length(value, before), len(value)):
            require_storable(value[i], None, f"{name}/{i}")
    elif type(value) not in _IMMUTABLE:
        pack(value, name)


def _known_length(items: list[Any], before: Any) -> int:
    return len(before) if type(before) is list and _LONG <= len(before) <= len(items) else 0


def _are_equal(these: list[Any], those: list[Any]) -> bool:
    try:
        return these == those
    except ValueError:  # two arrays, which are not the same object
        return False


def _is_frozen(value: Any) -> bool:
    """Whether it is an array that is read-only, down to the one that owns its memory."""
    if type(value) is not np.ndarray or value.flags.writeable:
        return False
    return value.base is None or _is_frozen(value.base)
