"""Object code on disk.

Numba's own cache needs Numba to read it, which costs a process half a second. Here each file is a
plain object file behind its checksum, and loading it needs only the linker.
"""

import hashlib
import os
from pathlib import Path

from thalweg.loading import LOADING

_DIGEST_SIZE = hashlib.sha256().digest_size


def folder() -> Path:
    """Where compiled kernels are kept."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "thalweg")
    return Path(os.path.abspath(os.path.expanduser(os.environ.get("THALWEG_CACHE_DIR") or usual)))


def read(place: Path, key: str) -> bytes | None:
    """None if the code is missing or damaged."""
    try:
        content = (place / f"{key}.object").read_bytes()
    except OSError:
        return None
    digest, code = content[:_DIGEST_SIZE], content[_DIGEST_SIZE:]
    return code if hashlib.sha256(code).digest() == digest else None


def write(place: Path, key: str, code: bytes) -> None:
    """A reader finds the whole file or none."""
    with LOADING:
        import tempfile

    place.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=place) as scratch:
        draft = Path(scratch, key)
        draft.write_bytes(hashlib.sha256(code).digest() + code)
        draft.replace(place / f"{key}.object")
