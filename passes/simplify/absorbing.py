"""Lets products and gathers read narrow weights themselves, so that the widened weight is never computed.

`dequantize` and `cast` are emitted as ever, for readers that need all the numbers. Without any, they are dead code.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradkiln.ir.domain import Domain
from gradkiln.ir.graph import Builder, Graph, Symbol
from gradkiln.ir.layout import Layout, broadcast_shapes, coalesce, dense, inverse_order, reshape
from gradkiln.ir.op import Op
from gradkiln.ir.ops import OPS
from gradkiln.ir.ops.decoding import LONGEST_GROUP, Operands
from gradkiln.ir.ops.movement import strided
from gradkiln.ir.ops.products import WORD_BYTES
from gradkiln.ir.ops.quantization import block_of, unpacked
from gradkiln.ir.sizes import Dim, is_symbolic, possible
from gradkiln.ir.types import I8, I32, Shape, TensorType
from gradkiln.passes.simplify.encodings import Encoding, Encodings
from gradkiln.passes.simplify.folding import static_array
from gradkiln.passes.simplify.movement import fill_of, source_of
from gradkiln.passes.simplify.rewriter import Rewriter

# With fewer, most lanes of a register tile would idle.
_FEWEST_COLUMNS = 16


def _along(layout: Layout, depth: int) -> Layout:
    """Return the summed axes of an operand."""
    return layout.permuted(range(len(layout.shape) - depth, len(layout.shape)))


def _regrouped(layout: Layout, depth: int, terms: Shape) -> Layout | None:
    """Give the summed axes of an operand another shape."""
    along = reshape(_along(layout, depth), terms)
    return along and Layout(layout.shape[:-depth] + terms, layout.strides[:-depth] + along.strides, layout.offset)


def _grouping(a: Layout, b: Layout, depth: int, encodings: tuple[Encoding | None, Encoding]) -> Shape | None:
    """Return a shape for the terms that ends in groups of whole words, and in groups that follow one another in `a`."""
    domain: Domain | None = Domain.of(a.shape[-depth:])
    for layout, encoding in zip((a, b), encodings, strict=True):
        along = coalesce(_along(layout, depth))
        domain = domain and domain.split(encoding.blocks_along(along) if encoding else along.shape)
    per_word = 8 * WORD_BYTES // encodings[1].bits
    if not domain or not domain.sizes or domain.sizes[-1] % per_word:
        return None
    *outer, run = domain.sizes
    group = max(size for size in range(per_word, LONGEST_GROUP + 1, per_word) if run % size == 0)
    runs = (_regrouped(layout, depth, domain.sizes) for layout in (a, b))
    if group == run and outer and all(x and x.strides[-2] == run * x.strides[-1] for x in runs):
        return domain.sizes
    return (*outer, run // group, group)


def _in_words(layout: Layout, unit: int) -> Layout:
    """Split the last axis into words of so many elements."""
    *shape, size = layout.shape
    *strides, step = layout.strides
    return Layout((*shape, size // unit, unit), (*strides, step * unit, step), layout.offset)


def _lengthened(x: Symbol, size: Dim) -> Symbol:
    """Pad the last axis with zeros."""
    type = TensorType(x.dtype, (*x.shape[:-1], size))
    return x.full(0, type).apply("update", x, layout=dense(type.shape).sliced(len(x.shape) - 1, 0, x.shape[-1]))


class Absorber(Rewriter):
    """A rewriter that remembers which values are decoded from narrow data."""

    def __init__(self, old: Graph) -> None:
        super().__init__(old)
        self.encodings = Encodings()

    def _rewrite(self, op: Op, operands: Sequence[Symbol], attrs: Mapping[str, Any]) -> Any:
        if op is OPS["contract"]:
            a, b = operands
            # Narrow floats that are an input on the left are activations.
            left = self._weight(a)
            is_on_the_left = left and (left.data.is_constant or left.scales is not None)
            for x, w in [(a, b), (b, a)] if is_on_the_left else [(a, b)]:
                if product := self._product(x, w, attrs["depth"]) or self._padded_product(x, w, attrs["depth"]):
                    return product
        if op is OPS["gather"] and (rows := self._gather(operands[0], operands[1], attrs["axis"])):
            return rows
        result = super()._rewrite(op, operands, attrs)
        if op is OPS["fake_quantize"]:
            if not result.value.source()[0].traits.is_static and (encoding := self.encodings.of(result)):
                self.encodings.note(result, encoding._replace(is_rounded=True))
        elif encoding := self.encodings.decoded_by(op, operands, attrs):
            # The plain op, if it has no simpler form, is appended here so that it can be remembered.
            result = result or Builder.emit(self, op, operands, attrs)[0]
            self.encodings.note(result, encoding)
        return result

    def _rounded(self, x: Symbol) -> Encoding | None:
        """Return the encoding of what `x` is a view of, if that is activations that are rounded to int8."""
        encoding = self.encodings.behind(x)
        return encoding if encoding and encoding.is_rounded else None

    def _weight(self, x: Symbol) -> Encoding | None:
        """Return the encoding of what `x` is a view of, if that is a narrow constant or input of fixed sizes."""
        encoding = self.encodings.behind(x)
        if not encoding or is_symbolic(encoding.shape) or encoding.data.type.is_empty:
            return None
        data = encoding.data.value.source()[0]
        return encoding if data.node is None or data.traits.is_constant else None

    def _gather(self, source: Symbol, index: Symbol, axis: int) -> Symbol | None:
        """Gather narrow data, and decode only that. Codes are taken in whole rows, as an embedding takes them."""
        weight, layout = self._weight(source), source.value.source()[1]
        if not weight or source.is_constant or index.type.is_empty:
            return None
        if weight.scales is None or weight.zeros is None:
            return weight.data.view(layout).apply("gather", index, axis=axis).cast(source.dtype)
        root, positions = source_of(index)
        is_by_row = axis == 0 and math.prod(positions.without_repeats().shape[1:]) == 1
        if not is_by_row or len(index.shape) < 2 or layout != dense(weight.shape) or weight.shape[0] == 1:
            return None
        count, ones = index.shape[0], (1,) * (len(index.shape) - 1)
        rows = root.view(positions.permuted([0])).reshape((count, *ones))

        def gathered(table: Symbol) -> Symbol:
            shared = weight.shape[0] // table.shape[0]
            blocks = (rows / shared if shared > 1 else rows).broadcast((count, *table.shape[1:]))
            return table if table.shape[0] == 1 else table.apply("gather", blocks, axis=0)

        data, scales, zeros = map(gathered, (weight.data, weight.scales, weight.zeros))
        return data.apply("dequantize", scales, zeros, bits=weight.bits)

    def _product(self, x: Symbol, w: Symbol, depth: int) -> Symbol | None:
        """Return the contraction as one that decodes `w`, if that is a narrow matrix."""
        weight, (root, a), b = self._weight(w), x.value.source(), w.value.source()[1]
        rounded = self._rounded(x)
        if not weight or is_symbolic((a.shape[-depth:], b.strides, b.offset)) or (w.is_constant and not rounded):
            return None
        rank = len(x.shape) - depth
        shape = broadcast_shapes(x.shape[:rank], w.shape[:rank])
        own = [axis for axis in range(rank) if possible(b.shape[axis] != 1) and b.strides[axis] != 0]
        others = [axis for axis in range(rank) if axis not in own]
        across = coalesce(b.permuted(own))
        if len(across.shape) != 1 or is_symbolic(across) or across.numel < _FEWEST_COLUMNS:
            return None
        if any(x.shape[axis] != 1 for axis in own) or x.type.is_empty or w.type.is_empty:
            return None
        rows, along = a.permuted(others), (_along(a, depth), _along(b, depth))
        if weight.scales is None and not weight.data.is_constant and not possible(rows.numel > 1):
            # A reduction reads the weight in place, and converts it in registers.
            return None
        a = Layout((*rows.shape, 1, *along[0].shape), (*rows.strides, 0, *along[0].strides), a.offset)
        ones, zeros = (1,) * len(others), (0,) * len(others)
        b = Layout((*ones, *across.shape, *along[1].shape), (*zeros, *across.strides, *along[1].strides), b.offset)
        left = Symbol(self, root)
        product = (rounded and self._decoding(left, a, b, depth, (rounded, weight))) or self._decoding(
            left, a, b, depth, (None, weight)
        )
        if not product:
            return None
        sizes = (*rows.shape, *(shape[axis] for axis in own))
        return product.reshape(sizes).permute(inverse_order(others + own)).broadcast(shape)

    def _padded_product(self, x: Symbol, w: Symbol, depth: int) -> Symbol | None:
        """Where the terms end within the last group of a weight's rows, read all of that group, against zeros."""
        weight, (root, b) = self._weight(w), w.value.source()
        if not weight or weight.scales is None or not weight.shape or depth != 1 or b.strides[-1:] != (1,):
            return None
        terms, row, group = b.shape[-1], weight.shape[-1], block_of(weight.shape, weight.scales.shape)[-1]
        starts = (*coalesce(b.sliced(len(b.shape) - 1, 0, 1)).strides, b.offset)
        if is_symbolic((terms, starts)) or not 0 < row - terms < min(group, terms) or any(at % row for at in starts):
            return None
        rounded, a = self._rounded(x), x.value.source()[1]
        if rounded and rounded.scales and (scales := rounded.by_group(rounded.scales, a)):
            zeros = x.full(0, TensorType(I8, (1,) * len(x.shape)))
            codes, scales = _lengthened(rounded.data.view(a), row), scales.reshape((*scales.shape, 1))
            x = codes.apply("dequantize", scales, zeros, bits=8)
            self.encodings.note(x, Encoding(x.shape, codes, 8, scales, zeros, is_rounded=True))
        else:
            x = _lengthened(x, row)
        return self._product(x, Symbol(self, root).view(b._replace(shape=(*b.shape[:-1], row))), depth)

    def _decoding(
        self, x: Symbol, a: Layout, b: Layout, depth: int, encodings: tuple[Encoding | None, Encoding]
    ) -> Symbol | None:
        """Multiply the positions `a` of `x`, or of its codes, with the positions `b` of a weight."""
        rounded, weight = encodings
        terms = None if is_symbolic(_along(a, depth).strides) and rounded else _grouping(a, b, depth, encodings)
        left, right = (terms and _regrouped(layout, depth, terms) for layout in (a, b))
        if not terms or not left or not right:
            return None
        words, zero = self._words(weight, right), 0 if weight.zeros is None else fill_of(weight.zeros)
        # What each operand beyond the first two comes from.
        wanted = {"a_scales": (rounded, rounded.scales, left)} if rounded else {}
        wanted |= {"scales": (weight, weight.scales, right)}
        wanted |= {"zeros": (weight, weight.zeros, right)} if zero is None else {}
        tables = {name: owner.by_group(table, at) for name, (owner, table, at) in wanted.items() if table is not None}
        if words is None or None in tables.values() or (rounded and weight.scales is None):
            return None
        if rounded:
            x = rounded.data
            tables["a_sums"] = x.view(left).cast(I32).sum([-1]).reshape(left.shape[:-1])
        first, *rest = Operands(x.view(_in_words(left, 8 * WORD_BYTES // weight.bits)), words, **tables).listed()
        return first.apply("decoding_contract", *rest, depth=len(terms) + 1, bits=weight.bits, zero=int(zero or 0))

    def _words(self, weight: Encoding, layout: Layout) -> Symbol | None:
        """Return the data for a layout of a weight's numbers, in words. Only a constant's terms may lie apart."""
        data, unit = weight.data, WORD_BYTES // weight.data.dtype.itemsize
        per_word = 8 * WORD_BYTES // weight.bits
        steps = [step for size, step in zip(layout.shape[:-1], layout.strides, strict=False) if size != 1]
        if layout.strides[-1] == 1 and all(step % per_word == 0 for step in (*steps, layout.offset)):
            per_element = per_word // unit
            *shape, size = layout.shape
            strides = (*(step // per_element for step in layout.strides[:-1]), 1)
            stored = Layout((*shape, size // per_element), strides, layout.offset // per_element)
            return data.view(_in_words(stored, unit))
        if not data.is_constant or is_symbolic(data.value.source()[1]):
            return None
        array = static_array(data.value)
        array = strided(np.ascontiguousarray(unpacked(array) if weight.bits == 4 else array), layout)
        if weight.bits == 4:
            array = array[..., ::2] & 15 | array[..., 1::2] << 4
        return self.constant(array.reshape(*array.shape[:-1], -1, unit))
