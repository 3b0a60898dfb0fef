"""Ops that work element by element, on operands of one shape.

Every op is total, so that a kernel can evaluate it in any lane: the front-end adds a `check` where PyTorch raises.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradkiln.ir.expr import Expr
from gradkiln.ir.op import Op, partials, require
from gradkiln.ir.traits import Kind
from gradkiln.ir.types import BOOL, F32, F64, I32, I64, Array, DType, Scalar, TensorType

# NumPy's letters for the kinds of element that an op accepts.
_FLOAT, _INTEGER, _NUMBER, _BITS, _ANY = "f", "iu", "fiu", "biu", "bfiu"

# SplitMix64: the step between counters, then each round's shift and multiplier, then a last shift.
MIX_STEP = 0x9E3779B97F4A7C15
MIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
MIX_LAST_SHIFT = 31

# erf(x) = x P(x²) / Q(x²) in float32: a minimax fit of the relative error (1.9e-8) up to where erf rounds to 1.
ERF_SATURATES = 3.92
ERF_P = (1.1283791065, 0.19040694833, 0.052748791873, 0.0037656389177, 0.00028488342650, 2.0500863229e-06)
ERF_Q = (1.0, 0.50207650661, 0.11410931498, 0.014969260432, 0.0011625412153, 3.8091740862e-05)

# Several passes over this many elements stay in the cache, and repay the calls.
_BLOCK = 1 << 15


def _polynomial(x: Array, coefficients: Sequence[float]) -> Any:
    result = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        result += coefficient
        result *= x
    return np.add(result, coefficients[0], out=result)


def erf(x: Array) -> Any:
    """Evaluate the error function. SciPy's is slow to import, and goes element by element."""
    if x.dtype != np.float32:
        import scipy.special

        return scipy.special.erf(x)
    result = x.flatten()
    for start in range(0, x.size, _BLOCK):
        part = result[start : start + _BLOCK]
        square = part * part
        saturated = np.flatnonzero(square > ERF_SATURATES**2)
        signs = np.sign(part[saturated])
        part *= _polynomial(square, ERF_P)
        part /= _polynomial(square, ERF_Q)
        part.clip(-1, 1, out=part)
        part[saturated] = signs
    return result.reshape(x.shape)


def select(mask: Array, a: Array, b: Array) -> Any:
    """Choose as `np.where` does. That branches on each element, so large operands are blended by their bits."""
    if mask.size < _BLOCK:
        return np.where(mask, a, b)
    a_bits, b_bits = (x.view(f"u{x.itemsize}") for x in (a, b))
    bits = a_bits ^ b_bits
    bits *= mask
    bits ^= b_bits
    return bits.view(a.dtype)


def _op(
    name: str,
    kinds: str,
    evaluate: Callable[..., Any],
    *rules: Callable[..., Expr] | None,
    arity: int = 0,
    result: DType | None = None,
    **traits: Any,
) -> Op:
    """Return an op on operands of one type. `rules` hold the VJP for each; an op that has none gives its `arity`."""
    arity = arity or len(rules)

    @functools.lru_cache(256)
    def infer(*operands: TensorType) -> TensorType:
        require(len(operands) == arity and len(set(operands)) == 1, f"expected {arity} operands of one type")
        require(operands[0].dtype.numpy.kind in kinds, "the element type is not supported")
        return operands[0] if result is None else TensorType(result, operands[0].shape)

    vjp = partials("x" if arity == 1 else "a b", *rules) if rules else None
    return Op(name, Kind.ELEMENTWISE, infer, evaluate, vjp, **traits)


def _flat(g: Expr) -> Expr:
    """The VJP of a step function."""
    return g.full(0)


