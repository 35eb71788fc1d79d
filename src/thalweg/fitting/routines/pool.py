"""Drive many tiny fits a round at a time, each as `least_squares` drives one."""

from typing import Any

from thalweg.fitting.frame import (
    GOING,
    GRADIENT,
    HEAD,
    HIDDEN,
    JACOBIAN,
    LOWER,
    MINIMUM,
    READY,
    ROWS,
    START,
    UPPER,
    Fit,
    X,
)
from thalweg.fitting.pool_frame import (
    BY_SCATTER,
    CONVERGED,
    ENDING,
    FALL,
    FUN,
    GRAD_NORM,
    NFEV,
    NIT,
    NJEV,
    NO_EVALS,
    NO_STEPS,
    NOISY,
    NOT_FINITE,
    REFERRED,
    ROUNDED,
    SCALARS,
    SLOT_HEAD,
    Pool,
    Slot,
)
from thalweg.kernels.native.routines.machine import ask, atomic_add
from thalweg.kernels.native.routines.portable import call, doubles, matrix, words

__all__ = ["serve", "turn"]

_pool, _slot, _fit = Pool.from_address, Slot.from_address, Fit.from_address


def turn(address: int) -> int:
    """Take in the last round's answers, and list the next one's points. Returns their number."""
    pool = _pool(address)
    tasks = -(-pool.slot_count // pool.slots_a_task)
    if pool.threads > 1:
        ask(pool.share, pool.board, pool.serve, address, tasks, pool.threads)
    else:
        for task in range(tasks):
            serve(address, task)
    pool.count, pool.jacobian_count = 0, 0
    for i in range(pool.slot_count):
        if _slot(pool.slots + i * pool.slot_bytes).is_used:
            _list(pool, pool.slots + i * pool.slot_bytes)
    return pool.count + pool.jacobian_count


def serve(address: int, task: int) -> int:
    pool = _pool(address)
    for i in range(task * pool.slots_a_task, min((task + 1) * pool.slots_a_task, pool.slot_count)):
        at = pool.slots + i * pool.slot_bytes
        if _slot(at).is_used:
            _take_answers(pool, at)
            ending = _go_on(pool, at)
            if ending:
                _row(pool, at)[ENDING], _slot(at).is_used = ending, 0
        if not _slot(at).is_used:
            _begin(pool, at)
    return 0


def _begin(pool: Pool, at: int) -> None:
    problem, size = atomic_add(pool.next, 1), pool.size
    if problem >= pool.problems:
        return
    for i in range(SLOT_HEAD // 8 + HEAD + ROWS * size):
        words(at)[i] = 0
    call(pool.lay_out, at + SLOT_HEAD, size, pool.rows)
    slot, fit = _slot(at), _fit(at + SLOT_HEAD)
    slot.is_used, slot.problem, slot.steps, fit.count = 1, problem, -1, 1
    fit.eps, fit.is_central, fit.is_single = pool.eps, pool.is_central, pool.is_single
    fit.has_jacobian = fit.is_checked = pool.has_jacobian
    v, first = matrix(fit.vectors, ROWS, size), problem * size
    for i in range(size):
        v[X, i] = doubles(fit.points)[i] = doubles(pool.starts)[first + i]
        v[LOWER, i], v[UPPER, i] = doubles(pool.lowers)[first + i], doubles(pool.uppers)[first + i]


def _list(pool: Pool, at: int) -> None:
    slot, fit, size = _slot(at), _fit(at + SLOT_HEAD), pool.size
    if fit.request == JACOBIAN:
        slot.place = place = pool.jacobian_count
        _copy(pool.jacobian_points + 8 * size * place, fit.vectors + 8 * size * X, size)
        words(pool.jacobian_owners)[place], pool.jacobian_count = slot.problem, place + 1
    else:
        slot.place, pool.count = pool.count, pool.count + fit.count
        _copy(pool.points + 8 * size * slot.place, fit.points, size * fit.count)
        for place in range(slot.place, pool.count):
            words(pool.owners)[place] = slot.problem


def _take_answers(pool: Pool, at: int) -> None:
    slot, fit, size, rows = _slot(at), _fit(at + SLOT_HEAD), pool.size, pool.rows
    if fit.request == JACOBIAN:
        given = matrix(pool.jacobians + 8 * size * rows * slot.place, rows, size)
        for i in range(size):
            for j in range(rows):
                matrix(fit.columns, size, rows)[i, j] = given[j, i]
        slot.njev += 1
    else:
        _copy(fit.answers, pool.answers + 8 * rows * slot.place, rows * fit.count)
        slot.nfev += fit.count


def _go_on(pool: Pool, at: int) -> int:
    """Until the fit asks for more. Returns its ending, if it has one instead."""
    slot, fit, row = _slot(at), _fit(at + SLOT_HEAD), _row(pool, at)
    row[NFEV], row[NJEV] = slot.nfev, slot.njev if pool.has_jacobian else slot.steps + 1
    is_start = fit.request == START
    call(pool.advance, at + SLOT_HEAD)
    while fit.request == READY:
        has_stepped = fit.steps > slot.steps
        _record(pool, at)
        if is_start:
            return NOT_FINITE
        if fit.verdict != GOING:
            return _conclude(pool, at)
        if has_stepped and fit.steps >= pool.max_steps:
            return NO_STEPS
        if has_stepped and slot.nfev >= pool.max_evals:
            return NO_EVALS
        call(pool.advance, at + SLOT_HEAD)
    if is_start:
        row[FUN] = fit.value
    return NO_EVALS if fit.request != JACOBIAN and slot.nfev + fit.count > pool.max_evals else 0


def _record(pool: Pool, at: int) -> None:
    """A point that has been judged, which is the result unless there is a later one."""
    slot, fit, row, size = _slot(at), _fit(at + SLOT_HEAD), _row(pool, at), pool.size
    row[FUN], row[NIT], slot.steps = fit.value, fit.steps, fit.steps
    if fit.jacobians:
        row[GRAD_NORM], row[FALL] = fit.grad_norm, fit.fall
        row[NJEV], v = slot.njev or fit.steps + 1, matrix(fit.vectors, ROWS, size)
        for i in range(size):
            row[SCALARS + i], row[SCALARS + size + i] = v[X, i], 2 * v[GRADIENT, i]


def _conclude(pool: Pool, at: int) -> int:
    fit, size = _fit(at + SLOT_HEAD), pool.size
    if fit.verdict != MINIMUM and fit.verdict != HIDDEN:
        return REFERRED
    if pool.errors:
        out = _row_address(pool, at) + 8 * (SCALARS + 2 * size)
        if not ask(pool.invert, at + SLOT_HEAD, out, int(pool.errors == BY_SCATTER)):
            return REFERRED
    return CONVERGED if fit.verdict == MINIMUM else NOISY if fit.noise else ROUNDED


def _row(pool: Pool, at: int) -> Any:
    return doubles(_row_address(pool, at))


def _row_address(pool: Pool, at: int) -> int:
    return pool.table + 8 * pool.width * words(pool.places)[_slot(at).problem]


def _copy(to: int, source: int, count: int) -> None:
    for i in range(count):
        doubles(to)[i] = doubles(source)[i]
