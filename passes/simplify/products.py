"""Rewrites of contractions: which are really reductions, which way round they run, and how their weights lie."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Container, Mapping

from gradkiln.ir.graph import Graph, Node, Symbol, Value
from gradkiln.ir.layout import broadcast_shapes, coalesce, inverse_order
from gradkiln.ir.ops import OPS
from gradkiln.ir.ops.decoding import has_whole_words
from gradkiln.ir.ops.products import PANEL_WIDTHS, accumulator_of, as_columns, as_rows, is_in_words, panel_width
from gradkiln.ir.sizes import Dim, exact_quotient, is_symbolic, possible, provable, upper_bound
from gradkiln.ir.sizes.estimates import typical
from gradkiln.ir.types import F32
from gradkiln.passes.simplify import split_k
from gradkiln.passes.simplify.interning import is_interned
from gradkiln.passes.simplify.movement import source_of
from gradkiln.passes.simplify.panels import cut_into_panels
from gradkiln.passes.simplify.words import word_product

# With fewer columns, most lanes of a register tile would idle.
_FEWEST_COLUMNS = 4
_LONG_SUM = 128
# Up to these, adding up the lanes of each sum is a large part of a product with one row, which memory does not bound.
_SHORT_SUM, _CACHED_ELEMENTS = 256, 1 << 18
# With so few rows, packing costs about as much as multiplying.
_FEW_ROWS = 32
# Laying out a copy costs about as much as packing twice.
_WORTH_SHARING = 3
# Panels of the user's weights are a second copy, so a program keeps only so many bytes. Each call packs the rest.
_CONSTANT_PANEL_BYTES = 128 << 20
# Packing transposes whole vectors only where this many terms are contiguous.
_CONTIGUOUS_TERMS = 16
# Terms a multiple of this many bytes apart fall into few sets of a cache. So many terms and columns repay a copy.
_CONFLICTING_STEP, _WORTH_A_COPY = 2048, 256


def simpler_contraction(a: Symbol, b: Symbol, *, depth: int) -> Symbol | None:
    """Return a simpler form, unless there are rows, terms, and columns that belong to `b` and come last.

    A symbolic size counts as the largest that it can be. If it turns out small, the GEMM's kernel sees to that.
    """
    sizes = [(x, y) for x, y in zip(a.shape[:-depth], b.shape[:-depth], strict=True) if possible(x * y > 1)]
    rows = upper_bound(math.prod(x for x, y in sizes if y == 1))
    columns = upper_bound(math.prod(y for x, y in sizes if x == 1))
    terms = upper_bound(math.prod(a.shape[-depth:]))
    last_of_a, last_of_b = sizes[-1] if sizes else (1, 1)
    if last_of_b == 1 and columns > 1:
        return b.contract(a, depth)
    # Words repay even one row: a reduction would have to widen each of their terms.
    has_rows = rows > 1 or (a.dtype.itemsize == 1 and is_in_words(a.dtype, b.dtype) and b.is_constant)
    # So does a small constant with short sums: in panels, no sum is spread over the lanes of a vector.
    is_small = terms <= _SHORT_SUM and terms * columns <= _CACHED_ELEMENTS
    has_rows |= b.is_constant and b.dtype is F32 and is_small and panel_width(columns) in PANEL_WIDTHS
    if has_rows and terms > 1 and columns >= _FEWEST_COLUMNS and last_of_a == 1 and possible(last_of_b > 1):
        return None
    # Little or nothing is reused, and a reduction reads each operand once.
    shape = broadcast_shapes(a.shape[:-depth], b.shape[:-depth])
    rank = len(shape)
    if is_in_words(a.dtype, b.dtype):
        dtype = accumulator_of(a.dtype, b.dtype)
        a, b = (x.broadcast(shape + x.shape[rank:]).cast(dtype) for x in (a, b))
    if typical(math.prod(a.shape[rank + 1 :])) >= _LONG_SUM:
        # One sample at a time, whose operands stay in the cache for all the results.
        order = (rank, *range(rank), *range(rank + 1, rank + depth))
        return (a.permute(order) * b.permute(order)).sum(range(1 - depth, 0)).sum([0]).reshape(shape)
    return (a * b).sum(range(-depth, 0)).reshape(shape)


def with_whole_words(a: Symbol, b: Symbol, *tables: Symbol, **attrs: int) -> Symbol | None:
    """Apply a decoding contraction to copies of the operands that its kernel cannot read in place, if there are any."""
    fits = has_whole_words(source_of(a)[1], source_of(b)[1])
    why = "a product that decodes needs contiguous terms"
    a, b = (x if fit else x.apply("copy", why=why) for x, fit in zip((a, b), fits, strict=True))
    return None if all(fits) else a.apply("decoding_contract", b, *tables, **attrs)


def transposed_product(
    node: Node, factors: Callable[[Node], tuple[Symbol, Symbol] | None], uses: Mapping[Value, int]
) -> list[Symbol] | None:
    """Compute a product that is only used transposed, such as a weight's gradient, the other way round."""
    product = node.inputs[0].node if node.op.is_view else None
    if not product or product.op is not OPS["matmul"] or uses[node.inputs[0]] > 1:
        return None
    layout = node.attrs["layout"]
    if coalesce(layout).strides[-1:] != node.inputs[0].type.shape[-1:] or not (matrices := factors(product)):
        return None
    a, b = matrices
    a.builder.graph.location = product.location
    return [as_rows(b.transposed()).contract(as_columns(a.transposed())).transposed().view(layout)]


