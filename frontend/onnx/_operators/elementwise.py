"""Operators that work element by element."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import read, wrap
from gradkiln._ops import pointwise
from gradkiln._ops.creation import ones, tensor
from gradkiln._ops.derived import acos, asin, atan, cosh, sinh, tan
from gradkiln._ops.pointwise import elementwise, where
from gradkiln._ops.shapes import broadcast_shapes
from gradkiln._tensor import Tensor
from gradkiln.ir.types import BOOL, F64, I64, DType
from gradkiln.nn import functional as F
from gradkiln.onnx._errors import UnsupportedError
from gradkiln.onnx._operators.record import Either, Known, Statistic, Stored, Translations, Typed

# From here on, the square of a number would swallow a 1 or overflow.
_HUGE = 1e9


def _formula(compute: Callable[[Operand], Operand]) -> Callable[[Tensor], Tensor]:
    return lambda x: elementwise(compute, x)


def _asinh(x: Operand) -> Operand:
    size = (x < 0).where(-x, x)
    is_huge = size > _HUGE
    small = is_huge.where(0, size)
    near = (small + small * small / ((small * small + 1).apply("sqrt") + 1)).apply("log1p")
    result = is_huge.where(is_huge.where(size, 1).apply("log") + math.log(2), near)
    return (x < 0).where(-result, result)


def _acosh(x: Operand) -> Operand:
    is_huge = x > _HUGE
    excess = is_huge.where(1, x - 1)
    near = (excess + excess.apply("sqrt") * (excess + 2).apply("sqrt")).apply("log1p")
    return is_huge.where(x.apply("log") + math.log(2), near)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return pointwise.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def _modulo(a: Tensor, b: Tensor, *, fmod: Literal[0, 1] = 0) -> Tensor:
    rest = pointwise.fmod(a, b) if fmod else pointwise.remainder(a, b)
    # Unlike PyTorch's, a zero takes the sign of the divisor too.
    return rest if fmod or not a.is_floating_point() else where(rest == 0, where(b < 0, -0.0, 0.0).to(a), rest)


def _power(x: Tensor, exponent: Either) -> Tensor:
    if isinstance(exponent, np.ndarray):
        number = exponent.item()
        if x.is_floating_point() or (isinstance(number, int) and number >= 0):
            return pointwise.pow(x, number).expand(broadcast_shapes(x.shape, exponent.shape))
        exponent = tensor(exponent)
    if x.dtype is exponent.dtype:
        wide = x.dtype
    else:
        wide = F64 if x.is_floating_point() or exponent.is_floating_point() else I64
    return pointwise.pow(x.to(wide), exponent.to(wide)).to(x.dtype)


def _shift(x: Tensor, count: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    bits = 8 * x.element_size()
    # A count that is out of range shifts every bit out.
    count = where((count < 0) | (count > bits), bits, count).long()
    # Each half of the count makes a factor that int64 can hold.
    first, second = 2 ** (count // 2), 2 ** (count - count // 2)
    return (x.long() * first * second if direction == "LEFT" else x.long() // first // second).to(x.dtype)


def _clip(x: Tensor, low: Statistic | None = None, high: Statistic | None = None) -> Tensor:
    return x if low is None and high is None else x.clamp(low, high)


def _cast(x: Tensor, *, to: DType, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """The options concern only types that gradkiln lacks."""
    return x.to(to)


def _cast_like(x: Tensor, like: Typed, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.to(like.dtype)


def _bit_cast(x: Stored, *, to: DType) -> Tensor:
    if x.dtype.is_narrow or to.is_narrow or to is BOOL:
        raise UnsupportedError(f"reading the bits of {x.dtype.name} as {to.name} is not supported")
    return wrap(read(x.byte() if x.dtype is BOOL else x).detached().apply("bitcast", dtype=to))


def _gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return F.gelu(x, approximate=approximate)


def _selu(x: Tensor, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> Tensor:
    return F.elu(x, alpha) * gamma


def _shrink(x: Tensor, *, bias: float = 0, lambd: float = 0.5) -> Tensor:
    """With a negative `lambd` both conditions can hold, and then the first decides."""
    real = x if x.is_floating_point() else x.double()
    shrunk = where(real < -lambd, real + bias, where(real > lambd, real - bias, 0))
    # Through int64, so that a result beyond a narrower type wraps.
    return shrunk if x.is_floating_point() else shrunk.long().to(x.dtype)


def _dropout(
    x: Tensor, ratio: Known | float | None = None, training_mode: Known | None = None, *, seed: int = 0, opset: int = 11
) -> tuple[Tensor, Tensor]:
    if training_mode is not None and training_mode.item() and (ratio is None or np.asarray(ratio).item()):
        raise UnsupportedError("Dropout in training mode is not supported; export the model for inference")
    return x, ones((), dtype=BOOL if opset >= 10 else x.dtype).expand(x.shape)


def _is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return x.isinf() & where(x < 0, bool(detect_negative), bool(detect_positive))


TRANSLATIONS: Translations = {
    "Abs": pointwise.abs,
    "Acos": acos,
    "Acosh": _formula(_acosh),
    "Add": pointwise.add,
    "And": pointwise.logical_and,
    "Asin": asin,
    "Asinh": _formula(_asinh),
    "Atan": atan,
    "Atanh": _formula(lambda x: (x.apply("log1p") - (-x).apply("log1p")) * 0.5),
    "BitCast": _bit_cast,
    "BitShift": _shift,
    "BitwiseAnd": pointwise.bitwise_and,
    "BitwiseNot": pointwise.bitwise_not,
    "BitwiseOr": pointwise.bitwise_or,
    "BitwiseXor": pointwise.bitwise_xor,
    "Cast": _cast,
    "CastLike": _cast_like,
    "Ceil": pointwise.ceil,
    "Celu": lambda x, *, alpha=1.0: F.celu(x, alpha),
    "Clip": _clip,
    "Cos": pointwise.cos,
    "Cosh": cosh,
    "Div": _divide,
    "Dropout": _dropout,
    "Elu": lambda x, *, alpha=1.0: F.elu(x, alpha),
    "Equal": pointwise.eq,
    "Erf": lambda x: pointwise.erf(x).to(x.dtype),
    "Exp": pointwise.exp,
    "Expm1": pointwise.expm1,
    "Floor": pointwise.floor,
    "Gelu": _gelu,
    "Greater": pointwise.gt,
    "GreaterOrEqual": pointwise.ge,
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: F.hardtanh(x * alpha + beta, 0, 1),
    "HardSwish": F.hardswish,
    "IsInf": _is_infinite,
    "IsNaN": pointwise.isnan,
    "LeakyRelu": lambda x, *, alpha=0.01: F.leaky_relu(x, alpha),
    "Less": pointwise.lt,
    "LessOrEqual": pointwise.le,
    "Log": pointwise.log,
    "Log1p": pointwise.log1p,
    "Max": lambda *xs: functools.reduce(pointwise.maximum, xs),
    "Mean": lambda *xs: functools.reduce(pointwise.add, xs) / len(xs),
    "Min": lambda *xs: functools.reduce(pointwise.minimum, xs),
    "Mish": F.mish,
    "Mod": _modulo,
    "Mul": pointwise.mul,
    "Neg": pointwise.neg,
    "Not": pointwise.logical_not,
    "Or": pointwise.logical_or,
    "PRelu": lambda x, slope: where(x > 0, x, x * slope),
    "Pow": _power,
    "Reciprocal": pointwise.reciprocal,
    "Relu": pointwise.relu,
    "Round": pointwise.round,
    "Selu": _selu,
    "Shrink": _shrink,
    "Sigmoid": pointwise.sigmoid,
    "Sign": lambda x: where(x.isnan(), x, x.sign()),
    "Sin": pointwise.sin,
    "Sinh": sinh,
    "Softplus": F.softplus,
    "Softsign": F.softsign,
    "Sqrt": pointwise.sqrt,
    "Sub": pointwise.sub,
    "Sum": lambda *xs: functools.reduce(pointwise.add, xs),
    "Swish": lambda x, *, alpha=1.0: x * pointwise.sigmoid(x * alpha),
    "Tan": tan,
    "Tanh": pointwise.tanh,
    "ThresholdedRelu": lambda x, *, alpha=1.0: where(x > alpha, x, 0),
    "Where": where,
    "Xor": pointwise.logical_xor,
}
