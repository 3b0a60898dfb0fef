"""Pooling, as reductions over a view of overlapping windows."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import read, wrap
from gradkiln._ops.creation import constant
from gradkiln._ops.rearranging import cat, pad
from gradkiln._tensor import Tensor
from gradkiln.ir.layout import Layout, dense
from gradkiln.ir.types import I64, Array, Scalar, TensorType, extreme
from gradkiln.nn.functional._convolution import Sizes, per_axis


class Axis(NamedTuple):
    """How windows of `kernel` elements move along one dimension of `size`, with padding `before` and `after` it."""

    size: int
    kernel: int
    stride: int
    before: int
    after: int
    dilation: int
    ceil_mode: bool

    def positions(self) -> Array:
        """Return, for each window, the indices that it covers. Some may lie in the padding."""
        room = self.before + self.size + self.after - (self.kernel - 1) * self.dilation - 1
        count = (-(-room // self.stride) if self.ceil_mode else room // self.stride) + 1
        # The window that rounding up adds may not start in the padding.
        if self.ceil_mode and (count - 1) * self.stride >= self.size + self.before:
            count -= 1
        if count < 1:
            raise RuntimeError(f"a window of {self.kernel} does not fit size {self.size} with padding {self.before}")
        return np.arange(count)[:, None] * self.stride + np.arange(self.kernel) * self.dilation - self.before


def _check_rank(input: Tensor, rank: int) -> None:
    if input.ndim not in (rank + 1, rank + 2) or 0 in input.shape[-rank:]:
        raise RuntimeError(f"pooling expects channels and {rank} spatial dimension(s), but got {list(input.shape)}")


def _axes(
    rank: int, input: Tensor, kernel: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> list[Axis]:
    _check_rank(input, rank)
    steps = per_axis("stride", kernel if stride in (None, (), []) else stride, rank)
    sizes, pads = per_axis("kernel_size", kernel, rank), per_axis("padding", padding, rank, 0)
    if any(amount > size // 2 for amount, size in zip(pads, sizes, strict=True)):
        raise RuntimeError(f"the padding {padding} is more than half a window of {kernel}")
    settings = sizes, steps, pads, pads, per_axis("dilation", dilation, rank)
    return list(map(Axis, input.shape[-rank:], *settings, [bool(ceil_mode)] * rank))


def _windows(input: Tensor, axes: Sequence[Axis], fill: Scalar) -> Operand:
    """Return `[..., *windows, *kernel]`."""
    amounts = [n for a in reversed(axes) for n in (a.before, max(int(a.positions()[-1, -1]) + 1 - a.size, 0))]
    x = read(pad(input, amounts, value=fill) if any(amounts) else input)
    lead = len(x.shape) - len(axes)
    units = dense(x.shape).strides
    shape = (*x.shape[:lead], *(len(a.positions()) for a in axes), *(a.kernel for a in axes))
    pairs = list(zip(axes, units[lead:], strict=True))
    strides = (*units[:lead], *(a.stride * u for a, u in pairs), *(a.dilation * u for a, u in pairs))
    return x.view(Layout(shape, strides))


def max_pool(
    rank: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    return_indices: bool,
) -> Any:
    """Take the largest element of each window. Of several, the first gets the gradient."""
    return window_maximum(input, _axes(rank, input, kernel_size, stride, padding, dilation, ceil_mode), return_indices)


def window_maximum(input: Tensor, axes: Sequence[Axis], return_indices: bool) -> Any:
    """Return the largest element of each window along the last axes, and perhaps its index in the flattened image."""
    rank = len(axes)
    windows = _windows(input, axes, extreme(input.dtype, highest=False))
    inner = range(-rank, 0)
    shape = windows.shape[:-rank]
    plain = Operand(windows.data, windows.type)
    largest = plain.reduce("max", inner)
    if windows.edge is None and not return_indices:
        return wrap(largest.reshape(shape))
    # Each element's index in its flattened image, and whether it is a maximum that is not in the padding.
    index = plain.full(0, TensorType(I64, ()))
    wins = plain.eq(largest) | plain.is_nan()
    for number, a in enumerate(axes):
        position = plain.indices(number - 2 * rank) * a.stride + plain.indices(number - rank) * a.dilation - a.before
        index = index * a.size + position
        wins = wins & (position >= 0) & (position < a.size)
    first = wins.where(index, math.prod(a.size for a in axes)).reduce("min", inner)
    values = (wins & index.eq(first)).where(windows, 0).sum(inner) if windows.edge else largest
    return (wrap(values.reshape(shape)), wrap(first.reshape(shape))) if return_indices else wrap(values.reshape(shape))


def avg_pool(
    rank: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Tensor:
    """Average each window."""
    if divisor_override != 0 and input.dtype is I64:
        raise NotImplementedError("average pooling does not support int64")
    if divisor_override == 0 or not input.dtype.is_floating_point:
        raise RuntimeError(f"average pooling needs floats and a divisor, not {input.dtype.name} and {divisor_override}")
    axes = _axes(rank, input, kernel_size, stride, padding, 1, ceil_mode)
    return window_average(input, axes, count_include_pad, divisor_override)


def window_average(
    input: Tensor, axes: Sequence[Axis], count_include_pad: bool, divisor_override: int | None
) -> Tensor:
    """Average each window along the last axes."""
    rank = len(axes)
    counts = []
    sums = _windows(input, axes, 0).sum(range(-rank, 0))
    for a in axes:
        low, high = (-a.before, a.size + a.after) if count_include_pad else (0, a.size)
        counts.append(((a.positions() >= low) & (a.positions() < high)).sum(1))
    divisor = constant(divisor_override or functools.reduce(np.multiply.outer, counts)).unrounded(sums.dtype)
    return wrap(sums.reshape(sums.shape[:-rank]) / divisor)


def _adaptive(rank: int, input: Tensor, output_size: Any, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """Reduce over each dimension in turn, from the last; `reduce` works on the last dimension."""
    _check_rank(input, rank)
    counts = list(output_size) if isinstance(output_size, Sequence) else [output_size] * rank
    if len(counts) != rank or any(count is not None and count < 0 for count in counts):
        raise RuntimeError(f"output_size must be one size or {rank}, but got {output_size}")
    for dim in range(-1, -rank - 1, -1):
        x, size = input.transpose(dim, -1), input.shape[dim]
        count = size if counts[dim] is None else counts[dim]
        if not count or size % count == 0:
            pooled = reduce(x.unfold(-1, size // max(count, 1), size // max(count, 1)))[..., :count]
        else:
            bounds = [(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
            pooled = cat([reduce(x[..., None, start:end]) for start, end in bounds], -1)
        input = pooled.transpose(dim, -1)
    return input.contiguous()


def adaptive_avg_pool(rank: int, input: Tensor, output_size: Any) -> Tensor:
    """Average over as many windows as `output_size` asks for."""
    return _adaptive(rank, input, output_size, lambda x: x.mean(-1))


def adaptive_max_pool(rank: int, input: Tensor, output_size: Any, return_indices: bool) -> Tensor:
    """Take the largest element in each of as many windows as `output_size` asks for."""
    if return_indices:
        raise NotImplementedError("adaptive max pooling does not support return_indices")
    return _adaptive(rank, input, output_size, lambda x: x.max(-1).values)


def max_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Take the largest element of each window of the last dimension."""
    return max_pool(1, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def max_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Take the largest element of each window of the last two dimensions."""
    return max_pool(2, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def avg_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """Average each window of the last dimension."""
    return avg_pool(1, input, kernel_size, stride, padding, ceil_mode, count_include_pad, None)


def avg_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Average each window of the last two dimensions."""
    return avg_pool(2, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)


def adaptive_avg_pool1d(input: Tensor, output_size: Any) -> Tensor:
    """Average the last dimension down to `output_size`."""
    return adaptive_avg_pool(1, input, output_size)


def adaptive_avg_pool2d(input: Tensor, output_size: Any) -> Tensor:
    """Average the last two dimensions down to `output_size`, in which None keeps a size."""
    return adaptive_avg_pool(2, input, output_size)


def adaptive_max_pool1d(input: Tensor, output_size: Any, return_indices: bool = False) -> Tensor:
    """Take the largest elements of the last dimension, down to `output_size`."""
    return adaptive_max_pool(1, input, output_size, return_indices)


def adaptive_max_pool2d(input: Tensor, output_size: Any, return_indices: bool = False) -> Tensor:
    """Take the largest elements of the last two dimensions, down to `output_size`, in which None keeps a size."""
    return adaptive_max_pool(2, input, output_size, return_indices)
