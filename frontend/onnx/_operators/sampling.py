"""Sampling images between their pixels: at a grid, within boxes, and under a deformed filter."""

from __future__ import annotations

import functools
import math
from typing import Any, Literal

from gradkiln._core.tensors import read, shape_of, wrap
from gradkiln._ops.creation import arange, ones_like
from gradkiln._ops.indexing import checked, index_operand
from gradkiln._ops.pointwise import maximum, where
from gradkiln._tensor import Tensor
from gradkiln.ir.layout import replaced
from gradkiln.nn.functional._grids import Tap, linear_taps, sample_grid, weighted_pixels
from gradkiln.nn.functional._precision import widened
from gradkiln.onnx._operators.record import Statistic, Translations
from gradkiln.onnx._operators.windows import window_axes


def _grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: Literal["linear", "bilinear", "nearest", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Tensor:
    if grid.ndim != x.ndim or grid.size(0) != x.size(0) or grid.size(-1) != x.ndim - 2:
        raise RuntimeError(f"a grid of shape {list(grid.shape)} does not fit an input of shape {list(x.shape)}")
    image = widened(x) if x.is_floating_point() else x.double()
    kind = "rounded" if mode == "nearest" else mode.removeprefix("bi")
    return wrap(sample_grid(read(image), read(grid.to(image)), kind, padding_mode, bool(align_corners))).to(x.dtype)


def _bin_samples(start: Tensor, extent: Tensor, bins: int, ratio: int) -> tuple[Tensor, Tensor]:
    """Return the positions along one axis as [boxes, bins, samples], and how many of them each box uses."""
    width = (extent / bins)[:, None, None]
    counts = ones_like(width) * ratio if ratio > 0 else width.detach().ceil().clamp(min=0)
    # With no ratio, each box has its own number of samples. There is room for those of the largest.
    most: Any = ratio if ratio > 0 else wrap(read(counts.long()).reduce("max", range(3))).clamp(min=1).reshape(())
    within = (arange(most) + 0.5) * width / counts.clamp(min=1)
    return start[:, None, None] + arange(bins)[:, None] * width + within, counts


def _roi_align(
    x: Tensor,
    boxes: Statistic,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] | None = None,
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1,
    opset: int,
) -> Tensor:
    if x.ndim != 4 or boxes.ndim != 2 or boxes.size(1) != 4 or batch_indices.shape != boxes.shape[:1]:
        shapes = f"boxes of shape {list(boxes.shape)} and indices of shape {list(batch_indices.shape)}"
        raise RuntimeError(f"{shapes} do not fit images of shape {list(x.shape)}")
    is_aligned = opset >= 16 and coordinate_transformation_mode != "output_half_pixel"
    left, top, right, bottom = (boxes * spatial_scale - (0.5 if is_aligned else 0)).unbind(1)
    # The points are [boxes, bins down, bins across, samples down, samples across], and the batch is one more axis.
    images = checked(index_operand(batch_indices), shape_of(x)[0], 0).cast(x.dtype)
    images = images.reshape((1, 1, *images.shape, 1, 1, 1, 1))
    axes, are_used, are_near, totals = [[Tap(images, images.full(1))]], [], [], []
    for axis, start, end, bins in ((2, top, bottom, output_height), (3, left, right, output_width)):
        extent = end - start if is_aligned else (end - start).clamp(min=1)
        positions, counts = _bin_samples(start, extent, bins, sampling_ratio)
        spread = (slice(None), *((slice(None), None) if axis == 2 else (None, slice(None))) * 2)
        axes.append(linear_taps(read(positions.clamp(0, x.size(axis) - 1)[None, None, *spread])))
        are_used.append((arange(positions.size(2)) < counts)[spread])
        are_near.append(((positions >= -1) & (positions <= x.size(axis)))[spread])
        totals.append(counts)
    terms = [wrap(term)[0] for term in weighted_pixels(read(x.transpose(0, 1)[None]), axes)]
    is_used, is_near, total = are_used[0] & are_used[1], are_near[0] & are_near[1], totals[0] * totals[1]
    if mode == "avg":
        pooled = where(is_used & is_near, sum(terms[1:], terms[0]), 0).sum((4, 5)) / total.clamp(min=1)
    else:
        # ONNX takes the largest of a sample's four terms, not their sum.
        peaks = where(is_used, where(is_near, functools.reduce(maximum, terms), 0), -math.inf)
        pooled = where(total > 0, peaks.amax((4, 5)), 0)
    return pooled.transpose(0, 1)


def _deformable_convolution(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    offset_group: int = 1,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    kernel, (batch, channels, *sizes), places = weight.shape[2:], x.shape, offsets.shape[2:]
    windows = window_axes(x, kernel, strides, dilations, pads, "NOTSET")
    if list(places) != [window.windows() for window in windows]:
        raise RuntimeError(f"offsets of shape {list(offsets.shape)} do not fit an input of shape {list(x.shape)}")
    # Each group of offsets is a sample of its own, whose points are [*kernel, *places].
    rank, samples = len(kernel), batch * offset_group
    shifts = offsets.reshape(samples, 1, *kernel, rank, *places).unbind(2 + rank)
    axes = []
    for axis, (window, shift) in enumerate(zip(windows, shifts, strict=True)):
        taps = arange(window.kernel).reshape(replaced((1,) * 2 * rank, axis, window.kernel))
        starts = arange(places[axis]).reshape(replaced((1,) * rank, axis, places[axis]))
        axes.append(linear_taps(read(shift + (starts * window.stride - window.before + taps * window.dilation))))
    first, *others = weighted_pixels(read(x.reshape(samples, channels // offset_group, *sizes)), axes)
    patches = wrap(sum(others, first))
    if mask is not None:
        patches = patches * mask.reshape(samples, 1, *kernel, *places)
    filters = weight.flatten(1).unflatten(0, (group, weight.size(0) // group))
    y = filters @ patches.reshape(batch, group, filters.size(2), math.prod(places))
    y = y.reshape(batch, weight.size(0), *places)
    return y if bias is None else y + bias.reshape(-1, *(1,) * rank)


TRANSLATIONS: Translations = {
    "DeformConv": _deformable_convolution,
    "GridSample": _grid_sample,
    "RoiAlign": _roi_align,
}
