"""Values that are decoded from narrow data, and how a view of such a value lies in that data."""

from __future__ import annotations

from typing import NamedTuple

from gradkiln.ir.graph import Symbol
from gradkiln.ir.layout import Layout, coalesce, compose, dense
from gradkiln.ir.ops.quantization import block_of
from gradkiln.ir.sizes import Dim, exact_quotient, is_symbolic
from gradkiln.ir.types import Shape


class Encoding(NamedTuple):
    """The operands of a `dequantize` whose result has `shape`, or narrow floats that are cast, as `data` alone."""

    shape: Shape
    data: Symbol
    bits: int
    scales: Symbol | None = None
    zeros: Symbol | None = None

    def _spread(self, table: Symbol) -> Layout:
        """Return which element of the scales or zero points serves each number."""
        axes = zip(table.shape, block_of(self.shape, table.shape), dense(table.shape).strides, strict=True)
        sizes, strides = zip(*(axis for count, size, step in axes for axis in ((count, step), (size, 0))), strict=True)
        return Layout(sizes, strides)

    def blocks_along(self, layout: Layout) -> Shape:
        """Return the shape of a layout of the numbers, with its axes split where a block of the scales ends."""
        tables = [table for table in (self.scales, self.zeros) if table is not None and table.shape]
        units = {unit for table in tables for unit in dense(coalesce(self._spread(table)).shape).strides}
        shape: list[Dim] = []
        for size, stride in zip(layout.shape, layout.strides, strict=True):
            for unit in sorted((unit for unit in units if not is_symbolic(unit)), reverse=True):
                length = exact_quotient(unit, stride) if stride != 0 else None
                if length and length > 1 and size > length and size % length == 0:
                    shape.append(size // length)
                    size = length
            shape.append(size)
        return tuple(shape)

    def by_group(self, table: Symbol, layout: Layout) -> Symbol | None:
        """Return the scales or zero points for a layout of the numbers, if each serves a whole run of its last axis."""
        spread = compose(layout, self._spread(table)) if table.shape else Layout(layout.shape, (0,) * len(layout.shape))
        if spread is None or spread.strides[-1] != 0:
            return None
        return table.view(spread.permuted(range(len(layout.shape) - 1)))
