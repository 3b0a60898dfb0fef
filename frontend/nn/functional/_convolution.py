"""Convolution and its transpose."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from gradkiln._core.decoded import RoundingWeight
from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import read, wrap
from gradkiln._ops.arguments import integers
from gradkiln._ops.autocast import follows_autocast
from gradkiln._ops.rearranging import pad
from gradkiln._tensor import Tensor
from gradkiln.ir.layout import same_type
from gradkiln.ir.types import Shape, TensorType

Sizes = int | Sequence[int]


def sizes_per_axis(name: str, value: Sizes, rank: int, least: int = 1) -> Shape:
    """Return a size for each spatial dimension, from one for each or one for all."""
    values = integers([value])
    if len(values) not in (1, rank) or any(size < least for size in values):
        raise RuntimeError(f"{name} must be one number or {rank}, of at least {least}, but got {value}")
    return values * (rank // len(values))


def per_axis(name: str, value: Sizes, rank: int, least: int = 1) -> Shape:
    """Return a setting for each spatial dimension. Kernels are built around it, so a symbolic one is fixed."""
    return tuple(map(operator.index, sizes_per_axis(name, value, rank, least)))


def same_padding(kernel: Sequence[int], dilation: Shape) -> list[int]:
    """Return the amounts for `pad` with which a convolution keeps the size."""
    totals = [(operator.index(size) - 1) * gap for size, gap in zip(kernel, dilation, strict=True)]
    return [amount for total in reversed(totals) for amount in (total // 2, total - total // 2)]


def _operands(
    name: str, rank: int, input: Tensor, weight: Tensor, groups: int, *, transposed: bool
) -> tuple[Operand, Operand]:
    x, w = read(input), read(weight)
    if input.ndim not in (rank + 1, rank + 2) or weight.ndim != rank + 2:
        raise RuntimeError(f"{name} expects {rank} spatial dimensions, but got input {x.type} and weight {w.type}")
    # This fixes the size of filters that are given as an argument.
    kernel = tuple(map(operator.index, w.shape[2:]))
    x = x.reshape((1,) * (rank + 2 - input.ndim) + x.shape)
    channels = w.shape[0] if transposed else w.shape[1] * groups
    if (
        groups < 1
        or w.shape[0] % groups
        or x.shape[1] != channels
        or x.dtype is not w.dtype
        or not all(x.shape[2:] + kernel)
    ):
        raise RuntimeError(f"{name}: input {x.type} does not fit weight {w.type} in {groups} group(s)")
    return w.images(x) if isinstance(w, RoundingWeight) else x, w


def _finish(name: str, y: Operand, bias: Tensor | None, input: Tensor) -> Tensor:
    if bias is not None:
        b = read(bias)
        if not same_type(b.type, TensorType(y.dtype, y.shape[1:2])):
            raise RuntimeError(f"{name}: a bias of type {b.type} does not fit a result of type {y.type}")
        y = y + b.reshape((y.shape[1], *(1,) * (len(y.shape) - 2)))
    return wrap(y.reshape(y.shape[-input.ndim :]))


@follows_autocast
def convolve(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    """Convolve over `rank` spatial dimensions."""
    name = f"conv{rank}d"
    steps, gaps = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
    if isinstance(padding, str):
        if padding not in ("same", "valid") or (padding == "same" and max(steps) > 1):
            raise RuntimeError(f"{name}: padding {padding!r} is not 'valid', nor 'same' with a stride of 1")
        if padding == "same":
            input = pad(input, same_padding(weight.shape[2:], gaps))
        padding = 0
    groups = operator.index(groups)
    x, w = _operands(name, rank, input, weight, groups, transposed=False)
    pads = per_axis("padding", padding, rank, 0)
    axes = zip(x.shape[2:], w.shape[2:], pads, gaps, strict=True)
    rooms = [n + 2 * amount - (k - 1) * gap - 1 for n, k, amount, gap in axes]
    if any(room < 0 for room in rooms):
        raise RuntimeError(f"{name}: the kernel of weight {w.type} is larger than the padded input {x.type}")
    size = tuple(room // step + 1 for room, step in zip(rooms, steps, strict=True))
    y = x.apply("conv", w, size=size, stride=steps, padding=pads, dilation=gaps, groups=groups)
    return _finish(name, y, bias, input)


@follows_autocast
def convolve_transposed(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
) -> Tensor:
    """Apply the transpose of a convolution over `rank` spatial dimensions."""
    name = f"conv_transpose{rank}d"
    steps, gaps = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
    pads, extras = per_axis("padding", padding, rank, 0), sizes_per_axis("output_padding", output_padding, rank, 0)
    groups = operator.index(groups)
    if any(extra >= max(step, gap) for extra, step, gap in zip(extras, steps, gaps, strict=True)):
        raise RuntimeError(f"{name}: output_padding {output_padding} must be smaller than the stride or the dilation")
    x, w = _operands(name, rank, input, weight, groups, transposed=True)
    axes = zip(x.shape[2:], w.shape[2:], steps, pads, gaps, extras, strict=True)
    size = tuple((n - 1) * step - 2 * amount + (k - 1) * gap + extra + 1 for n, k, step, amount, gap, extra in axes)
    if any(n < 1 for n in size):
        raise RuntimeError(f"{name}: padding {padding} leaves nothing of the result")
    y = w.apply("conv_image", x, size=size, stride=steps, padding=pads, dilation=gaps, groups=groups)
    return _finish(name, y, bias, input)


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Correlate `(batch, channels, length)` with filters `(features, channels / groups, size)`."""
    return convolve(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Correlate `(batch, channels, height, width)` with filters `(features, channels / groups, height, width)`."""
    return convolve(2, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """Apply the transpose of `conv1d`, with filters `(channels, features / groups, size)`."""
    return convolve_transposed(1, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """Apply the transpose of `conv2d`, with filters `(channels, features / groups, height, width)`."""
    return convolve_transposed(2, input, weight, bias, stride, padding, output_padding, groups, dilation)
