"""Resizing. Along each axis, an output is the nearest input or a weighted sum of a few taps."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import as_dim, read, wrap
from gradkiln._ops.dtypes import iinfo
from gradkiln._ops.indexing import along
from gradkiln._tensor import Tensor
from gradkiln.ir.expr import Expr
from gradkiln.ir.sizes import Dim, holds, is_symbolic, possible, provable
from gradkiln.ir.types import F32, F64, I8, I64, U8, Array, TensorType
from gradkiln.nn.functional._grids import cubic
from gradkiln.nn.functional._tables import tables
from gradkiln.onnx._errors import UnsupportedError
from gradkiln.onnx._operators.record import Ints, Known, Translations, axes_of
from gradkiln.onnx._quotients import floor, quotient

_Coordinates = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize",
    "tf_half_pixel_for_nn",
]  # fmt: skip
_TIE = 2.0**-23
# An op, and what is added before it.
_ROUNDINGS = {
    "round_prefer_floor": ("ceil", -0.5),
    "round_prefer_ceil": ("floor", 0.5),
    "floor": ("floor", 0.0),
    "ceil": ("ceil", 0.0),
}


class _Resizing(NamedTuple):
    """What happens to one axis. With no `scale`, that is the ratio of the sizes. `start` and `end` are the region's."""

    old: Dim
    new: Dim
    scale: float | None
    start: float
    end: float
    coordinates: str

    @property
    def may_be_copy(self) -> bool:
        """Whether the axis is left as it is if its size is."""
        return self.scale in (None, 1) and (self.start, self.end) == (0, 1)

    def shrinkage(self) -> float:
        """Return by what factor the axis shrinks, or else 1. That sets the number of taps, and fixes the sizes."""
        if self.scale is None:
            return 1 if self.new >= self.old else 1 / (operator.index(self.new) / operator.index(self.old))
        return max(1 / self.scale, 1)

    def sources(self, index: Expr) -> Expr:
        """Return the position in the input of each element of the output."""
        index = index.cast(F64)
        old, new, last = index.full(self.old), index.full(self.new), index.full(self.old - 1)
        scale = new / old if self.scale is None else index.full(self.scale)
        gaps = (new - 1).zip("maximum", 1)
        match self.coordinates:
            case "half_pixel_symmetric":
                return old / 2 * (1 - new / (scale * old)) + (index + 0.5) / scale - 0.5
            case "pytorch_half_pixel":
                return (new > 1).where((index + 0.5) / scale - 0.5, index)
            case "align_corners":
                return index * last / gaps
            case "asymmetric":
                return index / scale
            case "tf_half_pixel_for_nn":
                return (index + 0.5) / scale
            case "tf_crop_and_resize":
                spread = last * self.start + index * (self.end - self.start) * last / gaps
                return (new > 1).where(spread, last * (self.start + self.end) / 2)
        return (index + 0.5) / scale - 0.5

    def clipped(self, position: Expr) -> Expr:
        """Return the index in the input that is nearest to a whole position."""
        return position.cast(I64).zip("maximum", 0).zip("minimum", self.old - 1)


def _magnitude(x: Expr) -> Expr:
    return x.zip("maximum", -x)


def _nearest(index: Expr, resizing: _Resizing, rounding: str) -> tuple[Expr]:
    sources = resizing.sources(index)
    # A scale is only a float32, so a position this near to a turning point is meant to be on it.
    halves = (sources * 2).apply("rint") / 2
    sources = (_magnitude(sources - halves) <= _magnitude(halves) * _TIE + _TIE).where(halves, sources)
    op, shift = _ROUNDINGS[rounding]
    return (resizing.clipped((sources + shift).apply(op)),)


def _filter(index: Expr, resizing: _Resizing, a: float | None, stretch: float, exclude_outside: int) -> list[Expr]:
    """Return each tap's indices and then its weights, for a filter that is `stretch` times as wide as usual.

    It is linear, or with the coefficient `a` cubic.
    """
    sources, reach = resizing.sources(index), math.ceil((1 if a is None else 2) * stretch)
    taps, weights = [sources.apply("floor") + offset for offset in range(1 - reach, reach + 1)], []
    for tap in taps:
        distance = _magnitude(tap - sources) / stretch
        weight = (1 - distance).zip("maximum", 0) if a is None else (distance < 2).where(cubic(distance, a), 0)
        weights.append(((tap >= 0) & (tap < resizing.old)).where(weight, 0) if exclude_outside else weight)
    total = sum(weights[1:], weights[0])
    total = total.eq(0).where(1, total)
    return [table for tap, w in zip(taps, weights, strict=True) for table in (resizing.clipped(tap), w / total)]


def _outside(index: Expr, resizing: _Resizing) -> tuple[Expr]:
    sources = resizing.sources(index)
    return ((sources < 0) | (sources > resizing.old - 1),)


