"""Write a run's trace, or go on with the one in a file. No row of another run is ever replaced."""

import json
import math
import mmap
import os
from collections.abc import Generator, Mapping
from contextlib import closing
from io import FileIO
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple

from thalweg.record import trace
from thalweg.record.history import Row
from thalweg.snapshot import Snapshot, put_back, take
from thalweg.storage.file import FilePath, checked_path

_SECONDS_UNWRITTEN = 0.2
_KEYS = {
    "identity": "_identity",
    "steps_before": "_steps_before",
    "calls_before": "_calls_before",
    "seconds_before": "_seconds_before",
}
_ADVICE = "Delete it, or choose another path"


class _Line(NamedTuple):
    row: dict[str, Any]
    text: bytes
    end: int


class TraceWriter:
    """The first row shows whether the run continues the one in the file. That file is changed only
    when there is a row or an ending to write that it lacks."""

    def __init__(self, path: FilePath, method: str) -> None:
        # The objective may change the working directory.
        self.path, self._method = checked_path("trace", path).absolute(), method
        self._file: FileIO | None = None
        self._rows: list[tuple[Row, dict[str, Any]]] = []
        self._unwritten = ""
        """Lines that are due, and that the file has not taken yet."""
        self._end: int | None = None
        """The bytes of the file that are this trace so far, once that is known."""
        self._last_line = b""
        """Of those bytes."""
        self._has_surplus = False
        self._takes_notes = True
        """A file of format 1 stays one, with no stages and no ending."""
        self._stage: int | None = None
        """A stage that has begun, and has no row yet."""
        self._ending: dict[str, str] = {}
        self._start_step: int | None = None
        self._steps_before = self._calls_before = 0
        self._seconds_before = self._due = 0.0
        self._identity = ""
        """Of the first line, by which a checkpoint knows its trace."""

    @property
    def has_news(self) -> bool:
        """Whether the run has given it a row that the file lacked."""
        return self._end is not None

    def begin_stage(self, stage: int) -> None:
        if self._takes_notes:
            self._stage = stage

    def end(self, reason: str, message: str) -> None:
        """`close` puts these on the line of the last step."""
        if self._takes_notes:
            self._ending = {trace.REASON_KEY: reason, trace.MESSAGE_KEY: message}

    def add(self, row: Row, recorded: dict[str, float]) -> None:
        if self._stage is not None:
            recorded, self._stage = {**recorded, trace.STAGE_KEY: self._stage}, None
        if self._end is not None:
            self._rows.append((row, recorded))
        elif self._start_step is None:
            self._begin(row, recorded)
        else:
            self._take_over(self._start_step)
            self._rows.append((row, self._marked(recorded)))
        if row[-1] >= self._due:
            self.flush()
            self._due = row[-1] + _SECONDS_UNWRITTEN

    def flush(self, to_disk: bool = False) -> None:
        """If this fails, it can be tried again, and a checkpoint holds the lines meanwhile."""
        if self._end is None:
            return
        self._unwritten, self._rows = self._unwritten + "".join(starmap(self._line, self._rows)), []
        file = self._file = self._file or FileIO(self.path, "a")
        if self._has_surplus:
            file.truncate(self._end)
        self._has_surplus, text = True, self._unwritten.encode()
        rest = memoryview(text)
        while rest:
            rest = rest[file.write(rest) :]
        self._has_surplus, self._end, self._unwritten = False, self._end + len(text), ""
        lines = self._last_line + text
        self._last_line = lines[lines.rfind(b"\n", 0, -1) + 1 :]
        if to_disk:
            os.fsync(file.fileno())

    def close(self) -> None:
        try:
            if self._ending:
                self._add_ending()
            self.flush()
        finally:
            if self._file is not None:
                self._file.close()

    def snapshot(self) -> Snapshot:
        return take(self, _KEYS) | {"unwritten": self._unwritten}

    def restore(self, saved: Mapping[str, Any]) -> None:
        put_back(self, _KEYS, saved)
        self._unwritten = str(saved.get("unwritten", ""))

    def _add_ending(self) -> None:
        if self._rows:
            row, recorded = self._rows[-1]
            self._rows[-1] = row, recorded | self._ending
            return
        self.flush()
        last = trace.parsed(self._last_line.decode("utf-8-sig", "replace"))
        if last is None or self._ending.items() <= last.items():
            return
        if self._end is None:
            if self._start_step is None or last["step"] != self._start_step:
                return  # the file goes on past this run
            self._take_over(self._start_step)
        assert self._end is not None
        self._end, self._has_surplus = self._end - len(self._last_line), True
        self._last_line, self._unwritten = b"", json.dumps(last | self._ending) + "\n"

    def _begin(self, row: Row, recorded: dict[str, float]) -> None:
        first_line = trace.first_line(self.path) if self.path.is_file() else ""
        held, self._unwritten = self._unwritten, ""
        if not first_line or (trace.is_cut_off(first_line) and not first_line.endswith("\n")):
            header = {**recorded, trace.VERSION_KEY: trace.VERSION, trace.METHOD_KEY: self._method}
            self._rows, self._end, self._has_surplus = [(row, header)], 0, bool(first_line)
            self._identity = _identity(self._line(row, header))
            return
        try:
            first = trace.header(first_line, self.path)
            with closing(_lines_backward(self.path)) as lines:
                last_line = next(lines)
            ends = trace.table([first, last_line.row], self.path)
        except ValueError as error:
            raise FileExistsError(f"{error}. {_ADVICE}") from None
        self._takes_notes, self._last_line = first[trace.VERSION_KEY] > 1, last_line.text
        if _identity(first_line) != self._identity:
            self._join(row, ends)
            self._identity, held = _identity(first_line), ""
        self._start_step, last = row[0] + self._steps_before, int(ends["step"][-1])
        if last < self._start_step:
            steps = {r["step"]: line for line in held.splitlines(True) if (r := trace.parsed(line))}
            self._take_over(last)
            self._unwritten += "".join(line for step, line in steps.items() if step > last)
            if self._start_step not in steps:
                self._rows.append((row, self._marked(recorded)))

    def _join(self, row: Row, ends: trace.Columns) -> None:
        """Count on from a trace that no checkpoint vouches for, if it ends at this row's point."""
        step, fun, grad_norm, _, nfev, seconds = row
        if not (_ends_at(ends["fun"], fun, 1e-6) and _ends_at(ends["grad_norm"], grad_norm, 1e-2)):
            raise FileExistsError(
                f"{self.path} is the trace of another run, which did not end where this one "
                f"starts. {_ADVICE}"
            )
        self._steps_before = int(ends["step"][-1]) - step
        # A new run has evaluated its start once more. A resumed one has not.
        self._calls_before = int(ends["nfev"][-1]) - (nfev if step else 0)
        self._seconds_before = float(ends["time"][-1]) - (seconds if step else 0)

    def _take_over(self, step: int) -> None:
        """Plan to replace what follows this step: rows that this run wrote after its checkpoint,
        and a line that a crash cut off."""
        try:
            with closing(_lines_backward(self.path)) as lines:
                for line in lines:
                    if line.row.get("step", math.inf) <= step:
                        break
                    if line.row.get(trace.FROM_KEY, self._steps_before) != self._steps_before:
                        raise ValueError(f"{self.path} goes on with another run after step {step}")
        except ValueError as error:
            raise FileExistsError(f"{error}. {_ADVICE}") from None
        self._end, self._last_line, self._has_surplus = line.end, line.text, True
        self._unwritten = "" if line.text.endswith(b"\n") else "\n"

    def _marked(self, recorded: dict[str, float]) -> dict[str, Any]:
        if not self._steps_before:
            return recorded
        method = {trace.METHOD_KEY: self._method} if self._takes_notes else {}
        return {**recorded, trace.FROM_KEY: self._steps_before, **method}

    def _line(self, row: Row, recorded: dict[str, Any]) -> str:
        step, fun, grad_norm, lr, nfev, seconds = row
        more = "".join(f", {json.dumps(name)}: {_json(value)}" for name, value in recorded.items())
        return (
            f'{{"step": {step + self._steps_before}, "fun": {_json(fun)}, '
            f'"grad_norm": {_json(grad_norm)}, "lr": {_json(lr)}, '
            f'"nfev": {nfev + self._calls_before}, "time": {seconds + self._seconds_before:.6f}'
            f"{more}}}\n"
        )


def _lines_backward(path: Path) -> Generator[_Line]:
    """From the last whole row. Only as much of the file is read as is asked for."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        end, is_last = len(text), True
        while end:
            start = text.rfind(b"\n", 0, end - 1) + 1
            line = text[start:end].decode("utf-8-sig", "replace")
            if (row := trace.parsed(line)) is not None:
                yield _Line(row, text[start:end], end)
            elif not (line.isspace() or (is_last and start and trace.is_cut_off(line))):
                raise ValueError(f"{path} is damaged: a line near its end is not a step of a trace")
            end, is_last = start, is_last and line.isspace()


def _identity(first_line: str) -> str:
    row = trace.parsed(first_line) or {}
    return repr([row.get(name) for name in ("step", "fun", "time")])


def _json(value: Any) -> str:
    if not isinstance(value, float):
        return json.dumps(value)
    return repr(float(value)) if math.isfinite(value) else "null"


def _ends_at(column: Any, value: float, tolerance: float) -> bool:
    """Within what another way of evaluating the same point may differ by."""
    return math.isclose(column[-1], value, rel_tol=tolerance, abs_tol=1e-12 * abs(column[0]))
