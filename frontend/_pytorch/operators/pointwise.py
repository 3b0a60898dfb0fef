"""Elementwise arithmetic, comparisons and logic."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gradkiln._ops import derived, pointwise
from gradkiln._pytorch.operators.record import translates

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor


def _by_name(module: Any, overloads: str, names: str) -> None:
    """Enter functions that have ATen's names and arguments. `{0}` in the overloads stands for each name."""
    for name in names.split():
        translates(overloads.format(name))(getattr(module, name))


_by_name(pointwise, "{0}", "abs addcdiv addcmul ceil floor maximum minimum neg reciprocal round sign square trunc")
_by_name(pointwise, "{0}", "cos erf exp expm1 log log1p relu rsqrt sigmoid sin sqrt tanh")
_by_name(pointwise, "{0}", "bitwise_not isclose isfinite isinf isnan logical_and logical_not logical_or logical_xor")
_by_name(pointwise, "{0}.Tensor {0}.Scalar", "eq fmod ge gt le lerp lt masked_fill mul ne remainder")
_by_name(pointwise, "{0}.Tensor {0}.Scalar {0}.Scalar_Tensor", "bitwise_and bitwise_or bitwise_xor")
_by_name(derived, "{0}", "acos asin atan atan2 cosh exp2 frac log10 log2 nan_to_num sinh tan")
_by_name(derived, "{0} {0}.Tensor", "clamp_max clamp_min")

translates("_neg_view")(pointwise.neg)
translates("sgn")(pointwise.sign)
translates("round.decimals")(pointwise.round)
translates("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode")(pointwise.div)
translates("floor_divide floor_divide.Scalar")(pointwise.floor_divide)
translates("remainder.Scalar_Tensor")(pointwise.remainder)
translates("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar")(pointwise.pow)
translates("clamp clamp.Tensor")(pointwise.clamp)
translates("where.self where.Scalar where.ScalarSelf where.ScalarOther")(pointwise.where)
translates("__and__.Tensor __and__.Scalar")(pointwise.bitwise_and)
translates("__or__.Tensor __or__.Scalar")(pointwise.bitwise_or)
translates("__xor__.Tensor __xor__.Scalar")(pointwise.bitwise_xor)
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
