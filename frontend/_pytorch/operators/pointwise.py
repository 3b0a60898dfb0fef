"""Elementwise arithmetic, comparisons and logic."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gradkiln._ops import derived, pointwise
from gradkiln._pytorch.operators.record import translates

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor

for _name in [
    "abs",
    "bitwise_not",
    "ceil",
    "cos",
    "erf",
    "exp",
    "expm1",
    "floor",
    "isfinite",
    "isinf",
    "isnan",
    "log",
    "log1p",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "maximum",
    "minimum",
    "neg",
    "reciprocal",
    "relu",
    "rsqrt",
    "sigmoid",
    "sign",
    "sin",
    "sqrt",
    "square",
    "tanh",
    "trunc",
    "addcdiv",
    "addcmul",
    "isclose",
]:
    translates(_name)(getattr(pointwise, _name))
for _name in ["acos", "asin", "atan", "atan2", "cosh", "exp2", "frac", "log10", "log2", "nan_to_num", "sinh", "tan"]:
    translates(_name)(getattr(derived, _name))
for _name in [
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "eq",
    "fmod",
    "ge",
    "gt",
    "le",
    "lerp",
    "lt",
    "masked_fill",
    "mul",
    "ne",
    "remainder",
]:
    translates(f"{_name}.Tensor {_name}.Scalar")(getattr(pointwise, _name))

translates("sgn")(pointwise.sign)
translates("round round.decimals")(pointwise.round)
translates("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode")(pointwise.div)
translates("floor_divide floor_divide.Scalar")(pointwise.floor_divide)
translates("remainder.Scalar_Tensor")(pointwise.remainder)
translates("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar")(pointwise.pow)
translates("clamp clamp.Tensor")(pointwise.clamp)
translates("clamp_min clamp_min.Tensor")(derived.clamp_min)
translates("clamp_max clamp_max.Tensor")(derived.clamp_max)
translates("where.self where.Scalar where.ScalarSelf where.ScalarOther")(pointwise.where)
translates("__and__.Tensor __and__.Scalar bitwise_and.Scalar_Tensor")(pointwise.bitwise_and)
translates("__or__.Tensor __or__.Scalar bitwise_or.Scalar_Tensor")(pointwise.bitwise_or)
translates("__xor__.Tensor __xor__.Scalar bitwise_xor.Scalar_Tensor")(pointwise.bitwise_xor)
translates("max.other")(pointwise.maximum)
translates("min.other")(pointwise.minimum)


@translates("add.Tensor add.Scalar")
def _add(x: Tensor, other: Any, alpha: Any) -> Tensor:
    return pointwise.add(x, other, alpha=alpha)


@translates("sub.Tensor sub.Scalar")
def _sub(x: Tensor, other: Any, alpha: Any) -> Tensor:
    return pointwise.sub(x, other, alpha=alpha)


@translates("rsub.Tensor rsub.Scalar")
def _rsub(x: Tensor, other: Any, alpha: Any) -> Tensor:
    return pointwise.sub(other, x, alpha=alpha)
