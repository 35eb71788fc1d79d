"""Write a checkpoint so that a crash leaves the old one or the new, and read one that is whole."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any

from thalweg.loading import LOADING
from thalweg.storage.values import Arrays, pack, unpack

type FilePath = str | os.PathLike[str]

VERSION = 2
MAX_JSON_BYTES = 40 * 10**6
"""Quoted, this much still fits the 100 MB that safetensors allows a header."""

_VERSION_KEY = "thalweg_checkpoint"


class CheckpointError(ValueError):
    """A file cannot be resumed from. It has been left as it was."""


def checked_path(name: str, given: Any) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"{name} must be the path of a file, not {given!r}")
    return Path(given)


def write(path: FilePath, state: Mapping[str, Any]) -> None:
    with LOADING:
        import glob
        import shutil
        import tempfile

        from safetensors import SafetensorError
        from safetensors.numpy import save_file

    path, (tree, arrays) = Path(os.path.realpath(path)), pack(state)
    text = json.dumps(tree)
    if len(text) > MAX_JSON_BYTES:
        raise ValueError(
            f"{path} would hold {len(text):,} bytes of JSON, and may hold {MAX_JSON_BYTES:,}; "
            "keep long lists as arrays"
        )
    metadata = {_VERSION_KEY: str(VERSION), "state": text, "sha256": _checksum(text, arrays)}
    prefix = f".{path.name}.draft-"
    try:
        for left in path.parent.glob(glob.escape(prefix) + "?" * 8):  # by a process that was killed
            shutil.rmtree(left)
        with tempfile.TemporaryDirectory(prefix=prefix, dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.touch()
            mode = (path if path.exists() else draft).stat().st_mode
            save_file(arrays, draft, metadata)
            draft.chmod(mode)  # which safetensors narrows
            _flush(draft, os.O_RDWR)
            draft.replace(path)
        if os.name == "posix":
            _flush(path.parent, os.O_RDONLY)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    except SafetensorError as error:
        raise OSError(f"could not write {path}: {error}") from None


def read_checkpoint(path: FilePath) -> dict[str, Any]:
    """All that a checkpoint holds. A run's has `x`, `fun`, `jac`, `step` and `user` among it."""
    with _opened(path) as file:
        metadata, arrays = file.metadata(), file.get_tensors()
    text = metadata.get("state", "")
    if _checksum(text, arrays) != metadata.get("sha256"):
        raise CheckpointError(f"{path} is damaged: its content does not match its checksum")
    with blaming(path):
        return dict(unpack(json.loads(text), arrays), format=int(metadata[_VERSION_KEY]))


def require_replaceable(path: Path, function: str) -> None:
    """Unless the file is absent or empty, it must be a checkpoint that this function saved."""
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    try:
        with _opened(path) as file, blaming(path):
            found = json.loads(file.metadata()["state"])["made_for"]["function"]
        if found != function:
            raise CheckpointError(f"{path} is a checkpoint of {found}")
    except CheckpointError as error:
        raise FileExistsError(f"{error}. It was not replaced: choose another path") from None


@contextmanager
def _opened(path: FilePath) -> Iterator[Any]:
    with LOADING:
        from safetensors import SafetensorError, safe_open

    open(path, "rb").close()  # for Python's own errors
    try:
        with safe_open(path, "numpy") as file:
            _require_version(path, (file.metadata() or {}).get(_VERSION_KEY))
            yield file
    except (SafetensorError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{path} is damaged, or is no checkpoint: {error}") from None


@contextmanager
def blaming(path: FilePath) -> Iterator[None]:
    """Around code that takes in what a file held."""
    try:
        yield
    except CheckpointError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise CheckpointError(f"{path} cannot be resumed from: {cause}") from error


def described(value: Any) -> str:
    """The same text in every process. A function counts by its name."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def require_same(path: FilePath, saved: Mapping[str, Any], own: Mapping[str, str]) -> None:
    """Each of `own` says in words what the file must have been saved with."""
    with blaming(path):
        for name, value in own.items():
            if (found := saved["made_for"][name]) != value:
                alike = sum(takewhile(bool, map(eq, found, value)))
                raise CheckpointError(
                    f"{path} was saved with another {name}: {_around(found, alike)}, where this is "
                    f"{_around(value, alike)}. Use the same, or another file"
                )


def _around(text: str, place: int, reach: int = 100) -> str:
    before, after = "…" * (place > reach), "…" * (place + reach < len(text))
    return before + text[max(0, place - reach) : place + reach] + after


def _require_version(path: FilePath, version: str | None) -> None:
    if version is None:
        raise CheckpointError(f"{path} is not a Thalweg checkpoint")
    if version not in ("1", str(VERSION)):
        raise CheckpointError(
            f"{path} is a checkpoint of format {version}, and this Thalweg reads formats up to "
            f"{VERSION}; upgrade it"
        )


def _checksum(text: str, arrays: Arrays) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.reshape(-1).data)
    return digest.hexdigest()


def _flush(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
