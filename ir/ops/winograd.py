"""Winograd's F(4x4, 3x3) convolution as three contractions, for a quarter of the multiplications.

Each 6x6 tile of the image, and each filter, is transformed; the channels are summed at each of the 36 positions; and
the result is transformed back into a 4x4 tile of the response.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from gradkiln.ir.expr import Expr
from gradkiln.ir.layout import Layout, dense
from gradkiln.ir.ops.channels_last import Windows, channels_first, padded
from gradkiln.ir.sizes import hint
from gradkiln.ir.types import F32, Array, Shape, TensorType

_KERNEL, _OUT = 3, 4
_IN = _KERNEL + _OUT - 1
# With infinity, where the polynomials are evaluated. These round several times less than the usual 0, ±1 and ±2.
_POINTS = (0, 0.625, -0.625, 1.5, -1.5)
# What transforming costs, in multiply-adds: for each channel and feature of a tile, and for each filter.
_PER_CHANNEL, _PER_FEATURE, _PER_FILTER = 2000, 1200, 300
# The estimate must promise this share of the direct time, or less.
_MARGIN = 0.7


@functools.cache
def _transforms() -> list[Array]:
    """Return the transforms of an image tile, a filter and a response tile, each as `[36, size, size]`."""

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])

    matrices = np.linalg.inv(evaluation(_IN)).T, evaluation(_KERNEL), evaluation(_OUT)
    return [np.kron(m, m).reshape(_IN**2, *(m.shape[1],) * 2).astype(np.float32) for m in matrices]


def wins(image: Expr, filters: Expr, size: Shape, windows: Windows) -> bool:
    """Whether this convolution can be done here, and would be quicker."""
    features, channels, *kernel = filters.shape
    plain = windows.stride == windows.dilation == (1, 1) and windows.groups == 1
    if not plain or kernel != [_KERNEL] * 2 or image.dtype is not F32 or max(windows.padding) >= _KERNEL:
        return False
    tiles, pairs = image.shape[0] * math.prod(-(-n // _OUT) for n in size), channels * features
    cost = tiles * (_IN**2 * pairs + _PER_CHANNEL * channels + _PER_FEATURE * features) + _PER_FILTER * pairs
    direct_cost = image.shape[0] * math.prod(size) * _KERNEL**2 * pairs
    return hint(cost) < _MARGIN * hint(direct_cost)


def response(image: Expr, filters: Expr, size: Shape, padding: Shape) -> Expr:
    """Convolve."""
    (batch, channels, *sizes), features, positions = image.shape, filters.shape[0], _IN**2
    of_image, of_filter, of_response = (
        image.create("constant", TensorType(F32, t.shape), value=t) for t in _transforms()
    )
    down, across = counts = [-(-n // _OUT) for n in size]
    after = [_OUT * count + _KERNEL - 1 - n - pad for count, n, pad in zip(counts, sizes, padding, strict=True)]
    image = padded(image, padding, after)
    sample, row, column, _ = dense(image.shape).strides
    tiles = Layout((1, batch, down, across, channels, _IN, _IN), (0, sample, _OUT * row, _OUT * column, 1, row, column))
    image = of_image.reshape((positions, 1, 1, 1, 1, _IN, _IN)).contract(image.view(tiles), 2)
    filters = filters.reshape((1, features, channels, _KERNEL**2)).permute((0, 2, 1, 3))
    filters = of_filter.reshape((positions, 1, 1, _KERNEL**2)).contract(filters)
    image = image.reshape((positions, batch * down * across, 1, channels))
    sums = image.contract(filters.reshape((positions, 1, channels, features)).transposed())
    sums = sums.reshape((positions, batch, down, 1, across, 1, features)).permute((1, 2, 3, 4, 5, 6, 0))
    result = of_response.reshape((positions, 1, 1, _OUT, 1, _OUT, 1)).permute((1, 2, 3, 4, 5, 6, 0)).contract(sums)
    result = result.reshape((batch, down * _OUT, across * _OUT, features))
    return channels_first(result.narrow(1, 0, size[0]).narrow(2, 0, size[1]))
