"""Turn the elementwise part of a program into a list of NumPy calls that reuse their buffers.

The calls work on a list of slots: the program's nodes, its totals, the columns in use, and then
the buffers.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thalweg.program.operations import ON_WORDS, OPERATIONS
from thalweg.program.trace import Node, Program

type Array = NDArray[Any]


class Call(NamedTuple):
    """slots[result] = function(*pick(slots))"""

    result: int
    function: Callable[..., Any]
    pick: Callable[[list[Any]], Sequence[Any]]

    @classmethod
    def of(cls, result: int, function: Callable[..., Any], first: int, *more: int) -> Call:
        pick = itemgetter(first, *more) if more else itemgetter(slice(first, first + 1))
        return cls(result, function, pick)


def _copy(source: Array, out: Array) -> Array:
    out[...] = source
    return out


def _select(condition: Array, if_true: Array, if_false: Array, out: Array) -> Array:
    return _copy(np.where(condition, if_true, if_false), out)


def _bits(x: Array) -> Array:
    return np.array(x, np.float32, ndmin=1).view(np.int32)


def _real(word: Array, out: Array) -> Array:
    return _copy(word.view(np.float32), out)


def _from_bfloat16(upper_half: Array, out: Array) -> Array:
    return _real(np.left_shift(upper_half, 16, dtype=np.int32), out)


def _to_bfloat16(x: Array, out: Array) -> Array:
    return _copy(_bits(x) >> 16, out)


def _sum_of_shared(term: Array, column: Array) -> float:
    return float(term) * len(column)


def _peak(term: Array) -> Any:
    # Each finds the first NaN, if there is one. Two reads cost less than writing the magnitudes.
    return abs(max(term.item(term.argmax()), -term.item(term.argmin())))


_INTO_BUFFER: dict[str, Callable[..., Array]] = OPERATIONS | {
    "where": _select,
    "maximum": lambda a, b, out: np.maximum(a, b, out=out),
    "minimum": lambda a, b, out: np.minimum(a, b, out=out),
    "real": _real,
}
_ON_WORDS: dict[str, Callable[..., Array]] = ON_WORDS | {"bits": _bits}


class Calls:
    """`columns` are the places in the program of those that are read or written."""

    def __init__(self, program: Program) -> None:
        self._program, self._nodes = program, _with_subtractions(program.nodes)
        self._peaks = tuple(self._nodes[i].operands[0] for i in program.peaks)  # without the `abs`
        self._last_use = self._find_last_uses()
        self._loads = {
            int(node.source): i
            for i, node in enumerate(self._nodes)
            if node.op == "load" and i in self._last_use
        }
        self._unstored = dict(program.stores)
        self._lines = {
            column: self._line_to(i)
            for column, i in program.stores
            if program.columns[column].dtype == program.dtype
        }
        self.columns = sorted(self._loads.keys() | self._unstored.keys())
        self.totals = slice(len(self._nodes), len(self._nodes) + len(program.sums + program.peaks))
        self.calls: list[Call] = []
        self.buffers = 0
        self._homes: dict[int, int] = {}
        """The slot of the column or buffer that holds each value."""
        self._free: list[int] = []
        for i, node in enumerate(self._nodes):
            if i in self._last_use:
                if node.varying:
                    self._compute(i, node)
                self._reduce(i)
                self._release(i, i)
        for column, i in self._unstored.items():
            store = _to_bfloat16 if program.columns[column].dtype == "bfloat16" else _copy
            self._add(self._slot_of(column), store, i, self._slot_of(column))

    def _find_last_uses(self) -> dict[int, int]:
        """Of the nodes that matter. Those that are stored last to the end."""
        program = self._program
        last = {i: len(self._nodes) for _, i in program.stores}
        for i in reversed(range(len(self._nodes))):
            if i in last or i in program.sums + self._peaks:
                last.setdefault(i, i)
                for operand in self._nodes[i].operands:
                    last.setdefault(operand, i)
        return last

    def _compute(self, i: int, node: Node) -> None:
        if node.op == "load":
            self._load(i, int(node.source))
            return
        for operand in set(node.operands):
            self._release(operand, i)
        if node.op in _ON_WORDS:
            self._add(i, _ON_WORDS[node.op], *node.operands)
        elif node.op not in ("word", "position"):
            self._add(i, _INTO_BUFFER[node.op], *node.operands, self._place_for(i))

    def _load(self, i: int, column: int) -> None:
        dtype = self._program.columns[column].dtype
        if dtype == self._program.dtype and i not in self._unstored.values():
            self._homes[i] = self._slot_of(column)
        else:  # if it is stored elsewhere, its own column may have changed by then
            convert = _from_bfloat16 if dtype == "bfloat16" else _copy
            self._add(i, convert, self._slot_of(column), self._new_buffer(i))

    def _reduce(self, i: int) -> None:
        sums, peaks = self._program.sums, self._peaks
        for slot, term in enumerate(sums + peaks, self.totals.start):
            if term != i:
                continue
            if slot >= self.totals.start + len(sums):
                self._add(slot, _peak, i)
            elif self._nodes[i].varying:
                self._add(slot, np.add.reduce, i)
            else:
                self._add(slot, _sum_of_shared, i, self.totals.stop)

    def _place_for(self, i: int) -> int:
        """A column that this value is bound for, once its old one is spent; or else a buffer."""
        for column, line in self._lines.items():
            if i in line and self._last_use.get(self._loads.get(column, -1), i) <= i:
                if i == line[0]:
                    del self._unstored[column]
                self._homes[i] = self._slot_of(column)
                return self._homes[i]
        return self._new_buffer(i)

    def _line_to(self, i: int) -> list[int]:
        """A node, its first operand, that one's and so on, while each is spent on the next."""
        line, operands = [i], self._nodes[i].operands
        while (first := next((j for j in operands if self._nodes[j].varying), None)) is not None:
            if self._last_use[first] != line[-1]:
                break
            line.append(first)
            operands = self._nodes[first].operands
        return line

    def _new_buffer(self, i: int) -> int:
        if not self._free:
            self._free.append(self._first_buffer + self.buffers)
            self.buffers += 1
        self._homes[i] = self._free.pop()
        return self._homes[i]

    def _release(self, i: int, now: int) -> None:
        if self._last_use[i] == now and self._homes.get(i, 0) >= self._first_buffer:
            self._free.append(self._homes[i])

    def _add(self, result: int, function: Callable[..., Any], *arguments: int) -> None:
        self.calls.append(Call.of(result, function, *(self._homes.get(a, a) for a in arguments)))

    def _slot_of(self, column: int) -> int:
        return self.totals.stop + self.columns.index(column)

    @property
    def _first_buffer(self) -> int:
        return self.totals.stop + len(self.columns)


def _with_subtractions(nodes: Sequence[Node]) -> list[Node]:
    """a + (−b) is a − b to the bit, and a pass shorter."""

    def shortened(node: Node) -> Node:
        if node.op != "+" or not node.varying or nodes[node.operands[1]].op != "neg":
            return node
        negated = nodes[node.operands[1]]
        operands = node.operands[0], *negated.operands
        return node._replace(op="-", operands=operands) if negated.varying else node

    return list(map(shortened, nodes))
