"""The ways in which an op loops over its elements, and where each point of the loops reads and writes.

Operands are described by layouts: each has the operand's shape, and gives its positions in the memory that holds it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gradkiln.ir.layout import Layout, broadcast_shapes, dense, replaced
from gradkiln.ir.types import Shape

Attrs = Mapping[str, Any]


def _without_axis(layout: Layout, axis: int, shape: Shape) -> Layout:
    """Return the part of an access over `shape` that does not depend on `axis`, where an index tensor decides."""
    return Layout(shape, replaced(layout.strides, axis, 0), layout.offset)


def _leading(layout: Layout, shape: Shape) -> Layout:
    """Return the access to the start of each block that a point of `shape` works on."""
    return layout.permuted(range(len(shape))).broadcast(shape)


class Iteration:
    """One point for each element of the last operand, in any order. The other ways override what differs."""

    def shape(self, operands: Sequence[Shape], attrs: Attrs) -> Shape:
        """Return the sizes of the loops."""
        return operands[-1]

    def reduction_axes(self, attrs: Attrs) -> Sequence[int]:
        """Return the loops whose points depend on each other: they are combined, or visited in order."""
        return ()

    def reads(self, shape: Shape, operands: Sequence[Layout], attrs: Attrs) -> list[Layout | None]:
        """Return the affine part of each operand's access over the loops, or None if it is not read."""
        return list(operands)

    def write(self, shape: Shape, result: Shape, attrs: Attrs) -> Layout:
        """Return the affine part of the access that stores the result."""
        return dense(result)

    def strided_writes(self, shape: Shape, result: Shape, attrs: Attrs) -> list[Layout]:
        """Return the accesses that store elsewhere than in row-major order. The loops must be split to suit them."""
        return []


class OverAxes(Iteration):
    """A reduction over the attribute `axes`."""

    def reduction_axes(self, attrs: Attrs) -> Sequence[int]:
        """Return the reduced axes."""
        return tuple(attrs["axes"])


class AlongAxis(Iteration):
    """A scan or a sort along the attribute `axis`."""

    def reduction_axes(self, attrs: Attrs) -> Sequence[int]:
        """Return the one axis."""
        return (attrs["axis"],)


class OverResults(Iteration):
    """A contraction: one point for each result. The loops over the last `depth` axes lie within the point."""

    def shape(self, operands: Sequence[Shape], attrs: Attrs) -> Shape:
        """Return the shape of the result."""
        a, b, *_ = operands
        return broadcast_shapes(a[: -attrs["depth"]], b[: -attrs["depth"]])

    def reads(self, shape: Shape, operands: Sequence[Layout], attrs: Attrs) -> list[Layout | None]:
        """Return where each operand's terms begin."""
        return [_leading(layout, shape) for layout in operands]


class OverHeads(Iteration):
    """Attention: one point for each sample and head. It reads whole matrices, and stores them at `layouts`."""

    def shape(self, operands: Sequence[Shape], attrs: Attrs) -> Shape:
        """Return the batch axes."""
        return operands[0][:-2]

    def reads(self, shape: Shape, operands: Sequence[Layout], attrs: Attrs) -> list[Layout | None]:
        """Return where each operand's matrix begins."""
        return [_leading(layout, shape) for layout in operands]

    def strided_writes(self, shape: Shape, result: Shape, attrs: Attrs) -> list[Layout]:
        """Return where each result's matrix begins."""
        return [layout.permuted(range(len(shape))) for layout in attrs["layouts"]]


class Once(Iteration):
    """A branch or a loop: one point, within which its bodies do all the reading and writing."""

    def shape(self, operands: Sequence[Shape], attrs: Attrs) -> Shape:
        """Return no loops."""
        return ()

    def reads(self, shape: Shape, operands: Sequence[Layout], attrs: Attrs) -> list[Layout | None]:
        """Return no accesses."""
        return [None] * len(operands)


class Gathering(Iteration):
    """One point for each index, which chooses the position in the source along `axis`."""

    def reads(self, shape: Shape, operands: Sequence[Layout], attrs: Attrs) -> list[Layout | None]:
        """Leave the indexed axis out of the source's access."""
        source, index = operands
        return [_without_axis(source, attrs["axis"], shape), index]


class OverRegion(Iteration):
    """One point for each element of the region `layout` of the first operand, which is written and not read."""

    def reads(self, shape: Shape, operands: Sequence[Layout], attrs: Attrs) -> list[Layout | None]:
        """Skip the base."""
        return [None, *operands[1:]]

    def write(self, shape: Shape, result: Shape, attrs: Attrs) -> Layout:
        """Return the region."""
        region: Layout = attrs["layout"]
        return region

    def strided_writes(self, shape: Shape, result: Shape, attrs: Attrs) -> list[Layout]:
        """Return the one access."""
        return [self.write(shape, result, attrs)]


class Scattering(OverRegion):
    """One point for each index, which chooses the position in the region along `axis`. Indices may collide."""

    def reduction_axes(self, attrs: Attrs) -> Sequence[int]:
        """Return the indexed axis, along which writes keep their order."""
        return (attrs["axis"],)

    def write(self, shape: Shape, result: Shape, attrs: Attrs) -> Layout:
        """Return the region, less the indexed axis."""
        return _without_axis(attrs["layout"], attrs["axis"], shape)
