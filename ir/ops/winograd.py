"""Winograd's F(4x4, 3x3) and F(2x2, 3x3) convolutions, which need a quarter and four ninths of the multiplications.

In the first, each 6x6 tile of the image, and each filter, is transformed; the channels are summed at each of the 36
positions; and the result is transformed back into a 4x4 tile of the response. The second has 4x4 and 2x2 tiles. It
suits a small image, whose few tiles would not repay reading so many transformed filters.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from gradkiln.ir.expr import Expr
from gradkiln.ir.layout import Layout, dense
from gradkiln.ir.ops.channels_last import Windows, channels_first, padded
from gradkiln.ir.ops.products import panel_width
from gradkiln.ir.sizes import hint
from gradkiln.ir.types import F32, Array, Shape, TensorType

_KERNEL = 3
# By the side of a tile of the response: where the polynomials are evaluated, besides at infinity. Those for 4 round
# several times less than the usual 0, ±1 and ±2.
_POINTS = {4: (0, 0.625, -0.625, 1.5, -1.5), 2: (0, 1, -1)}
# What a transformed element costs, in multiply-adds. It is less if there are so few that they stay in the caches.
_PER_ELEMENT, _PER_CACHED_ELEMENT, _CACHED_ELEMENTS = 45, 20, 1 << 21
# Reading a transformed filter from memory takes as long as multiplying it with so many tiles.
_TILES_PER_READ = 14
# The estimate must promise this share of the direct time, or less.
_MARGIN = 0.8


class _Transform(NamedTuple):
    """The rows of the matrix that transforms a tile along one axis, and the matrix that does so along both."""

    factor: tuple[float, ...]
    square: Array

    def of(self, tiles: Expr, shape: Shape, depth: int) -> Expr:
        """Transform the last `depth` axes. The matrix takes `shape`, which places its rows among the other axes."""
        square = tiles.create("constant", TensorType(F32, self.square.shape), value=self.square)
        return square.reshape(shape).apply("separable_contract", tiles, depth=depth, factor=self.factor)


@functools.cache
def _transforms(side: int) -> tuple[_Transform, ...]:
    """Return the transforms of a tile of the image, of a filter, and to a tile of the response."""

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(_POINTS[side], terms, increasing=True), np.eye(terms)[-1]])

    # Inverting leaves rounding errors where zeros belong.
    interpolation = np.linalg.inv(evaluation(side + _KERNEL - 1)).round(12) + 0.0
    factors = interpolation.T, evaluation(_KERNEL), evaluation(side).T
    return tuple(_Transform(tuple(m.ravel().tolist()), np.kron(m, m).astype(np.float32)) for m in factors)


def _transforming(elements: int) -> int:
    return elements * (_PER_CACHED_ELEMENT if elements <= _CACHED_ELEMENTS else _PER_ELEMENT)


def best_side(image: Expr, filters: Expr, size: Shape, windows: Windows) -> int | None:
    """Return the side of the quickest tile, if this convolution can be done here and would be quicker."""
    features, channels, *kernel = filters.shape
    plain = windows.stride == windows.dilation == (1, 1) and windows.groups == 1
    if not plain or kernel != [_KERNEL] * 2 or image.dtype is not F32 or max(windows.padding) >= _KERNEL:
        return None
    batch, features, channels, *points = map(hint, (image.shape[0], features, channels, *size))

    def cost(side: int) -> int:
        tiles, positions = batch * math.prod(-(-n // side) for n in points), (side + _KERNEL - 1) ** 2
        weights = positions * channels * features
        of_filters = 0 if filters.is_constant else _transforming(weights)
        of_tiles = _transforming(tiles * positions * (channels + features))
        return weights * max(tiles, _TILES_PER_READ) + of_filters + of_tiles

    side = min(_POINTS, key=cost)
    return side if cost(side) < _MARGIN * batch * math.prod(points) * _KERNEL**2 * channels * features else None


def response(image: Expr, filters: Expr, size: Shape, padding: Shape, side: int) -> Expr:
    """Convolve, in tiles of the response that have this `side`."""
    (batch, channels, *sizes), features = image.shape, filters.shape[0]
    of_image, of_filter, of_response = _transforms(side)
    span, width = side + _KERNEL - 1, panel_width(features)
    positions, panels = span**2, 1 if width == features else features // width
    down, across = counts = [-(-n // side) for n in size]
    after = [side * count + _KERNEL - 1 - n - pad for count, n, pad in zip(counts, sizes, padding, strict=True)]
    image = padded(image, padding, after)
    sample, row, column, _ = dense(image.shape).strides
    strides = 0, sample, side * row, side * column, 1, row, column
    tiles = image.view(Layout((1, batch, down, across, channels, span, span), strides))
    image = of_image.of(tiles, (positions, 1, 1, 1, 1, span, span), 2)
    # The transformed filters come out in panels of features, which the sums read where they lie.
    filters = filters.reshape((1, panels, width, channels, _KERNEL, _KERNEL)).permute((0, 1, 3, 4, 5, 2))
    filters = filters.apply("copy", why="Winograd's transform reads this in panels").permute((0, 1, 2, 5, 3, 4))
    filters = of_filter.of(filters, (positions, 1, 1, 1, _KERNEL, _KERNEL), 2)
    image = image.reshape((positions, 1, batch * down * across, 1, channels))
    sums = image.contract(filters.reshape((positions, panels, 1, channels, width)).transposed())
    sums = sums.reshape((positions, panels, batch, down, 1, across, 1, width)).permute((2, 3, 4, 5, 6, 1, 7, 0))
    result = of_response.of(sums, (1, 1, side, 1, side, 1, 1, positions), 1)
    result = result.reshape((batch, down * side, across * side, features))
    return channels_first(result.narrow(1, 0, size[0]).narrow(2, 0, size[1]))
