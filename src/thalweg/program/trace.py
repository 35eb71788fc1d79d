"""Record an elementwise formula as a straight-line program, by running it on symbols.

The record holds all that the formula does, whatever helpers, globals and literals it uses. So a
kernel never goes stale, and a literal never widens float32 arithmetic. Terms that are the same for
all elements, such as 1 − β₁ᵗ, are marked, to be computed once a step in float64.
"""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from thalweg import ops
from thalweg.ops import Real

type Operand = Symbol | float


class Column(NamedTuple):
    """An array that a program may read or write."""

    name: str
    dtype: str
    packed: bool = False
    """True for a gradient: when it is row-sparse, it holds only the rows that are touched."""
    cold: bool = False
    """True for one of many vectors that are read in short stretches, from beyond the caches."""
    per_block: bool = False
    """True for one number for each block of `encoding.BLOCK` elements."""


class Node(NamedTuple):
    """One operation. `operands` are earlier nodes; `source` says what a leaf stands for."""

    op: str
    operands: tuple[int, ...] = ()
    source: int | str = 0
    varying: bool = False


class Program(NamedTuple):
    """A traced formula. Results refer to nodes by position."""

    dtype: str
    columns: tuple[Column, ...]
    settings: tuple[str, ...]
    carried: tuple[str, ...]
    nodes: tuple[Node, ...]
    stores: tuple[tuple[int, int], ...]
    carries: tuple[int, ...]
    sums: tuple[int, ...]
    peaks: tuple[int, ...]
    functions: tuple[Callable[..., Any], ...] = ()
    """Those of whole arrays, which only an interpreter can run."""

    @property
    def has_blocks(self) -> bool:
        return any(self.columns[column].per_block for column, _ in self.stores)

    def shared_terms(self) -> list[int]:
        """The nodes that are computed once for an array, and then used for its elements."""
        nodes = self.nodes
        read = {i for node in nodes if node.varying for i in node.operands}
        read.update((i for _, i in self.stores), self.sums, self.peaks)
        return sorted(i for i in read if not nodes[i].varying and nodes[i].op != "constant")


class Tracer:
    """Makes the symbols for one program, and is their array namespace.

    `settings` are numbers shared by all arrays. `carried` are numbers that each array keeps from
    one sweep to the next, such as its count of steps.
    """

    def __init__(
        self,
        dtype: str,
        columns: Sequence[Column],
        settings: Sequence[str] = (),
        carried: Sequence[str] = (),
    ) -> None:
        self._signature = dtype, tuple(columns), tuple(settings), tuple(carried)
        self._columns = [column.name for column in columns]
        self._settings, self._carried = settings, carried
        self._nodes: dict[Node, int] = {}
        self._functions: list[Callable[..., Any]] = []

    def load(self, name: str) -> Symbol:
        return self._symbol(Node("load", source=self._columns.index(name), varying=True))

    def setting(self, name: str) -> Symbol:
        return self._symbol(Node("setting", source=self._settings.index(name)))

    def carried(self, name: str) -> Symbol:
        return self._symbol(Node("carried", source=self._carried.index(name)))

    def position(self) -> Word:
        """Of an element in its array."""
        return Word(self._symbol(Node("position", varying=True)))

    def bits(self, x: Real) -> Word:
        return Word(self._symbol(Node("bits", (self.lift(x).index,), varying=True)))

    def real(self, word: Word) -> Symbol:
        return self.apply("real", word.symbol)

    def block_max(self, x: Real) -> Symbol:
        """Over an element's block, of numbers that are not negative; or NaN if any is."""
        x = self.lift(x)
        return self.apply("block_max", x) if x.varying else x

    def whole(self, function: Callable[..., Any], *operands: Operand) -> Symbol:
        self._functions.append(function)
        inputs = tuple(self.lift(operand).index for operand in operands)
        return self._symbol(Node("whole", inputs, len(self._functions) - 1, varying=True))

    def program(
        self,
        stores: Mapping[str, Real] = {},
        carries: Mapping[str, Real] = {},
        sums: Sequence[Real] = (),
        peaks: Sequence[Real] = (),
    ) -> Program:
        """End the trace. A peak is the largest magnitude of a term, or NaN if any is NaN."""
        carried = [self.lift(carries[name]) for name in self._carried]
        for name, symbol in zip(self._carried, carried, strict=True):
            if symbol.varying:
                raise TypeError(f"{name} is a Scalar, so it cannot depend on x, g or array state")
        results = (
            tuple((self._columns.index(name), self.lift(v).index) for name, v in stores.items()),
            tuple(symbol.index for symbol in carried),
            tuple(self.lift(term).index for term in sums),
            tuple(abs(self.lift(term)).index for term in peaks),
        )
        return Program(*self._signature, tuple(self._nodes), *results, tuple(self._functions))

    def depends(self, result: object, source: Symbol) -> bool:
        """Whether `result` is a symbol computed from `source`."""
        reached = {source.index}
        for node, index in self._nodes.items():
            if not reached.isdisjoint(node.operands):
                reached.add(index)
        return isinstance(result, Symbol) and result.index in reached

    def apply(self, op: str, *operands: Operand) -> Symbol:
        symbols = [self.lift(operand) for operand in operands]
        varying = any(symbol.varying for symbol in symbols)
        return self._symbol(Node(op, tuple(symbol.index for symbol in symbols), 0, varying))

    def __getattr__(self, op: str) -> Callable[..., Symbol]:
        if op not in ops.__all__:
            raise AttributeError(op)
        return lambda *operands: self.apply(op, *operands)

    def _symbol(self, node: Node) -> Symbol:
        return Symbol(self, self._nodes.setdefault(node, len(self._nodes)), node.varying)

    def lift(self, operand: Any) -> Symbol:
        if isinstance(operand, Symbol):
            return operand
        if not isinstance(operand, numbers.Real):
            raise TypeError(
                "a rule computes with x, g, its state, the values in h and plain numbers, "
                f"not with {operand!r}"
            )
        return self._symbol(Node("constant", source=float(operand).hex()))

    def word(self, operand: Word | int) -> Symbol:
        if isinstance(operand, Word):
            return operand.symbol
        return self._symbol(Node("word", source=operand, varying=True))


