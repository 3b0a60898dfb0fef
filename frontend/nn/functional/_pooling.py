"""Pooling, as reductions over a view of overlapping windows."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import as_dim, read, shape_of, wrap
from gradkiln._ops.indexing import along
from gradkiln._ops.rearranging import cat, pad
from gradkiln._tensor import Tensor
from gradkiln.ir.expr import Expr
from gradkiln.ir.layout import Layout, dense
from gradkiln.ir.sizes import Dim, exact_quotient, holds, is_symbolic, maximum, minimum, possible, provable
from gradkiln.ir.types import BOOL, I64, DType, Scalar, TensorType, extreme
from gradkiln.nn.functional._convolution import Sizes, per_axis, sizes_per_axis
from gradkiln.nn.functional._tables import tables


class Axis(NamedTuple):
    """How windows of `kernel` elements move along one dimension of `size`, with padding `before` and `after` it."""

    size: Dim
    kernel: Dim
    stride: int
    before: Dim
    after: Dim
    dilation: int
    ceil_mode: bool

    @property
    def span(self) -> Dim:
        """The distance over which a window extends."""
        return (self.kernel - 1) * self.dilation + 1

    @property
    def allowance(self) -> Dim:
        """How far a window may reach beyond the last element."""
        if not self.ceil_mode:
            return self.after
        # The window that rounding up adds may not start in the padding.
        return minimum(self.after + self.stride, maximum(self.after, self.span)) - 1

    def windows(self) -> Dim:
        """Return the number of windows."""
        room = self.before + self.size + self.allowance - self.span
        if room < 0:
            raise RuntimeError(f"a window of {self.kernel} does not fit size {self.size} with padding {self.before}")
        return room // self.stride + 1

    def overhang(self) -> Dim:
        """Return how far the last window reaches beyond the last element, which is negative if it stops short."""
        return (self.windows() - 1) * self.stride + self.span - self.before - self.size


def _check_rank(input: Tensor, rank: int) -> None:
    if input.ndim not in (rank + 1, rank + 2) or not all(shape_of(input)[-rank:]):
        raise RuntimeError(f"pooling expects channels and {rank} spatial dimension(s), but got {list(input.shape)}")


def _axis(size: Dim, kernel: Dim, stride: Dim, padding: int, dilation: int, ceil_mode: bool) -> Axis:
    """The only window that stays symbolic is the whole dimension, as in `max_pool1d(x, x.size(2))`."""
    if is_symbolic(kernel) and not padding and dilation == 1 and holds(kernel == size):
        return Axis(size, size, 1, 0, 0, 1, False)
    return Axis(size, operator.index(kernel), operator.index(stride), padding, padding, dilation, ceil_mode)


def pooling_axes(
    rank: int, input: Tensor, kernel: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> list[Axis]:
    """Return how the windows move along each spatial dimension."""
    _check_rank(input, rank)
    steps = sizes_per_axis("stride", kernel if stride in (None, (), []) else stride, rank)
    sizes, pads = sizes_per_axis("kernel_size", kernel, rank), per_axis("padding", padding, rank, 0)
    if any(2 * amount > size for amount, size in zip(pads, sizes, strict=True)):
        raise RuntimeError(f"the padding {padding} is more than half a window of {kernel}")
    settings = sizes, steps, pads, per_axis("dilation", dilation, rank)
    return list(map(_axis, shape_of(input)[-rank:], *settings, [bool(ceil_mode)] * rank))


def _margin(axis: Axis) -> Dim:
    """Return padding that holds the last window. Where its overhang varies, the most keeps the strides simple."""
    overhang = axis.overhang()
    return axis.allowance if is_symbolic(overhang) else maximum(overhang, 0)


def windows_of(input: Tensor, axes: Sequence[Axis], fill: Scalar) -> Operand:
    """Return `[..., *windows, *kernel]`."""
    amounts = [n for a in reversed(axes) for n in (a.before, _margin(a))]
    x = read(pad(input, amounts, value=fill) if any(possible(amount > 0) for amount in amounts) else input)
    lead = len(x.shape) - len(axes)
    units = dense(x.shape).strides
    shape = (*x.shape[:lead], *(a.windows() for a in axes), *(a.kernel for a in axes))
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
    return window_maximum(
        input, pooling_axes(rank, input, kernel_size, stride, padding, dilation, ceil_mode), return_indices
    )


def _image_indices(windows: Operand, axes: Sequence[Axis]) -> tuple[Operand, Operand]:
    """Return each element's index in its flattened image, and whether it lies in the image and not in the padding."""
    rank = len(axes)
    index, is_inside = windows.full(0, TensorType(I64, ())), windows.full(True, TensorType(BOOL, ()))
    for number, a in enumerate(axes):
        position = (
            windows.indices(number - 2 * rank) * a.stride + windows.indices(number - rank) * a.dilation - a.before
        )
        index = index * a.size + position
        is_inside = is_inside & (position >= 0) & (position < a.size)
    return index, is_inside


