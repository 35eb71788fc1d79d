"""The progress bar."""

import math
import sys
from typing import Any

from thalweg.loading import LOADING
from thalweg.settings import one_of

_QUIET_SECONDS = 2.0
_REFRESH_SECONDS = 0.1


class Progress:
    """A bar on standard error. The loop calls `show` once the run has lasted until `due`."""

    def __init__(self, wanted: bool | None, total: int | None, unit: str = "steps") -> None:
        self._total, self._unit = total, f" {unit}"
        self._bar: Any = None
        if wanted is None:
            self.due = _QUIET_SECONDS
        else:
            self.due = 0.0 if one_of(None, True, False)("progress", wanted) else math.inf
        self._on_terminal_only = wanted is None

    def show(self, step: int, status: str, elapsed: float) -> None:
        if self._bar is None:
            if self._on_terminal_only and not (sys.stderr and sys.stderr.isatty()):
                self.due = math.inf
                return
            with LOADING:
                from tqdm import tqdm

            self._bar = tqdm(
                total=self._total, initial=step, unit=self._unit, postfix=status, leave=False
            )
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update(step - self._bar.n)
        self.due = elapsed + _REFRESH_SECONDS

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
