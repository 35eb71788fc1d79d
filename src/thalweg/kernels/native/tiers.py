"""Routines that are done without, or run as plain Python, until the compiler has made them."""

import ctypes
import importlib
import os
from time import perf_counter
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np

from thalweg.kernels import choice
from thalweg.loading import LOADING

if TYPE_CHECKING:
    from thalweg.kernels.native.compiler import Compilation

_SECONDS_BETWEEN_LOOKS = 0.02

_compilation: Compilation | None = None


class Routines:
    """The functions that a module of this package exports, by their numbers of arguments.

    Each takes and returns 64-bit integers. Compiled or not, they give the same bits, so no result
    depends on when the change comes.
    """

    def __init__(self, module: str, **argument_counts: int) -> None:
        self._module, self._argument_counts = module, argument_counts
        self._compiled: SimpleNamespace | None = None
        self._interpreted: SimpleNamespace | None = None
        self._asked: Compilation | None = None
        self._next_look = 0.0
        self.addresses: dict[str, int] = {}
        """Of the functions, once `compiled` has given them."""

    def compiled(self) -> SimpleNamespace | None:
        """The functions, if they are ready. If not, the compiler is set to work on them."""
        if self._compiled is None and perf_counter() >= self._next_look:
            choice.natively(self._look)
            self._next_look = perf_counter() + _SECONDS_BETWEEN_LOOKS
        return self._compiled

    def interpreted(self) -> SimpleNamespace:
        """For a module that is written with `routines.portable`."""
        if self._interpreted is None:
            with LOADING:
                module = importlib.import_module(f"thalweg.{self._module}")
            quietly = np.errstate(all="ignore")
            functions = {name: quietly(getattr(module, name)) for name in self._argument_counts}
            self._interpreted = SimpleNamespace(**functions)
        return self._interpreted

    def wait(self) -> bool:
        """Until the compiler has ended. Returns whether the functions are ready."""
        while self._compiled is None and choice.is_native():
            choice.natively(self._look)
            if _compilation is not None:
                _compilation.wait()
        return self._compiled is not None

    def _look(self) -> None:
        global _compilation
        with LOADING:
            from thalweg.kernels.native import cache, jit

            if self._compiled is not None:
                return
            is_running = _compilation is not None and _compilation.is_running()
            key = jit.key(self._module)
            code = cache.read(cache.folder(), key)
            if code is None and _compilation is not None:
                code = cache.read(_compilation.folder, key)
            if code is not None:
                self._take(jit.link(code, key, list(self._argument_counts)))
                return
            if not is_running:
                from thalweg.kernels.native.compiler import Compilation

                if _compilation is not None and self._asked is _compilation:
                    raise RuntimeError(_compilation.last_words())
                _compilation = Compilation(self._module)
            self._asked = _compilation

    def _take(self, addresses: dict[str, int]) -> None:
        functions = {
            name: ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * count)(addresses[name])
            for name, count in self._argument_counts.items()
        }
        self.addresses, self._compiled = addresses, SimpleNamespace(**functions)


def _forget_compilation() -> None:
    global _compilation
    _compilation = None


if hasattr(os, "register_at_fork"):  # a child cannot ask after its parent's compiler
    os.register_at_fork(after_in_child=_forget_compilation)
