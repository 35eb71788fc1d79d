"""One writer at a time for a file, among processes and threads."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from thalweg.loading import LOADING


@contextlib.contextmanager
def writing(path: Path, seconds: float = 0) -> Iterator[None]:
    """Raises `BlockingIOError` if another still writes after `seconds`. A killed one does not."""
    with LOADING:
        import filelock

    real = Path(os.path.realpath(path))
    if not real.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {real.parent} for {real.name}")
    marker = real.with_name(f".{real.name}.lock")
    lock = filelock.FileLock(marker, seconds)
    try:
        if real.is_file() or not real.exists():
            lock.acquire()
    except filelock.Timeout:
        raise BlockingIOError(
            f"another run is writing {path}; wait for it to end, or choose another path"
        ) from None
    except OSError as error:
        # A finished run can still be read where nothing more can be written.
        if error.errno not in (errno.EACCES, errno.EROFS, errno.ENOSPC):
            raise
    try:
        yield
    finally:
        if lock.is_locked and os.name == "posix":  # on Windows, releasing removes it
            marker.unlink(missing_ok=True)
        lock.release()
