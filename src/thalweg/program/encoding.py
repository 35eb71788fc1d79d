"""State in 8 bits: a code for each element, and a scale for each block of them.

A value is a share of its block's largest magnitude. The shares are small floats less one, with 16
steps in each octave, so they are spaced evenly near zero and in proportion above it. There are 127
and a sign. A block with no negative value, which a negative scale marks, has 255 instead. That
suits a second moment, and there nothing positive rounds to zero. `xp` supplies what `rounding`
needs and `block_max`, for arrays with a row for each block or for symbols.
"""

from collections.abc import Callable
from typing import Any

from thalweg.ops import Real

BLOCK = 128
SCALE = "_scale"
"""What the name of a piece of state takes, for that of its scales."""

_DROPPED, _ONE = 19, 0x3F800000
"""The bits of a float32 below the steps of an octave, and the word that holds 1."""
_WHOLE, _WHOLE_WORD = 2.0**23, 0x4B000000
"""Added to a small whole number, it leaves that number in the low bits of its word."""
_SIGNED_TOP, _POSITIVE_TOP = 2**7 * 31 / 16 - 1, 2**15 * 31 / 16 - 1


def blocks_for(size: int) -> int:
    return -(-size // BLOCK)


def in_blocks(flat: Real, pad: Callable[..., Real]) -> Real:
    """A row for each block, with zeros at the end. `pad` is NumPy's, torch's or JAX's."""
    return pad(flat, (0, -len(flat) % BLOCK)).reshape(-1, BLOCK)


def constant(value: float) -> tuple[int, float]:
    """The code and the scale of a block that has one value."""
    return (0 if not value else 127 if value > 0 else -127), abs(value)


def decoded(xp: Any, code: Real, scale: Real) -> Real:
    is_positive = scale < 0
    level = xp.where(is_positive, code + 128, abs(code))
    size = xp.real((xp.bits(level + _WHOLE) & 0xFF) * (1 << _DROPPED) + _ONE) - 1
    signed = xp.where(code < 0, -1 / _SIGNED_TOP, 1 / _SIGNED_TOP)
    return size * xp.where(is_positive, -1 / _POSITIVE_TOP, signed) * scale


def encoded(xp: Any, x: Real, noise: Real) -> tuple[Real, Real]:
    """One of the two codes around x, chosen so that the mean is x; and the scale."""
    size = abs(x)
    largest, is_positive = xp.block_max(size), xp.block_max(size - x) == 0
    top = xp.where(is_positive, _POSITIVE_TOP, _SIGNED_TOP)
    word = xp.bits(size / xp.where(largest == 0, 1.0, largest) * top + 1)
    level = xp.real(((word + noise * 8 + -_ONE) >> _DROPPED) + _WHOLE_WORD) - _WHOLE
    positive = xp.where((level == 0) & (size > 0), -127.0, level - 128)
    code = xp.where(is_positive, positive, xp.where(x < 0, -level, level))
    return code, xp.where(is_positive, -largest, largest)
