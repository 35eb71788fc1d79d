"""Schedules as the settings of a parameter group."""

from collections.abc import Iterable
from typing import Any

from thalweg.backends.torch.groups import SCHEDULES, STEPS, ParamGroup, items_of
from thalweg.schedules import value_at


class Schedules:
    """The schedules of all groups. They are kept out of the groups, which must hold plain numbers
    for torch's schedulers, loggers and checkpoints; a group has only the key to its own."""

    def __init__(self) -> None:
        self._kept: list[dict[str, Any]] = []

    def adopt(self, group: ParamGroup, names: Iterable[str]) -> None:
        """Replace the schedules among these settings with their present values."""
        found = {name: group[name] for name in names if any(map(callable, items_of(group[name])))}
        found.pop("state_dtype", None)  # NumPy's types are callable
        found.pop("mask", None)
        if found:
            if SCHEDULES not in group:
                group[SCHEDULES] = len(self._kept)
                self._kept.append({})
            self._kept[group[SCHEDULES]] |= found
            self.write(group)

    def write(self, group: ParamGroup) -> None:
        """Write the values for the group's next step."""
        step = group[STEPS]
        for name, hyper in self._kept[group[SCHEDULES]].items():
            if callable(hyper):
                group[name] = float(hyper(step))
            else:
                group[name] = tuple(float(value_at(item, step)) for item in hyper)
