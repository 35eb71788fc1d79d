"""Turn a traced program into LLVM code, with Numba's own back end.

The module has two functions:

    prepare(settings, carried, shared)
        computes the terms that all elements of an array share, in float64, and updates `carried`;
    loop(addresses, at, packed_at, count, shared, totals)
        runs the rest on `count` elements, and folds its sums and peaks into `totals`.

The loop is written in vectors, not left to an auto-vectoriser. So every rule
vectorises, and sums are taken in the same order on every machine. No operation is fused or
reordered.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir

from thalweg.program.encoding import BLOCK
from thalweg.program.trace import Node, Program

type Value = Any

_F64, _I32, _I64, _POINTER = ir.DoubleType(), ir.IntType(32), ir.IntType(64), ir.PointerType()
_F32, _I16 = ir.FloatType(), ir.IntType(16)
_ELEMENTS = {
    "float64": _F64,
    "float32": _F32,
    "float16": ir.HalfType(),
    "bfloat16": _I16,
    "int8": ir.IntType(8),
}
_BITS = {"int8": 8, "bfloat16": 16, "float16": 16, "float32": 32, "float64": 64}
_SUMMING_BITS = 256
"""The width of a loop that takes sums, whose order it decides."""
_FLUSH_TO_ZERO = 0x8000
_LINE, _AHEAD = 64, 2048  # bytes
_ARITHMETIC = {"+": "fadd", "-": "fsub", "*": "fmul", "/": "fdiv", "%": "frem", "neg": "fneg"}
_ON_WORDS = {"word+": "add", "word*": "mul", "word&": "and_", "word^": "xor", "word>>": "ashr"}


def lower(program: Program, flush: bool, vector_bits: int) -> str:
    """The LLVM text of a program. `flush` is for x86: the loop rounds subnormal results to zero."""
    module = ir.Module()
    _prepare(_function(module, "prepare", [_POINTER] * 3), program)
    build = _function(module, "loop", [_POINTER, _I64, _I64, _I64, _POINTER, _POINTER])
    with _flushing(build) if flush else contextlib.nullcontext():
        _Loop(build, program, _SUMMING_BITS if program.sums else vector_bits)
    build.ret_void()
    return str(module)


@contextlib.contextmanager
def _flushing(build: Any) -> Iterator[None]:
    """Set the thread's control register for the code written within, and put it back after."""
    kind = ir.FunctionType(ir.VoidType(), [_POINTER])
    read, write = (
        ir.Function(build.module, kind, f"llvm.x86.sse.{op}mxcsr") for op in ("st", "ld")
    )
    before, during = build.alloca(_I32), build.alloca(_I32)
    build.call(read, [before])
    build.store(build.or_(build.load(before), _I32(_FLUSH_TO_ZERO)), during)
    build.call(write, [during])
    yield
    build.call(write, [before])


def _function(module: Any, name: str, arguments: Sequence[Any]) -> Any:
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), arguments), name)
    return ir.IRBuilder(function.append_basic_block())


def _element(build: Any, base: Value, index: Value, kind: Any) -> Value:
    return build.gep(base, [_I64(index) if isinstance(index, int) else index], source_etype=kind)


def _read(build: Any, base: Value, index: int, kind: Any = _F64) -> Value:
    return build.load(_element(build, base, index, kind), typ=kind)


def _convert(build: Any, value: Value, kind: Any) -> Value:
    if value.type == kind:
        return value
    source, target = (getattr(each, "element", each) for each in (value.type, kind))
    if source == _I16:  # a bfloat16 is the upper half of a float32
        words = _lanes(_I32, kind)
        return _real(build, build.shl(build.zext(value, words), _filled(words, 16)), kind)
    if target == _I16:
        return build.trunc(build.lshr(_bits(build, value), _filled(_lanes(_I32, kind), 16)), kind)
    if isinstance(target, ir.IntType):
        return build.trunc(build.fptosi(value, _lanes(_I32, kind)), kind)
    if isinstance(source, ir.IntType):
        return build.sitofp(value, kind)
    widens = target == _F64 or isinstance(source, ir.HalfType)
    return build.fpext(value, kind) if widens else build.fptrunc(value, kind)


