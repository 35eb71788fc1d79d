"""Immutable bundles of settings, checked when they are made."""

import dataclasses
import math
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, dataclass_transform

import numpy as np

from thalweg.given import as_array


@dataclasses.dataclass(frozen=True)
class Range:
    """The numbers that a setting may take."""

    description: str
    contains: Callable[[float], bool]
    whole: bool = False

    def __call__(self, name: str, value: Any) -> Any:
        """`value` as a Python number, or an error that names the setting."""
        if type(value) not in (float, int):
            value = _as_number(value)
        if type(value) is not float and (
            isinstance(value, bool) or not isinstance(value, numbers.Real)
        ):
            raise TypeError(f"{name} must be {self.description}, not {value!r}")
        number = float(value)
        if not self.contains(number) or (self.whole and not number.is_integer()):
            raise ValueError(f"{name} must be {self.description}, not {value}")
        return int(number) if self.whole else number

    def or_none(self, name: str, value: Any) -> Any:
        """As a call, but None passes."""
        return None if value is None else self(name, value)


def _as_number(value: Any) -> Any:
    """A Python number, from any other kind of one."""
    if getattr(value, "shape", None) == () and not isinstance(value, np.ndarray):
        return value.item()
    is_one = hasattr(value, "__float__") and np.ndim(value) == 0
    return as_array(value).item() if is_one else value


FINITE = Range("a finite number", math.isfinite)
NON_NEGATIVE = Range("a finite number of at least 0", lambda v: 0 <= v < math.inf)
POSITIVE = Range("a finite number above 0", lambda v: 0 < v < math.inf)
FRACTION = Range("a number in [0, 1]", lambda v: 0 <= v <= 1)
OPEN_FRACTION = Range("a number between 0 and 1", lambda v: 0 < v < 1)
DECAY = Range("a number in [0, 1)", lambda v: 0 <= v < 1)
COUNT = Range("a whole number of at least 0", lambda v: v >= 0, whole=True)
POSITIVE_COUNT = Range("a whole number of at least 1", lambda v: v >= 1, whole=True)

Check = Callable[[str, Any], Any]
"""Takes a setting's name and value; returns the value in its plain form, or raises."""


def one_of(*choices: Any) -> Check:
    """A check that the value is among `choices`."""

    def check(name: str, value: Any) -> Any:
        if np.ndim(value) or value not in choices:
            raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
        return choices[choices.index(value)]

    return check


SWITCH = one_of(True, False)


def setting(check: Check, *, default: Any = dataclasses.MISSING, kw_only: bool = False) -> Any:
    """Declare a field of a `Settings` class, with its check."""
    return dataclasses.field(default=default, kw_only=kw_only, metadata={"check": check})


@dataclass_transform(frozen_default=True, field_specifiers=(setting,))
class Settings:
    """A base whose subclasses are frozen dataclasses that check their fields."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, repr=False)(cls)

    def __post_init__(self) -> None:
        for field in self._fields():
            if check := self._check_of(field):
                name = f"{type(self).__name__}'s {field.name}"
                object.__setattr__(self, field.name, check(name, getattr(self, field.name)))

    def __repr__(self) -> str:
        values = ((field, getattr(self, field.name)) for field in self._fields())
        given = (f"{field.name}={value!r}" for field, value in values if value != field.default)
        return f"{type(self).__name__}({', '.join(given)})"

    def _fields(self) -> list[dataclasses.Field[Any]]:
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return sorted(fields, key=lambda field: field.kw_only is True)

    def _check_of(self, field: dataclasses.Field[Any]) -> Check | None:
        return field.metadata.get("check")


def by_name(method: Any, known: Sequence[type], aliases: Mapping[str, type] = {}) -> Any:
    """A method with its defaults, from its class or its name; anything else is passed through.

    Names ignore case, spaces, hyphens and underscores.
    """
    if isinstance(method, str):
        classes = {kind.__name__.lower(): kind for kind in known} | dict(aliases)
        name, method = method, classes.get(re.sub(r"[\s_-]", "", method.lower()))
        if method is None:
            names = ", ".join(kind.__name__ for kind in known)
            raise ValueError(f"no method here is called {name!r}; choose from {names}")
    return method() if isinstance(method, type) and issubclass(method, Settings) else method
