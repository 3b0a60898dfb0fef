"""Resizing images and sequences."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import read, wrap
from gradkiln._ops.creation import constant
from gradkiln._ops.indexing import along, taken
from gradkiln._tensor import Tensor
from gradkiln.ir.types import F64

_LINEAR_RANKS = {"linear": 1, "bilinear": 2, "trilinear": 3}


def _for_each(name: str, value: Any, rank: int) -> list[Any]:
    values = list(value) if isinstance(value, Sequence) else [value] * rank
    if len(values) != rank:
        raise ValueError(f"{name} has {len(values)} entries, but the input has {rank} spatial dimensions")
    return values


def _resized(x: Operand, axis: int, new: int, factor: float | None, mode: str, align_corners: bool) -> Operand:
    old = x.shape[axis]
    # Source positions are worked out in the precision that PyTorch uses, which decides where they round.
    real: Any = np.float64 if x.dtype is F64 and mode in _LINEAR_RANKS else np.float32
    index = np.arange(new, dtype=real)
    scale = real(1 / factor) if factor else real(old) / real(new)
    if mode not in _LINEAR_RANKS:
        position = index + real(0.5) if mode == "nearest-exact" else index
        return taken(x, axis, np.minimum(np.floor(position * scale), old - 1))
    if new == old:
        return x
    if align_corners:
        source = index * (real(old - 1) / real(max(new - 1, 1)))
    else:
        source = np.maximum((index + 0.5) * scale - 0.5, 0)
    below = np.minimum(np.floor(source), old - 1)
    share = along(constant(np.clip(source - below, 0, 1)).unrounded(x.dtype), x.shape, axis)
    return taken(x, axis, below) * (1 - share) + taken(x, axis, np.minimum(below + 1, old - 1)) * share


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
        new = math.floor(x.shape[axis] * factor) if new is None else new
        if min(new, x.shape[axis]) < 1:
            raise RuntimeError(f"cannot resize a dimension of size {x.shape[axis]} to {new}")
        x = _resized(x, axis, new, None if recompute_scale_factor else factor, mode, bool(align_corners))
    return wrap(x)


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """Spread each group of `upscale_factor ** 2` channels over a square of pixels."""
    if input.ndim < 3 or upscale_factor < 1 or input.shape[-3] % upscale_factor**2:
        raise RuntimeError(f"pixel_shuffle cannot spread the channels of {list(input.shape)} by {upscale_factor}")
    *batch, channels, height, width = input.shape
    factor = upscale_factor
    squares = read(input).reshape((math.prod(batch) * channels // factor**2, factor, factor, height, width))
    shape = (*batch, channels // factor**2, height * factor, width * factor)
    return wrap(squares.permute((0, 3, 1, 4, 2)).reshape(shape))
