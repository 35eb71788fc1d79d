"""The block of memory that Python and the routines share during a quasi-Newton run."""

import ctypes
from itertools import accumulate

from thalweg.kernels.records import Frame, fields
from thalweg.quasi_newton.line_search import MAX_TRIALS

BY_G, BY_S, BY_Y, BY_FIXED_S, BY_FIXED_Y = range(5)
PRODUCTS = 10
"""For each pair of the history: its two vectors times g, the newest s and y, and the fixed parts
of those."""

SETTINGS = ("step", "scale", "low", "high", "cauchy_time", "y_scale")
"""The numbers that programs read, in the order in which `State` holds them."""

EVALUATE, MOVED, FAILED, NEEDS_BOX = range(4)
"""What the routines ask for, or report."""

AIM, COMBINE, AS_IT_IS = range(3)
"""How a search gets its direction: all by itself, from weights that are set, or from `d`."""


class State(ctypes.Structure):
    """The head of the block. It starts as the frame that chains run in."""

    _fields_ = [
        *Frame._fields_,
        # The addresses of vectors. After a step, `trial` and `trial_g` are the point before.
        *fields("x g d trial trial_g copy lower upper fixed s y heap width home"),
        *fields(" ".join(SETTINGS), ctypes.c_double),
        # The totals of programs, in the order in which each leaves them.
        *fields("move surplus value grad_norm", ctypes.c_double),
        *fields("trial_slope trial_held trial_grad_norm", ctypes.c_double),
        *fields("slope clipped free_square fastest reach", ctypes.c_double),
        # The present point, and the search from it.
        *fields("held first_scale noise most_step longest ceiling", ctypes.c_double),
        *fields("trial_value low_step low_value low_slope", ctypes.c_double),
        *fields("high_step high_value high_slope c1 c2", ctypes.c_double),
        *fields("trials"),
        # The history. The last step is `pending` until it is learned.
        *fields("memory newest count pending has_products fixed_count itemsize"),
        # The addresses of the arrays that `layout` lists.
        *fields("refused history gram fixed_gram products projections weights factor"),
        *fields("order p landed p_hat landed_hat row"),
        # The chains. Those that only a box needs are 0 without one.
        *fields("place measure learn review combine reach_chain rates learn_in_box review_in_box"),
    ]


def layout(memory: int, bounded: bool, scratch: int) -> dict[str, slice]:
    """Where the arrays that follow the head lie in the block, in words. `partials` come last."""
    width = 2 * memory
    square = width * width if bounded else 0
    sizes = {
        "refused": 3 * MAX_TRIALS,
        "history": width,
        "gram": width * width,
        "fixed_gram": square,
        "products": memory * PRODUCTS,
        "factor": square,
        **dict.fromkeys(("projections", "weights", "order", "row"), width),
        **dict.fromkeys(("p", "landed", "p_hat", "landed_hat"), width),
        "scratch": scratch,
        "partials": 0,
    }
    starts = accumulate(sizes.values(), initial=ctypes.sizeof(State) // 8)
    return {name: slice(at, at + sizes[name]) for name, at in zip(sizes, starts, strict=False)}


class Model(ctypes.Structure):
    """A dense model: its settings, its counts, and the addresses of its float64 arrays."""

    _fields_ = [
        *fields("size self_scaling revisits is_known count"),
        *fields("inverse remote widths pairs recent rows"),
        # With a box: its two sides, and a square matrix to work in.
        *fields("sides columns"),
        *fields("beyond fall", ctypes.c_double),
    ]


KEPT = 64
"""The pairs in a dense model's ring. It learns the first of them again if its scales were wrong."""

GRADIENT, LOW, HIGH, STEP = range(4)
ROWS = 12
"""A dense model's vectors: those four, and others to work in."""
