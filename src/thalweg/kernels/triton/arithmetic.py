"""The operations of a traced program in Triton, rounded as the CPU rounds them."""

import triton
import triton.language as tl

from thalweg.program import encoding

CODED = tl.constexpr(encoding.BLOCK)


@triton.jit
def real(number: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """A bare literal would be single precision."""
    return tl.full([], number, tl.float64 if DTYPE == "float64" else tl.float32)


@triton.jit
def evaluate(values: tl.tuple, LISTING: tl.constexpr) -> tl.tuple:
    """The leaves, followed by the value of each instruction."""
    for i in tl.static_range(len(LISTING.code)):
        a = values[LISTING.code[i][1]]
        b = values[LISTING.code[i][2]]
        c = values[LISTING.code[i][3]]
        value = _compute(a, b, c, LISTING.code[i][0], LISTING.code[i][4], LISTING.dtype)
        values = values + (value,)
    return values


@triton.jit
def _compute(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    OP: tl.constexpr,
    NUMBER: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    zero, one = real(0.0, DTYPE), real(1.0, DTYPE)
    if OP == "constant":
        result = real(NUMBER, DTYPE)
    elif OP == "word":
        result = tl.full([], NUMBER, tl.int32)
    elif OP == "+" or OP == "word+":
        result = a + b
    elif OP == "-":
        result = a - b
    elif OP == "*" or OP == "word*":
        result = a * b
    elif OP == "/":  # in single precision, Triton's usual division and root are approximate
        result = a / b if DTYPE == "float64" else tl.div_rn(a, b)
    elif OP == "sqrt":
        result = tl.sqrt(a) if DTYPE == "float64" else tl.sqrt_rn(a)
    elif OP == "%":
        result = a % b
    elif OP == "neg":
        result = a * -1
    elif OP == "pow":
        result = _power(a.to(tl.float64), b.to(tl.float64)).to(one.dtype)
    elif OP == "fabs":
        result = tl.abs(a)
    elif OP == "exp":
        result = tl.exp(a.to(tl.float64)).to(one.dtype)
    elif OP == "log":
        result = tl.log(a)
    elif OP == "cos":
        result = tl.cos(a)
    elif OP == "floor":
        result = tl.floor(a)
    elif OP == "maximum":
        result = tl.where(b != b, b, tl.where(a < b, b, a))
    elif OP == "minimum":
        result = tl.where(b != b, b, tl.where(b < a, b, a))
    elif OP == "sign":
        result = tl.where(a > 0, one, tl.where(a < 0, -one, a))
    elif OP == "where":
        result = tl.where(a != 0, b, c)
    elif OP == "block_max":  # where b says which lanes count
        sizes = tl.where(b, tl.where(a == a, a, float("inf")), zero)
        rows = tl.reshape(sizes, (b.shape[0] // CODED, CODED))
        result = tl.reshape(tl.broadcast_to(tl.max(rows, 1, keep_dims=True), rows.shape), b.shape)
    elif OP == "word&":
        result = a & b
    elif OP == "word^":
        result = a ^ b
    elif OP == "word>>":
        result = a >> b
    elif OP == "bits":
        result = a.to(tl.float32).to(tl.int32, bitcast=True)
    elif OP == "real":
        result = a.to(tl.float32, bitcast=True).to(one.dtype)
    else:
        result = tl.where(_holds(a, b, OP), one, zero)
    return result


@triton.jit
def _holds(a: tl.tensor, b: tl.tensor, OP: tl.constexpr) -> tl.tensor:
    a, b = tl.broadcast(a, b)  # the interpreter cannot broadcast the result of a comparison
    if OP == "<":
        truth = a < b
    elif OP == "<=":
        truth = a <= b
    elif OP == "==":
        truth = a == b
    elif OP == "!=":
        truth = a != b
    elif OP == "and":
        truth = (a != 0) & (b != 0)
    else:
        tl.static_assert(OP == "or")
        truth = (a != 0) | (b != 0)
    return truth


@triton.jit
def _power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """Triton's own needs NVIDIA's library, which its interpreter lacks."""
    base, exponent = tl.broadcast(base, exponent)
    one, endless = real(1.0, "float64"), real(float("inf"), "float64")
    size = tl.where(tl.abs(base) == 1, one, tl.exp(exponent * tl.log(tl.abs(base))))
    size = tl.where((base < 0) & (tl.abs(exponent % 2) == 1), -size, size)
    is_complex = (base < 0) & (base > -endless) & (exponent != tl.floor(exponent))
    return tl.where(exponent == 0, one, tl.where(is_complex, endless - endless, size))
