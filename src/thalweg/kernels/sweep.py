"""Run a traced program over any number of arrays in one call."""

import ctypes
import functools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from thalweg.kernels import choice
from thalweg.kernels.memory import address
from thalweg.kernels.native.team import BYTES_FOR_A_THREAD, Enlist
from thalweg.kernels.native.tiers import Routines
from thalweg.kernels.records import BLOCK, TOTALS, Job, QueuedJob
from thalweg.kernels.table import Table
from thalweg.loading import LOADING
from thalweg.program import encoding
from thalweg.program.trace import Program

ROUTINES = Routines("kernels.native.routines.sweep", block=2, run=1)
_BEYOND_CACHE = 1 << 22  # elements


class Sweep(Protocol):
    """A program, ready to run over a table."""

    carried: NDArray[np.float64]
    """A row for each array."""

    @property
    def totals(self) -> Sequence[float]:
        """The sums of the last run, and then its peaks."""

    def run(self) -> None: ...

    def as_queued(self, limit: float) -> QueuedJob | None:
        """To be run from native code, if it can be and is too small for threads to pay."""


def make_sweep(
    program: Program,
    table: Table,
    settings: NDArray[np.float64],
    enlist: Enlist,
    flush: bool = False,
) -> Sweep:
    """`settings` are the shared inputs. With `flush`, subnormal results may be rounded to zero."""
    if code := choice.natively(lambda: _code(program, flush)):
        return NativeSweep(program, code, table, settings, enlist)
    with LOADING:
        from thalweg.kernels.numpy.sweep import UfuncSweep

    return UfuncSweep(program, table, settings)


def has_kernel(program: Program) -> bool:
    return not program.functions and choice.natively(lambda: _code(program, True)) is not None


class _Code(NamedTuple):
    prepare: int
    loop: int
    shared_terms: int
    element_bytes: int


@functools.lru_cache(maxsize=1024)
def _code(program: Program, flush: bool) -> _Code | None:
    with LOADING:
        from thalweg.kernels.native import jit

    if not jit.can_run(program):
        return None
    ROUTINES.compiled()  # so that the compiler is at work while the loop is made
    kernel = jit.kernel(program, flush)
    streams = len(program.stores) + sum(node.op == "load" for node in program.nodes)
    element_bytes = streams * np.dtype(program.dtype).itemsize
    return _Code(kernel["prepare"], kernel["loop"], len(program.shared_terms()), element_bytes)


class NativeSweep:
    """A `Sweep` whose loop is machine code."""

    def __init__(
        self,
        program: Program,
        code: _Code,
        table: Table,
        settings: NDArray[np.float64],
        enlist: Enlist,
    ) -> None:
        arrays = len(table.sizes)
        self.carried = np.zeros((arrays, len(program.carried)))
        shared = np.zeros((arrays, code.shared_terms))
        partials = np.zeros((sum(table.sizes) // BLOCK + 2, TOTALS))
        self.totals: Sequence[float] = partials[-1].data
        scattered = [
            0 if c.packed else 2 if c.dtype == "bfloat16" else np.dtype(c.dtype).itemsize
            for c in program.columns
        ]
        itemsizes = np.array(scattered, np.int64)
        self._table, self._enlist = table, enlist
        self._kept = settings, shared, partials, itemsizes
        self._job = Job(
            prepare=code.prepare,
            loop=code.loop,
            # An update then starts with what is still in cache.
            backwards=not program.stores and table.size > _BEYOND_CACHE,
            grain=encoding.BLOCK * program.has_blocks,
            table=address(table.words),
            arrays=arrays,
            columns=len(itemsizes) if program.stores else 0,
            itemsizes=address(itemsizes),
            table_stride=table.words.shape[1] * 8,
            settings=address(settings),
            carried=address(self.carried),
            carried_stride=len(program.carried) * 8,
            shared=address(shared),
            shared_stride=code.shared_terms * 8,
            sums=len(program.sums),
            peaks=len(program.peaks),
            partials=address(partials),
            totals=address(partials[-1]),
        )
        self._address = ctypes.c_void_p(ctypes.addressof(self._job))
        self._grain = max(BLOCK, BYTES_FOR_A_THREAD // code.element_bytes)
        self._is_small = table.size < 2 * self._grain

    def as_queued(self, limit: float) -> QueuedJob | None:
        if not (self._is_small and ROUTINES.compiled()):
            return None
        return QueuedJob(ROUTINES.addresses["run"], self._address.value, self._job.totals, limit)

    def run(self) -> None:
        job, compiled = self._job, ROUTINES.compiled()
        if compiled is None:
            ROUTINES.interpreted().run(self._address.value)
        elif self._is_small:
            self.run = functools.partial(compiled.run, self._address)  # type: ignore[method-assign]
            self.run()
        else:
            job.block = ROUTINES.addresses["block"]
            job.threads, job.share, job.board = self._enlist(self._table.size // self._grain or 1)
            compiled.run(self._address)