def _taken(x: Operand, axis: int, indices: Operand) -> Operand:
    return x.apply("gather", along(indices, x.shape, axis), axis=axis)


def _filtered(x: Operand, axis: int, found: Sequence[Operand]) -> Operand:
    first, *rest = (
        _taken(x, axis, indices) * along(weights.unrounded(x.dtype), x.shape, axis)
        for indices, weights in zip(found[::2], found[1::2], strict=True)
    )
    return sum(rest, first)


def _scaled(size: Dim, scale: float) -> Dim:
    """Multiply in float32, as the scales are: 0.7 of 10 is 7."""
    numerator, denominator = scale.as_integer_ratio()
    if is_symbolic(size) and (found := floor(quotient(size * numerator, denominator), F32, holds)) is not None:
        return found
    return math.floor(np.float32(operator.index(size)) * np.float32(scale))


def _new_sizes(old: list[Dim], scales: Array | None, sizes: Ints | None, policy: str) -> tuple[list[Dim], list[Any]]:
    """Return the size of each axis in the result, and its scale if that is not just the ratio of the two sizes."""
    if sizes and policy == "stretch":
        new = list(map(as_dim, sizes))
        if not all(provable(a == b) or (a > 0 and b > 0) for a, b in zip(old, new, strict=True)):
            raise RuntimeError(f"cannot resize {old} to {sizes}")
        return new, [None] * len(old)
    if sizes:
        old = list(map(operator.index, old))
        ratios = [operator.index(new) / size if size else 1 for new, size in zip(sizes, old, strict=True)]
        factors = [(min if policy == "not_larger" else max)(ratios)] * len(old)
        new = [math.floor(size * factors[0] + 0.5) for size in old]
    elif scales is not None and scales.size:
        factors = scales.tolist()
        new = [size if scale == 1 else _scaled(size, scale) for size, scale in zip(old, factors, strict=True)]
    else:
        raise RuntimeError("expected scales or sizes")
    if min(factors) <= 0:
        raise RuntimeError(f"cannot resize {old} to {new}")
    return new, factors


def _resize(
    x: Tensor,
    roi: Known | None = None,
    scales: Known | None = None,
    sizes: Ints | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: _Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "round_prefer_floor",
    opset: int = 11,
) -> Tensor:
    if mode != "nearest" and not x.is_floating_point() and x.dtype not in (I8, U8):
        raise UnsupportedError(f"{mode} resizing of {x.dtype.name} is not supported")
    chosen = axes_of(axes, x.ndim)
    result, coordinates = read(x), coordinate_transformation_mode if opset >= 11 else "asymmetric"
    crops = coordinates == "tf_crop_and_resize"
    old, count = [result.shape[axis] for axis in chosen], len(chosen)
    new, factors = _new_sizes(old, scales, sizes, keep_aspect_ratio_policy)
    region = roi.tolist() if crops and roi is not None else [0.0] * count + [1.0] * count
    resizings = [
        _Resizing(*each, coordinates) for each in zip(old, new, factors, region[:count], region[count:], strict=True)
    ]
    # The same shape is a copy whatever the scales are, as in ONNX Runtime and PyTorch.
    if not crops and old == new:
        return x
    may_stay = not crops and all(factor is not None and 1 <= factor < 2 for factor in factors)
    growth = sum(new) - sum(old) if may_stay else 1
    rounds = mode != "nearest" and not x.is_floating_point()
    result = result.cast(F32) if rounds else result
    outside: list[tuple[int, Operand]] = []
    for axis, resizing in zip(chosen, resizings, strict=True):
        if resizing.may_be_copy and provable(resizing.old == resizing.new):
            continue
        before = result
        if mode == "nearest":
            rounding = nearest_mode if opset >= 11 else "ceil" if resizing.shrinkage() > 1 else "floor"
            result = _taken(before, axis, *tables(_nearest, resizing.new, resizing, rounding))
        else:
            a = cubic_coeff_a if mode == "cubic" else None
            stretch = resizing.shrinkage() if antialias else 1
            result = _filtered(before, axis, tables(_filter, resizing.new, resizing, a, stretch, exclude_outside))
        change = resizing.new - resizing.old if resizing.may_be_copy else growth
        if possible(change == 0):
            is_copy = before.full(change, TensorType(I64, ())).eq(0)
            result = is_copy.where(
                _taken(before, axis, before.create("iota", TensorType(I64, (resizing.new,)))), result
            )
        if crops:
            outside.append((axis, tables(_outside, resizing.new, resizing)[0]))
    for axis, mask in outside:
        result = along(mask, result.shape, axis).where(extrapolation_value, result)
    if rounds:
        return wrap(result).round().clamp(iinfo(x.dtype).min, iinfo(x.dtype).max).to(x.dtype)
    return wrap(result)


TRANSLATIONS: Translations = {"Resize": _resize}
