"""The three convolutions as implicit GEMMs over views of channels-last images. No patch is ever copied."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from gradkiln.ir.expr import Expr
from gradkiln.ir.layout import Layout, dense
from gradkiln.ir.op import require_fixed
from gradkiln.ir.ops.products import accumulator_of
from gradkiln.ir.sizes import Dim, maximum, minimum, possible, provable
from gradkiln.ir.sizes.estimates import typical
from gradkiln.ir.types import Shape, TensorType

_E = TypeVar("_E", bound=Expr)

# So many channels fill a register tile by themselves.
_WIDE = 32


class Windows(NamedTuple):
    """How a kernel moves over an image."""

    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int


def _times(a: Sequence[Dim], b: Sequence[Dim]) -> Shape:
    return tuple(x * y for x, y in zip(a, b, strict=True))


def _box(shape: Shape, starts: Sequence[Dim], sizes: Sequence[Dim]) -> Layout:
    layout = dense(shape)
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True), 1):
        layout = layout.sliced(axis, start, size)
    return layout


def padded(x: _E, before: Sequence[Dim], after: Sequence[Dim], border: _E | None = None) -> _E:
    """Return `[batch, channels, *S]` as `[batch, *S, channels]`, with zeros around each spatial axis.

    A `border` takes their place. It has one element, or one for each sample.
    """
    x = x.permute((0, *range(2, len(x.shape)), 1))
    batch, *sizes, channels = x.shape
    shape = (batch, *map(sum, zip(before, sizes, after, strict=True)), channels)
    base = border.broadcast(shape) if border else x.full(0, TensorType(x.dtype, shape))
    return base.apply("update", x, layout=_box(shape, before, sizes))


def channels_first(x: _E) -> _E:
    """Return `[batch, *S, channels]` as `[batch, channels, *S]`."""
    return x.permute((0, len(x.shape) - 1, *range(1, len(x.shape) - 1)))


def patches(image: _E, kernel: Shape, points: Shape, windows: Windows, border: _E | None = None) -> _E:
    """Return `[batch, *points, groups, 1, *kernel, channels of a group]`."""
    image = padded(image, windows.padding, windows.padding, border)
    sample, *units, _ = dense(image.shape).strides
    channels = image.shape[-1] // windows.groups
    shape = (image.shape[0], *points, windows.groups, 1, *kernel, channels)
    return image.view(
        Layout(shape, (sample, *_times(units, windows.stride), channels, 0, *_times(units, windows.dilation), 1))
    )


def grouped(filters: _E, groups: int) -> _E:
    """Return `[1, *ones, groups, features of a group, *kernel, channels of a group]`, to contract with `patches`."""
    features, channels, *kernel = filters.shape
    rank = len(kernel)
    split = filters.reshape((*(1,) * (rank + 1), groups, features // groups, channels, *kernel))
    return split.permute((*range(rank + 3), *range(rank + 4, 2 * rank + 4), rank + 3))


def _depthwise_channels_first(image: _E, filters: _E, size: Shape, windows: Windows) -> _E:
    """Weigh windows of an image that lies channels first. Transposing it would cost more than all the arithmetic."""
    (batch, channels, *sizes), kernel = image.shape, filters.shape[2:]
    shape = (batch, channels, *(n + 2 * pad for n, pad in zip(sizes, windows.padding, strict=True)))
    interior = _box(shape, (0, *windows.padding), image.shape[1:])
    image = image.full(0, TensorType(image.dtype, shape)).apply("update", image, layout=interior)
    sample, channel, *units = dense(shape).strides
    strides = sample, channel, *_times(units, windows.stride), *_times(units, windows.dilation)
    taps = image.view(Layout((batch, channels, *size, *kernel), strides))
    weights = filters.reshape((channels, *(1,) * len(size), *kernel))
    return (taps * weights).sum(range(-len(size), 0)).reshape((batch, channels, *size))


def response(image: _E, filters: _E, size: Shape, windows: Windows) -> _E:
    """Convolve."""
    (features, channels, *kernel), rank = filters.shape, len(size)
    is_depthwise = channels == 1 and features == windows.groups
    # This is the one layout that is chosen before the vote in `passes/simplify/layouts.py`. That vote hears only a
    # value's neighbours, and not the GEMMs that read it, nor the filters' gradient, which shares a channels-last padded
    # image. So within a network it would often leave the channels first, at the price of transposes and a second copy.
    if is_depthwise and image.is_graph_input and not image.dtype.is_narrow:
        return _depthwise_channels_first(image, filters, size, windows)
    result = patches(image, tuple(kernel), size, windows).contract(grouped(filters, windows.groups), rank + 1)
    return channels_first(result.reshape((image.shape[0], *size, features)))


def filters_gradient(image: _E, response: _E, size: Shape, windows: Windows) -> _E:
    """Correlate an image with a response."""
    (batch, features, *points), rank = response.shape, len(size)
    terms, group, own = range(rank + 1), rank + 1, rank + 2
    order = (group, *range(own + 1, 2 * rank + 4), own, *terms)
    right = response.reshape((batch, windows.groups, features // windows.groups, *points, *(1,) * (rank + 1)))
    right = right.permute((1, *range(rank + 3, 2 * rank + 4), 2, 0, *range(3, rank + 3)))
    result = patches(image, size, tuple(points), windows).permute(order).contract(right, rank + 1)
    result = result.permute((0, rank + 2, rank + 1, *range(1, rank + 1)))
    return result.reshape((features, image.shape[1] // windows.groups, *size))


class _Phases(NamedTuple):
    """Along one axis, neighbouring residues of the stride that equally many taps reach.

    Residue `r` of point `j` is the image's element `start + stride * j + r`. It takes, for each `u` below `taps`, the
    filter's element `last_tap + r - period * u` times the response's element `source + j + gap * u`.
    """

    residues: int
    points: Dim
    taps: int
    start: int
    last_tap: int
    period: int
    source: int
    gap: int

    def source_end(self) -> Dim:
        """Return the index after the last element of the response that is read."""
        return self.source + self.points + self.gap * (self.taps - 1)

    def image_end(self, stride: int) -> Dim:
        """Return the index after the last element of the image that is written."""
        return self.start + stride * (self.points - 1) + self.residues


def _cover(phases: Sequence[_Phases], size: Dim, stride: int) -> bool:
    """Whether the phases provably write every element along their axis of the image."""
    written = set()
    for phase in phases:
        for first in range(phase.start, phase.start + phase.residues):
            if first < stride and provable(first + stride * phase.points >= size):
                written.add(first % stride)
    return all(residue in written or provable(residue >= size) for residue in range(stride))


def _largest(sizes: Iterable[Dim], at_least: Dim) -> Dim:
    return functools.reduce(maximum, sizes, at_least)


def _phases(geometry: Shape, channels: Dim) -> list[_Phases]:
    size, kernel, points, stride, padding, dilation = geometry
    common = math.gcd(stride, dilation)
    period, gap, found = stride // common, dilation // common, []

    def kind(tap: int) -> tuple[int, int]:
        # Residues that go together share one range of points, and so some of their work lands in the padding.
        apart = dilation > 1 or (padding and stride == 2 and typical(channels) >= _WIDE)
        return len(range(tap, kernel, period)), tap if apart else 0

    for (taps, _), group in itertools.groupby(range(min(period, kernel)), kind):
        firsts = list(group)
        low = max(-((firsts[-1] * dilation - padding) // stride), 0)
        high = minimum((padding + size - 1 - firsts[0] * dilation) // stride + 1, points + (taps - 1) * gap)
        start, last_tap = firsts[0] * dilation + stride * low - padding, firsts[0] + period * (taps - 1)
        if possible(low < high):
            count = maximum(high - low, 0)
            found.append(_Phases(len(firsts), count, taps, start, last_tap, period, low - (taps - 1) * gap, gap))
    return found


def image_gradient(filters: _E, response: _E, size: Shape, windows: Windows) -> _E:
    """Convolve transposed. Each residue of the stride takes only the taps that reach it."""
    (batch, features, *points), (_, channels, *kernel), groups = response.shape, filters.shape, windows.groups
    require_fixed(tuple(kernel), "for a transposed convolution, the size of the kernel")
    # A lone window never moves, and the stride of its size needs one tap for each residue.
    strides = [
        k if count == gap == 1 else s
        for k, count, s, gap in zip(kernel, points, windows.stride, windows.dilation, strict=True)
    ]
    geometry = zip(size, kernel, points, strides, windows.padding, windows.dilation, strict=True)
    axes = [_phases(axis, channels) for axis in geometry]
    before = [max([0, *(-p.source for p in axis)]) for axis in axes]
    after = [_largest((p.source_end() for p in axis), count) - count for axis, count in zip(axes, points, strict=True)]
    source = padded(response, before, after)
    # Phases may write beyond the image on either side, so they get room there, which is cut off at the end.
    margins = [max([0, *(-p.start for p in axis)]) for axis in axes]
    extents = [
        margin + _largest((p.image_end(stride) for p in axis), n)
        for margin, axis, n, stride in zip(margins, axes, size, strides, strict=True)
    ]
    type = TensorType(accumulator_of(response.dtype, filters.dtype), (batch, *extents, groups * channels))
    covered = all(map(_cover, axes, size, strides))
    image = filters.create("empty", type) if covered else filters.full(0, type)

    own, ones, zeros = features // groups, (1,) * len(size), (0,) * len(size)
    (sample, *units, _), (feature, channel, *tap) = dense(source.shape).strides, dense(filters.shape).strides
    image_sample, *image_units, _ = dense(type.shape).strides
    for choice in itertools.product(*axes):
        residues, counts, taps, starts, last_taps, periods, sources, gaps = zip(*choice, strict=True)
        left = Layout(
            (batch, *counts, *ones, groups, 1, *taps, own),
            (sample, *units, *zeros, own, 0, *_times(units, gaps), 1),
            sum(_times(units, before)) + sum(_times(units, sources)),
        )
        right = Layout(
            (1, *ones, *residues, groups, channels, *taps, own),
            (0, *zeros, *tap, own * feature, channel, *(-step for step in _times(tap, periods)), feature),
            sum(_times(tap, last_taps)),
        )
        region = Layout(
            (batch, *counts, *residues, groups, channels),
            (image_sample, *_times(image_units, strides), *image_units, channels, 1),
            sum(_times(image_units, margins)) + sum(_times(image_units, starts)),
        )
        image = image.apply("update", source.view(left).contract(filters.view(right), len(size) + 1), layout=region)
    return channels_first(image.view(_box(type.shape, margins, size)))
