"""The memory that Python and the routines share while many fits run, and the table of results."""

import ctypes

from thalweg.kernels.records import fields

ENDING, FUN, GRAD_NORM, FALL, NIT, NFEV, NJEV, SCALARS = range(8)
"""The first columns of a problem's row in the table. x, the gradient and the covariance follow."""

REFERRED, PENDING = -1, 0
CONVERGED, ROUNDED, NOISY, NO_STEPS, NO_EVALS, NO_TIME, NOT_FINITE, OTHER = range(1, 9)
"""Endings. A fit is `REFERRED` to a run of its own if the linear model cannot judge it. Numbers
from `OTHER` on are those of such runs' messages."""

NO_ERRORS, BY_SCATTER, BY_CHI2 = range(3)


class Slot(ctypes.Structure):
    """The place of one fit, whose block follows it. `place` is that of its answers in a round."""

    _fields_ = fields("is_used problem place nfev njev steps")


class Pool(ctypes.Structure):
    """Slots that take the next problem as each fit ends. Several pools may share the problems."""

    _fields_ = [
        # `next` is the address of the count of problems taken; `places` has their rows in `table`.
        *fields("size rows problems next starts lowers uppers places table width"),
        *fields("slots slot_count slot_bytes slots_a_task"),
        # What a round asks for, and the addresses of its answers.
        *fields("count points owners answers jacobian_count jacobian_points jacobian_owners"),
        *fields("jacobians has_jacobian is_central is_single errors"),
        *fields("lay_out advance invert serve share board threads"),
        *fields("eps max_steps max_evals", ctypes.c_double),
    ]


SLOT_HEAD = ctypes.sizeof(Slot)
