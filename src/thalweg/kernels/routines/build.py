"""Compile a module's routines with Numba, as C functions that need none of Numba's run time."""

from collections.abc import Sequence
from types import ModuleType

import llvmlite.binding as llvm
import numba
from numba.extending import register_jitable

# NumPy's error model has no test for division by zero, which would stop vectorisation.
OPTIONS = {"error_model": "numpy", "_nrt": False}

routine = register_jitable(**OPTIONS, no_cfunc_wrapper=True)
"""Marks a function that other routines call."""


def llvm_text(module: ModuleType, exports: Sequence[str]) -> str:
    """The exported functions as LLVM text. Each takes and returns 64-bit integers."""
    linked = llvm.parse_assembly("")
    for name in exports:
        function = getattr(module, name)
        signature = numba.int64(*[numba.int64] * function.__code__.co_argcount)
        compiled = numba.cfunc(signature, **OPTIONS)(function)
        part = llvm.parse_assembly(compiled.inspect_llvm())
        part.get_function(compiled.native_name).name = name
        linked.link_in(part)
    return str(linked)
