"""Lays the operands of a contraction of narrow factors out in words, as processors multiply them.

One summed axis is cut into runs of 4 bytes, and padded with zeros if need be. The run becomes a last axis, which is
contiguous in both operands, and every other stride is whole words. An operand that does not lie so is copied.
"""

from __future__ import annotations

import math

from gradkiln.ir.graph import Symbol
from gradkiln.ir.layout import Layout, coalesce, compose, dense, inverse_order, memory_order, replaced
from gradkiln.ir.ops.products import PANEL_WIDTHS, WORD_BYTES, panel_width
from gradkiln.ir.sizes import Dim, exact_quotient, possible, provable
from gradkiln.ir.sizes.estimates import typical
from gradkiln.ir.types import TensorType
from gradkiln.passes.simplify import split_k
from gradkiln.passes.simplify.movement import source_of
from gradkiln.passes.simplify.panels import cut_into_panels

_WHY = "a product reads this in words"
# A GEMM multiplies about so many words in the time that it takes to rearrange one element.
_WORDS_PER_COPY = 16


def _per_word(x: Symbol) -> int:
    return WORD_BYTES // x.dtype.itemsize


def _words(x: Symbol, axis: int) -> Dim:
    """Return how many words hold an axis."""
    return (x.shape[axis] + _per_word(x) - 1) // _per_word(x)


def _lies_in_words(x: Symbol, axis: int) -> bool:
    layout = source_of(x)[1]
    others = (layout.strides[other] for other, size in enumerate(x.shape) if other != axis and possible(size != 1))
    are_whole = all(exact_quotient(count, _per_word(x)) is not None for count in (x.shape[axis], *others))
    return layout.strides[axis] == 1 and are_whole


def _padded(x: Symbol, axis: int) -> Symbol:
    """Append zeros to fill the last word along an axis, and keep the order of the axes in memory."""
    size = _words(x, axis) * _per_word(x)
    if size == x.shape[axis]:
        return x
    order = memory_order(source_of(x)[1])
    x, place = x.permute(order), order.index(axis)
    type = TensorType(x.dtype, replaced(x.shape, place, size))
    region = dense(type.shape).sliced(place, 0, x.shape[place])
    return x.full(0, type).apply("update", x, layout=region).permute(inverse_order(order))


def _split(x: Symbol, axis: int) -> Symbol:
    """Cut an axis of whole words into the words, and a last axis within each."""
    whole = dense(x.shape)
    words = whole.sliced(axis, 0, _words(x, axis), _per_word(x))
    return x.view(Layout((*words.shape, _per_word(x)), (*words.strides, whole.strides[axis])))


def _copied(x: Symbol, order: list[int]) -> Symbol:
    return x.permute(order).apply("copy", why=_WHY).permute(inverse_order(order))


def _places_in_source(x: Symbol, axis: int) -> tuple[TensorType, Layout] | None:
    """See the source of windows as `[outer, axis, inner]`, if `axis` runs through all of one, and no other does.

    Return that type, and where the windows start once the source lies as `[outer, words, inner, word]`.
    """
    root, layout = source_of(x)
    size, inner = x.shape[axis], layout.strides[axis]
    if typical(x.type.numel) <= typical(root.type.numel) or possible(inner * size <= 0):
        return None
    outer = exact_quotient(root.type.numel, size * inner)
    if outer is None:
        return None
    shape, starts, unit = (outer, size, inner), layout.sliced(axis, 0, 1), _per_word(x)
    starts = starts._replace(strides=replaced(starts.strides, axis, 0))
    along = compose(starts, Layout(shape, (0, 1, 0)))
    places = compose(starts, Layout(shape, (_words(x, axis) * inner * unit, 0, unit)))
    if not along or not places or along.span() != (0, 1):
        return None
    return TensorType(x.dtype, shape), places


def _windows_in_words(x: Symbol, axis: int) -> Symbol | None:
    """Rearrange the source of overlapping windows, such as an image, so that no patch is copied."""
    found = _places_in_source(x, axis)
    if not found:
        return None
    type, places = found
    unit, inner = _per_word(x), type.shape[2]
    source = _split(_padded(source_of(x)[0].reshape(type.shape), 1), 1)
    source = source if inner == 1 else source.apply("copy", why=_WHY)
    shape, strides = replaced(x.shape, axis, _words(x, axis)), replaced(places.strides, axis, inner * unit)
    return source.view(Layout((*shape, unit), (*strides, 1), places.offset))


def _cost(a: Symbol, b: Symbol, axis: int) -> int:
    """Estimate the time of the contraction with words along an axis, in copies of an element."""
    sizes = [max(typical(x), typical(y)) for x, y in zip(a.shape, b.shape, strict=True)]
    cost = math.prod(replaced(tuple(sizes), axis, typical(_words(a, axis)))) // _WORDS_PER_COPY
    for x in (a, b):
        if not (x.is_constant or _lies_in_words(x, axis)):
            cost += typical((source_of(x)[0] if _places_in_source(x, axis) else x).type.numel)
    return cost


def _in_panels(x: Symbol, other: Symbol, own: range) -> tuple[Symbol, Symbol]:
    """Copy an operand so that, for each word of the terms, a panel's words along its `own` axes lie together."""
    size = math.prod(x.shape[own.start : own.stop])
    width = panel_width(size) if len(coalesce(source_of(x)[1].permuted(own)).shape) == 1 else size
    x, other, own = cut_into_panels(x, other, own, width)
    last = len(x.shape) - 1
    return _copied(x, [*sorted(range(last), key=lambda axis: axis in own), last]), other


def _in_words(x: Symbol, axis: int) -> tuple[Symbol, bool]:
    """Give an operand its last axis. Also return whether it then lies in words, or has yet to be copied."""
    if not _lies_in_words(x, axis) and (windows := _windows_in_words(x, axis)):
        return windows, True
    x = _padded(x, axis)
    return _split(x, axis), _lies_in_words(x, axis)


def word_product(a: Symbol, b: Symbol, depth: int, *, is_reused: bool = False) -> Symbol:
    """Contract narrow factors, to a result that may have its axes split. `b` is packed if it `is_reused`."""
    rank = first = len(a.shape) - depth
    axis = min(reversed(range(rank, rank + depth)), key=lambda axis: _cost(a, b, axis))
    (a, a_is_ready), (b, b_is_ready) = _in_words(a, axis), _in_words(b, axis)

    while first and a.shape[first - 1] == 1:
        first -= 1
    root, layout = source_of(b)
    across = coalesce(layout.permuted(range(first, rank)))
    gains = is_reused and provable(panel_width(across.numel) <= PANEL_WIDTHS[0])
    is_window = typical(b.type.numel) > typical(root.type.numel)
    if not b_is_ready or (not is_window and (gains or len(across.shape) > 1)):
        b, a = _in_panels(b, a, range(first, rank))

    if not a_is_ready:
        strides = source_of(a)[1].strides
        rows = (axis for axis in range(first) if b.shape[axis] == 1 and possible(a.shape[axis] > 1))
        # Where its rows are neighbours, they stay so.
        axis = next((axis for axis in rows if strides[axis] == 1), -1)
        a, b = (a.apply("copy", why=_WHY), b) if axis < 0 else _in_panels(a, b, range(axis, axis + 1))
    return split_k.contract(a, b, depth + 1)


def packed_product(a: Symbol, panels: Symbol) -> Symbol:
    """Contract the last axis of `a` with an operand that lies in panels, and ends in its words and their terms."""
    a, is_ready = _in_words(a, len(a.shape) - 1)
    return split_k.contract(a if is_ready else a.apply("copy", why=_WHY), panels, 2)