def window_elements(input: Tensor, axes: Sequence[Axis], indices: Tensor) -> Tensor:
    """Return the element of each window that has the given index in the flattened image."""
    windows, shape = windows_of(input, axes, 0), shape_of(indices)
    is_chosen = _image_indices(windows, axes)[0].eq(read(indices).reshape(shape + (1,) * len(axes)))
    return wrap(is_chosen.where(windows, 0).sum(range(-len(axes), 0)).reshape(shape))


def window_maximum(input: Tensor, axes: Sequence[Axis], return_indices: bool) -> Any:
    """Return the largest element of each window along the last axes, and perhaps its index in the flattened image."""
    rank = len(axes)
    windows = windows_of(input, axes, extreme(input.dtype, highest=False))
    inner = range(-rank, 0)
    shape = windows.shape[:-rank]
    plain = Operand(windows.data, windows.type)
    largest = plain.reduce("max", inner)
    if windows.edge is None and not return_indices:
        return wrap(largest.reshape(shape))
    index, is_inside = _image_indices(plain, axes)
    wins = (plain.eq(largest) | plain.is_nan()) & is_inside
    first = wins.where(index, math.prod(a.size for a in axes)).reduce("min", inner)
    # The sum is there for its gradient alone, so compiled code never computes it.
    edge = index.eq(first).where(windows, 0).sum(inner).edge if windows.edge else None
    values = Operand(largest.data, largest.type, edge, fresh=True)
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
    axes = pooling_axes(rank, input, kernel_size, stride, padding, 1, ceil_mode)
    return window_average(input, axes, count_include_pad, divisor_override)


def _counted(window: Expr, axis: Axis, low: Dim, high: Dim) -> tuple[Expr]:
    """Return how many elements of each window lie from `low` up to `high`."""
    starts = (window * axis.stride - axis.before).reshape((*window.shape, 1))
    positions = starts + window.create("iota", TensorType(I64, (axis.kernel,))) * axis.dilation
    return (((positions >= low) & (positions < high)).cast(I64).sum([1]).reshape(window.shape),)


def _divisor(axes: Sequence[Axis], count_include_pad: bool, dtype: DType) -> Operand | Dim:
    """Return how many elements each window has, which is one number if none can be cut short."""
    whole: Dim = 1
    counts = []
    for number, a in enumerate(axes, 1):
        before, after = (a.before, a.after) if count_include_pad else (0, 0)
        if provable(before == a.before) and provable(a.overhang() <= after):
            whole *= a.kernel
        else:
            (count,) = tables(_counted, a.windows(), a, -before, a.size + after)
            counts.append(count.reshape(count.shape + (1,) * (len(axes) - number)))
    return functools.reduce(operator.mul, counts[1:], counts[0] * whole).unrounded(dtype) if counts else whole


