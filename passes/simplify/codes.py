"""Moves narrow data as the numbers that it encodes were moved, by views, padding and pooling."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from gradkiln.ir.graph import Node, Symbol, Value
from gradkiln.ir.layout import Layout, compose, dense
from gradkiln.ir.ops import OPS
from gradkiln.ir.types import BF16, F32, I8, I32, U8, DType, TensorType, convert_scalar
from gradkiln.passes.simplify.encodings import Encodings
from gradkiln.passes.simplify.movement import fill_of, source_of

# So many ops are followed back from a value. Each may have several operands.
_REACH = 10
# With a scale in this range, quantising gives back the very codes that were dequantised.
_LEAST_SCALE, _LARGEST_SCALE = 1e-30, 1e30
# These commute with a function of each element that never decreases.
_ORDER_KEEPING = {OPS[name] for name in ("view", "copy", "update", "concat", "max", "min", "maximum", "minimum")}


class Codes(NamedTuple):
    """A value that is `(codes - zeros) * scales`, or without `scales` that difference in int32.

    The zero points and the scales broadcast to the codes, and have size 1 along each axis where they are constant.
    """

    codes: Symbol
    zeros: Symbol
    scales: Symbol | None

    def is_uniform(self, axes: range) -> bool:
        """Whether one zero point and one scale serve all along some axes."""
        return all(table.shape[axis] == 1 for table in (self.zeros, self.scales) if table for axis in axes)

    def each(self, function: Callable[[Symbol], Symbol]) -> Codes:
        """Rearrange the axes of the codes, the zero points and the scales alike."""
        return Codes(function(self.codes), function(self.zeros), self.scales and function(self.scales))

    def view(self, layout: Layout) -> Codes | None:
        """Return a view of the value, if strides can express that of its zero points and scales."""

        def viewed(table: Symbol) -> Symbol | None:
            if table.type.numel == 1:
                return table.reshape((1,) * len(layout.shape))
            spread = compose(layout, dense(table.shape).broadcast(self.codes.shape))
            return spread and table.view(spread.without_repeats())

        zeros, scales = viewed(self.zeros), self.scales and viewed(self.scales)
        return Codes(self.codes.view(layout), zeros, scales) if zeros and (scales or not self.scales) else None


def _compact(table: Symbol) -> Symbol:
    """Return a table without the axes along which it is known to be constant: as a fill, if it is one number."""
    root, layout = source_of(table)
    number = fill_of(root)
    if root.is_constant and root.value.node:
        array = root.value.node.attrs["value"]
        number = array.flat[0].item() if (array == array.flat[0]).all() else None
    if number is None:
        return root.view(layout.without_repeats())
    return table.full(number, TensorType(table.dtype, (1,) * len(table.shape)))


def with_sign(codes: Symbol, dtype: DType) -> Symbol:
    """Move bytes by 128, if need be, into the range of `dtype`. All views of them share that work."""
    if codes.dtype is dtype:
        return codes
    root, layout = source_of(codes)
    node = root.value.node
    if node and node.op is OPS["xor"] and fill_of(Symbol(root.builder, node.inputs[1])) in (128, -128):
        cast = node.inputs[0].node
        if cast and cast.op is OPS["cast"] and cast.inputs[0].type.dtype is dtype:
            return Symbol(root.builder, cast.inputs[0]).view(layout)
    return root.cast(dtype).zip("xor", 128).view(layout)


class Tracer:
    """Follows values of an old graph back to those that have `encodings` in the new, where `symbols` stand for them."""

    def __init__(self, symbols: Mapping[Value, Symbol], encodings: Encodings) -> None:
        self._symbols = symbols
        self._encodings = encodings

    def bfloat16(self, value: Value, reach: int = _REACH) -> Symbol | None:
        """Return a float32 value as the bfloat16 from which it was widened."""
        node = value.node
        if node and node.op.is_view and reach:
            source = self.bfloat16(node.inputs[0], reach - 1)
            return source and source.view(node.attrs["layout"])
        encoding = self._encodings.of(self._symbols[value])
        return encoding.data if encoding and encoding.data.dtype is BF16 else None

    def codes(self, value: Value, dtype: DType) -> Codes | None:
        """Return a value as bytes of `dtype`, if it comes from bytes of either sign."""
        return self._codes(value, dtype, _REACH)

    def _codes(self, value: Value, dtype: DType | None, reach: int) -> Codes | None:
        node = value.node
        if not node or not reach or value.type.is_empty:
            return None
        if node.op.is_view or node.op is OPS["copy"]:
            source = self._codes(node.inputs[0], dtype, reach - 1)
            return source and source.view(node.attrs.get("layout", dense(value.type.shape)))
        if node.op is OPS["update"]:
            return self._padded(node, dtype, reach - 1)
        found = self._centred(node, reach - 1) if value.type.dtype is I32 else self._dequantized(value)
        if not found or not dtype:
            return found
        return Codes(with_sign(found.codes, dtype), _compact(with_sign(found.zeros, dtype)), found.scales)

    def _dequantized(self, value: Value) -> Codes | None:
        """Return the encoding of a value, if it is bytes whose scales and zero points broadcast."""
        encoding = self._encodings.of(self._symbols[value])
        if not encoding or encoding.bits != 8 or not encoding.scales or not encoding.zeros:
            return None
        codes, scales, zeros = encoding.data, encoding.scales, encoding.zeros
        sizes = (pair for table in (scales, zeros) for pair in zip(table.shape, codes.shape, strict=True))
        if not all(count in (1, size) for count, size in sizes):
            return None
        return Codes(codes, _compact(zeros), _compact(scales.cast(F32)))

    def _centred(self, node: Node, reach: int) -> Codes | None:
        """Match bytes that are widened to int32, perhaps less zero points that a byte of their type can hold."""
        ones = (1,) * len(node.types[0].shape)
        if node.op is OPS["cast"] and node.inputs[0].type.dtype in (U8, I8):
            codes = self._symbols[node.inputs[0]]
            return Codes(codes, codes.full(0, TensorType(codes.dtype, ones)), None)
        plain = self._codes(node.inputs[0], None, reach) if node.op is OPS["sub"] else None
        if not plain or plain.scales or fill_of(plain.zeros) != 0:
            return None
        dtype, number = plain.codes.dtype, fill_of(self._symbols[node.inputs[1]])
        if number is not None and convert_scalar(number, dtype) == number:
            return plain._replace(zeros=plain.codes.full(number, TensorType(dtype, ones)))
        zeros = self._codes(node.inputs[1], None, reach)
        if not zeros or zeros.codes.dtype is not dtype or fill_of(zeros.zeros) != 0:
            return None
        return plain._replace(zeros=_compact(zeros.codes))

    def _padded(self, node: Node, dtype: DType | None, reach: int) -> Codes | None:
        """Match a value that is written into zeros. Their code is the zero point."""
        base, value = node.inputs
        inner = self._codes(value, dtype, reach) if fill_of(self._symbols[base]) == 0 else None
        if not inner or not inner.is_uniform(range(len(value.type.shape))):
            return None
        shape = base.type.shape
        zeros, scales = inner.zeros.reshape((1,) * len(shape)), inner.scales and inner.scales.reshape((1,) * len(shape))
        return Codes(zeros.broadcast(shape).apply("update", inner.codes, **node.attrs), zeros, scales)

    def scale(self, node: Node) -> float | None:
        """Return the scale of a `quantize` or `dequantize`, if it has one only: known, positive and not extreme."""
        scales = self._symbols[node.inputs[1]]
        scale = None if node.types[0].is_empty else fill_of(_compact(scales.cast(F32)))
        return scale if scale is not None and _LEAST_SCALE < scale < _LARGEST_SCALE else None

    def undoes(self, dequantize: Node, quantize: Node) -> bool:
        """Whether the two have the same `scale`, and the same single zero point."""
        zeros = [fill_of(_compact(self._symbols[node.inputs[2]])) for node in (dequantize, quantize)]
        is_alike = zeros[0] == zeros[1] is not None and self.scale(dequantize) == self.scale(quantize) is not None
        return is_alike and dequantize.attrs["bits"] == 8

    def moved_codes(self, node: Node, scale: float) -> Symbol | None:
        """Return the result of a `quantize` from codes whose numbers were only moved and compared, as in pooling."""
        zeros = self._symbols[node.inputs[2]]
        if (zero := fill_of(_compact(zeros))) is None:
            return None

        def codes_of(value: Value, reach: int) -> Symbol | None:
            x, source, ones = self._symbols[value], value.node, (1,) * len(value.type.shape)
            if (number := fill_of(x)) is not None:
                tables = x.full(scale, TensorType(F32, ones)), x.full(zero, TensorType(zeros.dtype, ones))
                return x.apply("quantize", *tables) if number == number else None
            if source and source.op is OPS["dequantize"] and not value.type.is_empty:
                found = self.codes(value, zeros.dtype)
                is_alike = found and found.scales and (fill_of(found.scales), fill_of(found.zeros)) == (scale, zero)
                return found.codes if found and is_alike else None
            if source and reach and source.op is OPS["relu"]:
                codes = codes_of(source.inputs[0], reach - 1)
                return codes and codes.zip("maximum", zero)
            if not source or not reach or source.op not in _ORDER_KEEPING:
                return None
            operands = []
            for operand in source.inputs:
                if not (codes := codes_of(operand, reach - 1)):
                    return None
                operands.append(codes)
            return x.emit(source.op.name, operands, source.attrs)[0]

        return codes_of(node.inputs[0], _REACH)
