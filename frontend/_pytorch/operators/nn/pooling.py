"""Pooling, and the other ops on sliding windows."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from gradkiln._core.tensors import as_dim, read, shape_of, wrap
from gradkiln._ops.creation import arange
from gradkiln._pytorch.operators.nn.gradients import backward_of, pulled_back
from gradkiln._pytorch.operators.record import translates
from gradkiln._tensor import Tensor
from gradkiln.ir.sizes import possible
from gradkiln.ir.types import TensorType
from gradkiln.nn import functional
from gradkiln.nn.functional._convolution import Sizes, per_axis
from gradkiln.nn.functional._pooling import (
    Axis,
    adaptive_avg_pool,
    adaptive_windows_of,
    avg_pool,
    max_pool,
    pooling_axes,
    window_elements,
    windows_of,
)


def _of_floats(input: Any, *settings: Any) -> bool:
    return bool(input.dtype.is_floating_point)


def _adaptive_avg_pool_backward(rank: int, grad: Tensor, input: Tensor) -> Tensor:
    return pulled_back(lambda x: adaptive_avg_pool(rank, x, grad.shape[-rank:]), grad, input)[0]


def _separable_maxima(
    rank: int, input: Tensor, windows_along: Callable[[Tensor, int], Tensor]
) -> tuple[Tensor, Tensor]:
    """Return maxima and their indices. The function cuts a dimension, which it is given last, into windows.

    Reducing the last dimension first finds the first of equal maxima.
    """
    sizes = input.shape[-rank:]
    values, indices = input, arange(math.prod(sizes), device=input.device).view(sizes).expand(input.shape)
    for dim in range(-1, -rank - 1, -1):
        windows, places = (windows_along(x.transpose(dim, -1), dim) for x in (values, indices))
        largest, first = windows.max(-1, keepdim=True)
        values, indices = (x.squeeze(-1).transpose(dim, -1) for x in (largest, places.gather(-1, first)))
    return values.contiguous(), indices.contiguous()


def _adaptive_max_pool(rank: int, input: Tensor, output_size: Any) -> tuple[Tensor, Tensor]:
    return _separable_maxima(rank, input, lambda x, dim: wrap(adaptive_windows_of(x, as_dim(output_size[dim]))[0]))


def _fractional_max_pool(
    rank: int, input: Tensor, kernel: Any, output_size: Any, samples: Tensor
) -> tuple[Tensor, Tensor]:
    """Each channel's `samples` shift its windows. In two dimensions they start with the last, but not in three."""
    samples = (samples if input.ndim == rank + 2 else samples[0])[..., *(None,) * (rank - 1), :]

    def windows_along(x: Tensor, dim: int) -> Tensor:
        count, room = output_size[dim], x.size(-1) - kernel[dim]
        shift, number = samples[..., -1 - dim if rank == 2 else dim, None], arange(count, device=x.device)
        step = shift.new_full((), room) / max(count - 1, 1)
        starts = (((number + shift) * step).long() - (shift * step).long()).masked_fill(number == count - 1, room)
        places = (starts[..., None] + arange(kernel[dim], device=x.device)).flatten(-2)
        return x.gather(-1, places.expand(*x.shape[:-1], -1)).unflatten(-1, (count, kernel[dim]))

    return _separable_maxima(rank, input, windows_along)


def _scattered(rank: int, grad: Tensor, input: Tensor, *rest: Any) -> Tensor:
    """Add each element of a gradient at its index in the flattened image. The last argument holds the indices."""
    *batch, channels = shape_of(input)[:-rank]
    # Convolutions leave the channels last, and there neighbouring elements go to neighbouring places.
    g, indices = (read(x.movedim(len(batch), -1).flatten(len(batch), -2)) for x in (grad, rest[-1]))
    sizes = shape_of(input)[-rank:]
    zeros = g.full(0, TensorType(g.dtype, (*batch, math.prod(sizes), channels)))
    image = zeros.scatter(indices, g, len(batch), accumulate=True).reshape((*batch, *sizes, channels))
    return wrap(image).movedim(-1, len(batch)).clone()


def _max_pool_backward(rank: int, grad: Tensor, input: Tensor, *rest: Any) -> Tensor:
    """Windows that overlap would take a pass over the image for each of their elements, so those scatter."""
    *settings, indices = rest
    axes = pooling_axes(rank, input, *settings)
    if any(possible(axis.span > axis.stride) for axis in axes):
        return _scattered(rank, grad, input, indices)
    return pulled_back(lambda x: window_elements(x, axes, indices), grad, input)[0]


translates("avg_pool1d", accepts=_of_floats)(functional.avg_pool1d)
for _rank in (1, 2, 3):
    translates(f"max_pool{_rank}d")(functools.partial(max_pool, _rank, return_indices=False))
    translates(f"max_pool{_rank}d_with_indices")(functools.partial(max_pool, _rank, return_indices=True))
    translates(f"adaptive_avg_pool{_rank}d")(functools.partial(adaptive_avg_pool, _rank))
    translates(f"adaptive_max_pool{_rank}d")(functools.partial(_adaptive_max_pool, _rank))
for _rank in (2, 3):
    translates(f"fractional_max_pool{_rank}d")(functools.partial(_fractional_max_pool, _rank))
    translates(f"max_pool{_rank}d_with_indices_backward")(functools.partial(_max_pool_backward, _rank))
    translates(f"avg_pool{_rank}d", accepts=_of_floats)(functools.partial(avg_pool, _rank))
    translates(f"avg_pool{_rank}d_backward")(backward_of(functools.partial(avg_pool, _rank)))
    translates(f"_adaptive_avg_pool{_rank}d")(functools.partial(adaptive_avg_pool, _rank))
    translates(f"_adaptive_avg_pool{_rank}d_backward")(functools.partial(_adaptive_avg_pool_backward, _rank))
    translates(f"adaptive_max_pool{_rank}d_backward fractional_max_pool{_rank}d_backward")(
        functools.partial(_scattered, _rank)
    )


@translates("im2col")
def _im2col(input: Tensor, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Tensor:
    pads = per_axis("padding", padding, 2, 0)
    settings = (
        per_axis("kernel_size", kernel, 2),
        per_axis("stride", stride, 2),
        pads,
        pads,
        per_axis("dilation", dilation, 2),
    )
    windows = windows_of(input, list(map(Axis, shape_of(input)[-2:], *settings, (False, False))), 0)
    *batch, channels, rows, columns, height, width = windows.shape
    lead = len(batch) + 1
    patches = windows.permute((*range(lead), lead + 2, lead + 3, lead, lead + 1))
    return wrap(patches.reshape((*batch, channels * height * width, rows * columns)))


@translates("col2im", accepts=_of_floats)
def _col2im(columns: Tensor, output_size: Any, kernel: Sizes, *settings: Sizes) -> Tensor:
    """It is the transpose of `im2col`."""
    *batch, rows, _ = columns.shape
    image = columns.new_empty(*batch, rows // math.prod(per_axis("kernel_size", kernel, 2)), *output_size)
    return pulled_back(lambda x: _im2col(x, kernel, *settings), columns, image)[0]
