"""Have Numba compile the routines in another process, while this one goes on without them.

A thread would hold the GIL for most of those seconds. A process also keeps Numba's settings and
failures away from the user's program, and finishes for the next one if that ends first.
"""

import atexit
import contextlib
import gc
import importlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import IO

from thalweg.kernels.native import cache, jit

_SEARCHING = tuple(f"quasi_newton.routines.{name}" for name in ("iteration", "dense", "subspace"))
_STEPPING = tuple(
    f"kernels.native.routines.{name}" for name in ("sweep", "team", "bind", "bind_tensors", "rows")
)
_FITTING = "fitting.routines.marquardt", "fitting.routines.pool"
_ROOM = 1 << 19  # bytes, which hold all the routines
_PATIENCE = 60
"""Seconds to wait for another compiler, which may have been suspended, before working beside it."""


class Compilation:
    """One run of the compiler, over all the routines that `folder` lacks, from `first`."""

    def __init__(self, first: str) -> None:
        self.folder, self._process = _writable_folder(), None
        if getattr(sys, "frozen", False) or not _is_python(sys.executable):
            compile_missing(self.folder, first)  # starting it might start the whole application
            return
        settings = {k: v for k, v in os.environ.items() if not k.startswith("NUMBA_")}
        settings["NUMBA_OPT"] = "0"  # the routines are optimised once they have been joined
        settings["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        settings["PYTHONWARNINGS"], settings["OPENBLAS_NUM_THREADS"] = "ignore", "1"
        self._errors: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, self.folder, first],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=self._errors,
            cwd=self.folder,
            env=settings,
            # Apart from the terminal, so that the user's Ctrl-C is no failure of the compiler.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        jit.kept_for_ever(self)  # a process that outlives this one is no leak to warn of

    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def wait(self) -> None:
        if self._process is not None:
            self._process.wait()

    def last_words(self) -> str:
        """Of a run that has ended."""
        if self._process is None:
            return "it left no code"
        self._errors.seek(0)
        lines = self._errors.read().decode(errors="replace").strip().splitlines()
        return lines[-1] if lines else f"its process ended with status {self._process.returncode}"


def compile_missing(folder: Path, first: str) -> None:
    """Of several processes that start at once, one compiles and the others find its work."""
    import filelock

    lock = filelock.FileLock(folder / "compiler.lock", _PATIENCE)
    with contextlib.suppress(OSError):  # a timeout is one, and the lock only spares work
        lock.acquire()
    try:
        families = sorted((_SEARCHING, _STEPPING, _FITTING), key=lambda each: first not in each)
        for module in sum(families, ()):
            _compile(folder, module)
    finally:
        lock.release()


def _compile(folder: Path, module_name: str) -> None:
    key = jit.key(module_name)
    if cache.read(folder, key) is None:
        from thalweg.kernels.native.routines.build import llvm_text

        module = importlib.import_module(f"thalweg.{module_name}")
        code = jit.compile_text(llvm_text(module, module.__all__), key, module.__all__)
        jit.link(code, key, module.__all__)  # if that aborts, it is here, and nothing is kept
        cache.write(folder, key, code)


def _is_python(executable: str | None) -> bool:
    return Path(executable or "").name.lower().startswith("python")


def _writable_folder() -> Path:
    """The cache; or, if that cannot be written, a folder for this process alone."""
    folder = cache.folder()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(bytes(_ROOM))
    except OSError:
        folder = Path(tempfile.mkdtemp(prefix="thalweg-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


if __name__ == "__main__":
    # Each saves a tenth of the time. Numba would load SciPy for its BLAS, which is not needed.
    gc.disable()
    sys.modules["scipy"] = None  # type: ignore[assignment]
    compile_missing(Path(sys.argv[1]), sys.argv[2])
