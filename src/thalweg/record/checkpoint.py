"""A run's checkpoint: what it must match, and when it is written.

A snapshot is taken after every step, before the callbacks see that step. Whatever ends the run, the
last one is what is saved, and a resumed run does again all that came after it.
"""

import math
import warnings
import zlib
from collections.abc import Mapping
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from thalweg.box import Box
from thalweg.kernels.memory import Vector
from thalweg.problem.objective import Objective
from thalweg.record.migration import method_text
from thalweg.record.user_state import copied, require_storable
from thalweg.settings import COUNT, NON_NEGATIVE, Settings, setting
from thalweg.snapshot import Snapshot, on_host
from thalweg.storage import file
from thalweg.storage.schedule_values import ScheduleValues

_LEAST_SECONDS = 10.0
_SHARE_OF_TIME = 0.02


class Checkpoint(Settings):
    """For `checkpoint=`, in place of a path: save after this many `seconds` of work.

    By default that is 10, or as many more as keep saving within 2% of the run's time.
    """

    path: file.FilePath = setting(file.checked_path)
    seconds: float | None = setting(NON_NEGATIVE.or_none, default=None)

    def next_due(self, started: float) -> float:
        """For a save that began then, by `perf_counter`, and has just ended."""
        now = perf_counter()
        usual = max(_LEAST_SECONDS, (now - started) / _SHARE_OF_TIME)
        return now + (usual if self.seconds is None else self.seconds)


def as_checkpoint(given: Any) -> Checkpoint:
    return (
        given
        if isinstance(given, Checkpoint)
        else Checkpoint(file.checked_path("checkpoint", given))
    )


class CheckpointFile:
    """`saved` is what the file held at the start, or None if there was no file."""

    def __init__(
        self,
        given: Checkpoint,
        objective: Objective,
        made_for: Mapping[str, str],
        schedules: ScheduleValues,
    ) -> None:
        self._schedules = schedules
        # The objective may change the working directory.
        self.path, self._given = Path(given.path).absolute(), given
        variables = objective.variables
        self._made_for = {
            "function": "thalweg.minimize",
            "shape": variables.describe(),
            "box": _describe(objective.landscape.box),
            "gradient": "by finite differences" if objective.landscape.differences else "supplied",
            **made_for,
        }
        self._origin = self._own_origin = zlib.crc32(variables.start.data)
        self._step: int | None = None
        self._user: dict[str, Any] = {}
        self.saved: dict[str, Any] | None = None
        self.due = 0.0
        if self.path.exists():
            self.saved = file.read_checkpoint(self.path)
            is_old = self.saved["format"] == 1
            old_method = {"method": method_text(made_for["method"])} if is_old else {}
            file.require_same(self.path, self.saved, self._made_for | old_method)
            schedules.require_same(self.path, self.saved, self.saved.get("step"))
            with file.blaming(self.path):
                self._origin = COUNT("origin", self.saved.get("origin", self._origin))

    @property
    def has_news(self) -> bool:
        """Whether the run has got further than the file that it found."""
        if self._step is None:
            return False
        return self.saved is None or bool(self._step != self.saved["step"])

    def hold(self, step: int, user: dict[str, Any]) -> None:
        """Take in the step of a new snapshot, and the callbacks' state as it is then."""
        self._user = copied(user, self._user) if user else {}
        self._step = step

    def require_storable(self, user: dict[str, Any]) -> None:
        """Raise for what the next snapshot could not hold, while the last can still be saved."""
        require_storable(user, self._user, "user")

    def save(self, snapshot: Snapshot, finished: Snapshot | None) -> None:
        started = perf_counter()
        about = {"made_for": self._made_for, "origin": self._origin, "finished": finished}
        state = on_host(snapshot)
        own = {"user": self._user, "schedules": self._schedules.up_to(state["step"])}
        file.write(self.path, own | about | state)
        self.due = self._given.next_due(started)

    def has_another_start(self, x: Vector) -> bool:
        """Whether this call's x0 is neither the saved run's, nor the point `x` that it reached."""
        return self._own_origin != self._origin and self._own_origin != zlib.crc32(x.data)

    def warn_of_another_start(self, x: Vector) -> None:
        if self.has_another_start(x):
            warnings.warn(
                f"{self.path} holds a finished run from another start, and this is its result; "
                "give each start a file of its own",
                stacklevel=7,
            )


def _describe(box: Box | None) -> str:
    if box is None or box.is_uniform:
        return str(box.at(0) if box else (-math.inf, math.inf))
    return f"bounds whose CRC-32 is {zlib.crc32(np.concatenate([box.lower, box.upper]).data):08x}"
