"""Ops of neural networks. They stay whole through backward, for stable gradients, and are then decomposed."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from gradkiln.ir.expr import Expr
from gradkiln.ir.op import VJP, Backward, Op, partials, require
from gradkiln.ir.ops.elementwise import erf, select
from gradkiln.ir.ops.reductions import along_axis, reduced_type, total
from gradkiln.ir.traits import Kind
from gradkiln.ir.types import I64, Array, TensorType

_E = TypeVar("_E", bound=Expr)


def _float_type(x: TensorType) -> TensorType:
    require(x.dtype.is_floating_point, "expected floating-point elements")
    return x


def pointwise_composite(
    name: str, evaluate: Callable[..., Any], rule: Callable[..., Expr], parts: Callable[..., Expr], **traits: Any
) -> Op:
    """Return a function of each float that has a VJP of its own, and is then decomposed into `parts`."""
    return Op(name, Kind.COMPOSITE, _float_type, evaluate, partials("x", rule), parts, **traits)


def _normal_cdf(x: Expr) -> Expr:
    return (x * math.sqrt(0.5)).apply("erf") * 0.5 + 0.5


def _gelu_gradient(g: Expr, x: Expr) -> Expr:
    return g * (_normal_cdf(x) + x * ((x * x * -0.5).exp() * (1 / math.sqrt(2 * math.pi))))


def _softmax_type(x: TensorType, *, axis: int) -> TensorType:
    return along_axis(_float_type(x), axis=axis)


def _shifted(x: Array, axis: int) -> Any:
    return x - x.max(axis, keepdims=True, initial=-np.inf)


def _softmax(x: Array, *, axis: int) -> Any:
    powers = np.exp(_shifted(x, axis))
    return powers / powers.sum(axis, np.float64, keepdims=True).astype(x.dtype)


def _log_softmax(x: Array, *, axis: int) -> Any:
    """The 1 of the largest term stays out of the sum, so that a result near 0 keeps its digits."""
    shifted = _shifted(x, axis)
    is_top = shifted == 0
    rest = (np.exp(shifted) - is_top).sum(axis, np.float64, keepdims=True) + (is_top.sum(axis, keepdims=True) - 1)
    return shifted - np.log1p(rest).astype(x.dtype)


def _softmax_parts(x: Expr, *, axis: int) -> Expr:
    powers = (x - x.reduce("max", [axis])).exp()
    return powers * (1 / powers.sum([axis]))


def _log_softmax_parts(x: Expr, *, axis: int) -> Expr:
    shifted = x - x.reduce("max", [axis])
    ones = shifted.eq(0).cast(x.dtype)
    return shifted - ((shifted.exp() - ones).sum([axis]) + (ones.sum([axis]) - 1)).apply("log1p")


def safe_softmax(x: _E, axis: int) -> _E:
    """Return the softmax, but zeros where all the scores along `axis` are minus infinity."""
    if x.shape[axis] == 0:
        return x.apply("softmax", axis=axis)
    blind = x.eq(-math.inf).reduce("min", [axis])
    return blind.where(0, blind.where(0, x).apply("softmax", axis=axis))


def softmax_gradient(g: Expr, y: Expr, axis: int) -> Expr:
    """Return the gradient of the operand of a softmax whose result is `y`."""
    return y * (g - (g * y).sum([axis]))


def _normalize_type(x: TensorType, *, axes: tuple[int, ...], eps: float) -> tuple[TensorType, TensorType]:
    return _float_type(x), reduced_type(x, axes)


def _normalize(x: Array, *, axes: tuple[int, ...], eps: float) -> tuple[Any, Any]:
    """Return `x` with mean 0 and variance 1 over `axes`, and the factor that scaled it."""
    count = math.prod(x.shape[axis] for axis in axes)
    centred = x - (x.sum(axes, np.float64, keepdims=True) / count).astype(x.dtype)
    scale = 1 / np.sqrt(total(np.square(centred), axes=axes) / count + eps)
    return centred * scale, scale


def _normalize_parts(x: Expr, *, axes: tuple[int, ...], eps: float) -> tuple[Expr, Expr]:
    centred = x - x.mean(axes)
    # The scale would magnify the rounding of the mean where a row is flat. This finds it in the pass for the variance.
    residue = centred.mean(axes)
    variance = ((centred * centred).mean(axes) - residue * residue).zip("maximum", 0)
    scale = 1 / (variance + eps).apply("sqrt")
    return (centred - residue) * scale, scale


def _normalize_gradient(step: Backward) -> list[Expr]:
    (y, scale), (g, g_scale), axes = step.results, step.grads, step.attrs["axes"]
    terms = []
    if g is not None:
        terms.append((g - g.mean(axes) - y * (g * y).mean(axes)) * scale)
    if g_scale is not None:
        terms.append(y * (-g_scale * scale * scale / math.prod(y.shape[axis] for axis in axes)))
    return [sum(terms[1:], terms[0])]


def _cross_entropy_type(logits: TensorType, target: TensorType) -> TensorType:
    rows, _ = _float_type(logits).shape
    require(target == TensorType(I64, (rows, 1)), "expected one i64 class for each row")
    return TensorType(logits.dtype, target.shape)


def _cross_entropy(logits: Array, target: Array) -> Any:
    """The loss of each row. A target that names no class costs nothing."""
    return np.where(np.arange(logits.shape[1]) == target, -_log_softmax(logits, axis=1), 0).sum(1, keepdims=True)


def _cross_entropy_parts(logits: Expr, target: Expr) -> Expr:
    return logits.indices(1).eq(target).where(-_log_softmax_parts(logits, axis=1), 0).sum([1])


def _cross_entropy_gradient(g: Expr, logits: Expr, target: Expr) -> Expr:
    g = ((target >= 0) & (target < logits.shape[1])).where(g, 0)
    return (logits.apply("softmax", axis=1) - logits.indices(1).eq(target).cast(g.dtype)) * g


RECORDS = (
    pointwise_composite(
        "relu",
        lambda x: select(x < 0, np.zeros((), x.dtype), x),
        lambda g, y: (y <= 0).where(0, g),
        lambda x: (x < 0).where(0, x),
        is_exact=True,
    ),
    pointwise_composite(
        "sigmoid",
        lambda x: 1 / (1 + np.exp(-x)),
        lambda g, y: g * (y * (1 - y)),
        lambda x: 1 / ((-x).exp() + 1),
    ),
    pointwise_composite(
        "gelu",
        lambda x: x * (erf(x * math.sqrt(0.5)) * 0.5 + 0.5),
        _gelu_gradient,
        lambda x: x * _normal_cdf(x),
    ),
    Op("softmax", Kind.COMPOSITE, _softmax_type, _softmax, partials("x", softmax_gradient), _softmax_parts),
    Op(
        "log_softmax",
        Kind.COMPOSITE,
        _softmax_type,
        _log_softmax,
        partials("x", lambda g, y, axis: g - y.exp() * g.sum([axis])),
        _log_softmax_parts,
    ),
    Op(
        "normalize",
        Kind.COMPOSITE,
        _normalize_type,
        _normalize,
        VJP(_normalize_gradient, lambda needed: (1, 2)),
        _normalize_parts,
    ),
    Op(
        "cross_entropy",
        Kind.COMPOSITE,
        _cross_entropy_type,
        _cross_entropy,
        partials("logits target", _cross_entropy_gradient, None),
        _cross_entropy_parts,
    ),
)
