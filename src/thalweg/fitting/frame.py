"""The block of memory that Python and the routines share during a fit."""

import ctypes
from typing import Any

import numpy as np

from thalweg.kernels.records import fields

START, TRIAL, DIFFERENCES, JACOBIAN, READY = range(5)
"""What a fit waits for: the residuals at x, at a trial, or at the points of differences; the user's
Jacobian; or leave to go on from a point that it has judged."""

GOING, MINIMUM, HIDDEN, DOUBT, UNDEFINED = range(5)
"""Verdicts. At `HIDDEN`, rounding or noise hides the little that is left. At `DOUBT` the linear
model has no more to say, and at `UNDEFINED` there is no finite one."""

X, LOWER, UPPER, ORIGIN, GRADIENT, NORM, SCALE, FREE, DAMPING, NEWTON, PRESSED = range(11)
"""A fit's vectors. `GRADIENT` is Jᵀr, and `NORM` the length of each column of J. Steps are measured
in `SCALE`. `DAMPING` is added to the diagonal of JᵀJ, once that has been scaled to ones."""
STEP, CORRECTION, POINT, LOW, HIGH, GOAL, PULL, IMAGE, SPARE = range(11, 20)
"""Those of a step to `POINT`, which may reach from `LOW` to `HIGH`."""
AHEAD, BEHIND, ASKED, SPAN, CENTRAL, FIRST, SECOND, ERROR = range(20, 28)
"""Those of differences. A variable that is `ASKED` for goes `AHEAD`, and then `BEHIND` unless that
is x. `FIRST` and `SECOND` are the lengths of its two differences."""
LENGTH, MEASURED_NORM, TOO_SHORT, TOO_LONG, LAST_SECOND, BEST, BOLD = range(28, 35)
"""`LENGTH` is how far a variable goes before its column has changed by all of itself. `BEST`
is the trial that is being corrected. `BOLD` is 2 while a variable tries long steps, and then 1 if
they agreed with short ones."""
EXTENT = 35
"""The least change of the residuals over which a variable has been seen to bend, or 0."""
ROWS = 36


class Fit(ctypes.Structure):
    """The head of the block. The vectors follow it, and then the arrays of a tiny problem."""

    _fields_ = [
        # The numbers of variables and of residuals; the `id` of a model; and the addresses.
        *fields(
            "size rows remote vectors points answers residuals best columns factor damped work"
        ),
        # Settings. J `is_checked` against each step if it rests on the user's word. A fit that
        # `is_strict` is after a gtol, and goes on for as long as it can.
        *fields("has_jacobian is_checked is_strict is_single is_central"),
        *fields("request count verdict steps jacobians attempts is_replay was_central was_bold"),
        *fields("has_newton is_deficient is_mismatched corrections rejections idle slow"),
        *fields(
            "eps value first_value trial_value best_value grad_norm fall least_fall",
            ctypes.c_double,
        ),
        # `blur` is the error of the residuals as a whole, of which `noise` has been measured.
        *fields("blur noise reach bold_reach error leverage last_miss mismatch", ctypes.c_double),
        # `relief` divides the least damping of a J that has lost rank. `gain` is the last step's.
        *fields("relief gain", ctypes.c_double),
        *fields("radius damping factored length predicted first_misfit", ctypes.c_double),
    ]


STATE = (
    "is_central verdict steps jacobians was_central has_newton is_deficient is_mismatched idle "
    "slow value first_value grad_norm fall least_fall blur noise error leverage mismatch radius "
    "damping was_bold relief gain"
)
"""The numbers that carry from one step to the next, by their keys in a checkpoint."""

HEAD = ctypes.sizeof(Fit) // 8
"""In words."""


def words_for(size: int, rows: int) -> int:
    """Of a block. `rows` is 0 unless the problem is tiny."""
    return HEAD + ROWS * size + (6 * size * size + (3 * size + 2) * rows if rows else 0)


def sum_of_squares(residuals: Any) -> Any:
    """Of a problem that is not tiny. BLAS would wake threads, whose number changes the bits."""
    return np.einsum("i,i", residuals, residuals)


def is_tiny(size: int, rows: int) -> bool:
    """Whether the routines do the linear algebra in less time than calls of LAPACK would take."""
    return size <= 24 and rows * size * (size + 4) <= 250_000