def _lanes(element: Any, like: Any) -> Any:
    return ir.VectorType(element, like.count)


def _bits(build: Any, value: Value) -> Value:
    return build.bitcast(_convert(build, value, _lanes(_F32, value.type)), _lanes(_I32, value.type))


def _real(build: Any, word: Value, kind: Any) -> Value:
    return _convert(build, build.bitcast(word, _lanes(_F32, kind)), kind)


def _filled(kind: Any, number: float) -> Value:
    return kind([number] * kind.count if isinstance(kind, ir.VectorType) else number)


def _compute(build: Any, node: Node, operands: Sequence[Value], kind: Any) -> Value:
    def truth(value: Value) -> Value:
        return build.fcmp_unordered("!=", value, _filled(kind, 0))

    def number(flag: Value) -> Value:
        return build.select(flag, _filled(kind, 1), _filled(kind, 0))

    match node.op:
        case "constant":
            return _filled(kind, float.fromhex(str(node.source)))
        case op if op in _ARITHMETIC:
            return getattr(build, _ARITHMETIC[op])(*operands)
        case "<" | "<=" | "==":
            return number(build.fcmp_ordered(node.op, *operands))
        case "!=":
            return number(build.fcmp_unordered("!=", *operands))
        case "and" | "or":
            return number(getattr(build, node.op + "_")(*map(truth, operands)))
        case "where":
            return build.select(truth(operands[0]), *operands[1:])
        case "maximum" | "minimum":
            a, b = operands
            chosen = build.select(
                build.fcmp_ordered("<" if node.op == "maximum" else ">", a, b), b, a
            )
            return build.select(build.fcmp_unordered("uno", b, b), b, chosen)
        case "sign":
            (x,), zero = operands, _filled(kind, 0)
            below = build.select(build.fcmp_ordered("<", x, zero), _filled(kind, -1), x)
            return build.select(build.fcmp_ordered(">", x, zero), _filled(kind, 1), below)
        case "word":
            return _filled(_lanes(_I32, kind), int(node.source))
        case op if op in _ON_WORDS:
            return getattr(build, _ON_WORDS[op])(*operands)
        case "bits":
            return _bits(build, operands[0])
        case "real":
            return _real(build, operands[0], kind)
    is_vector = isinstance(kind, ir.VectorType)
    suffix = f"v{kind.count}{kind.element.intrinsic_name}" if is_vector else kind.intrinsic_name
    name = f"llvm.{node.op}.{suffix}"
    function = build.module.globals.get(name) or ir.Function(
        build.module, ir.FunctionType(kind, [kind] * len(operands)), name
    )
    return build.call(function, operands)


def _prepare(build: Any, program: Program) -> None:
    settings, carried, shared = build.function.args
    values: dict[int, Value] = {}
    for i, node in enumerate(program.nodes):
        if node.op in ("setting", "carried"):
            values[i] = _read(
                build, settings if node.op == "setting" else carried, int(node.source)
            )
        elif not node.varying:
            values[i] = _compute(build, node, [values[j] for j in node.operands], _F64)
    for target, terms in ((carried, program.carries), (shared, program.shared_terms())):
        for slot, i in enumerate(terms):
            build.store(values[i], _element(build, target, slot, _F64))
    build.ret_void()


