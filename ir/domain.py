"""The iteration space of a kernel."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

from gradkiln.ir.layout import Layout, coalesce, dense, reshape
from gradkiln.ir.sizes import Dim, exact_quotient, is_symbolic, possible
from gradkiln.ir.types import Shape


class Domain(NamedTuple):
    """Loop axes. `reduced` marks the reduction axes, whose points are combined or, as in a scan, visited in order.

    The others are parallel, and each point of them is a row. A value in a kernel has an element either for every
    point or, if it has fewer, for every row. Axes are split until each memory access is affine in them.
    """

    sizes: Shape
    reduced: tuple[bool, ...]

    @staticmethod
    def of(shape: Shape, reduction_axes: Collection[int] = ()) -> Domain:
        """Return the domain of fewest axes for `shape`."""
        sizes: list[Dim] = []
        reduced: list[bool] = []
        for axis, size in enumerate(shape):
            if size == 1:
                continue
            if reduced and reduced[-1] == (axis in reduction_axes):
                sizes[-1] *= size
            else:
                sizes.append(size)
                reduced.append(axis in reduction_axes)
        return Domain(tuple(sizes), tuple(reduced))

    @property
    def numel(self) -> Dim:
        """The number of points."""
        return math.prod(self.sizes)

    @property
    def row_shape(self) -> Shape:
        """The shape of a value with one element for each row."""
        return tuple(1 if reduced else size for size, reduced in zip(self.sizes, self.reduced, strict=True))

    @property
    def rows(self) -> Dim:
        """The number of points of the parallel axes."""
        return math.prod(self.row_shape)

    def pattern(self) -> Domain:
        """Return this domain with its splits undone."""
        return Domain.of(self.sizes, [axis for axis, reduced in enumerate(self.reduced) if reduced])

    def split(self, shape: Shape) -> Domain | None:
        """Split axes so that each axis of `shape`, which spans all points or all rows, is a run of them."""
        spans_all = math.prod(shape) == self.numel
        axes = list(zip(self.sizes, self.reduced, strict=True))
        for stride in dense(shape).strides:
            # From the innermost axis out, use up the points that one step of this stride covers.
            left = stride
            for axis, (size, reduced) in reversed(list(enumerate(axes))):
                if left == 1 or (reduced and not spans_all):
                    continue
                if (beyond := exact_quotient(left, size)) is not None:
                    left = beyond
                elif (pieces := exact_quotient(size, left)) is not None:
                    axes[axis : axis + 1] = [(pieces, reduced), (left, reduced)]
                    break
                else:
                    return None
        return Domain(tuple(size for size, _ in axes), tuple(reduced for _, reduced in axes))

    def fit(self, layouts: Iterable[Layout]) -> Domain | None:
        """Split axes until every layout is affine in them."""
        domain = self
        for layout in layouts:
            finer = domain.split(coalesce(layout).shape)
            if finer is None:
                return None
            domain = finer
        return domain

    def merge(self, other: Domain) -> Domain | None:
        """Return a domain that provably serves the values of both, if there is one."""
        if any(other.reduced) and not any(self.reduced):
            return other.merge(self)
        if any(other.reduced):
            return self.split(other.sizes) if self.pattern() == other.pattern() else None
        return self.split(other.sizes) if other.numel in (self.numel, self.rows) else None

    def strides(self, layout: Layout) -> tuple[Dim, ...]:
        """Return how far a layout that fits moves along each axis.

        A layout that spans a reduction axis of size 0 or 1 moves along it, so that an empty row touches no memory.
        """
        shape = self.sizes if layout.numel == self.numel else self.row_shape
        fitted = reshape(layout, shape)
        assert fitted is not None, f"{layout} does not fit {self}"
        return tuple(
            stride if possible(size > 1) else int(reduced and is_symbolic(size))
            for size, stride, reduced in zip(shape, fitted.strides, self.reduced, strict=True)
        )
