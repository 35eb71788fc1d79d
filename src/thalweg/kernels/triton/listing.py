"""A traced program as a flat list, which a Triton kernel unrolls when it is compiled.

A kernel starts with a tuple of leaves, and each instruction appends one value to it.
"""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton.language as tl

from thalweg.program.trace import Program

_MOST_FACTORS = 4


class Instruction(NamedTuple):
    op: str
    a: int = 0
    b: int = 0
    c: int = 0
    number: float = 0


class Listing:
    """`results` are places in the tuple. A loop's belong in the columns `targets`, and `stored`
    has the dtype of each column. `counts` are those of settings, carried numbers and shared terms.

    Triton hashes and prints its constant arguments at each launch, so both are done in advance.
    """

    def __init__(
        self, program: Program, dtype: str, leaves: Sequence[int | None], results: Sequence[int]
    ) -> None:
        self._program, self._first = program, len(leaves)
        self._code: list[Instruction] = []
        self._places = {node: place for place, node in enumerate(leaves) if node is not None}
        places = tuple(map(self._place, results))
        stored = tuple(
            "per block" if column.per_block else column.dtype for column in program.columns
        )
        targets = tuple(column for column, _ in program.stores)
        counts = len(program.settings), len(program.carried), len(program.shared_terms())
        content = dtype, tuple(self._code), places, stored, targets, counts
        self.dtype, self.code, self.results, self.stored, self.targets, self.counts = _fixed(
            content
        )
        self._name = f"listing_{hashlib.sha256(repr(content).encode()).hexdigest()[:32]}"

    def __repr__(self) -> str:
        return self._name

    def __hash__(self) -> int:
        return hash(self._name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Listing) and other._name == self._name

    def _place(self, i: int) -> int:
        if i not in self._places:
            op, operands, source, _ = self._program.nodes[i]
            if op in ("constant", "word"):
                number = float.fromhex(source) if isinstance(source, str) else source
                self._places[i] = self._add(Instruction(op, number=number))
            elif op == "block_max":
                self._places[i] = self._add(
                    Instruction(op, self._place(operands[0]), self._first - 1)
                )
            elif op == "pow" and (factors := self._small_whole_number(operands[1])):
                product = base = self._place(operands[0])
                for _ in range(factors - 1):
                    product = self._add(Instruction("*", product, base))
                self._places[i] = product
            else:
                self._places[i] = self._add(Instruction(op, *map(self._place, operands)))
        return self._places[i]

    def _add(self, instruction: Instruction) -> int:
        self._code.append(instruction)
        return self._first + len(self._code) - 1

    def _small_whole_number(self, i: int) -> int:
        node = self._program.nodes[i]
        number = float.fromhex(str(node.source)) if node.op == "constant" else 0.0
        return int(number) if number in range(_MOST_FACTORS + 1) else 0


@functools.lru_cache(maxsize=256)
def once(program: Program) -> Listing:
    """What is computed once for an array. The leaves are the settings and the carried numbers; the
    results are the new carried numbers, and the shared terms."""
    leaves = _leaves(program, "setting", len(program.settings))
    leaves += _leaves(program, "carried", len(program.carried))
    return Listing(program, "float64", leaves, (*program.carries, *program.shared_terms()))


@functools.lru_cache(maxsize=256)
def loop(program: Program) -> Listing:
    """What is computed for each element. The leaves are its position, the columns, the shared
    terms and whether it is inside its array; the results are the stores."""
    leaves = _leaves(program, "position", 1) + _leaves(program, "load", len(program.columns))
    stores = [i for _, i in program.stores]
    return Listing(program, program.dtype, [*leaves, *program.shared_terms(), None], stores)


def _fixed(value: Any) -> Any:
    return tuple(map(_fixed, value)) if isinstance(value, tuple) else tl.constexpr(value)


def _leaves(program: Program, op: str, count: int) -> list[int | None]:
    found = {node.source: i for i, node in enumerate(program.nodes) if node.op == op}
    return [found.get(source) for source in range(count)]
