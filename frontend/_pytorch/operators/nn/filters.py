"""Resizing by a filter of several taps, one axis at a time: bicubic, and the antialiased modes."""

from __future__ import annotations

import math
from collections.abc import Callable

from gradkiln._core.recorder import Operand
from gradkiln._ops.indexing import along
from gradkiln.ir.expr import Expr
from gradkiln.ir.sizes import Dim, holds, maximum, provable
from gradkiln.ir.types import F32, F64, I64, DType, TensorType
from gradkiln.nn.functional._grids import cubic
from gradkiln.nn.functional._tables import tables


def _sinc(x: Expr) -> Expr:
    return x.eq(0).where(1, (x * math.pi).apply("sin") / (x * math.pi))


# The radius of each filter, and its weight at a distance within that.
ANTIALIASED: dict[str, tuple[int, Callable[[Expr], Expr]]] = {
    "bilinear": (1, lambda distance: 1 - distance),
    "bicubic": (2, lambda distance: cubic(distance, -0.5)),
    "lanczos": (3, lambda distance: _sinc(distance) * _sinc(distance / 3)),
}


def _span(old: Dim, new: Dim, factor: float | None, align_corners: bool) -> tuple[Dim | float, Dim]:
    """Return how many old elements a new one spans, as a fraction."""
    if align_corners:
        return (old - 1 if holds(new > 1) else 0), maximum(new - 1, 1)
    return (1 / float(factor), 1) if factor else (old, new)


def _column(index: Expr, real: DType, span: tuple[Dim | float, Dim]) -> tuple[Expr, Expr]:
    """Return the new positions as a column, and the span."""
    position = index.cast(real).reshape((*index.shape, 1))
    return position, position.full(span[0]) / span[1]


def _cubic_taps(
    index: Expr, old: Dim, span: tuple[Dim | float, Dim], real: DType, align_corners: bool
) -> tuple[Expr, Expr]:
    position, scale = _column(index, real, span)
    source = position * scale if align_corners else (position + 0.5) * scale - 0.5
    below = source.apply("floor").zip("minimum", old - 1)
    steps = index.create("iota", TensorType(I64, (4,))) - 1
    distance = ((source - below).zip("minimum", 1) - steps.cast(real)).apply("abs")
    return (below.cast(I64) + steps).zip("maximum", 0).zip("minimum", old - 1), cubic(distance)


def _antialiased_taps(
    index: Expr, old: Dim, span: tuple[Dim | float, Dim], real: DType, mode: str
) -> tuple[Expr, Expr]:
    radius, weight_at = ANTIALIASED[mode]
    position, scale = _column(index, real, span)
    # The filter widens with the span, so that every old element counts.
    centre, stretch = (position + 0.5) * scale, scale.zip("maximum", 1)
    start = (centre - stretch * radius + 0.5).cast(I64).zip("maximum", 0)
    end = (centre + stretch * radius + 0.5).cast(I64).zip("minimum", old)
    reach = math.ceil(2 * radius * span[0]) if isinstance(span[0], float) else (2 * radius * span[0]) // span[1] + 1
    sources = start + index.create("iota", TensorType(I64, (maximum(reach, 2 * radius) + 1,)))
    distance = ((sources.cast(real) - centre + 0.5) / stretch).apply("abs")
    weights = ((sources < end) & (distance < radius)).where(weight_at(distance), 0)
    total = weights.sum([1])
    return sources.zip("minimum", end - 1), weights / total.eq(0).where(1, total)


def _weighted_sums(x: Operand, axis: int, sources: Operand, weights: Operand) -> Operand:
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    taps = x.apply("gather", along(sources, x.shape, axis), axis=axis).reshape((*before, *sources.shape, *after))
    terms = taps * weights.unrounded(x.dtype).reshape((*sources.shape, *(1,) * len(after)))
    return terms.sum([axis + 1]).reshape((*before, sources.shape[0], *after))


def filtered(
    x: Operand, axis: int, new: Dim, factor: float | None, mode: str, align_corners: bool, *, antialias: bool
) -> Operand:
    """Resize one axis. A `factor` decides where the new elements lie, in place of the ratio of the sizes."""
    old, real = x.shape[axis], F64 if x.dtype is F64 else F32
    # With antialiasing, an axis that keeps its size is copied whatever the factor.
    if (antialias and holds(new == old)) if factor else provable(new == old):
        return x
    span = _span(old, new, factor, align_corners)
    formula, setting = (_antialiased_taps, mode) if antialias else (_cubic_taps, align_corners)
    return _weighted_sums(x, axis, *tables(formula, new, old, span, real, setting))