def _in_panels(x: Symbol, other: Symbol, own: range, width: Dim) -> tuple[Symbol, Symbol]:
    """Copy an operand so that, for each term, `width` elements along its `own` axes lie together."""
    x, other, own = cut_into_panels(x, other, own, width)
    order = sorted(range(len(x.shape)), key=lambda axis: axis in own)
    return x.permute(order).apply("copy", why="a product reads this in panels").permute(inverse_order(order)), other


class _PackedConstants:
    """The constant operands that get panels, for as long as there is room."""

    def __init__(self) -> None:
        self._admitted: set[Value] = set()
        self._room = _CONSTANT_PANEL_BYTES

    def admit(self, b: Value) -> bool:
        """Whether `b` is a constant that is packed once."""
        root, layout = b.source()
        # A part of a constant that varies would be copied on each call.
        if b not in self._admitted and root.node and root.traits.is_constant and not is_symbolic(layout):
            # The panels of a folded constant take its place.
            cost = 0 if is_interned(root.node.attrs["value"]) else b.type.nbytes
            if cost <= self._room:
                self._admitted.add(b)
                self._room -= cost
        return b in self._admitted


class Panels:
    """Lays a right operand out in panels of columns where that beats packing it within each product.

    The `invariant` inputs of a loop's body are read on every trip, and their panels will be made before the loop.
    """

    def __init__(self, graph: Graph, invariant: Container[Value]) -> None:
        self._readers = Counter(node.inputs[1] for node in graph.nodes if node.op is OPS["contract"])
        self._readers.update({b: _WORTH_SHARING for b in self._readers if b.source()[0] in invariant})
        self._constants = _PackedConstants()

    def _is_reused(self, b: Symbol, readers: int) -> bool:
        return self._constants.admit(b.value) or readers >= _WORTH_SHARING

    def _right(self, a: Symbol, b: Symbol, rank: int, readers: int) -> tuple[Symbol, Symbol]:
        (root, layout), first = source_of(b), rank
        while first and a.shape[first - 1] == 1:
            first -= 1
        across, along = (coalesce(layout.permuted(axes)) for axes in (range(first, rank), range(rank, len(b.shape))))
        has_long_runs = len(along.shape) <= 1 or typical(along.shape[-1]) >= _CONTIGUOUS_TERMS
        transposable = along.strides[-1:] == (1,) and has_long_runs
        is_awkward = len(across.shape) > 1 or not (across.strides == (1,) or transposable)
        width = panel_width(across.numel) if len(across.shape) == 1 else across.numel
        gains = provable(width <= PANEL_WIDTHS[0]) and (possible(width < across.numel) or across.strides != (1,))
        is_window = typical(b.type.numel) > typical(root.type.numel)
        if is_window or not ((gains and self._is_reused(b, readers)) or is_awkward):
            return a, b
        return _in_panels(b, a, range(first, rank), width)[::-1]

    def contract(self, node: Node, a: Symbol, b: Symbol) -> Symbol:
        """Emit the contraction `node`."""
        shape, depth, readers = node.types[0].shape, node.attrs["depth"], self._readers[node.inputs[1]]
        if is_in_words(a.dtype, b.dtype):
            return word_product(a, b, depth, is_reused=self._is_reused(b, readers)).reshape(shape)
        a, b = self._right(a, b, len(shape), readers)
        return deep_product(a, b, depth).reshape(shape)


def ragged_columns(graph: Graph) -> dict[Node, Dim]:
    """Return the GEMMs that may have few rows, whose constant weights fit no panel, and the columns left over.

    Few rows cannot repay packing the weights on each call. With those columns peeled off, `Panels` packs the rest once.
    """
    remainders = {}
    constants = _PackedConstants()
    for node in graph.nodes:
        if node.op is not OPS["contract"] or not constants.admit(node.inputs[1]):
            continue
        a, b = node.inputs
        rank = len(node.types[0].shape)
        columns = b.type.shape[rank - 1]
        is_ragged = panel_width(columns) > PANEL_WIDTHS[0] and math.prod(b.type.shape[:rank]) == columns
        if is_ragged and possible(math.prod(a.type.shape[:rank]) <= _FEW_ROWS):
            remainders[node] = columns % PANEL_WIDTHS[0]
    return remainders


def deep_product(a: Symbol, b: Symbol, depth: int) -> Symbol:
    """Contract, with a transposed left operand in panels if its terms would evict each other from the caches."""
    rank, layout = len(a.shape) - depth, source_of(a)[1]
    shape = broadcast_shapes(a.shape[:rank], b.shape[:rank])
    if is_in_words(a.dtype, b.dtype):
        return word_product(a, b, depth).reshape(shape)
    row_axes = [axis for axis in range(rank) if b.shape[axis] == 1 and possible(a.shape[axis] > 1)]
    axis = next((axis for axis in row_axes if layout.strides[axis] == 1), None)
    terms = typical(math.prod(a.shape[rank:]))
    columns = typical(math.prod(size for axis, size in enumerate(shape) if a.shape[axis] == 1))
    conflicts = exact_quotient(layout.strides[-1] * a.dtype.itemsize, _CONFLICTING_STEP) is not None
    if axis is not None and min(terms, columns) >= _WORTH_A_COPY and conflicts:
        a, b = _in_panels(a, b, range(axis, axis + 1), panel_width(a.shape[axis]))
    return split_k.contract(a, b, depth).reshape(shape)
