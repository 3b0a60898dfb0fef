"""Elementwise functions, with broadcasting and type promotion."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, overload

from gradkiln._core.data_sizes import common_shape, stretched
from gradkiln._core.modes import modes
from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import TensorBase, element_type, impl_of, read, wrap
from gradkiln._ops.arguments import as_number, check_fits, check_no_wrap, common_dtype, operand_as
from gradkiln._ops.selections import nonzero
from gradkiln.ir.layout import Layout, may_repeat
from gradkiln.ir.sizes import is_from_data
from gradkiln.ir.types import BOOL, F32, F64, I64, DType, Scalar, Shape, TensorType

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor

__all__ = [
    "abs", "add", "addcdiv", "addcmul", "bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor", "ceil", "clamp",
    "cos", "div", "eq", "erf", "exp", "expm1", "floor", "floor_divide", "fmod", "ge", "gt", "isclose", "isfinite",
    "isinf", "isnan", "le", "lerp", "log", "log1p", "logical_and", "logical_not", "logical_or", "logical_xor", "lt",
    "masked_fill", "maximum", "minimum", "mul", "ne", "neg", "pow", "reciprocal", "relu", "remainder", "round", "rsqrt",
    "sigmoid", "sign", "sin", "sqrt", "square", "sub", "tanh", "trunc", "where",
]  # fmt: skip


def _layouts(values: tuple[Any, ...]) -> list[Layout]:
    return [impl_of(value).layout for value in values if isinstance(value, TensorBase)]


def _result_layout(*layouts: Layout) -> tuple[Shape, Layout | None]:
    # Sizes from data may need a check in the graph.
    return (_common_layout.__wrapped__ if modes.trace and is_from_data(layouts) else _common_layout)(*layouts)


@functools.lru_cache(4096)
def _common_layout(*layouts: Layout) -> tuple[Shape, Layout | None]:
    """Return the broadcast shape, and the first operand that has it, whose order of axes the result keeps."""
    shape = common_shape([layout.shape for layout in layouts])
    whole = [layout for layout in layouts if layout.shape == shape]
    return shape, next((layout for layout in whole if not may_repeat(layout)), whole[0] if whole else None)


def elementwise(
    function: Callable[..., Operand], *values: Any, dtype: DType | None = None, floating: bool = False
) -> Tensor:
    """Apply `function` to tensors and numbers of one shape and element type, which is a float if `floating`."""
    dtype = dtype or common_dtype(values)
    shape, like = _result_layout(*_layouts(values))
    type = TensorType(F32 if floating and not dtype.is_floating_point else dtype, shape)
    return wrap(function(*[operand_as(value, type) for value in values]), like)


def _numeric(name: str, x: Operand) -> Operand:
    if x.dtype is BOOL:
        raise NotImplementedError(f"{name} is not supported for bool tensors; use ~, ^ or a cast")
    return x


def _integral(name: str, x: Operand) -> Operand:
    if x.dtype.is_floating_point:
        raise NotImplementedError(f"{name} is not implemented for {x.dtype.name}")
    return x


def _named(function: Any, name: str, doc: str) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


def unary(
    name: str, doc: str, compute: Callable[[Operand], Operand], floating: bool = False
) -> Callable[[Tensor], Tensor]:
    """Return a public function of one tensor."""

    def function(input: Tensor) -> Tensor:
        impl_of(input)
        return elementwise(compute, input, floating=floating)

    return _named(function, name, f"Return {doc} of each element.")  # type: ignore[no-any-return]


def maths(name: str, doc: str) -> Callable[[Tensor], Tensor]:
    """Return the public function for an op of one float."""
    return unary(name, doc, lambda x: x.apply(name), floating=True)


def _rounding(name: str, op: str, doc: str) -> Callable[[Tensor], Tensor]:
    return unary(name, doc, lambda x: x.apply(op) if _numeric(name, x).dtype.is_floating_point else x)


def binary(
    name: str, doc: str, compute: Callable[[Operand, Operand], Operand], dtype: DType | None = None
) -> Callable[[Any, Any], Tensor]:
    """Return a public function of two tensors or numbers."""

    def function(input: Tensor, other: Tensor | Scalar) -> Tensor:
        return elementwise(compute, input, other, dtype=dtype)

    return _named(function, name, f"Return {doc}, element by element.")  # type: ignore[no-any-return]


def _comparison(name: str, symbol: str, compute: Callable[[Operand, Operand], Operand]) -> Callable[[Any, Any], Tensor]:
    def rounded(x: Operand) -> Operand:
        # A number is compared as the tensor would hold it.
        return x.apply("cast", dtype=x.dtype) if x.dtype.is_narrow else x

    return binary(name, f"input {symbol} other", lambda a, b: compute(rounded(a), rounded(b)))


def _rsqrt(x: Operand) -> Operand:
    return 1 / x.apply("sqrt")


def _is_infinite(x: Operand) -> Operand:
    return x.apply("abs").eq(math.inf) if x.dtype.is_floating_point else x.is_nan()


neg = unary("neg", "the negative", lambda x: -_numeric("neg", x))
abs = unary("abs", "the absolute value", lambda x: _numeric("abs", x).apply("abs"))
sign = unary("sign", "the sign (0 for NaN)", lambda x: x if x.dtype is BOOL else x.apply("sign"))
floor = _rounding("floor", "floor", "the floor")
ceil = _rounding("ceil", "ceil", "the ceiling")
_nearest = _rounding("round", "rint", "the nearest integer")
trunc = _rounding("trunc", "trunc", "the integer part")
sqrt = maths("sqrt", "the square root")
exp = maths("exp", "the exponential")
expm1 = maths("expm1", "the exponential less 1")
log = maths("log", "the natural logarithm")
log1p = maths("log1p", "the natural logarithm of 1 plus the value")
tanh = maths("tanh", "the hyperbolic tangent")
erf = maths("erf", "the error function")
sin = maths("sin", "the sine")
cos = maths("cos", "the cosine")
sigmoid = maths("sigmoid", "the logistic function")
rsqrt = unary("rsqrt", "the reciprocal square root", _rsqrt, floating=True)
reciprocal = unary("reciprocal", "the reciprocal", lambda x: 1 / x, floating=True)
relu = unary(
    "relu",
    "the positive part",
    lambda x: x.apply("relu") if x.dtype.is_floating_point else _numeric("relu", x).zip("maximum", 0),
)
isnan = unary("isnan", "the test for NaN", Operand.is_nan)
isinf = unary("isinf", "the test for infinity", _is_infinite)
isfinite = unary("isfinite", "the test for a finite value", lambda x: ~(x.is_nan() | _is_infinite(x)))
logical_not = unary("logical_not", "the logical negation", lambda x: ~x.cast(BOOL))
bitwise_not = unary("bitwise_not", "the inverted bits", lambda x: ~_integral("bitwise_not", x))


def _product(a: Operand, b: Operand) -> Operand:
    return a & b if a.dtype is BOOL else a * b


def _divisor(b: Operand) -> Operand:
    """Raise, as PyTorch does, where an integer divisor is zero."""
    if not _numeric("division", b).dtype.is_floating_point:
        b.emit("check", (~b.eq(0), b.cast(I64)), {"error": "RuntimeError", "message": "ZeroDivisionError"})
    return b


def _floor_corrections(a: Operand, b: Operand) -> tuple[Operand, Operand]:
    """Return the remainder of division toward zero, and where division toward minus infinity differs from that."""
    rest = a.zip("rem", _divisor(b))
    return rest, ~rest.eq(0) & (rest < 0).zip("xor", b < 0)


def _remainder(a: Operand, b: Operand) -> Operand:
    rest, differs = _floor_corrections(a, b)
    return differs.where(rest + b, rest)


def _floor_divide(a: Operand, b: Operand) -> Operand:
    rest, differs = _floor_corrections(a, b)
    if not a.dtype.is_floating_point:
        return a / b - differs.cast(a.dtype)
    # The floor of the rounded quotient can be off by one, so divide what is left after the exact remainder.
    near = (a - rest) / b - differs.cast(a.dtype)
    whole = near.apply("floor")
    whole = (near - whole > 0.5).where(whole + 1, whole)
    plain = (a / b).apply("trunc")
    return b.eq(0).where(plain, near.eq(0).where(plain * 0, whole))


def _trunc_divide(a: Operand, b: Operand) -> Operand:
    quotient = a / _divisor(b)
    return quotient.apply("trunc") if a.dtype.is_floating_point else quotient


mul = binary("mul", "the product", _product)
floor_divide = binary("floor_divide", "the quotient rounded down", _floor_divide)
remainder = binary("remainder", "the remainder with the sign of the divisor", _remainder)
fmod = binary("fmod", "the remainder with the sign of the dividend", lambda a, b: a.zip("rem", _divisor(b)))
maximum = binary("maximum", "the larger value, or NaN", lambda a, b: a.zip("maximum", b))
minimum = binary("minimum", "the smaller value, or NaN", lambda a, b: a.zip("minimum", b))
eq = _comparison("eq", "==", Operand.eq)
ne = _comparison("ne", "!=", lambda a, b: ~a.eq(b))
lt = _comparison("lt", "<", Operand.__lt__)
le = _comparison("le", "<=", Operand.__le__)
gt = _comparison("gt", ">", Operand.__gt__)
ge = _comparison("ge", ">=", Operand.__ge__)
logical_and = binary("logical_and", "whether both are nonzero", Operand.__and__, BOOL)
logical_or = binary("logical_or", "whether either is nonzero", Operand.__or__, BOOL)
logical_xor = binary("logical_xor", "whether exactly one is nonzero", lambda a, b: a.zip("xor", b), BOOL)
bitwise_and = binary("bitwise_and", "input & other", lambda a, b: _integral("bitwise_and", a) & b)
bitwise_or = binary("bitwise_or", "input | other", lambda a, b: _integral("bitwise_or", a) | b)
bitwise_xor = binary("bitwise_xor", "input ^ other", lambda a, b: _integral("bitwise_xor", a).zip("xor", b))


def _scaled(x: Operand, alpha: Tensor | Scalar, *, subtracted: bool = False) -> Operand:
    if isinstance(alpha, TensorBase):
        return _product(x, operand_as(alpha, x.type))
    if isinstance(as_number(alpha), float) and not x.dtype.is_floating_point:
        raise RuntimeError(f"for {x.dtype.name} tensors, the factor {alpha} must not be a floating-point number")
    if not x.dtype.is_floating_point:
        check_fits(-as_number(alpha) if subtracted else alpha, x.dtype)
    return x if type(alpha) in (int, float) and alpha == 1 else _product(x, x.full(alpha))


def add(input: Tensor, other: Tensor | Scalar, *, alpha: Tensor | Scalar = 1) -> Tensor:
    """Return `input + alpha * other`."""
    return elementwise(lambda a, b: a.zip("or" if a.dtype is BOOL else "add", _scaled(b, alpha)), input, other)


def sub(input: Tensor, other: Tensor | Scalar, *, alpha: Tensor | Scalar = 1) -> Tensor:
    """Return `input - alpha * other`."""
    if any(common_dtype([value]) is BOOL for value in (input, other)):
        raise RuntimeError("subtraction is not supported for bool tensors; use ~, ^ or a cast")
    return elementwise(lambda a, b: a - _scaled(b, alpha, subtracted=True), input, other)


def div(input: Tensor, other: Tensor | Scalar, *, rounding_mode: str | None = None) -> Tensor:
    """Return the true quotient, or with `rounding_mode` "floor" or "trunc" the rounded one."""
    if rounding_mode not in (None, "floor", "trunc"):
        raise RuntimeError(f"div expected rounding_mode to be None, 'trunc' or 'floor', but got {rounding_mode!r}")
    if rounding_mode is None:
        return elementwise(Operand.__truediv__, input, other, floating=True)
    return elementwise(_floor_divide if rounding_mode == "floor" else _trunc_divide, input, other)


def _square(x: Operand) -> Operand:
    return x * x


_SIMPLE_POWERS: dict[Scalar, Callable[[Operand], Operand]] = {
    1: lambda x: x,
    2: _square,
    3: lambda x: x * x * x,
    0.5: lambda x: x.apply("sqrt"),
    -0.5: _rsqrt,
    -1: lambda x: 1 / x,
    # The gradient of `1 / (x * x)` would go through a fourth power, which overflows.
    -2: lambda x: _square(1 / x),
}


def pow(input: Tensor | Scalar, exponent: Tensor | Scalar) -> Tensor:
    """Return `input` to the power of `exponent`."""
    dtype = common_dtype((input, exponent))
    if dtype is BOOL:
        return elementwise(lambda a, b: a | ~b, input, exponent)
    if not isinstance(exponent, TensorBase):
        if not dtype.is_floating_point and exponent < 0:
            raise RuntimeError("integers to negative integer powers are not allowed")
        check_no_wrap(exponent, dtype)
        is_known = not (modes.trace and is_from_data(modes.trace.root.scalars.size_of(exponent)))
        # Hashing would fix a symbolic scalar, and comparing does not.
        if is_known and exponent in tuple(_SIMPLE_POWERS):
            return elementwise(_SIMPLE_POWERS[exponent], input, dtype=dtype)
    return elementwise(lambda a, b: a.zip("pow", b), input, exponent)


def square(input: Tensor) -> Tensor:
    """Return the square of each element."""
    return pow(input, 2)


def clamp(input: Tensor, min: Tensor | Scalar | None = None, max: Tensor | Scalar | None = None) -> Tensor:
    """Limit each element to the range from `min` to `max`. NaN in any of the three gives NaN."""
    if min is None and max is None:
        raise RuntimeError("clamp: at least one of 'min' or 'max' must not be None")

    def compute(x: Operand, *bounds: Operand) -> Operand:
        if min is not None:
            x = ((x < bounds[0]) | bounds[0].is_nan()).where(bounds[0], x)
        if max is not None:
            x = ((x > bounds[-1]) | bounds[-1].is_nan()).where(bounds[-1], x)
        return x

    bounds = [bound for bound in (min, max) if bound is not None]
    for bound in bounds:
        check_fits(bound, common_dtype([input, *bounds]))
    return elementwise(compute, input, *bounds)


def lerp(input: Tensor, end: Tensor, weight: Tensor | Scalar) -> Tensor:
    """Return `input + weight * (end - input)`, computed from the nearer end."""

    def compute(a: Operand, b: Operand, w: Operand) -> Operand:
        if not a.dtype.is_floating_point:
            raise NotImplementedError(f"lerp is not implemented for {a.dtype.name}")
        if not isinstance(weight, TensorBase):
            return a + w * (b - a) if -0.5 < weight < 0.5 else b + (w - 1) * (b - a)
        near = w.apply("abs") < 0.5
        return near.where(a, b) + near.where(w, w - 1) * (b - a)

    if element_type(end) is not element_type(input):
        raise RuntimeError(f"lerp: expected an end of dtype {input.dtype.name}, but got {end.dtype.name}")
    return elementwise(compute, input, end, weight, dtype=input.dtype)


def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Tensor | Scalar = 1) -> Tensor:
    """Return `input + value * tensor1 * tensor2`."""
    return elementwise(lambda x, a, b: x + _scaled(a, value) * b, input, tensor1, tensor2)


def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Tensor | Scalar = 1) -> Tensor:
    """Return `input + value * tensor1 / tensor2`."""
    if not common_dtype((tensor1, tensor2)).is_floating_point:
        raise RuntimeError("addcdiv does not divide integers")
    return elementwise(lambda x, a, b: x + _scaled(a, value) / b, input, tensor1, tensor2)


def _choose(condition: Tensor, a: Any, b: Any, dtype: DType, ordered: tuple[Any, ...]) -> Tensor:
    mask = read(condition)
    if mask.dtype is not BOOL:
        raise RuntimeError(f"expected a bool mask, but got {mask.dtype.name}")
    shape, like = _result_layout(*_layouts(ordered))
    type = TensorType(dtype, shape)
    return wrap(stretched(mask, shape).where(operand_as(a, type), operand_as(b, type)), like)


def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """Round each element to so many decimal places, and a tie to the even neighbour."""
    if not decimals:
        return _nearest(input)
    if not input.dtype.is_floating_point:
        raise NotImplementedError(f"round with decimals is not implemented for {input.dtype.name}")
    unit = 10.0 ** max(decimals, -decimals)
    if decimals > 0:
        return elementwise(lambda x: (x * unit).apply("rint") / unit, input)
    return elementwise(lambda x: (x / unit).apply("rint") * unit, input)


@overload
def where(condition: Tensor) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Tensor, input: Tensor | Scalar, other: Tensor | Scalar) -> Tensor: ...
def where(condition: Tensor, input: Any = None, other: Any = None) -> Any:
    """Return `input` where `condition` is true, and `other` elsewhere. Without those, return where it is true."""
    if input is None and other is None:
        return nonzero(condition, as_tuple=True)
    dtype = common_dtype((input, other))
    for value in (input, other):
        check_no_wrap(value, dtype)
    return _choose(condition, input, other, dtype, (condition, input, other))


def masked_fill(input: Tensor, mask: Tensor, value: Tensor | Scalar) -> Tensor:
    """Return `input` with `value` where `mask` is true."""
    if isinstance(value, TensorBase) and value.ndim:
        raise RuntimeError(f"masked_fill takes a number or a 0-d tensor, but got shape {list(value.shape)}")
    check_fits(value, input.dtype)
    return _choose(mask, value, input, input.dtype, (input, mask)).contiguous()


def isclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """Tell where `|input - other| <= atol + rtol * |other|`."""

    def compute(a: Operand, b: Operand) -> Operand:
        error = (a - b).apply("abs")
        close = a.eq(b) | ((error <= b.apply("abs") * rtol + atol) & (error < math.inf))
        return close | (a.is_nan() & b.is_nan()) if equal_nan else close

    if element_type(input) is not element_type(other):
        raise RuntimeError(f"{input.dtype.name} did not match {other.dtype.name}")
    if input.dtype.is_floating_point:
        return elementwise(compute, input, other)
    return elementwise(compute, input, other, dtype=F64) if rtol or atol else eq(input, other)
