"""The part of an object that a resumed run needs, as plain numbers and arrays."""

import functools
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, ClassVar, TypeAlias

import numpy as np

Snapshot: TypeAlias = dict[str, Any]
"""It shares its arrays with its owner, and may hold `Later`s; so it is cheap enough to take at
every step. Its keys are part of the format of checkpoints."""


class Later:
    """A part of a snapshot that is only worked out if the snapshot is used."""

    __slots__ = ("get",)

    def __init__(self, get: Callable[[], Any]) -> None:
        self.get = get


class Resumable:
    """`_kept` names attributes that are numbers, arrays or None; `_parts`, others of this kind.
    Of the numbers, only the `_signed` may be negative."""

    _kept: ClassVar[str] = ""
    _signed: ClassVar[str] = ""
    _parts: ClassVar[tuple[str, ...]] = ()

    def snapshot(self) -> Snapshot:
        saved = take(self, self._kept)
        for name in self._parts:
            if (part := getattr(self, name)) is not None:
                saved[name.lstrip("_")] = part.snapshot()
        return saved

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Into an object that was made as the saved one was."""
        put_back(self, self._kept, saved, self._signed)
        for name in self._parts:
            if (part := getattr(self, name)) is not None and name.lstrip("_") in saved:
                part.restore(saved[name.lstrip("_")])


def take(owner: Any, names: str) -> Snapshot:
    keys, read = _reader(names)
    return dict(zip(keys, read(owner)))  # noqa: B905 (`read` gives one more)


def put_back(owner: Any, names: str, saved: Mapping[str, Any], signed: str | None = None) -> None:
    """If the `signed` are named, no other number may be negative."""
    for name in names.split():
        key, present = name.lstrip("_"), getattr(owner, name)
        if present is None or saved[key] is None:
            continue
        if getattr(present, "ndim", 0):
            fill(present, saved[key], key)
            continue
        value = type(present)(saved[key])
        if signed is not None and value < 0 and name not in signed.split():
            raise ValueError(f"the saved {key} is negative")
        setattr(owner, name, value)


def fill(array: Any, saved: Any, name: str) -> Any:
    """Copy a saved array into one of NumPy's or torch's, and return that."""
    if saved.shape != array.shape:
        shapes = f"{tuple(saved.shape)}, and should have {tuple(array.shape)}"
        raise ValueError(f"the saved {name} has shape {shapes}")
    array[...] = saved if isinstance(array, np.ndarray) else array.new_tensor(saved)
    return array


def resolved(value: Any, of_array: Callable[[Any], Any] = lambda array: array) -> Any:
    """A snapshot with nothing left for later, and each array on the host."""
    if isinstance(value, Later):
        value = value.get()
    if isinstance(value, dict):
        return {key: resolved(item, of_array) for key, item in value.items()}
    if isinstance(value, np.generic):
        return value.item()
    value = value.cpu().numpy() if hasattr(value, "cpu") else value
    return of_array(value) if isinstance(value, np.ndarray) else value


@functools.cache
def _reader(names: str) -> tuple[list[str], Callable[[Any], Any]]:
    # With one name alone, `attrgetter` would give no tuple.
    return [name.lstrip("_") for name in names.split()], attrgetter(*names.split(), "__class__")
