"""Read a trace, which has a run's steps as JSON Lines. docs/watching.md gives the format."""

import encodings.utf_8_sig  # noqa: F401 (now, since a fork may cut a late import in half)
import json
import math
import os
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thalweg.record.history import COLUMNS
from thalweg.storage.file import FilePath

type Columns = dict[str, NDArray[Any]]

VERSION = 2
MAX_BYTES = 8 * 10**9
VERSION_KEY, METHOD_KEY, FROM_KEY = "thalweg_trace", "thalweg_method", "thalweg_from"
STAGE_KEY, REASON_KEY, MESSAGE_KEY = "thalweg_stage", "thalweg_reason", "thalweg_message"

_NOTES = VERSION_KEY, METHOD_KEY, FROM_KEY, STAGE_KEY, REASON_KEY, MESSAGE_KEY
_LONGEST_FIRST_LINE = 1 << 20
_LINES_AT_A_TIME = 50_000
_OPENING = '{"step":'
_AFTER_A_ROW = ", \t\r\n\0"


class Trace(NamedTuple):
    columns: Columns
    """A recorded value is NaN where there is none, and infinite where it was not finite."""
    method: str
    changes: dict[int, str]
    """What took over from a step: another stage, or another run."""
    reason: str
    """Empty, as the message is, if the file does not say how the run ended."""
    message: str


def stage_name(stage: int) -> str:
    return f"stage {stage + 1}"


def read_trace(path: FilePath) -> Columns:
    """A dict of arrays like `result.history`, without a last line that was cut off."""
    columns = load(path).columns
    for name in columns.keys() - COLUMNS:
        columns[name][np.isinf(columns[name])] = math.nan
    return columns


def load(path: FilePath) -> Trace:
    if (size := os.path.getsize(path)) > MAX_BYTES:
        raise ValueError(f"{path} has {size:,} bytes, and a trace may have {MAX_BYTES:,}")
    with _opened(path) as file:
        first = header(file.readline(_LONGEST_FIRST_LINE), path)
        parts, rows = [table([first], path)], _rows(file, path)
        changes: dict[int, str] = {}
        last = first
        while batch := list(islice(rows, _LINES_AT_A_TIME)):
            parts.append(table(batch, path))
            changes, last = changes | _changes(batch), batch[-1]
    columns = {
        name: np.concatenate([part.get(name, part["step"] * math.nan) for part in parts])
        for name in dict.fromkeys(name for part in parts for name in part)
    }
    counts = {name: columns[name].astype(np.int64) for name in ("step", "nfev")}
    reason, message = (str(last.get(key, "")) for key in (REASON_KEY, MESSAGE_KEY))
    return Trace(columns | counts, str(first.get(METHOD_KEY, "")), changes, reason, message)


def first_line(path: FilePath) -> str:
    with _opened(path) as file:
        return file.readline(_LONGEST_FIRST_LINE)


def header(line: str, path: FilePath) -> dict[str, Any]:
    """The row of a first line."""
    first = parsed(line)
    if first is None or VERSION_KEY not in first:
        raise ValueError(f"{path} is not a Thalweg trace, which minimize(trace=...) writes")
    if first[VERSION_KEY] not in range(1, VERSION + 1):
        raise ValueError(
            f"{path} is a trace of format {first[VERSION_KEY]}, and this Thalweg reads up to "
            f"format {VERSION}; upgrade it"
        )
    return first


def parsed(line: str) -> dict[str, Any] | None:
    """None if the line is no row."""
    try:
        row = json.loads(line.rstrip(_AFTER_A_ROW))
    except ValueError, RecursionError:
        return None
    return row if isinstance(row, dict) else None


def is_cut_off(line: str) -> bool:
    """Whether it is the start of a row, as a crash leaves one. A power cut may leave zeros."""
    text = line.rstrip(_AFTER_A_ROW)
    is_row = text.startswith(_OPENING) or _OPENING.startswith(text)
    return is_row and "}" not in text.rpartition('"')[2]


def table(rows: list[dict[str, Any]], path: FilePath) -> Columns:
    names = dict.fromkeys((*COLUMNS, *(name for row in rows for name in row)))
    for name in _NOTES:
        names.pop(name, None)
    try:
        found = {name: _column(rows, name) for name in names}
    except TypeError, ValueError, OverflowError:
        found = {}
    if (
        not found
        or any(c.ndim != 1 for c in found.values())
        or not np.isfinite([found[n] for n in ("step", "nfev", "time")]).all()
    ):
        raise ValueError(
            f"{path} is damaged: a line lacks its step, nfev or time, or has more than numbers"
        )
    return found


def _column(rows: list[dict[str, Any]], name: str) -> NDArray[Any]:
    if name in COLUMNS:
        return np.array([row.get(name) for row in rows], float)
    values = (row.get(name, math.nan) for row in rows)
    return np.array([math.inf if value is None else value for value in values], float)


def _changes(rows: list[dict[str, Any]]) -> dict[int, str]:
    """Each is noted on the first line after it. A resumed run repeats where it joined."""
    found = {}
    for row in rows:
        if isinstance(start := row.get(FROM_KEY), int):
            found[start] = "next run" + (f": {row[METHOD_KEY]}" if METHOD_KEY in row else "")
        if isinstance(stage := row.get(STAGE_KEY), int):
            found[int(row["step"]) - 1] = stage_name(stage)
    return found


def _opened(path: FilePath) -> IO[str]:
    return open(path, encoding="utf-8-sig", errors="replace")


def _rows(file: IO[str], path: FilePath) -> Iterator[dict[str, Any]]:
    lines = ((number, line) for number, line in enumerate(file, 2) if not line.isspace())
    for number, line in lines:
        if (row := parsed(line)) is not None:
            yield row
        elif not is_cut_off(line) or next(lines, None):
            raise ValueError(f"{path} is damaged: line {number} is not a step of a trace")
