"""Convolution and pooling, over any number of spatial axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

from gradkiln._core.tensors import shape_of
from gradkiln._ops.creation import arange, zeros
from gradkiln._tensor import Tensor
from gradkiln.ir.sizes import is_symbolic, maximum
from gradkiln.ir.types import I64
from gradkiln.nn import functional as F
from gradkiln.nn.functional._convolution import convolve, convolve_transposed, per_axis
from gradkiln.nn.functional._pooling import Axis, window_average, window_maximum
from gradkiln.onnx._errors import UnsupportedError
from gradkiln.onnx._operators.record import Axes, Ints, Translations

_AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
_Sizes = list[int] | None


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    return (total // 2, total - total // 2) if auto_pad == "SAME_UPPER" else (total - total // 2, total // 2)


def _margins(pads: _Sizes, rank: int, auto_pad: str) -> list[tuple[int, int]]:
    if not pads or auto_pad != "NOTSET":
        return [(0, 0)] * rank
    if len(pads) != 2 * rank or min(pads) < 0:
        raise RuntimeError(f"the pads {pads} do not fit {rank} spatial axes")
    return list(zip(pads[:rank], pads[rank:], strict=True))


def window_axes(
    x: Tensor,
    kernel: Sequence[int],
    strides: _Sizes,
    dilations: _Sizes,
    pads: _Sizes,
    auto_pad: str,
    ceil_mode: int = 0,
) -> list[Axis]:
    """Return how a window slides along each spatial axis."""
    rank = len(kernel)
    if rank != x.ndim - 2 or not rank:
        raise RuntimeError(f"a kernel of shape {list(kernel)} does not fit an input of shape {list(x.shape)}")
    steps, gaps = per_axis("strides", strides or 1, rank), per_axis("dilations", dilations or 1, rank)
    settings = per_axis("kernel_shape", kernel, rank), steps, gaps, _margins(pads, rank, auto_pad)
    axes = []
    for size, taps, step, gap, margins in zip(shape_of(x)[2:], *settings, strict=True):
        if auto_pad.startswith("SAME"):
            outputs = -(-size // step)
            needed = (outputs - 1) * step + (taps - 1) * gap + 1
            margins = _halves(maximum(needed - size, 0), auto_pad)
        axes.append(Axis(size, taps, step, *margins, gap, bool(ceil_mode) and auto_pad == "NOTSET"))
    return axes


def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: _AutoPad = "NOTSET",
    dilations: _Sizes = None,
    group: int = 1,
    kernel_shape: _Sizes = None,
    pads: _Sizes = None,
    strides: _Sizes = None,
) -> Tensor:
    """Translate `Conv`, for floats or integers."""
    axes = window_axes(x, weight.shape[2:], strides, dilations, pads, auto_pad)
    padding = [a.before for a in axes]
    if any(is_symbolic((a.before, a.after)) or a.before != a.after for a in axes):
        x = F.pad(x, [amount for a in reversed(axes) for amount in (a.before, a.after)])
        padding = [0]
    return convolve(len(axes), x, weight, bias, strides or 1, padding, dilations or 1, group)


def _convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: _AutoPad = "NOTSET",
    dilations: _Sizes = None,
    group: int = 1,
    kernel_shape: _Sizes = None,
    output_padding: _Sizes = None,
    output_shape: _Sizes = None,
    pads: _Sizes = None,
    strides: _Sizes = None,
) -> Tensor:
    axes = window_axes(x, weight.shape[2:], strides, dilations, pads, "NOTSET" if auto_pad == "NOTSET" else "VALID")
    rank = len(axes)
    crops = []
    extras = per_axis("output_padding", output_padding or 0, rank, 0)
    for number, (a, extra) in enumerate(zip(axes, extras, strict=True)):
        before, after = a.before, a.after
        whole = (a.size - 1) * a.stride + (a.kernel - 1) * a.dilation + 1 + extra
        if output_shape:
            surplus = whole - output_shape[number - rank]
            before, after = _halves(surplus, auto_pad) if surplus > 0 else (0, surplus)
        elif auto_pad.startswith("SAME"):
            before, after = _halves(max(whole - a.size * a.stride, 0), auto_pad)
        crops.append((before, after - extra))
    if all(0 <= before - after < max(a.stride, a.dilation) for a, (before, after) in zip(axes, crops, strict=True)):
        padding, extended = [before for before, _ in crops], [before - after for before, after in crops]
        return convolve_transposed(rank, x, weight, bias, strides or 1, padding, extended, group, dilations or 1)
    uncropped = convolve_transposed(rank, x, weight, None, strides or 1, 0, 0, group, dilations or 1)
    result = F.pad(uncropped, [-amount for crop in reversed(crops) for amount in crop])
    return result if bias is None else result + bias.reshape(-1, *(1,) * rank)


def _max_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: _AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: _Sizes = None,
    pads: _Sizes = None,
    storage_order: Literal[0, 1] = 0,
    strides: _Sizes = None,
    outputs: int,
) -> Any:
    found = window_maximum(x, window_axes(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode), outputs > 1)
    if outputs == 1:
        return found
    places = found[1]
    if storage_order:
        # Within an image, the first axis is then the fastest.
        sizes = x.shape[2:]
        places = arange(math.prod(sizes)).reshape(sizes[::-1]).permute(list(range(len(sizes)))[::-1]).flatten()[places]
    # The indices count through the whole tensor.
    images = arange(x.size(0) * x.size(1)).reshape(*x.shape[:2], *(1,) * len(kernel_shape))
    return found[0], places + images * math.prod(x.shape[2:])


def _average_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: _AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: _Sizes = None,
    pads: _Sizes = None,
    strides: _Sizes = None,
) -> Tensor:
    axes = window_axes(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    if count_include_pad and any(a.dilation > 1 and a.overhang() > a.after for a in axes):
        # Without dilations there is PyTorch's meaning, which exported models need.
        raise UnsupportedError("runtimes disagree on count_include_pad where a dilated window hangs over the padding")
    return window_average(x, axes, bool(count_include_pad), None)


def _norm_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: _AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: _Sizes = None,
    p: int = 2,
    pads: _Sizes = None,
    strides: _Sizes = None,
) -> Tensor:
    axes = window_axes(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    result: Tensor = window_average(x.abs() ** p, axes, True, 1) ** (1 / p)
    return result


def _max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Ints | None = None,
    *,
    kernel_shape: list[int],
    pads: _Sizes = None,
    strides: _Sizes = None,
) -> Tensor:
    axes = window_axes(x, kernel_shape, strides, None, pads, "NOTSET")
    sizes = [(size - 1) * a.stride + a.kernel - a.before - a.after for size, a in zip(x.shape[2:], axes, strict=True)]
    shape = output_shape or [*x.shape[:2], *sizes]
    return x.new_zeros(math.prod(shape)).scatter(0, indices.flatten(), x.flatten()).reshape(shape)


def _columns_to_image(
    columns: Tensor, sizes: Ints, block: Axes, *, dilations: _Sizes = None, pads: _Sizes = None, strides: _Sizes = None
) -> Tensor:
    batch, channels = columns.size(0), columns.size(1) // math.prod(block)
    axes = window_axes(columns.new_empty(()).expand(1, 1, *sizes), block, strides, dilations, pads, "NOTSET")
    # Where each element of each block lies in the padded image.
    padded = [size + a.before + a.after for size, a in zip(sizes, axes, strict=True)]
    places = zeros(1, 1, dtype=I64)
    for size, a in zip(padded, axes, strict=True):
        along = arange(a.kernel)[:, None] * a.dilation + arange(a.windows()) * a.stride
        places = (places[:, None, :, None] * size + along[:, None]).flatten(2).flatten(0, 1)
    if columns.size(2) != places.size(1):
        raise RuntimeError(f"columns of shape {list(columns.shape)} do not fit {places.size(1)} blocks")
    image = columns.new_zeros(batch, channels, math.prod(padded))
    image = image.index_add(2, places.flatten(), columns.reshape(batch, channels, places.numel()))
    return F.pad(image.unflatten(2, padded), [-amount for a in reversed(axes) for amount in (a.before, a.after)])


def _spatial(x: Tensor) -> list[int]:
    if x.ndim < 3:
        raise RuntimeError(f"expected spatial axes, but got shape {list(x.shape)}")
    return list(range(2, x.ndim))


TRANSLATIONS: Translations = {
    "AveragePool": _average_pool,
    "Col2Im": _columns_to_image,
    "Conv": convolution,
    "ConvTranspose": _convolve_transposed,
    "GlobalAveragePool": lambda x: x.mean(_spatial(x), True),
    "GlobalLpPool": lambda x, *, p=2: x.norm(p, _spatial(x), True),
    "GlobalMaxPool": lambda x: x.amax(_spatial(x), True),
    "LpPool": _norm_pool,
    "MaxPool": _max_pool,
    "MaxUnpool": _max_unpool,
}
