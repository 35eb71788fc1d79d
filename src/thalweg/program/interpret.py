"""Run a traced program one operation at a time, with NumPy, torch or JAX."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from thalweg.ops import Real
from thalweg.program.trace import Program

_ARITHMETIC: dict[str, Callable[..., Real]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "neg": operator.neg,
    "pow": operator.pow,
    "fabs": operator.abs,
}
_TESTS: dict[str, Callable[..., Real]] = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    "and": lambda a, b: (a != 0) & (b != 0),
    "or": lambda a, b: (a != 0) | (b != 0),
}


def compute(xp: Any, op: str, operands: Sequence[Real]) -> Real:
    """One operation on arrays of the namespace `xp`."""
    return operation(xp, op)(*operands)


def operation(xp: Any, op: str) -> Callable[..., Real]:
    """The function that `compute` applies."""

    def test(a: Real, b: Real) -> Real:
        one = xp.ones_like(a * b)
        return xp.where(_TESTS[op](a, b), one, 0 * one)

    if op in _ARITHMETIC:
        return _ARITHMETIC[op]
    if op in _TESTS:
        return test
    if op == "sign":  # torch's is 0 for NaN
        return lambda x: xp.where(x == x, xp.sign(x), x)
    if op == "where":
        return lambda condition, a, b: xp.where(condition != 0, a, b)
    return getattr(xp, "fmod" if op == "%" else op)  # type: ignore[no-any-return]


def evaluate(
    program: Program,
    operate: Callable[[str, Sequence[Real]], Real],
    number: Callable[[float], Real],
    sources: Mapping[str, Sequence[Real]],
    known: Mapping[int, Real] = {},
    after: Mapping[int, Callable[[Real], Real]] = {},
) -> dict[int, Real]:
    """The value of each node, from those of the leaves: "setting", "carried" and "load".

    Without the last, only the terms that all elements share are computed. The program's own
    functions, ready to call, are the sources of "whole". `after` has functions
    that some values pass through before they are used.
    """
    values = dict(known)
    for i, (op, operands, source, varying) in enumerate(program.nodes):
        if i in known or (varying and "load" not in sources):
            continue
        if op == "constant":
            values[i] = number(float.fromhex(str(source)))
        elif op in sources:
            values[i] = sources[op][int(source)]
            if op == "whole":
                values[i] = values[i](*(values[j] for j in operands))
        else:
            values[i] = operate(op, [values[j] for j in operands])
        if i in after:
            values[i] = after[i](values[i])
    return values
