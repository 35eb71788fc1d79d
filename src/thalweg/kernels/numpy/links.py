"""NumPy's loops as the links of a chain, which its routines call by address, as they do others."""

import functools

from thalweg.kernels.native.routines.portable import doubles, stand_in, words
from thalweg.kernels.numpy.loop import UfuncLoop, view
from thalweg.program.trace import Program

_ITEMSIZES = {"float64": 8, "float32": 4, "int8": 1}


@functools.cache
def kernel(program: Program) -> dict[str, int]:
    """As `jit.kernel`, for a program that carries nothing, in stretches that `UfuncLoop` takes."""
    loop, terms = UfuncLoop.of(program), len(program.shared_terms())
    dtypes = (program.columns[i].dtype for i in loop.columns)
    columns = [(i, dtype, _ITEMSIZES[dtype]) for i, dtype in zip(loop.columns, dtypes, strict=True)]

    def prepare(settings: int, _: int, shared: int) -> None:
        if terms:
            given = view(settings, len(program.settings), "float64")
            doubles(shared)[:terms] = loop.prepare(given, given[:0])

    def run(addresses: int, at: int, _: int, count: int, shared: int, totals: int) -> None:
        bases = words(addresses)
        parts = [view(bases[i] + at * itemsize, count, dtype) for i, dtype, itemsize in columns]
        loop.fold(doubles(totals), loop.run(loop.start(doubles(shared)[:terms]), parts, at))

    return {"prepare": stand_in(prepare), "loop": stand_in(run)}
