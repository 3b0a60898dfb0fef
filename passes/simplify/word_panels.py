"""Lays narrow constant weights out in panels, for the products that decode them.

A panel has some columns' first words side by side, then their second, and so on. The scales go into panels too. If a
gather reads the same constant, as an embedding that is tied to the last layer does, it reads the panels instead, so
that the program keeps the weight only once. To that end a product in words gets such panels too.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradkiln.ir.graph import Graph, Node, Symbol, Value
from gradkiln.ir.layout import Layout, dense, inverse_order, is_reshape, replaced
from gradkiln.ir.ops import OPS
from gradkiln.ir.ops.decoding import named
from gradkiln.ir.ops.movement import strided
from gradkiln.ir.ops.products import PANEL_WIDTHS, WORD_BYTES, is_in_words
from gradkiln.ir.sizes import is_symbolic
from gradkiln.ir.types import I64, TensorType
from gradkiln.passes.simplify.folding import static_array
from gradkiln.passes.simplify.rewriter import Rewriter
from gradkiln.passes.simplify.words import packed_product

# With one row, a panel is the least that a thread can take. Of fewer than this, an odd one out is a long wait.
_MANY_PANELS = 32


def _width(columns: int) -> int:
    """Return the width of panels that needs the least padding, and that threads can best share."""

    def cost(width: int) -> tuple[int, bool]:
        count = -(-columns // width)
        return count * width, count % 2 == 1 and count < _MANY_PANELS

    return min(PANEL_WIDTHS, key=cost)


class _Packing(NamedTuple):
    """A layout of a constant, as `[columns, ..., unit]`, that goes into panels of `width` columns."""

    root: Value
    layout: Layout
    width: int

    @staticmethod
    def of(value: Value, axis: int, width: int, *, has_words: bool) -> _Packing | None:
        """Describe the panels of an operand whose columns lie along `axis`, unless it is no constant."""
        root, layout = value.source()
        if not root.traits.is_static or is_symbolic(layout):
            return None
        own = layout.permuted(range(axis, len(layout.shape)))
        shape = (own.shape[0], *own.without_repeats().shape[1:])
        if has_words:
            return _Packing(root, own, width)
        return _Packing(root, Layout((*shape, 1), (*own.strides, 1), own.offset), width)

    @property
    def is_whole(self) -> bool:
        """Whether each column is a row of the constant, in order."""
        return self.root.traits.is_constant and is_reshape(self.layout, self.root.type.numel)


def tied_products(graph: Graph) -> dict[Node, _Packing]:
    """Return the products in words whose weight is all of a constant that a gather reads too, with its packing."""
    tables = {node.inputs[0].source()[0] for node in graph.nodes if node.op is OPS["gather"]}
    tied = {}
    for node in graph.nodes:
        if node.op is not OPS["contract"] or node.attrs["depth"] != 1:
            continue
        (a, b), (root, layout) = (value.type for value in node.inputs), node.inputs[1].source()
        if root not in tables or not is_in_words(a.dtype, b.dtype) or is_symbolic(layout):
            continue
        (*_, columns, terms), (*_, across, along) = layout.shape, layout.strides
        unit = WORD_BYTES // b.dtype.itemsize
        in_words = Layout((columns, terms // unit, unit), (across, along * unit, along), layout.offset)
        packing = _Packing(root, in_words, _width(columns))
        if packing.is_whole and in_words.numel == b.numel and a.shape[-2] == 1:
            tied[node] = packing
    return tied


class WordPanels:
    """The panels of one graph's narrow constants."""

    def __init__(self, graph: Graph, rewriter: Rewriter) -> None:
        self._rewriter = rewriter
        self._made: dict[_Packing, Symbol] = {}
        self._packings = {node: self._plan(node) for node in graph.nodes if node.op is OPS["decoding_contract"]}
        self._tied = tied_products(graph)
        decoded = (packing for packings in self._packings.values() for packing in packings.values())
        self._whole = {packing.root: packing for packing in (*decoded, *self._tied.values()) if packing.is_whole}

    @staticmethod
    def _plan(node: Node) -> dict[int, _Packing]:
        """Return how each operand is packed, by its position, if the weight is a constant."""
        *rows, columns = node.types[0].shape
        at = named(range(len(node.inputs)))
        weight = node.inputs[at.b]
        if not weight.source()[0].traits.is_constant or math.prod(weight.type.shape[: len(rows)]) != 1:
            return {}
        positions = (position for position in (at.b, at.scales, at.zeros) if position is not None)
        packings = {p: _Packing.of(node.inputs[p], len(rows), _width(columns), has_words=p == at.b) for p in positions}
        return {position: packing for position, packing in packings.items() if packing} if packings[at.b] else {}

    def _panels(self, packing: _Packing) -> Symbol:
        """Return `[panels, ..., width, unit]`."""
        if packing not in self._made:
            array = strided(np.ascontiguousarray(static_array(packing.root)), packing.layout)
            if padding := -len(array) % packing.width:
                array = np.concatenate([array, np.zeros((padding, *array.shape[1:]), array.dtype)])
            array = np.moveaxis(array.reshape(-1, packing.width, *array.shape[1:]), 1, -2)
            self._made[packing] = self._rewriter.constant(array)
        return self._made[packing]

    def contract(self, node: Node, operands: Sequence[Symbol]) -> list[Symbol] | None:
        """Emit a decoding contraction over panels, if its weight gets any."""
        packings, at = self._packings[node], named(range(len(operands)))
        if not packings:
            return None
        *rows, columns = node.types[0].shape
        axis, width = len(rows), packings[at.b].width
        count = -(-columns // width)

        def in_panels(position: int, x: Symbol) -> Symbol:
            if position not in (at.b, at.scales, at.zeros):
                return x.reshape((*x.shape[:axis], 1, *x.shape[axis:]))
            shape = (*x.shape[:axis], count, width, *x.shape[axis + 1 :])
            if position not in packings:
                # Scales that vary from call to call, as when they are trained, stay where they are.
                blank = x.full(0, TensorType(x.dtype, replaced(x.shape, axis, count * width)))
                return blank.apply("update", x, layout=dense(blank.shape).sliced(axis, 0, columns)).reshape(shape)
            panels = self._panels(packings[position])
            rank = len(panels.shape)
            panels = panels.permute(inverse_order([0, *range(2, rank - 1), 1, rank - 1]))
            return (panels if position == at.b else panels.reshape(panels.shape[:-1])).broadcast(shape)

        first, *rest = (in_panels(position, x) for position, x in enumerate(operands))
        product = first.apply("decoding_contract", *rest, **node.attrs)
        return [product.reshape((*rows, count * width)).narrow(axis, 0, columns)]

    def word_contract(self, node: Node, a: Symbol) -> Symbol | None:
        """Emit a product in words over panels, if it is one of the `tied_products`."""
        if node not in self._tied:
            return None
        *rows, columns = node.types[0].shape
        panels = self._panels(self._tied[node]).permute((0, 2, 1, 3))
        count, width, *_ = panels.shape
        a = a.reshape((*a.shape[:-1], 1, a.shape[-1]))
        product = packed_product(a, panels.reshape((*(1 for _ in rows), *panels.shape)))
        return product.reshape((*rows, count * width)).narrow(len(rows), 0, columns)

    def gather(self, node: Node, operands: Sequence[Symbol]) -> list[Symbol] | None:
        """Emit a gather of rows from the panels of its source, if that has any."""
        (root, layout), index = node.inputs[0].source(), operands[1]
        packing = self._whole.get(root)
        if not packing or node.attrs["axis"] != 0 or layout != dense(layout.shape) or is_symbolic(layout):
            return None
        columns, *inner, unit = packing.layout.shape
        words, width = math.prod(inner), packing.width
        if layout.shape[0] != columns or layout.numel != root.type.numel:
            return None
        panels = self._panels(packing)
        row = index.zip("maximum", 0).zip("minimum", columns - 1)
        starts = row / width * (words * width * unit) + row.zip("rem", width) * unit
        within = index.create("iota", TensorType(I64, (words * width * unit,)))
        offsets = within.view(Layout((words, unit), (width * unit, 1))).apply("copy", why="panels are read at these")
        positions = (starts + offsets.reshape(index.shape[1:])).reshape((index.type.numel,))
        return [panels.reshape((panels.type.numel,)).apply("gather", positions, axis=0).reshape(index.shape)]
