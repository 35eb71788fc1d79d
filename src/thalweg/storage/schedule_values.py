"""Schedules that are the user's own functions, as a checkpoint knows them: by their values."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thalweg import schedules
from thalweg.rules import Rule
from thalweg.settings import COUNT
from thalweg.storage.file import CheckpointError, FilePath, blaming

_SPACING = 1000
"""Every step below twice this is sampled, and from there on, one in each such share of the run."""


class ScheduleValues:
    """For a list of methods, each with the most steps that it takes, or None."""

    def __init__(self, stages: Iterable[tuple[Any, int | None]]) -> None:
        self._schedules = {
            f"{name} of stage {k}" if k else name: (hyper, math.inf if most is None else most)
            for k, (method, most) in enumerate(stages)
            if isinstance(method, Rule)
            for name, (hyper, _) in method.hyperparameters().items()
            if callable(hyper) and not _is_told_by_its_repr(hyper)
        }
        self._steps = [0]
        self._values: dict[str, list[float]] = {name: [] for name in self._schedules}

    def up_to(self, steps: int) -> dict[str, NDArray[np.float64]]:
        """The values at the sampled steps of a run that has taken `steps`, and at least at 0."""
        while self._schedules and self._steps[-1] < steps:
            self._steps.append(self._steps[-1] + max(1, self._steps[-1] // _SPACING))
        found = {}
        for name, (schedule, most) in self._schedules.items():
            used = [step for step in self._steps if step < max(min(steps, most), 1)]
            values = self._values[name]
            values += (_value(schedule, step) for step in used[len(values) :])
            found[name] = np.array(values[: len(used)])
        return found

    def require_same(self, path: FilePath, saved: Mapping[str, Any], steps: Any) -> None:
        with blaming(path):
            for name, own in self.up_to(COUNT("its count of steps", steps)).items():
                then = saved.get("schedules", {}).get(name, own)
                differs = ~np.isclose(own, then, rtol=1e-6, atol=0, equal_nan=True)
                if differs.any():
                    i = int(differs.argmax())
                    raise CheckpointError(
                        f"{path} was saved with another schedule for {name}: at step "
                        f"{self._steps[i]} it gave {then[i]:g}, where this gives {own[i]:g}. "
                        "Use the same, or another file"
                    )


def _is_told_by_its_repr(schedule: Any) -> bool:
    """One of ours may have a function inside it."""
    return type(schedule).__module__ == schedules.__name__ and "<" not in repr(schedule)


def _value(schedule: Any, step: int) -> float:
    try:
        return float(schedule(step))
    except ArithmeticError, LookupError, TypeError, ValueError:  # its stage never got that far
        return math.nan
