"""Compile a module's routines with Numba, as C functions that need none of Numba's run time."""

import ctypes
import dis
import functools
import inspect
import math
from collections.abc import Sequence
from types import FunctionType, ModuleType
from typing import Any

import llvmlite.binding as llvm
import numba

from thalweg import ops
from thalweg.kernels.native.routines import machine, portable

# With NumPy's error model a division raises nothing, so no routine needs the interpreter.
_OPTIONS = {"error_model": "numpy", "_nrt": False}


def _where(condition: bool, if_true: Any, if_false: Any) -> Any:
    return if_true if condition else if_false


def _put(values: Any, index: int, value: float) -> Any:
    values[index] = value
    return values


def _row_dot(matrix: Any, row: int, values: Any) -> Any:
    total = matrix[row, 0] * values[0]
    for k in range(1, len(matrix)):
        total += matrix[row, k] * values[k]
    return total


_TWINS = {
    portable.words: machine.words,
    portable.doubles: machine.doubles,
    portable.singles: machine.view(numba.float32),
    portable.integers: machine.view(numba.int32),
    portable.flags: machine.view(numba.int8),
    portable.each: range,
    portable.call: machine.call,
    portable.prefetch: machine.prefetch,
    portable.vector: machine.array,
    portable.matrix: machine.array,
    ops.where: _where,
    ops.maximum: ops.larger,
    ops.minimum: ops.smaller,
    ops.sqrt: math.sqrt,
    ops.put: _put,
    ops.row_dot: _row_dot,
}


def llvm_text(module: ModuleType, exports: Sequence[str]) -> str:
    """The exported functions as LLVM text. Each takes and returns 64-bit integers."""
    linked = llvm.parse_assembly("")
    for name in exports:
        function = _rebound(getattr(module, name))
        signature = numba.int64(*[numba.int64] * function.__code__.co_argcount)
        compiled = numba.cfunc(signature, **_OPTIONS)(function)
        part = llvm.parse_assembly(compiled.inspect_llvm())
        part.get_function(compiled.native_name).name = name
        linked.link_in(part)
    return str(linked)


def _rebound(function: Any) -> Any:
    """A copy of a function whose globals are all fit to compile."""
    loads = {op.argval for op in dis.get_instructions(function) if op.opname == "LOAD_GLOBAL"}
    used = {name: _compilable(v) for name, v in function.__globals__.items() if name in loads}
    return FunctionType(function.__code__, {**used, "__name__": function.__module__})


def _compilable(value: Any) -> Any:
    return _compilable_function(value) if callable(value) else value


@functools.cache
def _compilable_function(function: Any) -> Any:
    function = _TWINS.get(function, function)
    if isinstance(function, FunctionType):
        function = inspect.unwrap(function)  # the loop behind `interpreted_as`
    record = getattr(function, "__self__", None)
    if isinstance(record, type) and issubclass(record, ctypes.Structure):
        return machine.view(record)
    if isinstance(function, FunctionType):
        return numba.njit(**_OPTIONS, no_cfunc_wrapper=True, no_cpython_wrapper=True)(
            _rebound(function)
        )
    return function
