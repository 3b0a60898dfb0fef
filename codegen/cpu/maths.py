"""Inline float32 maths. LLVM's own intrinsics would call libm once a lane, which is what float64 does.

The bounds on the error are in docs/architecture.md, and a test holds them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from gradkiln.codegen.cpu.emitter import Vec
from gradkiln.codegen.loops import scalar
from gradkiln.ir.ops.elementwise import ERF_P, ERF_Q, ERF_SATURATES
from gradkiln.ir.types import F32, F64, I32, DType

# Cody and Waite's argument reduction takes ln 2 and pi / 2 in two parts.
# The first has few enough bits that its multiples are exact, with or without FMA.
_LN2_HIGH = round(math.log(2) * 2**12) / 2**12
_LN2_LOW = math.log(2) - _LN2_HIGH
_HALF_PI_HIGH = round(math.pi / 2 * 2**32) / 2**32
_HALF_PI_LOW = (math.pi / 2 - _HALF_PI_HIGH) + math.cos(math.pi / 2)
# Larger angles go to libm.
_LARGEST_REDUCED_ANGLE = 2.0**20
# Adding this leaves a float's nearest integer in the low bits of the sum.
_ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = 0x4B400000
_SQRT_HALF_BITS = 0x3F3504F3
# In float32, exp is 0 below the first and infinite from the second. expm1 is -1 below the third.
_EXP_UNDERFLOWS, _EXP_OVERFLOWS, _EXPM1_SATURATES = -104, 89, -20
_TANH_SATURATES = 10
_AVX512_LANES = 16
# A minimax fit of exp's relative error (3e-09) for |r| <= ln 2 / 2.
_EXP = (1.0, 1.0, 0.4999999341, 0.1666652011, 0.04166839422, 0.008368780548, 0.001381446685)


def libm(name: str, *operands: Vec) -> Vec:
    """Call a function of the C library on each lane, in float64."""
    first, fn = operands[0], operands[0].fn
    lanes = max(operand.lanes for operand in operands)
    wide = [operand if operand.dtype is F64 else operand.convert("fpext", F64) for operand in operands]
    result = fn.variable(fn.constant(0, F64, lanes))
    with fn.loop(0, lanes) as lane:
        call = fn.value(fn.external(name, "double", [str(operand.lane(lane)) for operand in wide]), F64)
        result.set(result.get().with_lane(lane, call))
    return result.get() if first.dtype is F64 else result.get().convert("fptrunc", first.dtype)


def _polynomial(x: Vec, coefficients: Sequence[float]) -> Vec:
    """Evaluate by Horner's rule. The constant term comes first."""
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.fma(x, coefficient)
    return result


def _power_of_two(n: Vec) -> Vec:
    return ((n + 127) << 23).convert("bitcast", F32)


def _remainder(x: Vec, n: Vec) -> Vec:
    """Return x - n ln 2."""
    return n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))


