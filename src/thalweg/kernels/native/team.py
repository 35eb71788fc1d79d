"""The worker threads of this process: how many there are, and starting them."""

import ctypes
import os
import threading
from collections.abc import Callable

from thalweg.kernels.memory import function_address
from thalweg.kernels.native.tiers import Routines
from thalweg.kernels.records import MAX_THREADS, SEAT_STRIDE, Board, Seat
from thalweg.settings import Range

ROUTINES = Routines("kernels.native.routines.team", join=1, serve=1, share=5)
_THREADS = Range(f"a whole number from 1 to {MAX_THREADS}", lambda v: 1 <= v <= MAX_THREADS, True)
BYTES_FOR_A_THREAD = 1 << 18
"""The least traffic that pays for one."""
_DEFAULT_CEILING = 16  # more threads than this add no memory bandwidth

_Word = ctypes.c_ssize_t
_calloc = ctypes.PYFUNCTYPE(_Word, _Word, _Word)(("PyMem_RawCalloc", ctypes.pythonapi))
_new_lock = ctypes.PYFUNCTYPE(_Word)(("PyThread_allocate_lock", ctypes.pythonapi))
_take_lock = ctypes.PYFUNCTYPE(None, _Word, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_start_thread = ctypes.PYFUNCTYPE(ctypes.c_long, _Word, _Word)(
    ("PyThread_start_new_thread", ctypes.pythonapi)
)

type Enlist = Callable[[int], tuple[int, int, int]]
"""Has up to this many threads ready. Returns how many to use, the `share` routine and its board."""


def _new_board() -> int:
    # Never freed: the workers outlive the interpreter's objects.
    return int(-(-_calloc(MAX_THREADS + 2, SEAT_STRIDE) // SEAT_STRIDE) * SEAT_STRIDE)


_BOARD = _new_board()
_board = Board.from_address(_BOARD)
_limit: int | None = None
_share = 0
_lock = threading.Lock()


def get_num_threads() -> int:
    """The most threads that a kernel uses, its caller's included."""
    global _limit
    if _limit is None:
        _limit = _default_limit()
    return _limit


def set_num_threads(threads: int) -> None:
    """Limit the threads that a kernel uses. No result depends on this."""
    global _limit
    _limit = _THREADS("the number of threads", threads)


def enlist(wanted: int) -> tuple[int, int, int]:
    """The `Enlist` of our own threads."""
    threads = min(wanted, get_num_threads())
    if threads > _board.workers + 1 and ROUTINES.compiled():
        _grow(threads - 1)
    return min(threads, _board.workers + 1), _share, _BOARD


def openmp(library: ctypes.CDLL, team_size: Callable[[], int]) -> Enlist:
    """Use the OpenMP threads of a host, which spin after its own work and would starve ours.

    GNU's runtime hangs in a forked child, which therefore starts threads of its own.
    """
    address, process, share = _new_board(), os.getpid(), 0
    board = Board.from_address(address)
    board.parallel = function_address(library.GOMP_parallel)
    board.thread_number = function_address(library.omp_get_thread_num)

    def enlist_host(wanted: int) -> tuple[int, int, int]:
        nonlocal share
        threads = min(wanted, team_size(), MAX_THREADS)
        if os.getpid() != process:
            return enlist(threads)
        if not share:
            if not ROUTINES.compiled():
                return 1, 0, 0
            board.join, share = ROUTINES.addresses["join"], ROUTINES.addresses["share"]
        return threads, share, address

    return enlist_host


def _default_limit() -> int:
    if chosen := os.environ.get("THALWEG_NUM_THREADS", "").strip():
        return int(_THREADS("THALWEG_NUM_THREADS", int(chosen) if chosen.isdigit() else chosen))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Process pools set this to keep their workers from fighting over the cores.
    shared = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(cores or 1, int(shared) if shared.isdigit() else _DEFAULT_CEILING))


def _grow(workers: int) -> None:
    global _share
    code = ROUTINES.addresses
    with _lock:
        _share = code["share"]
        _board.acquire = function_address(ctypes.pythonapi.PyThread_acquire_lock)
        _board.release = function_address(ctypes.pythonapi.PyThread_release_lock)
        while _board.workers < workers:
            address = _BOARD + (_board.workers + 2) * SEAT_STRIDE
            seat = Seat.from_address(address)
            seat.board, seat.wake_lock, seat.done_lock = _BOARD, _held_lock(), _held_lock()
            if _start_thread(code["serve"], address) == -1:
                set_num_threads(_board.workers + 1)
                return
            _board.workers += 1


def _held_lock() -> int:
    lock: int = _new_lock()
    _take_lock(lock, 1)
    return lock


def _forget_workers() -> None:
    global _lock
    _lock = threading.Lock()
    ctypes.memset(_BOARD, 0, (MAX_THREADS + 1) * SEAT_STRIDE)


if hasattr(os, "register_at_fork"):  # a child has no threads but its own, and starts new ones
    os.register_at_fork(after_in_child=_forget_workers)
