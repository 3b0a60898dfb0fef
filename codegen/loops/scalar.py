"""Each elementwise op of the IR on registers, exactly as its record defines it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from gradkiln.codegen.loops.registers import Register
from gradkiln.ir.ops.elementwise import MIX_LAST_SHIFT, MIX_ROUNDS, MIX_STEP
from gradkiln.ir.types import BF16, BOOL, F16, F32, F64, I32, I64, DType

_R = TypeVar("_R", bound=Register)


# float16 has 13 fewer bits of mantissa than float32, and the bias of its exponent is 112 lower.
_HALF_SHIFT = 13
_HALF_REBIAS = 112
_HALF_SIGN = 0x8000
_HALF_INFINITY = 0x7C00
_HALF_NAN = 0x7E00
_BFLOAT_NAN = 0x7FC0
_FLOAT_INFINITY = 0x7F800000
_FLOAT_ONE_HALF = 0x3F000000


def _from_half(x: _R) -> _R:
    bits = x.convert("zext", I32)
    magnitude = (bits & 0x7FFF) << _HALF_SHIFT
    # Scaling moves the exponent to its new bias, and normalises a denormal.
    finite = (magnitude.convert("bitcast", F32) * 2.0**_HALF_REBIAS).convert("bitcast", I32)
    unsigned = (magnitude < _HALF_INFINITY << _HALF_SHIFT).select(finite, magnitude | _FLOAT_INFINITY)
    sign = (bits & _HALF_SIGN) << 16
    return (unsigned | sign).convert("bitcast", F32)


def _to_half(x: _R) -> _R:
    """Round to the nearest float16, and to the even one for a tie."""
    magnitude = x.intrinsic("fabs")
    bits = magnitude.convert("bitcast", I32)
    # Adding just under half a unit in the last place, and one more if that place is odd, rounds ties to even.
    is_odd = (bits >> _HALF_SHIFT) & 1
    normal = (bits + is_odd + (0xFFF - (_HALF_REBIAS << 23))) >> _HALF_SHIFT
    # The last place of 0.5 is that of a denormal float16, so the addition does the rounding.
    denormal = (magnitude + 0.5).convert("bitcast", I32) - _FLOAT_ONE_HALF
    is_in_range = magnitude < 2.0**16
    in_range = (magnitude < 2.0**-14).select(denormal, normal)
    out_of_range = x.is_nan().select(bits.like(_HALF_NAN), _HALF_INFINITY)
    unsigned = is_in_range.select(in_range, out_of_range)
    sign = (x.convert("bitcast", I32) >> 16) & _HALF_SIGN
    return (unsigned | sign).convert("trunc", F16)


def _from_bfloat(x: _R) -> _R:
    return (x.convert("zext", I32) << 16).convert("bitcast", F32)


def _to_bfloat(x: _R) -> _R:
    """Keep the upper half of a float32, rounded to nearest with ties to even."""
    bits = x.convert("bitcast", I32)
    is_nan = x.is_nan()
    is_odd = (bits >> 16) & 1
    rounded = (bits + is_odd + 0x7FFF) >> 16
    return is_nan.select(_BFLOAT_NAN, rounded).convert("trunc", BF16)


def _float_to_integer(x: _R, dtype: DType) -> _R:
    """Truncate. LLVM leaves NaN and overflow undefined, so they become the lowest int32 or int64, as on x86."""
    whole = I64 if dtype is I64 else I32
    limit = 2.0 ** (8 * whole.itemsize - 1)
    in_range = (x.intrinsic("fabs") < limit).select(x, -limit)
    return cast(in_range.convert("fptosi", whole), dtype)


def cast(x: _R, dtype: DType) -> _R:
    """Convert a register to another element type. A narrow float comes only from float32, and goes only to it."""
    source = x.dtype
    if source is dtype:
        return x
    if F16 in (source, dtype):
        return _from_half(x) if source is F16 else _to_half(x)
    if BF16 in (source, dtype):
        return _from_bfloat(x) if source is BF16 else _to_bfloat(x)
    if dtype is BOOL:
        return ~x.eq(0)
    wider = dtype.itemsize > source.itemsize or source is BOOL
    if dtype.is_floating_point:
        return x.convert(x.by_kind("fpext" if wider else "fptrunc", "sitofp", "uitofp"), dtype)
    if source.is_floating_point:
        return _float_to_integer(x, dtype)
    if wider:
        return x.convert("sext" if source.is_signed else "zext", dtype)
    return x.convert("trunc" if dtype.itemsize < source.itemsize else "bitcast", dtype)


def _div(a: _R, b: _R) -> _R:
    if a.dtype.is_floating_point:
        return a / b
    # The hardware traps on 0, and on the lowest value over -1. For both divisors, the IR's result equals a * b.
    traps = b.eq(0) | b.eq(-1) if a.dtype.is_signed else b.eq(0)
    return traps.select(a * b, a / traps.select(1, b))


def _rem(a: _R, b: _R) -> _R:
    return b.eq(0).select(0, a - _div(a, b) * b)


def _pow(base: _R, exponent: _R) -> _R:
    """Raise integers by repeated squaring. A negative exponent gives 0, unless the base is 1 or -1."""
    fn = base.fn
    result = fn.variable(base.like(1).splat(max(base.lanes, exponent.lanes)))
    square = fn.variable(base)
    bits = fn.variable((exponent < 0).select(exponent & 1, exponent))
    with fn.repeat(lambda: (bits.get() > 0).any()):
        result.set((bits.get() & 1).eq(0).select(result.get(), result.get() * square.get()))
        square.set(square.get() * square.get())
        bits.set(bits.get().binary("lshr", 1))
    power: _R = result.get()
    return ((exponent < 0) & ~_abs(base).eq(1)).select(0, power)


def _abs(x: _R) -> _R:
    return x.intrinsic("fabs") if x.dtype.is_floating_point else (x < 0).select(-x, x)


def _extreme(a: _R, b: _R, a_wins: _R) -> _R:
    """Choose between the operands of `maximum` or `minimum`, so that a NaN in either is the result."""
    if a.dtype.is_floating_point:
        a_wins |= a.is_nan()
    return a_wins.select(a, b)


def _mix(key: _R, counter: _R) -> _R:
    """Return the bits of the counter-based random generator."""
    bits = key + counter * MIX_STEP
    for shift, multiplier in MIX_ROUNDS:
        bits = (bits ^ bits.binary("lshr", shift)) * multiplier
    return bits ^ bits.binary("lshr", MIX_LAST_SHIFT)


def _frexp(x: _R) -> tuple[_R, _R]:
    """Return a mantissa of magnitude in [0.5, 1), and the exponent. Zero, infinity and NaN stay, with exponent 0."""
    # `bias` is the exponent field of 0.5.
    if x.dtype is F64:
        whole, mantissa_bits, bias, field = I64, 52, 1022, 0x7FF << 52
    else:
        whole, mantissa_bits, bias, field = I32, 23, 126, 0xFF << 23
    magnitude = x.intrinsic("fabs")
    is_denormal = magnitude < 2.0**-bias
    has_exponent = (magnitude > 0) & (magnitude < math.inf)
    normalised = x * is_denormal.select(x.like(2.0**mantissa_bits), 1)
    bits = normalised.convert("bitcast", whole)
    mantissa = ((bits & ~field) | (bias << mantissa_bits)).convert("bitcast", x.dtype)
    exponent = ((bits & field) >> mantissa_bits) - is_denormal.select(bits.like(bias + mantissa_bits), bias)
    return has_exponent.select(mantissa, x), cast(has_exponent.select(exponent, 0), I32)


def _power_of_two(exponent: _R) -> _R:
    """Return 2 to an integer power, which is clamped to the exponents of a normal float64."""
    clamped = (exponent < -1022).select(-1022, (exponent > 1023).select(1023, exponent))
    return ((clamped + 1023) << 52).convert("bitcast", F64)


_MEANINGS: dict[str, Callable[..., Any]] = {
    **{name: operator.methodcaller("intrinsic", name) for name in ("floor", "ceil", "rint", "trunc", "sqrt")},
    **{name: getattr(operator, f"__{name}__") for name in ("neg", "add", "sub", "mul", "and", "or", "xor", "lt", "le")},
    "not": operator.invert,
    "abs": _abs,
    "sign": lambda x: cast(x > 0, x.dtype) - cast(x < 0, x.dtype),
    "div": _div,
    "rem": _rem,
    "pow": _pow,
    "maximum": lambda a, b: _extreme(a, b, a >= b),
    "minimum": lambda a, b: _extreme(a, b, a <= b),
    "eq": Register.eq,
    "mantissa": lambda x: _frexp(x)[0],
    "exponent": lambda x: _frexp(x)[1],
    "power_of_two": _power_of_two,
    "mix": _mix,
    "where": lambda mask, a, b: mask.select(a, b),
}


# The ops that on floats are functions of the maths library, which each back end provides.
_MATHS = {name: name for name in ("exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "pow", "atan2")}
_MATHS["rem"] = "fmod"


def apply(op: str, operands: Sequence[_R], dtype: DType, maths: Callable[..., _R]) -> _R:
    """Apply the elementwise op of that name, whose result has `dtype`. `maths` takes a C name and operands."""
    if op in _MATHS and dtype.is_floating_point:
        return maths(_MATHS[op], *operands)
    if op == "bitcast":
        return operands[0].convert("bitcast", dtype)
    return cast(operands[0], dtype) if op == "cast" else _MEANINGS[op](*operands)


def precedes(first: tuple[_R, _R], second: tuple[_R, _R], descending: bool) -> _R:
    """Order pairs of a key and an index. NaN is the largest key, and ties go by index, which makes a sort stable."""
    a, i = first
    b, j = second
    if descending:
        a, b = b, a
    if not a.dtype.is_floating_point:
        return (a < b) | (a.eq(b) & (i < j))
    is_less = (a < b) | (b.is_nan() & ~a.is_nan())
    is_tie = a.eq(b) | (a.is_nan() & b.is_nan())
    return is_less | (is_tie & (i < j))