def _reduced(x: Vec) -> tuple[Vec, Vec]:
    """Return n and r such that x = n ln 2 + r, with |r| <= ln 2 / 2."""
    shifted = x.fma(1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    return shifted.convert("bitcast", I32) - _ROUNDER_BITS, _remainder(x, n)


def _exp_parts(x: Vec) -> tuple[Vec, Vec]:
    """Return n and e such that exp(x) = 2^n (1 + e), from the Taylor series."""
    n, r = _reduced(x)
    return n, _polynomial(r, [1 / math.factorial(k) for k in range(2, 8)]).fma(r * r, r)


def _exp(x: Vec) -> Vec:
    return _unclamped_exp(x.at_most(_EXP_OVERFLOWS))


def _unclamped_exp(x: Vec) -> Vec:
    # Masked scores are -inf. Computing their underflow would be slow on processors that trap on denormals.
    vanishes = x < _EXP_UNDERFLOWS
    if x.fn.module.target.has_avx512 and x.lanes % _AVX512_LANES == 0:
        # AVX-512 scales in one instruction, which skips the lanes that vanish.
        n = x.fma(1 / math.log(2), _ROUNDER) - _ROUNDER
        return vanishes.select(0, _scaled(_polynomial(_remainder(x, n), _EXP), n))
    n, r = _reduced(vanishes.select(0, x))
    half = n >> 1  # two factors reach the denormals and infinity
    return vanishes.select(0, _polynomial(r, _EXP) * _power_of_two(half) * _power_of_two(n - half))


def _scaled(x: Vec, n: Vec) -> Vec:
    """Return x 2^n with AVX-512. LLVM's `ldexp` would take n as an integer, and convert it back."""
    if x.lanes > _AVX512_LANES:
        lanes = range(x.lanes)
        for first in lanes[::_AVX512_LANES]:
            register = lanes[first : first + _AVX512_LANES]
            part = _scaled(x.shuffle(x, register), n.shuffle(n, register))
            repeated = part.shuffle(part, [lane % _AVX512_LANES for lane in lanes])
            x = x.shuffle(repeated, [lane + x.lanes if lane in register else lane for lane in lanes])
        return x
    every_lane, current_rounding = "i16 -1", "i32 4"
    arguments = [str(x), str(n), str(x), every_lane, current_rounding]
    return x.derive(x.fn.external("llvm.x86.avx512.mask.scalef.ps.512", x.type, arguments))


def _expm1(x: Vec) -> Vec:
    """Compute half of 2^n e + (2^n - 1) and double it, because 2^n alone may overflow."""
    n, e = _exp_parts(x.at_least(_EXPM1_SATURATES).at_most(_EXP_OVERFLOWS))
    scale = _power_of_two(n - 1)
    return n.eq(0).select(e.intrinsic("copysign", x), e.fma(scale, scale - 0.5) * 2)


def _tanh(x: Vec) -> Vec:
    """Use tanh |x| = expm1(2 |x|) / (expm1(2 |x|) + 2), which does not cancel near 0."""
    n, e = _exp_parts(x.intrinsic("fabs").at_most(_TANH_SATURATES) * 2)
    scale = _power_of_two(n)
    grown = e.fma(scale, scale - 1)
    return (grown / (grown + 2)).intrinsic("copysign", x)


def _log(x: Vec) -> Vec:
    """Write x = 2^n (1 + f) with 1 + f near 1, and use the series of 2 atanh(f / (2 + f))."""
    denormal = x < 2.0**-126
    bits = denormal.select(x * 2.0**23, x).convert("bitcast", I32)
    exponent = (bits - _SQRT_HALF_BITS) >> 23
    f = (bits - (exponent << 23)).convert("bitcast", F32) - 1
    n = denormal.select(exponent - 23, exponent).convert("sitofp", F32)
    s = f / (f + 2)
    square = s * s
    tail = _polynomial(square, [2 / k for k in (3, 5, 7, 9)]).fma(square, -f)
    result = n.fma(_LN2_HIGH, n.fma(_LN2_LOW, s * tail) + f)
    special = x.eq(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def _log1p(x: Vec) -> Vec:
    """Take log(1 + x), and correct to first order for what the addition rounded away."""
    rounded = x + 1
    lost = ((rounded > 0) & (rounded < 2.0**24)).select((x - (rounded - 1)) / rounded, 0)
    return rounded.eq(1).select(x, _log(rounded) + lost)


def _erf(x: Vec) -> Vec:
    square = x * x
    ratio = x * _polynomial(square, ERF_P) / _polynomial(square, ERF_Q)
    return (square > ERF_SATURATES**2).select(x.like(1).intrinsic("copysign", x), ratio.at_most(1).at_least(-1))


def _sine(name: str, quarter_turns: int) -> Callable[[Vec], Vec]:
    """Return x -> sin(x + quarter_turns * pi / 2), which libm calls `name`. The angle is reduced in float64."""

    def evaluate(x: Vec) -> Vec:
        huge = ~(x.intrinsic("fabs") <= _LARGEST_REDUCED_ANGLE)
        wide = huge.select(0, x).convert("fpext", F64)
        turns = (wide * (2 / math.pi)).intrinsic("rint")
        r = turns.fma(-_HALF_PI_LOW, turns.fma(-_HALF_PI_HIGH, wide)).convert("fptrunc", F32)
        square = r * r
        sine = _polynomial(square, [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 5)]).fma(square * r, r)
        cosine = _polynomial(square, [(-1) ** k / math.factorial(2 * k) for k in range(6)])
        quadrant = turns.convert("fptosi", I32) + quarter_turns
        value = (quadrant & 1).eq(0).select(x.eq(0).select(x, sine), cosine)
        result = x.fn.variable((quadrant & 2).eq(0).select(value, -value))
        with x.fn.when(huge.any()):
            result.set(huge.select(libm(name, x), result.get()))
        return result.get()

    return evaluate


INLINE: dict[str, Callable[[Vec], Vec]] = {
    "exp": _exp,
    "expm1": _expm1,
    "tanh": _tanh,
    "log": _log,
    "log1p": _log1p,
    "erf": _erf,
    "sin": _sine("sin", 0),
    "cos": _sine("cos", 1),
}


def _function(name: str, x: Vec, *others: Vec) -> Vec:
    return INLINE[name](x) if x.dtype is F32 and name in INLINE else libm(name, x, *others)


def apply(op: str, operands: Sequence[Vec], dtype: DType) -> Vec:
    """Apply an elementwise op, with these maths functions."""
    return scalar.apply(op, operands, dtype, _function)


def exp_of_nonpositive(x: Vec) -> Vec:
    """Return the same bits as `exp` in fewer instructions, given that no lane is positive. A lane may be NaN."""
    return _unclamped_exp(x) if x.dtype is F32 else libm("exp", x)
