"""Resizing images and sequences."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import as_dim, read, shape_of, wrap
from gradkiln._ops.indexing import along
from gradkiln._tensor import Tensor
from gradkiln.ir.expr import Expr
from gradkiln.ir.sizes import Dim, maximum, possible, provable
from gradkiln.ir.types import F32, F64, I64, DType, TensorType
from gradkiln.nn.functional._sizes import varies
from gradkiln.nn.functional._tables import tables

_LINEAR_RANKS = {"linear": 1, "bilinear": 2, "trilinear": 3}
# Of a fraction that stands for a factor. Its product with any size is well within what a float64 holds exactly.
_LARGEST_TERM = 1024
# Their inverses are exact, so the nearest elements are plain repeats.
_REPEATING_FACTORS = (1, 2, 4, 8)


def _for_each(name: str, value: Any, rank: int) -> list[Any]:
    values = list(value) if isinstance(value, Sequence) else [value] * rank
    if len(values) != rank:
        raise ValueError(f"{name} has {len(values)} entries, but the input has {rank} spatial dimensions")
    return values


def scaled_size(input: Tensor, axis: int, factor: float) -> Dim:
    """Return `floor(size * factor)`, in float64. Of a symbolic size, that is a size only as a quotient of integers."""
    size = input.size(axis)
    if varies(size) and isinstance(factor, float) and not varies(factor) and 0 < factor <= _LARGEST_TERM:
        ratio = Fraction(factor).limit_denominator(int(_LARGEST_TERM / max(factor, 1)))
        quotient, error = size * ratio.numerator // ratio.denominator, Fraction(factor) - ratio
        # Within these errors the product never rounds across an integer. Beyond them it may: 90 * 0.7 is less than 63.
        if -ratio / 2**54 <= error <= ratio / 2**52 or math.floor(size * factor) == quotient:
            return as_dim(quotient)
    return as_dim(math.floor(size * factor))


def _scale(position: Expr, old: Dim, inverse: float | None) -> Expr:
    """Return how many old elements a new one spans. Positions have PyTorch's precision, and so round as there."""
    return position.full(inverse) if inverse else position.full(old) / position.shape[0]


def _nearest_sources(index: Expr, old: Dim, inverse: float | None, is_exact: bool) -> tuple[Expr]:
    position = index.cast(F32) + 0.5 if is_exact else index.cast(F32)
    return ((position * _scale(position, old, inverse)).cast(I64).zip("minimum", old - 1),)


def _linear_sources(
    index: Expr, old: Dim, inverse: float | None, align_corners: bool, real: DType
) -> tuple[Expr, Expr, Expr]:
    """Return the old element below each new one and that above it, and the share of the second."""
    position = index.cast(real)
    if align_corners:
        source = position * (position.full(old - 1) / maximum(index.shape[0] - 1, 1))
    else:
        source = ((position + 0.5) * _scale(position, old, inverse) - 0.5).zip("maximum", 0)
    below = source.cast(I64).zip("minimum", old - 1)
    return below, (below + 1).zip("minimum", old - 1), (source - below.cast(real)).zip("minimum", 1)


def resized(x: Operand, axis: int, new: Dim, factor: float | None, mode: str, align_corners: bool) -> Operand:
    """Resize one axis. A `factor` decides where the new elements lie, in place of the ratio of the sizes."""
    old, inverse = x.shape[axis], 1 / factor if factor else None
    if inverse is not None and not varies(inverse):
        inverse = float(inverse)

    def taken(sources: Operand) -> Operand:
        return x.apply("gather", along(sources, x.shape, axis), axis=axis)

    if mode not in _LINEAR_RANKS and factor in _REPEATING_FACTORS and provable(new == old * int(factor)):
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        copies = x.reshape((*before, old, 1, *after)).broadcast((*before, old, int(factor), *after))
        return copies.reshape((*before, new, *after))
    if mode not in _LINEAR_RANKS:
        return taken(*tables(_nearest_sources, new, old, inverse, mode == "nearest-exact"))
    if provable(new == old):
        return x
    below, above, share = tables(_linear_sources, new, old, inverse, align_corners, F64 if x.dtype is F64 else F32)
    share = along(share.unrounded(x.dtype), x.shape, axis)
    blend = taken(below) * (1 - share) + taken(above) * share
    if not possible(new == old):
        return blend
    # An axis that keeps its size is copied, whatever the factor and even next to an infinity.
    is_kept = below.full(new - old, TensorType(I64, ())).eq(0)
    return is_kept.where(taken(below.indices(0)), blend)


def interpolate(
    input: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize all but the first two dimensions, by "nearest", "nearest-exact", "linear", "bilinear" or "trilinear"."""
    rank = input.ndim - 2
    is_linear = mode in _LINEAR_RANKS
    mode_fits = _LINEAR_RANKS[mode] == rank if is_linear else mode in ("nearest", "nearest-exact")
    if antialias or not 1 <= rank <= 3 or not mode_fits:
        raise NotImplementedError(
            f"interpolate does not support mode={mode!r}, antialias={antialias} on {input.ndim}-d input"
        )
    if is_linear and not input.dtype.is_floating_point:
        raise NotImplementedError(f"{mode} interpolation is not implemented for {input.dtype.name}")
    if (size is None) == (scale_factor is None) or (align_corners is not None and not is_linear):
        raise ValueError("give either size or scale_factor, and align_corners only for a linear mode")
    factors = _for_each("scale_factor", scale_factor, rank)
    sizes = _for_each("size", size, rank)
    x = read(input)
    for axis, (new, factor) in enumerate(zip(sizes, factors, strict=True), 2):
        new = scaled_size(input, axis, factor) if new is None else as_dim(new)
        if new < 1 or x.shape[axis] < 1:
            raise RuntimeError(f"cannot resize a dimension of size {x.shape[axis]} to {new}")
        x = resized(x, axis, new, None if recompute_scale_factor else factor, mode, bool(align_corners))
    return wrap(x)


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """Spread each group of `upscale_factor ** 2` channels over a square of pixels."""
    factor = operator.index(upscale_factor)
    if input.ndim < 3 or factor < 1 or shape_of(input)[-3] % factor**2:
        raise RuntimeError(f"pixel_shuffle cannot spread the channels of {list(input.shape)} by {upscale_factor}")
    *batch, channels, height, width = shape_of(input)
    squares = read(input).reshape((math.prod(batch) * (channels // factor**2), factor, factor, height, width))
    shape = (*batch, channels // factor**2, height * factor, width * factor)
    return wrap(squares.permute((0, 3, 1, 4, 2)).reshape(shape))
