"""Run a traced program over lists of torch tensors, in as few `_foreach` operations as it allows.

A value stays a weighted sum of tensors, products and quotients until something needs it whole.
Numbers then cost nothing, and each term is one `lerp`, `add`, `addcmul` or `addcdiv`, in place
wherever the old value is no longer needed. Adam comes out as six operations.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch

from thalweg.backends.torch.internals import foreach
from thalweg.program.interpret import compute
from thalweg.program.trace import Node, Program

type Tensors = Sequence[torch.Tensor]

_ACCUMULATE = {"mul": "addcmul", "div": "addcdiv"}
_ELEMENTWISE = ("cos", "exp", "floor", "log")
_MODERATE = 1e-6, 1e6
"""Weights that other terms can be divided by, with no fear of overflow."""


class _Term(NamedTuple):
    """weight · a, or that times or over b."""

    weight: Any
    a: Tensors
    op: str = ""
    b: Tensors = ()


class _Sum(NamedTuple):
    terms: tuple[_Term, ...] = ()
    constant: Any = 0.0

    def times(self, factor: Any) -> _Sum:
        terms = tuple(_Term(weight * factor, a, op, b) for weight, a, op, b in self.terms)
        return _Sum(terms, self.constant * factor)

    def plus(self, other: _Sum) -> _Sum:
        merged: dict[tuple[int, str, int], _Term] = {}
        for weight, a, op, b in (*self.terms, *other.terms):
            key = id(a), op, id(b)
            merged[key] = _Term(weight + merged[key].weight if key in merged else weight, a, op, b)
        return _Sum(tuple(merged.values()), self.constant + other.constant)


def _whole(tensors: Tensors, weight: Any = 1.0) -> _Sum:
    return _Sum((_Term(np.float64(weight), tensors),))


def run(
    program: Program, shared: Mapping[int, Any], columns: Sequence[Tensors], call: Any = None
) -> None:
    """`shared` has the value of each term that all elements share. The columns must differ.
    `call` applies one of the program's functions of whole arrays."""
    with np.errstate(all="ignore"):
        _Run(program, shared, columns, call).finish()


