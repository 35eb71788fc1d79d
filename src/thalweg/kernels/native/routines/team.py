"""Share the blocks of a task among threads that claim them.

The caller offers the task and starts on it at once. It never waits for a worker that has not
begun, since BLAS or the host may be holding the other cores: it takes the offer back, having done
that worker's blocks itself.
"""

from thalweg.kernels.native.routines.machine import (
    ask,
    atomic_add,
    atomic_read,
    call,
    pause,
    replace_if,
    words,
)
from thalweg.kernels.records import IDLE, OFFERED, SEAT_STRIDE, TAKEN, Board, Seat

__all__ = ["join", "serve", "share"]

_board, _seat = Board.from_address, Seat.from_address
_STATE, _WAKE, _DONE = Seat.state.offset, Seat.wake.offset, Seat.done.offset
_SPINS = 2000
"""Some tens of microseconds: enough to bridge the passes of a step, too few to slow the host."""


def _post(address: int, semaphore: int) -> None:
    if atomic_add(semaphore, 1) < 0:
        call(_board(address).release, words(semaphore)[1])


def _wait(address: int, semaphore: int) -> None:
    spins = 0
    while spins < _SPINS and atomic_read(semaphore) <= 0:
        spins += 1
        pause(0)
    if atomic_add(semaphore, -1) <= 0:
        call(_board(address).acquire, words(semaphore)[1], 1)


def _work(address: int, first_seat: int) -> None:
    # A thread starts with the same blocks each time, which are then in its own cache.
    board, seat = _board(address), first_seat
    while True:
        block = atomic_add(seat, 1)
        if block < _seat(seat).end:
            call(board.task, board.argument, block)
        else:
            seat = address + (seat - address) % (board.threads * SEAT_STRIDE) + SEAT_STRIDE
            if seat == first_seat:
                return


def serve(seat: int) -> int:
    """The life of a worker thread."""
    while _seat(seat).board:
        _wait(_seat(seat).board, seat + _WAKE)
        if replace_if(seat + _STATE, OFFERED, TAKEN):
            _work(_seat(seat).board, seat)
            replace_if(seat + _STATE, TAKEN, IDLE)
            _post(_seat(seat).board, seat + _DONE)
    return 0


def join(address: int) -> int:
    """The part of one thread in an OpenMP region."""
    board = _board(address)
    number = ask(board.thread_number) & 0xFFFFFFFF
    if number < board.threads:
        _work(address, address + (number + 1) * SEAT_STRIDE)
    return 0


def share(address: int, task: int, argument: int, blocks: int, threads: int) -> int:
    """Call task(argument, block) for each block, on at most `threads` threads."""
    board = _board(address)
    if not replace_if(address, 0, 1):  # another Python thread has the team
        for block in range(blocks):
            call(task, argument, block)
        return 0
    if threads > board.workers + 1 and not board.parallel:
        threads = board.workers + 1
    board.task, board.argument, board.threads = task, argument, threads
    for i in range(threads):
        seat = _seat(address + (i + 1) * SEAT_STRIDE)
        seat.next, seat.end = blocks * i // threads, blocks * (i + 1) // threads
    if board.parallel:
        call(board.parallel, board.join, address, 0, 0)  # with a team of the usual size
    else:
        _lead(address, threads)
    atomic_add(address, -1)
    return 0


def _lead(address: int, threads: int) -> None:
    own = address + SEAT_STRIDE
    for i in range(1, threads):
        worker = own + i * SEAT_STRIDE
        replace_if(worker + _STATE, IDLE, OFFERED)
        if atomic_read(worker + _WAKE) <= 0:
            _post(address, worker + _WAKE)
    _work(address, own)
    for i in range(1, threads):
        worker = own + i * SEAT_STRIDE
        if not replace_if(worker + _STATE, OFFERED, IDLE):
            _wait(address, worker + _DONE)
