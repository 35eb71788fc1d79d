"""The functions that rules and schedules are written in.

Each works on Python numbers and on anything with an array namespace: NumPy arrays, JAX tracers,
and the symbols from which kernels are made. Arithmetic, comparisons and `abs` need no import.
"""

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

__all__ = ["cos", "exp", "floor", "log", "maximum", "minimum", "sign", "sqrt", "where"]

type Real = Any
"""A number, an array of numbers, or a symbol that stands for either."""

TRACING: ContextVar[Any] = ContextVar("tracer")
"""The tracer of the rule that is being traced."""
_NUMBERS = frozenset({float, int, bool})


def _elementwise(name: str, on_numbers: Callable[..., Real]) -> Callable[..., Real]:
    def function(*operands: Real) -> Real:
        for operand in operands:
            if type(operand) not in _NUMBERS:
                return getattr(operand.__array_namespace__(), name)(*operands)
        return on_numbers(*operands)

    function.__name__ = function.__qualname__ = name
    return function


def larger(a: float, b: float) -> float:
    """NaN if either is, which `max` is not."""
    return b if a < b or b != b else a


def smaller(a: float, b: float) -> float:
    return b if b < a or b != b else a


cos = _elementwise("cos", math.cos)
exp = _elementwise("exp", math.exp)
floor = _elementwise("floor", math.floor)
log = _elementwise("log", math.log)
maximum = _elementwise("maximum", larger)
minimum = _elementwise("minimum", smaller)
sign = _elementwise("sign", lambda x: float((x > 0) - (x < 0)) if x == x else x)
sqrt = _elementwise("sqrt", math.sqrt)


def where(condition: Real, if_true: Real, if_false: Real) -> Real:
    """Choose between two values, both of which have been computed."""
    if type(condition) in _NUMBERS:
        return if_true if condition else if_false
    return condition.__array_namespace__().where(condition, if_true, if_false)


def clip(x: Real, lower: Real, upper: Real) -> Real:
    """The point of [lower, upper] nearest to x."""
    return minimum(maximum(x, lower), upper)


def whole(function: Callable[..., Real], *operands: Real) -> Real:
    """`function(w, *operands)` on whole arrays, whose result broadcasts to the parameter's shape.

    `w` is a `thalweg.rules.whole.Whole`. Operands that all elements share stay numbers.
    """
    if (tracer := TRACING.get(None)) is None:
        raise TypeError("a rule that works on whole arrays needs an optimizer, such as Optimizer")
    return tracer.whole(function, *operands)


def norm(x: Real) -> Real:
    """The Euclidean norm of all of a parameter's values of x."""
    return sqrt(whole(lambda w, squares: w.mean(squares) * math.prod(w.shape), x * x))


def put(values: Real, index: Real, value: Real) -> Real:
    """`values` with one item replaced: in place, unless it is one of JAX's immutable arrays."""
    if hasattr(values, "at"):
        return values.at[index].set(value)
    values[index] = value
    return values


def row_dot(matrix: Real, row: Real, values: Real) -> Real:
    """One row of a square matrix times a vector. NumPy adds in order, as the compiled twin does."""
    terms = matrix[row] * values[: len(matrix)]
    return terms.sum() if hasattr(values, "at") else terms.cumsum()[-1]
