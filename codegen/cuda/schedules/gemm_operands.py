"""How a thread reads one element of a GEMM's operand from global memory, and decodes it if it is narrow."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from gradkiln.codegen.cuda.emitter import Reg
from gradkiln.codegen.cuda.point import Point, dot
from gradkiln.codegen.loops.kernel import Access, Axes, Gemm, GemmAxes, Table
from gradkiln.codegen.loops.scalar import cast
from gradkiln.ir.types import F32, I32, DType


class GlobalMatrix(NamedTuple):
    """A or B, whose numbers are of `dtype`. Its own `axes` are those of M or of N.

    With `scales` it holds codes, which may be `nibbles`: two of the last axis of K in each byte.
    """

    dtype: DType
    access: Access
    axes: Axes
    k_axes: Axes
    k_strides: Sequence[int]
    scales: Table | None = None
    zeros: Table | None = None
    zero: int = 0
    nibbles: bool = False

    @property
    def has_closer_terms(self) -> bool:
        """Whether its terms lie closer together than its rows or columns."""
        return abs(self.k_strides[-1]) < (abs(self.access.strides[max(self.axes)]) if self.axes else math.inf)

    def reader(self, point: Point) -> Callable[[Mapping[int, Reg]], Reg]:
        """Return a function from the indices of K to the number there, in the row or column of `point`."""
        fn, params, start = point.ctx.fn, point.ctx.params, point.offset(self.access)

        def entry(table: Table, k: Mapping[int, Reg]) -> Reg:
            groups = {axis: k[axis] for axis in range(len(table.k_strides))}
            return params[table.access.param].load(point.offset(table.access) + dot(fn, groups, table.k_strides))

        def read(k: Mapping[int, Reg]) -> Reg:
            last = len(self.k_strides) - 1
            byte, half = divmod(k[last], 2) if self.nibbles else (k[last], None)
            element = params[self.access.param].load(start + dot(fn, {**k, last: byte}, self.k_strides))
            if not self.scales:
                return cast(element, self.dtype)
            code = cast(element, I32)
            if half is not None:
                low = ((code & 15) ^ 8) - 8 if element.dtype.is_signed else code & 15
                code = half.eq(0).select(low, code >> 4)
            if self.zeros:
                code -= cast(entry(self.zeros, k), I32)
            return cast(code - self.zero, F32) * cast(entry(self.scales, k), F32)

        return read


def operands_of(gemm: Gemm, axes: GemmAxes) -> tuple[GlobalMatrix, GlobalMatrix]:
    """Return A and B. If B is decoded, K gets one more axis, for the terms of a word."""
    decoding = gemm.decoding
    sizes, unit = ((*gemm.k_sizes, gemm.a_k_strides[-1]), (1,)) if decoding else (gemm.k_sizes, ())
    a = GlobalMatrix(gemm.dtype, gemm.a, axes.m, dict(enumerate(sizes)), gemm.a_k_strides + unit)
    b = GlobalMatrix(gemm.dtype, gemm.b, axes.n, dict(enumerate(sizes)), gemm.b_k_strides + unit)
    if not decoding:
        return a, b
    b = b._replace(scales=decoding.scales, zeros=decoding.zeros, zero=decoding.zero, nibbles=decoding.bits == 4)
    return a._replace(scales=next(iter(decoding.a_tables), None)), b