def _sign(x: Array) -> Any:
    return (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


def _rounding(function: Callable[[Array], Any]) -> Op:
    return _op(function.__name__, _FLOAT, function, _flat)


def _div(a: Array, b: Array) -> Any:
    """Integers round toward zero, and give 0 for a divisor of 0."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _pow(a: Array, b: Array) -> Any:
    """A negative integer exponent gives the reciprocal rounded toward zero."""
    if a.dtype.kind == "f":
        # NumPy takes a square root for a repeated exponent of 0.5, which differs at -0.0 and -inf.
        return np.power(np.ravel(a), np.ravel(b)).reshape(a.shape)
    return np.where((b < 0) & (np.abs(a) != 1), np.zeros_like(a), np.power(a, np.where(b < 0, b & 1, b)))


def _pow_base_gradient(g: Expr, a: Expr, b: Expr) -> Expr:
    return b.eq(0).where(0, g * b * a.zip("pow", b - 1))


def _pow_exponent_gradient(g: Expr, a: Expr, b: Expr, y: Expr) -> Expr:
    return g * (a.eq(0) & (b >= 0)).where(0, y * a.apply("log"))


def _over_squares(a: Expr, b: Expr) -> Expr:
    """Return `a / (a² + b²)`, or as in PyTorch 0 at the origin."""
    squares = a * a + b * b
    return a / squares.eq(0).where(math.inf, squares)


def _share(g: Expr, tie: Expr, lost: Expr) -> Expr:
    """Give the gradient of a maximum to the winner, and half to each side of a tie."""
    return lost.where(0, tie.where(g * 0.5, g))


def _cast(x: Array, *, dtype: DType) -> Any:
    """A float that an integer of 32 or 64 bits cannot hold becomes its lowest value; narrower ones then wrap."""
    if x.dtype.kind == "f" and dtype.numpy.kind in _INTEGER:
        wide = I64 if dtype is I64 else I32
        limit = 2.0 ** (8 * wide.itemsize - 1)
        x = np.where(np.abs(x) < limit, x, -limit).astype(wide.numpy)
    return x.astype(dtype.numpy)


def _cast_type(x: TensorType, *, dtype: DType) -> TensorType:
    require(isinstance(dtype, DType), "expected an element type")
    require(F32 in (x.dtype, dtype) or not (x.dtype.is_narrow or dtype.is_narrow), "a narrow float needs f32 here")
    return TensorType(dtype, x.shape)


def _bitcast_type(x: TensorType, *, dtype: DType) -> TensorType:
    require(isinstance(dtype, DType) and dtype.itemsize == x.dtype.itemsize, "expected an element type of equal size")
    require(not any(each is BOOL or each.is_narrow for each in (x.dtype, dtype)), "the element type is not supported")
    return TensorType(dtype, x.shape)


def _where_type(condition: TensorType, a: TensorType, b: TensorType) -> TensorType:
    require(a == b and condition == TensorType(BOOL, a.shape), "expected a mask and two operands of one type")
    return a


def _mix(key: Array, counter: Array) -> Any:
    bits = key.astype(np.uint64) + counter.astype(np.uint64) * np.uint64(MIX_STEP)
    for shift, multiplier in MIX_ROUNDS:
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(multiplier)
    return (bits ^ (bits >> np.uint64(MIX_LAST_SHIFT))).astype(np.int64)


def _mix_type(key: TensorType, counter: TensorType) -> TensorType:
    require(key == counter and key.dtype is I64, "expected two operands of one i64 type")
    return key


def _exponent(x: Array) -> Any:
    return np.where(np.isfinite(x), np.frexp(x)[1], 0).astype(np.int32)


def _power_type(exponent: TensorType) -> TensorType:
    require(exponent.dtype is I64, "expected i64 elements")
    return TensorType(F64, exponent.shape)


def _power_of_two(exponent: Array) -> Any:
    """The exponent is clamped to those of the normal float64 numbers."""
    return np.ldexp(1.0, exponent.clip(-1022, 1023).astype(np.int32))


def _additive_identity(dtype: DType) -> Scalar:
    # Adding +0.0 would turn -0.0 into +0.0.
    return -0.0 if dtype.is_floating_point else 0


RECORDS = (
    _op("neg", _NUMBER, np.negative, lambda g: -g, is_exact=True),
    _op("abs", _NUMBER, np.abs, lambda g, x: g * x.apply("sign"), is_exact=True),
    _op("sign", _NUMBER, _sign, _flat, cost=3),
    *map(_rounding, (np.floor, np.ceil, np.rint, np.trunc)),
    _op("sqrt", _FLOAT, np.sqrt, lambda g, y: g / (y * 2), cost=8),
    _op("exp", _FLOAT, np.exp, lambda g, y: g * y, cost=18),
    _op("expm1", _FLOAT, np.expm1, lambda g, y: g * (y + 1), cost=22),
    _op("log", _FLOAT, np.log, lambda g, x: g / x, cost=28),
    _op("log1p", _FLOAT, np.log1p, lambda g, x: g / (x + 1), cost=38),
    _op("tanh", _FLOAT, np.tanh, lambda g, y: g * (1 - y * y), cost=28),
    _op("erf", _FLOAT, erf, lambda g, x: g * ((-x * x).exp() * (2 / math.pi**0.5)), cost=18),
    _op("sin", _FLOAT, np.sin, lambda g, x: g * x.apply("cos"), cost=32),
    _op("cos", _FLOAT, np.cos, lambda g, x: g * -x.apply("sin"), cost=32),
    _op("not", _BITS, np.invert, arity=1),
    _op("add", _NUMBER, np.add, lambda g: g, lambda g: g, identity=_additive_identity),
    _op("sub", _NUMBER, np.subtract, lambda g: g, lambda g: -g, identity=lambda dtype: 0),
    _op("mul", _NUMBER, np.multiply, lambda g, b: g * b, lambda g, a: g * a, identity=lambda dtype: 1),
    _op("div", _NUMBER, _div, lambda g, b: g / b, lambda g, a, b: -g * (a / b / b), identity=lambda dtype: 1, cost=6),
    # The remainder takes the sign of the dividend. For integers it is 0 when the divisor is.
    _op("rem", _NUMBER, np.fmod, lambda g: g, lambda g, a, b: -g * (a / b).apply("trunc"), cost=200),
    _op("pow", _NUMBER, _pow, _pow_base_gradient, _pow_exponent_gradient, cost=400),
    _op(
        "atan2",
        _FLOAT,
        np.arctan2,
        lambda g, a, b: g * _over_squares(b, a),
        lambda g, a, b: -g * _over_squares(a, b),
        cost=300,
    ),
    # NaN wins, and of equal operands the first, which settles the sign of a zero.
    _op(
        "maximum",
        _ANY,
        lambda a, b: select((a >= b) | (a != a), a, b),
        lambda g, a, b: _share(g, a.eq(b), a < b),
        lambda g, a, b: _share(g, a.eq(b), b < a),
        cost=3,
        is_exact=True,
    ),
    _op(
        "minimum",
        _ANY,
        lambda a, b: select((a <= b) | (a != a), a, b),
        lambda g, a, b: _share(g, a.eq(b), b < a),
        lambda g, a, b: _share(g, a.eq(b), a < b),
        cost=3,
        is_exact=True,
    ),
    _op("and", _BITS, np.bitwise_and, arity=2),
    _op("or", _BITS, np.bitwise_or, arity=2),
    _op("xor", _BITS, np.bitwise_xor, arity=2),
    _op("eq", _ANY, np.equal, arity=2, result=BOOL),
    _op("lt", _ANY, np.less, arity=2, result=BOOL),
    _op("le", _ANY, np.less_equal, arity=2, result=BOOL),
    # As C's frexp: a mantissa lies from 0.5 up to 1. Zero, infinity and NaN are their own, with an exponent of 0.
    _op("mantissa", _FLOAT, lambda x: np.frexp(x)[0], arity=1, cost=8),
    _op("exponent", _FLOAT, _exponent, arity=1, result=I32, cost=8),
    Op("power_of_two", Kind.ELEMENTWISE, _power_type, _power_of_two, cost=4),
    # The random bits at position `counter` of the stream `key`.
    Op("mix", Kind.ELEMENTWISE, _mix_type, _mix, cost=24),
    Op(
        "cast",
        Kind.ELEMENTWISE,
        _cast_type,
        _cast,
        partials("x", lambda g, type: g.cast(type.dtype)),
        stores=True,
        only_moves=True,
    ),
    Op("bitcast", Kind.ELEMENTWISE, _bitcast_type, lambda x, *, dtype: x.view(dtype.numpy).copy()),
    Op(
        "where",
        Kind.ELEMENTWISE,
        _where_type,
        select,
        partials("mask a b", None, lambda g, mask: mask.where(g, 0), lambda g, mask: mask.where(0, g)),
        is_exact=True,
        only_moves=True,
    ),
)