class _Run:
    def __init__(
        self, program: Program, shared: Mapping[int, Any], columns: Sequence[Tensors], call: Any
    ):
        self._program, self._columns, self._call = program, columns, call
        self._uses = Counter(i for node in program.nodes if node.varying for i in node.operands)
        self._uses.update(i for _, i in program.stores)
        self._shared = shared
        self._live = {
            i: _whole(columns[int(node.source)])
            for i, node in enumerate(program.nodes)
            if node.op == "load" and self._uses[i]
        }
        self._held: list[_Sum] = []  # operands of the present operation that are still to be read
        self._target: Tensors | None = None
        self._read_only = list(columns)

    def finish(self) -> None:
        program, columns = self._program, self._columns
        targets = {i: columns[column] for column, i in program.stores}
        for i, node in enumerate(program.nodes):
            if node.varying and node.op != "load" and self._uses[i]:
                self._target = targets.get(i)
                value = self._operate(node, *map(self._take, node.operands))
                if self._target is not None or (self._uses[i] > 1 and not _is_free(value)):
                    value = _whole(self._exactly(value))
                self._live[i] = value
        self._target, copies = None, []
        for column, i in program.stores:
            result = self._exactly(self._take(i))
            if result is not columns[column]:
                copies.append(
                    (columns[column], result if self._is_spare(result) else _copy(result))
                )
        for target, result in copies:
            foreach("copy_")(list(target), list(result))

    def _take(self, i: int) -> _Sum:
        if i in self._shared:
            return _Sum((), self._shared[i])
        self._uses[i] -= 1
        return self._live[i] if self._uses[i] else self._live.pop(i)

    def _operate(self, node: Node, *operands: _Sum) -> _Sum:
        if node.op == "whole":
            return self._whole_arrays(node, operands)
        op, a, b = node.op, operands[0], operands[-1]
        if not any(operand.terms for operand in operands):
            return _Sum((), compute(np, op, [operand.constant for operand in operands]))
        if op == "+":
            return a.plus(b)
        if op in ("-", "neg"):
            return (a if op == "-" else _Sum()).plus(b.times(-1))
        if op == "where" and not a.terms:
            return operands[1 if a.constant else 2]
        if op == "*" and not (a.terms and b.terms):
            value, factor = (a, b.constant) if a.terms else (b, a.constant)
            # Multiplied out, a small term such as weight decay would round away beside x.
            if len(value.terms) > 1 and sum(term.weight for term in value.terms):
                weight, tensors = self._scaled(value)
                value = _whole(tensors, weight)
            return value.times(factor)
        if op == "/" and not a.terms:
            weight, tensors = self._scaled(b)
            return _whole(self._apply("reciprocal", tensors), a.constant / weight)
        if op in ("*", "/"):
            (u, left), (v, right) = self._in_turn(operands, exact=False)
            term = (
                _Term(u * v, left, "mul", right) if op == "*" else _Term(u / v, left, "div", right)
            )
            return _Sum((term,))
        if op == "sqrt":
            weight, tensors = self._scaled(a, exact=any(term.weight < 0 for term in a.terms))
            return _whole(self._apply("sqrt", tensors), math.sqrt(weight))
        if op == "fabs":
            weight, tensors = self._scaled(a)
            return _whole(self._apply("abs", tensors), abs(weight))
        if op == "sign":  # torch's is 0 for NaN, which its maximum and minimum pass on
            tensors = self._exactly(a)
            floor = foreach("minimum")(tensors, -1.0)
            return _whole(self._apply("maximum", self._apply("sign", tensors), floor))
        if op in _ELEMENTWISE:
            return _whole(self._apply(op, self._exactly(a)))
        if op in ("maximum", "minimum", "pow") and a.terms and not b.terms:
            return _whole(self._apply(op, self._exactly(a), float(b.constant)))
        lists = [tensors for _, tensors in self._in_turn(operands, exact=True)]
        if op in ("maximum", "minimum"):
            return _whole(self._apply(op, *lists))
        return _whole([compute(torch, op, tensors) for tensors in zip(*lists, strict=True)])

    def _whole_arrays(self, node: Node, operands: Sequence[_Sum]) -> _Sum:
        are_arrays = [self._program.nodes[i].varying for i in node.operands]
        lists = iter(self._in_turn(list(compress(operands, are_arrays)), exact=True))
        pairs = zip(operands, are_arrays, strict=True)
        given = [list(next(lists)[1]) if is_array else each.constant for each, is_array in pairs]
        found = self._call(self._program.functions[int(node.source)], *given)
        if not isinstance(found, list):
            return _Sum((), np.float64(found))
        self._read_only.append(found)
        return _whole(found)

    def _in_turn(self, operands: Sequence[_Sum], exact: bool) -> list[tuple[Any, Tensors]]:
        values, results = list(operands), []
        for k in range(len(values)):
            self._held = values[:k] + values[k + 1 :]
            results.append(self._scaled(values[k], exact))
            values[k] = _whole(results[-1][1])
        self._held = []
        return results

    def _exactly(self, value: _Sum) -> Tensors:
        return self._scaled(value, exact=True)[1]

    def _scaled(self, value: _Sum, exact: bool = False) -> tuple[Any, Tensors]:
        """The value as a weight times tensors. If `exact`, the weight is 1."""
        if not value.terms:
            return 1.0, [torch.full_like(like, float(value.constant)) for like in self._columns[0]]
        (weight, total, op, b), *rest = sorted(
            value.terms,
            key=lambda t: (bool(t.op), t.a is not self._target, not self._is_spare(t.a)),
        )
        is_extreme = not _MODERATE[0] <= abs(weight) <= _MODERATE[1]
        if op:
            total = self._apply(op, total, b, later=rest)
        if len(rest) == 1 and not rest[0].op and abs(weight + rest[0].weight - 1) < 1e-15:
            total, weight, rest = (
                self._apply("lerp", total, rest[0].a, float(rest[0].weight)),
                1,
                [],
            )
        elif weight != 1 and (exact or (is_extreme and (rest or value.constant))):
            total, weight = self._apply("mul", total, float(weight), later=rest), 1
        while rest:
            term = rest.pop(0)
            factor = float(term.weight / weight)
            if term.op:
                total = self._apply(
                    _ACCUMULATE[term.op], total, term.a, term.b, value=factor, later=rest
                )
            else:
                total = self._apply("add", total, term.a, alpha=factor, later=rest)
        if value.constant:
            total = self._apply("add", total, float(value.constant / weight))
        return weight, total

    def _apply(
        self, name: str, tensors: Tensors, *more: Any, later: Sequence[_Term] = (), **options: Any
    ) -> Tensors:
        needed = [
            *later,
            *(t for value in (*self._live.values(), *self._held) for t in value.terms),
        ]
        is_needed = any(tensors is term.a or tensors is term.b for term in needed)
        if is_needed or not (tensors is self._target or self._is_spare(tensors)):
            return foreach(name)(tensors, *more, **options)  # type: ignore[no-any-return]
        foreach(f"{name}_")(tensors, *more, **options)
        return tensors

    def _is_spare(self, tensors: Tensors) -> bool:
        return not any(tensors is other for other in self._read_only)


def _is_free(value: _Sum) -> bool:
    """Whether a value is a tensor as it stands, but for its sign."""
    if len(value.terms) != 1:
        return not value.terms
    return not (value.terms[0].op or value.constant) and abs(value.terms[0].weight) == 1


def _copy(tensors: Tensors) -> Tensors:
    return foreach("mul")(list(tensors), 1)  # type: ignore[no-any-return]
