"""What each operation of a program means: that which NumPy's function of the same operands gives.

Every back end is tested against this table, infinities and NaN included. A comparison gives 1 or 0,
and any number but 0 counts as true.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

OPERATIONS: dict[str, Callable[..., Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "%": np.fmod,
    "neg": np.negative,
    "pow": np.power,
    "fabs": np.absolute,
    "<": np.less,
    "<=": np.less_equal,
    "==": np.equal,
    "!=": np.not_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "where": np.where,
    **{
        name: getattr(np, name)
        for name in ("maximum", "minimum", "cos", "exp", "floor", "log", "sign", "sqrt")
    },
}

ON_WORDS: dict[str, Callable[..., Any]] = {
    "word+": np.add,
    "word*": np.multiply,
    "word&": np.bitwise_and,
    "word^": np.bitwise_xor,
    "word>>": np.right_shift,
}
"""Of signed 32-bit integers, which only stochastic rounding uses."""
