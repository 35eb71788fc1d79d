"""The part of an object that a resumed run needs, as plain numbers and arrays."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

type Snapshot = dict[str, Any]
"""It shares its large arrays with its owner, so it is cheap enough to take at every step."""
type Keys = Mapping[str, str]
"""From the keys of a checkpoint, which are its format, to the attributes that hold their values."""


class Resumable:
    """`_keys` are for numbers, arrays or None, and `_parts` for other objects of this kind. Of the
    numbers, only those whose keys are `_signed` may be negative."""

    _keys: ClassVar[Keys] = {}
    _parts: ClassVar[Keys] = {}
    _signed: ClassVar[str] = ""

    def snapshot(self) -> Snapshot:
        saved = take(self, self._keys)
        for key, name in self._parts.items():
            if (part := getattr(self, name)) is not None:
                saved[key] = part.snapshot()
        return saved

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Into an object that was made as the saved one was."""
        put_back(self, self._keys, saved, self._signed)
        for key, name in self._parts.items():
            if (part := getattr(self, name)) is not None and key in saved:
                part.restore(saved[key])


def take(owner: Any, keys: Keys) -> Snapshot:
    return {key: getattr(owner, name) for key, name in keys.items()}


def put_back(owner: Any, keys: Keys, saved: Mapping[str, Any], signed: str | None = None) -> None:
    """If the `signed` are named, no other number may be negative."""
    for key, name in keys.items():
        present = getattr(owner, name)
        if present is None or saved[key] is None:
            continue
        if getattr(present, "ndim", 0):
            fill(present, saved[key], key)
            continue
        value = type(present)(saved[key])
        if signed is not None and value < 0 and key not in signed.split():
            raise ValueError(f"the saved {key} is negative")
        setattr(owner, name, value)


def fill(array: Any, saved: Any, name: str) -> Any:
    """Copy a saved array into one of NumPy's or torch's, and return that."""
    if saved.shape != array.shape:
        shapes = f"{tuple(saved.shape)}, and should have {tuple(array.shape)}"
        raise ValueError(f"the saved {name} has shape {shapes}")
    array[...] = saved if isinstance(array, np.ndarray) else array.new_tensor(saved)
    return array


def on_host(value: Any, of_array: Callable[[Any], Any] = lambda array: array) -> Any:
    """A snapshot or an array, with NumPy's arrays for tensors and Python's numbers for NumPy's."""
    if isinstance(value, dict):
        return {key: on_host(item, of_array) for key, item in value.items()}
    if isinstance(value, np.generic):
        return value.item()
    value = value.cpu().numpy() if hasattr(value, "cpu") else value
    return of_array(value) if isinstance(value, np.ndarray) else value
