"""The `_foreach` ops, with which optimizers and the clipping of gradients apply one op to each tensor of a list."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gradkiln._ops import derived, pointwise, reductions
from gradkiln._pytorch.operators import copies
from gradkiln._pytorch.operators.record import translates

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor


def _for_each(function: Callable[..., Tensor], *arguments: Any, **options: Any) -> list[Tensor]:
    count = len(next(argument for argument in arguments if isinstance(argument, list)))
    columns = [argument if isinstance(argument, list) else [argument] * count for argument in arguments]
    return [function(*row, **options) for row in zip(*columns, strict=True)]


def _enter(name: str, overloads: str, function: Callable[..., Tensor]) -> None:
    names = [f"_foreach_{name}.{overload}" for overload in overloads.split()] or [f"_foreach_{name}"]
    translates(" ".join(names))(functools.partial(_for_each, function))


for _name in ("abs", "exp", "log", "neg", "reciprocal", "rsqrt", "sigmoid", "sign", "sqrt", "tanh"):
    _enter(_name, "", getattr(pointwise, _name))
for _name in ("add", "mul", "div"):
    _enter(_name, "Scalar List ScalarList Tensor", getattr(pointwise, _name))
for _name in ("sub", "maximum", "minimum", "lerp"):
    _enter(_name, "Scalar List ScalarList", getattr(pointwise, _name))
for _name in ("clamp_min", "clamp_max"):
    _enter(_name, "Scalar List ScalarList", getattr(derived, _name))
_enter("pow", "Scalar List ScalarList ScalarAndTensor", pointwise.pow)
_enter("addcmul", "Scalar ScalarList", lambda x, a, b, value: pointwise.addcmul(x, a, b, value=value))
_enter("addcdiv", "Scalar ScalarList", lambda x, a, b, value: pointwise.addcdiv(x, a, b, value=value))
_enter("norm", "Scalar", lambda x, order, dtype: reductions.norm(x, order, dtype=dtype))
_enter("max", "", reductions.amax)
_enter("copy", "", copies.copy)
_enter("zero", "", copies.fill)