class _Loop:
    """Writes `loop`: whole vectors first, then the elements that are left, one at a time."""

    def __init__(self, build: Any, program: Program, vector_bits: int) -> None:
        self.build, self.program = build, program
        self.float = _ELEMENTS[program.dtype]
        addresses, at, packed_at, count, shared, totals = build.function.args
        self.first = at
        self.bases = [
            _element(
                build,
                build.inttoptr(_read(build, addresses, i, _I64), _POINTER),
                build.udiv(at, _I64(BLOCK))
                if column.per_block
                else packed_at
                if column.packed
                else at,
                _ELEMENTS[column.dtype],
            )
            for i, column in enumerate(program.columns)
        ]
        self.shared = {
            i: _convert(build, _read(build, shared, slot), self.float)
            for slot, i in enumerate(program.shared_terms())
        }
        self.live: Value = None
        """How many elements count, in a last block that is not full."""
        width = vector_bits // _BITS[program.dtype]
        if program.has_blocks:
            self._blocks(count, totals, width)
            return
        # Several vectors at a time hide the latency of sums, as long as registers last.
        terms = len(program.sums) + len(program.peaks)
        copies = 1 if terms > 6 else 2 if terms > 1 or program.stores else 4
        whole = build.and_(count, _I64(-width * copies))
        folded = self._span(_I64(0), whole, width, copies, None)
        self._add_to(totals, self._span(whole, count, 1, 1, folded))

    def _blocks(self, count: Value, totals: Value, width: int) -> None:
        """A block at a time. What is left over runs on copies that are padded with zeros."""
        build, program = self.build, self.program
        whole = build.and_(count, _I64(-BLOCK))
        rest = build.sub(count, whole)
        copies = [build.alloca(self._place(i, whole, BLOCK)[1]) for i in range(len(self.bases))]
        self._add_to(totals, self._span(_I64(0), whole, width, BLOCK // width, None))
        with build.if_then(build.icmp_signed(">", rest, _I64(0))):
            places = [self._place(i, whole, BLOCK) for i in range(len(copies))]
            memcpy = build.module.declare_intrinsic("llvm.memcpy", [_POINTER, _POINTER, _I64])

            def copy(column: int, target: Value, source: Value) -> None:
                own = program.columns[column]
                size = build.mul(_I64(1) if own.per_block else rest, _I64(_BITS[own.dtype] // 8))
                build.call(memcpy, [target, source, size, ir.IntType(1)(0)])

            copies = [build.inttoptr(build.ptrtoint(each, _I64), _POINTER) for each in copies]
            for i in (int(node.source) for node in program.nodes if node.op == "load"):
                build.store(places[i][1](None), copies[i], align=1)
                copy(i, copies[i], places[i][0])
            self.live = rest
            self.bases, self.first = copies, build.add(self.first, whole)
            self._add_to(totals, self._span(_I64(0), _I64(BLOCK), width, BLOCK // width, None))
            for i, _ in program.stores:
                copy(i, places[i][0], copies[i])

    def _live(self, value: Value, at: Value) -> Value:
        if self.live is None:
            return value
        build, width = self.build, value.type.count
        left = self._splat(build.trunc(build.sub(self.live, at), _I32), width)
        is_live = build.icmp_signed("<", left.type(list(range(width))), left)
        return build.select(is_live, value, value.type(None))

    def _span(
        self, start: Value, end: Value, width: int, copies: int, so_far: list[Value] | None
    ) -> list[Value]:
        """A loop over [start, end). Returns its sums and peaks, as vectors of one lane."""
        build, kind = self.build, ir.VectorType(self.float, width)
        shared = {i: self._splat(value, width) for i, value in self.shared.items()}
        slots = range(len(self.program.sums) + len(self.program.peaks))
        before = build.block
        head, body, after = (build.append_basic_block() for _ in range(3))
        build.branch(head)

        build.position_at_end(head)
        index = build.phi(_I64)
        index.add_incoming(start, before)
        running = [[build.phi(kind) for _ in slots] for _ in range(copies)]
        build.cbranch(build.icmp_signed("<", index, end), body, after)

        build.position_at_end(body)
        places = [build.add(index, _I64(copy * width)) for copy in range(copies)]
        if width > 1:
            self._prefetch(index, width * copies)
        # All loads come before any store: a load stalls behind a store that is 4 KiB away.
        computed = self._evaluate(shared, places, kind)
        for column, i in self.program.stores:
            for at, values in zip(places, computed, strict=True):
                pointer, stored = self._place(column, at, width)
                value = values[i] if stored.count == width else self._pick(values[i], [0])
                build.store(_convert(build, value, stored), pointer, align=1)
        for phis, values, at in zip(running, computed, places, strict=True):
            for slot, i in enumerate((*self.program.sums, *self.program.peaks)):
                phis[slot].add_incoming(so_far[slot] if so_far else _filled(kind, 0), before)
                phis[slot].add_incoming(
                    self._fold(slot, phis[slot], self._live(values[i], at)), body
                )
        index.add_incoming(build.add(index, _I64(width * copies)), body)
        build.branch(head)

        build.position_at_end(after)
        return [self._fold_all(slot, [phis[slot] for phis in running]) for slot in slots]

    def _evaluate(
        self, shared: dict[int, Value], places: list[Value], kind: Any
    ) -> list[dict[int, Value]]:
        """Each vector runs up to the next maximum over the block, which needs them all."""
        nodes, computed, first = self.program.nodes, [dict(shared) for _ in places], 0
        for end in [*(i for i, node in enumerate(nodes) if node.op == "block_max"), len(nodes)]:
            for at, values in zip(places, computed, strict=True):
                self._run(range(first, end), values, at, kind)
            if end < len(nodes):
                terms = (values[nodes[end].operands[0]] for values in computed)
                largest = self._fold_all(len(self.program.sums), [*map(self._live, terms, places)])
                for values in computed:
                    values[end] = self._pick(largest, [0] * kind.count)
            first = end + 1
        return computed

    def _run(self, which: range, values: dict[int, Value], at: Value, kind: Any) -> None:
        build = self.build
        for i in which:
            node = self.program.nodes[i]
            if node.op == "load":
                pointer, stored = self._place(int(node.source), at, kind.count)
                found = build.load(pointer, typ=stored, align=1)
                found = found if stored.count == kind.count else self._pick(found, [0] * kind.count)
                values[i] = _convert(build, found, kind)
            elif node.op == "position":
                first = self._splat(build.trunc(build.add(self.first, at), _I32), kind.count)
                values[i] = build.add(first, first.type(list(range(kind.count))))
            elif node.varying or node.op == "constant":
                values[i] = _compute(build, node, [values[j] for j in node.operands], kind)

    def _prefetch(self, index: Value, count: int) -> None:
        """The processor's own prefetcher is slow to start on each new stretch of a column."""
        build = self.build
        kind = ir.FunctionType(ir.VoidType(), [_POINTER, _I32, _I32, _I32])
        prefetch = build.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
        for i, column in enumerate(self.program.columns):
            for offset in range(0, count * _BITS[column.dtype] // 8 if column.cold else 0, _LINE):
                line = _element(build, self._place(i, index, 1)[0], _AHEAD + offset, ir.IntType(8))
                build.call(prefetch, [line, _I32(0), _I32(3), _I32(1)])

    def _place(self, column: int, index: Value, width: int) -> tuple[Value, Any]:
        stored = _ELEMENTS[self.program.columns[column].dtype]
        if self.program.columns[column].per_block:
            index, width = self.build.udiv(index, _I64(BLOCK)), 1
        pointer = _element(self.build, self.bases[column], index, stored)
        return pointer, ir.VectorType(stored, width)

    def _splat(self, value: Value, width: int) -> Value:
        one = self.build.insert_element(ir.VectorType(value.type, 1)(None), value, _I32(0))
        return self._pick(one, [0] * width)

    def _pick(self, vector: Value, positions: Sequence[int]) -> Value:
        mask = ir.VectorType(_I32, len(positions))(list(positions))
        return self.build.shuffle_vector(vector, vector, mask)

    def _fold(self, slot: int, a: Value, b: Value) -> Value:
        build = self.build
        if slot < len(self.program.sums):
            return build.fadd(a, b)
        # Magnitudes are ordered as their bits are, with NaN above infinity.
        bits = ir.VectorType(_I64 if a.type.element == _F64 else _I32, a.type.count)
        a_bits, b_bits = build.bitcast(a, bits), build.bitcast(b, bits)
        larger = build.select(build.icmp_signed(">", a_bits, b_bits), a_bits, b_bits)
        return build.bitcast(larger, a.type)

    def _fold_all(self, slot: int, vectors: Sequence[Value]) -> Value:
        vector = functools.reduce(functools.partial(self._fold, slot), vectors)
        while half := vector.type.count // 2:
            low, high = self._pick(vector, range(half)), self._pick(vector, range(half, 2 * half))
            vector = self._fold(slot, low, high)
        return vector

    def _add_to(self, totals: Value, results: Sequence[Value]) -> None:
        build, kind = self.build, ir.VectorType(_F64, 1)
        for slot, result in enumerate(results):
            pointer = _element(build, totals, slot, _F64)
            total = self._fold(slot, build.load(pointer, typ=kind), _convert(build, result, kind))
            build.store(total, pointer)
