"""The checkpoint of many problems: the rows of those that have ended."""

from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thalweg.fitting.pool_frame import ENDING, PENDING
from thalweg.many.batch import Batch
from thalweg.record.checkpoint import Checkpoint
from thalweg.storage import file


class BatchFile:
    def __init__(self, given: Checkpoint, batch: Batch, task: str) -> None:
        self._given, self._path = given, Path(given.path).absolute()
        self._made_for = {"function": "thalweg.many", "task": task, "batch": batch.describe()}
        self._dtype, self._saved_rows, self.due = batch.dtype, -1, 0.0

    def restore(self, table: NDArray[np.float64]) -> list[tuple[str, str]]:
        """Returns the saved endings."""
        if not self._path.exists():
            return []
        saved = file.read_checkpoint(self._path)
        file.require_same(self._path, saved, self._made_for)
        with file.blaming(self._path):
            table[saved["places"]], self._saved_rows = saved["rows"], len(saved["rows"])
            return [(str(reason), str(message)) for reason, message in saved["endings"]]

    def require_same_values(self, places: Any, saved: Any, found: Any, at_start: Any) -> None:
        """Within what another machine's rounding may account for."""
        share = float(np.finfo(found.dtype).eps) ** 0.5
        with np.errstate(invalid="ignore"):
            allowed = share * (np.abs(saved) + share * np.nan_to_num(np.abs(at_start), posinf=0))
            is_same = np.abs(saved - found) <= 10 * allowed
        is_same |= ~np.isfinite(saved) & ~np.isfinite(found)
        if not is_same.all():
            i = is_same.argmin()
            raise file.CheckpointError(
                f"{self._path} is of other data or another function: problem {places[i]:,} ended "
                f"at a value of {saved[i]:.9g}, which is now {found[i]:.9g}. Use another file"
            )

    def save(self, table: NDArray[np.float64], endings: list[tuple[str, str]]) -> None:
        """Other threads may be at work: they write a row's ending last."""
        started, places = perf_counter(), np.flatnonzero(table[:, ENDING] > PENDING)
        if len(places) != self._saved_rows:
            state = {"places": places, "rows": table[places], "endings": endings}
            file.write(self._path, {"made_for": self._made_for} | state)
        self._saved_rows, self.due = len(places), self._given.next_due(started)
