"""Sampling images at the points of a grid."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import read, shape_of, wrap
from gradkiln._pytorch.operators.nn.arguments import floats_of_one_dtype
from gradkiln._pytorch.operators.nn.filters import cubic
from gradkiln._pytorch.operators.nn.gradients import pulled_back
from gradkiln._pytorch.operators.record import translates
from gradkiln._tensor import Tensor
from gradkiln.ir.sizes import Dim, maximum
from gradkiln.ir.types import BOOL, I64, TensorType

# ATen's numbers for the modes of interpolation, and for those of padding.
_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


class _Tap(NamedTuple):
    """For each point, one of the positions along an axis that it is made from."""

    position: Operand
    weight: Operand


def _padded(position: Operand, size: Dim, padding: int, align_corners: bool) -> Operand:
    """Bring positions into the image, unless it is padded with zeros. Those on its border get no gradient."""
    if padding == _ZEROS:
        return position
    if padding == _REFLECTION:
        low, span = (0, maximum(size - 1, 1)) if align_corners else (-0.5, size)
        distance = (position < low).where(low - position, position - low)
        rest = distance - (distance.detached() / (2 * span)).apply("floor") * (2 * span)
        position = (rest < span).where(rest, rest.full(2 * span) - rest) + low
    return (position >= size - 1).where(position.full(size - 1), (position > 0).where(position, 0))


def _taps(coordinate: Operand, size: Dim, mode: int, padding: int, align_corners: bool) -> list[_Tap]:
    """Coordinates run from -1 to 1 between the outer pixels' centres if `align_corners`, or else their edges."""
    position = (
        (coordinate + 1) * (coordinate.full(size - 1) / 2)
        if align_corners
        else (coordinate + 1) * (coordinate.full(size) / 2) - 0.5
    )
    if mode == _CUBIC:
        below = position.detached().apply("floor")
        share = position - below
        distances = enumerate((share + 1, share, 1 - share, 2 - share), -1)
        return [_Tap(_padded(below + step, size, padding, align_corners), cubic(d)) for step, d in distances]
    position = _padded(position, size, padding, align_corners)
    if mode == _NEAREST:
        # The weight is 1, but gives the grid a gradient of zeros.
        return [_Tap(position.detached().apply("rint"), position.full(True, TensorType(BOOL, ())).where(1, position))]
    below = position.detached().apply("floor")
    return [_Tap(below, 1 - (position - below)), _Tap(below + 1, position - below)]


@translates("grid_sampler grid_sampler_2d grid_sampler_3d", accepts=floats_of_one_dtype)
def _grid_sample(input: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    (batch, channels, *sizes), points = shape_of(input), shape_of(grid)[1:-1]
    rank, shape = len(sizes), (batch, channels, math.prod(points))
    image = read(input).reshape((batch, channels, math.prod(sizes)))
    coordinates = read(grid).reshape((batch, 1, shape[2], rank))
    # A point's first coordinate is that of the image's last axis.
    columns = [coordinates.narrow(3, rank - 1 - axis, 1).reshape((batch, 1, shape[2])) for axis in range(rank)]
    axes = [_taps(column, size, mode, padding, align_corners) for column, size in zip(columns, sizes, strict=True)]
    terms = []
    for taps in itertools.product(*axes):
        index: Any = 0
        is_inside: Any = True
        weight: Any = 1
        for tap, size in zip(taps, sizes, strict=True):
            is_inside = (tap.position >= 0) & (tap.position < size) & is_inside
            index = is_inside.where(tap.position, 0).unrounded(I64) + index * size
            weight = tap.weight * weight
        terms.append(is_inside.where(image.apply("gather", index.broadcast(shape), axis=2), 0) * weight)
    return wrap(sum(terms[1:], terms[0]).reshape((batch, channels, *points)))


@translates("grid_sampler_2d_backward grid_sampler_3d_backward", accepts=floats_of_one_dtype)
def _grid_sample_backward(grad: Tensor, input: Tensor, grid: Tensor, *rest: Any) -> list[Tensor]:
    *settings, _ = rest
    return pulled_back(lambda image, points: _grid_sample(image, points, *settings), grad, input, grid)
