"""The choice between machine code and NumPy, which serves wherever the compiler does not."""

import os
import sys
import warnings
from collections.abc import Callable

from thalweg.kernels.native.layout import IS_AS_ASSUMED
from thalweg.loading import LOADING
from thalweg.settings import one_of

_is_native: bool | None = None


def is_native() -> bool:
    """Whether new programs become machine code. Once false, it stays so."""
    global _is_native
    if _is_native is None:
        with LOADING:
            chosen = os.environ.get("THALWEG_BACKEND", "").strip().lower()
            if one_of("numpy", "")("THALWEG_BACKEND", chosen):
                _is_native = False
            elif obstacle := _obstacle():
                give_up(obstacle)
            elif _is_native is None:
                _is_native = True
    return bool(_is_native)


def natively[Built](build: Callable[[], Built]) -> Built | None:
    """What `build` makes with the compiler, or None if NumPy must serve."""
    if not is_native():
        return None
    try:
        return build()
    except Exception as error:
        failure = _summary(error)
    give_up(f"compiling failed ({failure})")
    return None


def give_up(cause: str) -> None:
    """Change to NumPy, with one warning. Code that has been linked goes on running."""
    global _is_native
    with LOADING:
        was_known, _is_native = _is_native is False, False
    if not was_known:
        warnings.warn(
            f"Thalweg runs on NumPy alone, which is slower, because {cause}. "
            "THALWEG_BACKEND=numpy chooses that without this warning",
            RuntimeWarning,
            stacklevel=2,
        )


def _obstacle() -> str | None:
    if os.environ.get("NUMBA_DISABLE_JIT", "").strip() not in ("", "0"):
        return "NUMBA_DISABLE_JIT is set"
    if sys.maxsize < 2**32 or not IS_AS_ASSUMED:
        return "this Python's objects are not laid out as the compiled code expects"
    try:
        from thalweg.kernels.native import jit

        jit.require_compiler()
    except Exception as error:
        return f"Numba and llvmlite cannot be used ({_summary(error)})"
    return None


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
