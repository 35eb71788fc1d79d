"""State in 8 bits: a code for each element, and a scale for each block of them.

A value is its block's largest magnitude times ±u², for 127 even steps of u. A block with no
negative value, which a negative scale marks, has u⁴ and 255 steps instead. That suits a second
moment, and there nothing positive rounds to zero. `xp` supplies `where`, `sqrt`, `floor` and
`block_max`, for arrays with a row for each block or for symbols.
"""

from typing import Any

from thalweg.ops import Real

BLOCK = 128
SCALE = "_scale"
"""What the name of a piece of state takes, for that of its scales."""


def blocks_for(size: int) -> int:
    return -(-size // BLOCK)


def constant(value: float) -> tuple[int, float]:
    """The code and the scale of a block that has one value."""
    return (0 if not value else 127 if value > 0 else -127), abs(value)


def decoded(xp: Any, code: Real, scale: Real) -> Real:
    is_positive = scale < 0
    level = _level(xp, xp.where(is_positive, code + 128, code), is_positive)
    return xp.where(is_positive, level * 255.0**-4, level * 127.0**-2) * abs(scale)


def encoded(xp: Any, x: Real, noise: Real) -> tuple[Real, Real]:
    """One of the two codes around x, chosen so that the mean is x; and the scale."""
    size = abs(x)
    largest, is_positive = xp.block_max(size), xp.block_max(size - x) == 0
    steps = xp.where(is_positive, 255.0, 127.0)
    share = size / xp.where(largest == 0, 1.0, largest)
    root = xp.sqrt(share)
    low = xp.floor(xp.where(is_positive, xp.sqrt(root), root) * steps)
    below, above = _level(xp, low, is_positive), _level(xp, low + 1, is_positive)
    wanted = xp.where(is_positive, share * 255.0**4, share * 127.0**2)
    rises = (wanted - below > noise * (above - below)) & (low < steps)
    rises = rises | (is_positive & (low == 0) & (size > 0))
    code = xp.where(rises, low + 1, low)
    code = xp.where(is_positive, code - 128, xp.where(x < 0, -code, code))
    return code, xp.where(is_positive, -largest, largest)


def _level(xp: Any, steps: Real, is_positive: Real) -> Real:
    square = steps * abs(steps)
    return xp.where(is_positive, square * square, square)