def _binary(op: str, swapped: bool = False) -> Callable[[Symbol, Any], Any]:
    def method(self: Symbol, other: Any) -> Any:
        return self.tracer.apply(op, other, self) if swapped else self.tracer.apply(op, self, other)

    return method


class Symbol:
    """A number in a formula that is being traced. A comparison gives 1 or 0."""

    __slots__ = ("index", "tracer", "varying")
    __array_ufunc__ = None  # NumPy's scalars then leave arithmetic to this class

    def __init__(self, tracer: Tracer, index: int, varying: bool) -> None:
        self.tracer, self.index, self.varying = tracer, index, varying

    def __array_namespace__(self) -> Tracer:
        return self.tracer

    __add__, __radd__ = _binary("+"), _binary("+", swapped=True)
    __sub__ = _binary("-")
    __mul__, __rmul__ = _binary("*"), _binary("*", swapped=True)
    __mod__, __rmod__ = _binary("%"), _binary("%", swapped=True)
    __rtruediv__, __rpow__ = _binary("/", swapped=True), _binary("pow", swapped=True)
    __lt__, __gt__ = _binary("<"), _binary("<", swapped=True)
    __le__, __ge__ = _binary("<="), _binary("<=", swapped=True)
    __eq__, __ne__ = _binary("=="), _binary("!=")
    __and__, __or__ = _binary("and"), _binary("or")

    def __rsub__(self, other: float) -> Symbol:
        return -self if other == 0 else self.tracer.apply("-", other, self)

    def __truediv__(self, other: Operand) -> Symbol:
        if self.varying and not (isinstance(other, Symbol) and other.varying):
            # Divisions bound a kernel's speed, and this one can be made once a step.
            return self.tracer.apply("*", self, self.tracer.apply("/", 1, other))
        return self.tracer.apply("/", self, other)

    def __pow__(self, exponent: Operand) -> Symbol:
        return self.tracer.apply("pow", self, exponent)

    def __neg__(self) -> Symbol:
        return self.tracer.apply("neg", self)

    def __abs__(self) -> Symbol:
        return self.tracer.apply("fabs", self)

    def __invert__(self) -> Symbol:
        return self.tracer.apply("==", self, 0)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a rule cannot branch on x, g, s or h: use thalweg.ops.where, maximum or minimum, "
            "or branch on a setting of self"
        )

    def __float__(self) -> NoReturn:
        raise TypeError("a rule takes its functions from thalweg.ops, not from math or NumPy")


def _on_words(op: str) -> Callable[[Word, Word | int], Word]:
    def method(self: Word, other: Word | int) -> Word:
        tracer = self.symbol.tracer
        return Word(tracer.apply(op, self.symbol, tracer.word(other)))

    return method


class Word:
    """A signed 32-bit integer, for rounding. Rules never see one."""

    def __init__(self, symbol: Symbol) -> None:
        self.symbol = symbol

    __add__, __mul__ = _on_words("word+"), _on_words("word*")
    __and__, __xor__, __rshift__ = _on_words("word&"), _on_words("word^"), _on_words("word>>")
