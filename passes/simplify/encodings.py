"""Which values are decoded from narrow data, and how a view of such a value lies in that data.

By the time that a product is rewritten, the ops that decode its operands are decomposed or folded. So each is noted
as it is emitted.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gradkiln.ir.graph import Symbol, Value
from gradkiln.ir.layout import Layout, coalesce, compose, dense, is_reshape
from gradkiln.ir.op import Op
from gradkiln.ir.ops import OPS
from gradkiln.ir.ops.quantization import block_of
from gradkiln.ir.sizes import Dim, exact_quotient, is_symbolic
from gradkiln.ir.types import F32, I8, I32, U8, Shape, TensorType
from gradkiln.passes.simplify.movement import source_of


class Encoding(NamedTuple):
    """The operands of a `dequantize` whose result has `shape`, or narrow floats that are cast, as `data` alone.

    Codes are never -128 if `fake_quantize` made them, which `is_rounded` tells.
    """

    shape: Shape
    data: Symbol
    bits: int
    scales: Symbol | None = None
    zeros: Symbol | None = None
    is_rounded: bool = False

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


def _scaled(codes: Symbol, scales: Symbol) -> Encoding:
    zeros = codes.full(0, TensorType(codes.dtype, (1,) * len(codes.shape)))
    return Encoding(codes.shape, codes, 8, scales, zeros)


class Encodings:
    """The encodings of the values of a graph that is being built."""

    def __init__(self) -> None:
        self._of_roots: dict[Value, Encoding] = {}

    def behind(self, x: Symbol) -> Encoding | None:
        """Return the encoding of what `x` is a view of. The view's layout counts positions in that."""
        return self._of_roots.get(x.value.source()[0])

    def of(self, x: Symbol) -> Encoding | None:
        """Return the encoding of `x` itself."""
        encoding, layout = self.behind(x), x.value.source()[1]
        return encoding if encoding and encoding.shape == x.shape and is_reshape(layout, x.type.numel) else None

    def note(self, x: Symbol, encoding: Encoding) -> None:
        """Remember how a value is encoded."""
        root, layout = x.value.source()
        if is_reshape(layout, root.type.numel):
            self._of_roots[root] = encoding

    def decoded_by(self, op: Op, operands: Sequence[Symbol], attrs: Mapping[str, Any]) -> Encoding | None:
        """Return how an op's result is encoded. `codes.float() * scales` counts as `dequantize`, for constant codes."""
        if op is OPS["dequantize"] and operands[0].dtype is not I32:
            codes, scales, zeros = operands
            shape = op.result_types([x.type for x in operands], attrs)[0].shape
            return Encoding(shape, codes, attrs["bits"], scales, zeros)
        if op is OPS["cast"] and attrs["dtype"] is F32:
            (x,) = operands
            if x.dtype.is_narrow:
                return Encoding(x.shape, x, bits=16)
            if x.dtype in (I8, U8) and x.is_constant:
                return _scaled(x, x.full(1, TensorType(F32, (1,) * len(x.shape))))
        for x, factor in itertools.permutations(operands) if op is OPS["mul"] else ():
            (root, layout), (scales, spread) = x.value.source(), source_of(factor)
            is_cast = root.node and root.node.op is OPS["cast"] and root.node.inputs[0].type.dtype in (I8, U8)
            cast = self.behind(x) if is_cast else None
            if cast and is_reshape(layout, root.type.numel) and not is_symbolic(spread):
                return _scaled(cast.data.reshape(x.shape), scales.view(spread.without_repeats()))
        return None
