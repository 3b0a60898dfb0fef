"""Sampling images between their pixels. Each sample is a weighted sum of a few taps along each axis."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from gradkiln._core.recorder import Operand
from gradkiln.ir.expr import Expr
from gradkiln.ir.sizes import Dim, maximum
from gradkiln.ir.types import BOOL, I64, TensorType

_E = TypeVar("_E", bound=Expr)


def cubic(distance: _E, a: float = -0.75) -> _E:
    """Return the weight of Keys' cubic convolution at a distance from 0 to 2."""
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = ((distance * a - 5 * a) * distance + 8 * a) * distance - 4 * a
    return (distance <= 1).where(near, far)


class Tap(NamedTuple):
    """For each point, one of the positions along an axis that it is made from."""

    position: Operand
    weight: Operand


def linear_taps(position: Operand) -> list[Tap]:
    """Return the two pixels around each position."""
    below = position.detached().apply("floor")
    return [Tap(below, 1 - (position - below)), Tap(below + 1, position - below)]


def weighted_pixels(image: Operand, axes: Sequence[Sequence[Tap]]) -> list[Operand]:
    """Return a term for each choice of one tap an axis. Around the image there are zeros.

    The image is [batch, channels, *sizes], the taps are [batch, 1, *points], and a term is [batch, channels, *points].
    """
    batch, channels, *sizes = image.shape
    pixels, terms = image.reshape((batch, channels, math.prod(sizes))), []
    for taps in itertools.product(*axes):
        index: Any = 0
        is_inside: Any = True
        weight: Any = 1
        for tap, size in zip(taps, sizes, strict=True):
            is_inside = (tap.position >= 0) & (tap.position < size) & is_inside
            index = is_inside.where(tap.position, 0).unrounded(I64) + index * size
            weight = tap.weight * weight
        points = index.shape[2:]
        listed = index.reshape((batch, 1, math.prod(points))).broadcast((batch, channels, math.prod(points)))
        taken = pixels.apply("gather", listed, axis=2).reshape((batch, channels, *points))
        terms.append(is_inside.where(taken, 0) * weight)
    return terms


def _padded(position: Operand, size: Dim, padding: str, align_corners: bool) -> Operand:
    """Bring positions into the image, unless it is padded with zeros. Those on its border get no gradient."""
    if padding == "zeros":
        return position
    if padding == "reflection":
        low, span = (0, maximum(size - 1, 1)) if align_corners else (-0.5, size)
        distance = (position < low).where(low - position, position - low)
        rest = distance - (distance.detached() / (2 * span)).apply("floor") * (2 * span)
        position = (rest < span).where(rest, rest.full(2 * span) - rest) + low
    return (position >= size - 1).where(position.full(size - 1), (position > 0).where(position, 0))


def _taps(coordinate: Operand, size: Dim, mode: str, padding: str, align_corners: bool) -> list[Tap]:
    """Coordinates run from -1 to 1 between the outer pixels' centres if `align_corners`, or else their edges."""
    position = (
        (coordinate + 1) * (coordinate.full(size - 1) / 2)
        if align_corners
        else (coordinate + 1) * (coordinate.full(size) / 2) - 0.5
    )
    if mode == "cubic":
        below = position.detached().apply("floor")
        share = position - below
        distances = enumerate((share + 1, share, 1 - share, 2 - share), -1)
        return [Tap(_padded(below + step, size, padding, align_corners), cubic(d)) for step, d in distances]
    position = _padded(position.apply("rint") if mode == "rounded" else position, size, padding, align_corners)
    if mode == "linear":
        return linear_taps(position)
    # The weight is 1, but gives the grid a gradient of zeros.
    return [Tap(position.detached().apply("rint"), position.full(True, TensorType(BOOL, ())).where(1, position))]


def sample_grid(image: Operand, grid: Operand, mode: str, padding: str, align_corners: bool) -> Operand:
    """As PyTorch's `grid_sample`. The `mode` is "linear", "cubic", "nearest" or "rounded".

    The last is ONNX's nearest, which rounds before it reflects, and so differs at ties.
    """
    (batch, channels, *sizes), points = image.shape, grid.shape[1:-1]
    rank, count = len(sizes), math.prod(points)
    coordinates = grid.reshape((batch, 1, count, rank))
    # A point's first coordinate is that of the image's last axis.
    columns = [coordinates.narrow(3, rank - 1 - axis, 1).reshape((batch, 1, count)) for axis in range(rank)]
    axes = [_taps(column, size, mode, padding, align_corners) for column, size in zip(columns, sizes, strict=True)]
    first, *others = weighted_pixels(image, axes)
    return sum(others, first).reshape((batch, channels, *points))
