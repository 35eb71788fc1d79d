"""The block of memory that Python and the routines share during a quasi-Newton run."""

import ctypes
from typing import NamedTuple

from thalweg.kernels.records import Frame, fields

PRODUCTS = 10
"""For each pair of the history: its s and its y times g, s and y, and the fixed parts of s and y."""

READY, NEEDS_BOX = range(2)
"""What the routines say of a direction."""


class State(ctypes.Structure):
    """The head of the block. It starts as the frame that chains run in."""

    _fields_ = [
        *Frame._fields_,
        # The addresses of vectors. After a step, `trial` and `trial_g` are the point before.
        *fields("x g d trial trial_g copy lower upper fixed s y heap"),
        # The settings of programs.
        *fields("step scale low high cauchy_time y_scale", ctypes.c_double),
        # Their totals, in the order in which each program leaves them.
        *fields("move trial_slope held grad_norm", ctypes.c_double),
        *fields("slope clipped free_square fastest reach", ctypes.c_double),
        # The history, and where its parts are.
        *fields("first_scale", ctypes.c_double),
        *fields("memory newest count pending fixed_count itemsize"),
        *fields("history gram fixed_gram products projections weights factor work"),
        # The chains that the routines run.
        *fields("learn learn_in_box review review_in_box rates combine"),
    ]


SETTINGS = ("step", "scale", "low", "high", "cauchy_time", "y_scale")


class Layout(NamedTuple):
    """Where the parts that depend on the memory lie in the block, in bytes."""

    history: int
    gram: int
    fixed_gram: int
    products: int
    projections: int
    weights: int
    factor: int
    work: int
    end: int

    @classmethod
    def of(cls, memory: int, bounded: bool) -> "Layout":
        width = 2 * memory
        square = width * width if bounded else 0
        sizes = width, width * width, square, memory * PRODUCTS, width, width, square, 6 * width
        offsets = [ctypes.sizeof(State)]
        for size in sizes:
            offsets.append(offsets[-1] + 8 * size)
        return cls(*offsets)
