"""What the routines need of the machine, and Numba does not offer: pointers, calls and atomics.

An address is a plain integer throughout.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from thalweg.kernels.native.jit import host

_I64 = ir.IntType(64)


def _primitive(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(build, *integers)` callable from a routine."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def typing(_: Any, *arguments: Any) -> Any:
            def generate(context: Any, build: Any, __: Any, packed: Any) -> Any:
                value = emit(build, *cgutils.unpack_tuple(build, packed[0], len(arguments)))
                if result is types.int64:
                    return _I64(0) if value is None else value
                return build.inttoptr(value, context.get_value_type(result))

            return result(types.StarArgTuple([types.int64] * len(arguments))), generate

        return intrinsic(typing)

    return decorate


def view(kind: Any) -> Any:
    """A function that sees an address as a ctypes record, or as a pointer to a Numba type."""
    if isinstance(kind, type) and issubclass(kind, ctypes.Structure):
        return _primitive(numba.from_dtype(np.dtype(kind)))(lambda _, address: address)
    return _primitive(types.CPointer(kind))(lambda _, address: address)


@intrinsic
def array(_: Any, address: Any, *shape: Any) -> Any:
    """As `numba.carray` for float64, which cannot be compiled without Numba's run time."""
    kind, lengths = types.Array(types.float64, len(shape), "C"), [types.int64] * len(shape)

    def generate(context: Any, build: Any, __: Any, arguments: Any) -> Any:
        sizes = cgutils.unpack_tuple(build, arguments[1], len(shape))
        strides = [*(build.mul(size, _I64(8)) for size in sizes[1:]), _I64(8)]
        result = context.make_array(kind)(context, build)
        data = build.inttoptr(arguments[0], result.data.type)
        populate_array(result, data, sizes, strides, _I64(8), meminfo=None)
        return result._getvalue()

    return kind(types.int64, types.StarArgTuple(lengths)), generate


words, doubles = view(types.int64), view(types.float64)
_integer = _primitive(types.int64)


def _word(build: Any, address: Any) -> Any:
    return build.inttoptr(address, _I64.as_pointer())


@_integer
def call(build: Any, function: Any, *arguments: Any) -> None:
    """Call the C function at an address, for its effects."""
    kind = ir.FunctionType(ir.VoidType(), [_I64] * len(arguments))
    build.call(build.inttoptr(function, kind.as_pointer()), arguments)


@_integer
def ask(build: Any, function: Any, *arguments: Any) -> Any:
    """Call the C function at an address. Of a result under 64 bits, only the low ones count."""
    kind = ir.FunctionType(_I64, [_I64] * len(arguments))
    return build.call(build.inttoptr(function, kind.as_pointer()), arguments)


@_integer
def prefetch(build: Any, address: Any) -> None:
    line, small = _word(build, address), ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [line.type, small, small, small])
    fetch = cgutils.get_or_insert_function(build.module, kind, "llvm.prefetch.p0")
    build.call(fetch, [line, small(1), small(3), small(1)])  # to write, to keep, data


@_integer
def atomic_read(build: Any, address: Any) -> Any:
    return build.load_atomic(_word(build, address), "seq_cst", 8)


@_integer
def atomic_add(build: Any, address: Any, amount: Any) -> Any:
    """Returns the value before."""
    return build.atomic_rmw("add", _word(build, address), amount, "seq_cst")


@_integer
def replace_if(build: Any, address: Any, expected: Any, new: Any) -> Any:
    """Atomically; returns 1 if the value was the one expected."""
    outcome = build.cmpxchg(_word(build, address), expected, new, "seq_cst")
    return build.zext(build.extract_value(outcome, 1), _I64)


@_integer
def pause(build: Any, _: Any) -> None:
    """Idle for some tens of cycles."""
    if host().is_x86:
        kind = ir.FunctionType(ir.VoidType(), [])
        build.call(cgutils.get_or_insert_function(build.module, kind, "llvm.x86.sse2.pause"), [])
