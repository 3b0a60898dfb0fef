"""The iteration space of a kernel."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

from gradkiln.ir.layout import Layout, coalesce, dense, reshape
from gradkiln.ir.types import Shape


class Domain(NamedTuple):
    """Loop axes, of which some are `serial`: reduced over, or visited in order.

    A value in a kernel has an element either for every point or, if it has fewer, for every point of the
    parallel axes. Axes are split until each memory access is affine in them.
    """

    sizes: Shape
    serial: tuple[bool, ...]

    @staticmethod
    def of(shape: Shape, serial_axes: Collection[int] = ()) -> Domain:
        """Return the domain of fewest axes for `shape`."""
        sizes: list[int] = []
        serial: list[bool] = []
        for axis, size in enumerate(shape):
            if size == 1:
                continue
            if serial and serial[-1] == (axis in serial_axes):
                sizes[-1] *= size
            else:
                sizes.append(size)
                serial.append(axis in serial_axes)
        return Domain(tuple(sizes), tuple(serial))

    @property
    def numel(self) -> int:
        """The number of points."""
        return math.prod(self.sizes)

    @property
    def rows(self) -> int:
        """The number of points of the parallel axes."""
        return math.prod(size for size, serial in zip(self.sizes, self.serial, strict=True) if not serial)

    def pattern(self) -> Domain:
        """Return this domain with its splits undone."""
        return Domain.of(self.sizes, [axis for axis, serial in enumerate(self.serial) if serial])

    def split(self, shape: Shape) -> Domain | None:
        """Split axes so that each axis of `shape`, which spans all points or all rows, is a run of them."""
        per_row = math.prod(shape) != self.numel
        axes = list(zip(self.sizes, self.serial, strict=True))
        for boundary in dense(shape).strides:
            inside = 1
            for axis in reversed(range(len(axes))):
                size, serial = axes[axis]
                if per_row and serial:
                    continue
                if inside < boundary < inside * size:
                    if boundary % inside or inside * size % boundary:
                        return None
                    axes[axis : axis + 1] = [(inside * size // boundary, serial), (boundary // inside, serial)]
                    break
                inside *= size
        return Domain(tuple(size for size, _ in axes), tuple(serial for _, serial in axes))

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
        """Return a domain that serves the values of both, if there is one."""
        if any(other.serial) and not any(self.serial):
            return other.merge(self)
        if any(other.serial):
            return self.split(other.sizes) if self.pattern() == other.pattern() else None
        return self.split(other.sizes) if other.numel in (self.numel, self.rows) else None

    def strides(self, layout: Layout) -> tuple[int, ...]:
        """Return how far a layout that fits moves along each axis."""
        per_row = layout.numel != self.numel
        shape = tuple(1 if per_row and serial else size for size, serial in zip(self.sizes, self.serial, strict=True))
        fitted = reshape(layout, shape)
        assert fitted is not None, f"{layout} does not fit {self}"
        return tuple(stride if size > 1 else 0 for size, stride in zip(shape, fitted.strides, strict=True))
