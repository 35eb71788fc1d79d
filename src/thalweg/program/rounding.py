"""Stochastic rounding to half precision, so that small updates add up instead of vanishing.

The noise is a hash of an element's position and of the step, so resumed runs and replicas agree.
Words are signed 32-bit integers that wrap around. `xp` supplies `where`, `bits` (the word that
holds a float32) and `real` (its inverse).
"""

from typing import Any

from thalweg.ops import Real

HALVES = {"bfloat16": 16, "float16": 13}
"""The bits of a float32's significand that each type lacks."""

_GOLDEN = 0x9E3779B1
LEAST_NORMAL_FLOAT16 = 2.0**-14


def rounded(xp: Any, x: Real, dtype: str, position: Real, step: Real, column: int) -> Real:
    """One of the two neighbours of x in `dtype`, chosen so that the mean is x.

    `position` is that of an element in its own array, however the arrays are grouped.
    """
    unit = 1 << HALVES[dtype]
    dither = _noise(xp, position, step, column) & (unit - 1)

    def cut(value: Real) -> Real:
        return xp.real((xp.bits(value) + dither) & -unit)

    if dtype == "bfloat16":
        return xp.where(x == x, cut(x), x)
    # Subnormal numbers are spaced like the least normal ones, so they are rounded among those.
    least = LEAST_NORMAL_FLOAT16
    lift = xp.where(abs(x) < least, xp.where(x < 0, -least, least), 0.0)
    return xp.where(x == x, cut(x + lift) - lift, x)


def uniform(xp: Any, position: Real, step: Real, column: int) -> Real:
    """The same noise, as a word below 2¹⁶."""
    return _noise(xp, position, step, column) & 0xFFFF


def _noise(xp: Any, position: Real, step: Real, column: int) -> Real:
    """In the low 16 bits."""
    seed = xp.bits(step % 2**24)
    for turn in range(3):
        seed = _stirred(seed ^ (seed >> 19), turn)
    return (_stirred(position ^ seed, 3) * _odd(4 + column)) >> 16


def _stirred(word: Real, turn: int) -> Real:
    word = word * _odd(turn)
    return word ^ (word >> 15)


def _odd(k: int) -> int:
    return (pow(_GOLDEN, k + 1, 2**32) + 2**31) % 2**32 - 2**31