def window_average(
    input: Tensor, axes: Sequence[Axis], count_include_pad: bool, divisor_override: int | None
) -> Tensor:
    """Average each window along the last axes."""
    rank = len(axes)
    sums = windows_of(input, axes, 0).sum(range(-rank, 0))
    divisor = divisor_override or _divisor(axes, count_include_pad, sums.dtype)
    return wrap(sums.reshape(sums.shape[:-rank]) / divisor)


def _adaptive_windows(window: Expr, size: Dim, width: Dim) -> tuple[Expr, Expr, Expr]:
    """Return `width` indices for each window, of which its last fills the rest, which are its own, and their number."""
    (count,) = window.shape
    starts = (window * size / count).reshape((count, 1))
    ends = (((window + 1) * size + (count - 1)) / count).reshape((count, 1))
    positions = starts + window.create("iota", TensorType(I64, (width,)))
    return positions.zip("minimum", ends - 1), positions < ends, (ends - starts).reshape((count,))


def adaptive_windows_of(input: Tensor, count: Dim) -> tuple[Operand, Operand, Operand]:
    """Return the last dimension as `count` windows of one width, which elements are their own, and how many."""
    x = read(input)
    *lead, size = x.shape
    width = (size - 1) // count + 2
    sources, is_own, lengths = tables(_adaptive_windows, count, size, width)
    windows = x.apply("gather", along(sources, x.shape, len(lead)), axis=len(lead)).reshape((*lead, count, width))
    return windows, is_own, lengths


def _gathered(input: Tensor, count: Dim, averages: bool) -> Tensor:
    """Pool the last dimension in a number of windows that varies. Where that is fixed, slices are quicker."""
    windows, is_own, lengths = adaptive_windows_of(input, count)
    if not averages:
        largest: Tensor = wrap(windows).max(-1).values
        return largest
    return wrap(is_own.where(windows, 0).sum([-1]).reshape(windows.shape[:-1]) / lengths.unrounded(input.dtype))


def _adaptive(rank: int, input: Tensor, output_size: Any, *, averages: bool) -> Tensor:
    """Reduce over each dimension in turn, from the last."""
    _check_rank(input, rank)
    counts = list(output_size) if isinstance(output_size, Sequence) else [output_size] * rank
    if len(counts) != rank or any(count is not None and count < 0 for count in counts):
        raise RuntimeError(f"output_size must be one size or {rank}, but got {output_size}")

    def reduce(x: Tensor) -> Tensor:
        return x.mean(-1) if averages else x.max(-1).values

    for dim in range(-1, -rank - 1, -1):
        x, size = input.transpose(dim, -1), shape_of(input)[dim]
        count = size if counts[dim] is None else as_dim(counts[dim])
        if not count:
            pooled = reduce(x.unsqueeze(-2))[..., :0]
        elif (width := exact_quotient(size, count)) is not None:
            pooled = reduce(x.view(*shape_of(x)[:-1], count, width))
        elif is_symbolic(count):
            pooled = _gathered(x, count, averages)
        else:
            # An end rounds up. Counted back from `size`, it is plainly within it.
            bounds = [(i * size // count, size - (count - 1 - i) * size // count) for i in range(count)]
            pooled = cat([reduce(x.unsqueeze(-2).narrow(-1, start, end - start)) for start, end in bounds], -1)
        input = pooled.transpose(dim, -1)
    return input.contiguous()


def adaptive_avg_pool(rank: int, input: Tensor, output_size: Any) -> Tensor:
    """Average over as many windows as `output_size` asks for."""
    return _adaptive(rank, input, output_size, averages=True)


def adaptive_max_pool(rank: int, input: Tensor, output_size: Any, return_indices: bool) -> Tensor:
    """Take the largest element in each of as many windows as `output_size` asks for."""
    if return_indices:
        raise NotImplementedError("adaptive max pooling does not support return_indices")
    return _adaptive(rank, input, output_size, averages=False)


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
