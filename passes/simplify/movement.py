"""Rewrites of views and updates."""

from __future__ import annotations

from gradkiln.ir.graph import Symbol
from gradkiln.ir.layout import Layout, coalesce, compose, dense, is_permutation, is_reshape, memory_order, unravel
from gradkiln.ir.ops import OPS
from gradkiln.ir.sizes import possible
from gradkiln.ir.sizes.estimates import typical
from gradkiln.ir.types import Scalar, TensorType

_UPDATE, _SCATTER = OPS["update"], OPS["scatter"]
# From this many elements on, padding fills only the border. Below, one more kernel costs more than it saves.
_WORTH_A_BORDER = 1 << 14


def fill_of(x: Symbol) -> Scalar | None:
    """Return the number that `x` repeats, if it is known to."""
    node = x.value.node
    return node.attrs.get("value", 0) if node and node.op.is_fill else None


def source_of(x: Symbol) -> tuple[Symbol, Layout]:
    """Return the value that `x` is a view of, or else itself, and the positions that it shows."""
    root, layout = x.value.source()
    return Symbol(x.builder, root), layout


def _as_placement(x: Symbol) -> tuple[Symbol, Layout] | None:
    """If `x` only reorders some value, return that value and where each of its elements stands in `x`."""
    root, layout = source_of(x)
    if not is_reshape(layout, root.type.numel):
        if not is_permutation(layout, root.type.numel):
            return None
        placement = dense(layout.shape).permuted(memory_order(layout))
        return root.reshape(placement.shape), placement
    node = root.value.node
    if node and node.op is _UPDATE and is_permutation(node.attrs["layout"], root.type.numel):
        return Symbol(x.builder, node.inputs[1]), node.attrs["layout"]
    return None


def simpler_view(x: Symbol, *, layout: Layout) -> Symbol | None:
    """Return a simpler form of a view, if there is one."""
    node, type = x.value.node, TensorType(x.dtype, layout.shape)
    if (fill := fill_of(x)) is not None:
        return x.full(fill, type)
    if x.value.traits.is_undefined:
        return x.create("empty", type)
    if x.value.traits.is_view:
        root, inner = source_of(x)
        if direct := compose(layout, inner):
            return root.view(direct)
        # As a write, the reordering can be done by the kernel that computes the value.
        if placed := _as_placement(x):
            return x.create("empty", x.type).apply("update", placed[0], layout=placed[1]).view(layout)
        return x.apply("copy", why="no strides express this view of a view").view(layout)
    if node and node.op is _UPDATE and coalesce(node.attrs["layout"]) == coalesce(layout):
        return Symbol(x.builder, node.inputs[1]).reshape(layout.shape)
    # The stride of a unit axis means nothing; fixing it lets equal views be recognised.
    units = dense(layout.shape).strides
    strides = tuple(unit if size == 1 else s for size, s, unit in zip(layout.shape, layout.strides, units, strict=True))
    if strides != layout.strides or layout == dense(x.shape):
        return x.view(layout._replace(strides=strides))
    return None


def _scatter_into(base: Symbol, value: Symbol, layout: Layout) -> Symbol | None:
    """If `value` is a region of `base` after a scatter, scatter into `base` instead, and spare the rest of it."""
    (base_root, base_layout), (result, order) = base.value.source(), value.value.source()
    node = result.node
    if not node or node.op is not _SCATTER or possible(order.numel != result.type.numel):
        return None
    root, region = node.inputs[0].source()
    returns_to, target = compose(order, region), compose(node.attrs["layout"], region)
    if root is not base_root or not is_reshape(base_layout, root.type.numel) or not returns_to or not target:
        return None
    if coalesce(returns_to) != coalesce(layout):
        return None
    index, elements = (Symbol(base.builder, operand) for operand in node.inputs[1:])
    return base.scatter(index, elements, node.attrs["axis"], node.attrs["accumulate"], target)


def _only_border(base: Symbol, fill: Scalar, box: Layout) -> Symbol | None:
    """Return memory that holds `fill` around a box which takes up most of it."""
    whole = dense(base.shape)
    if box.strides != whole.strides or not _WORTH_A_BORDER <= typical(whole.numel) <= 2 * typical(box.numel):
        return None
    starts = unravel(box.offset, whole.shape)
    margins = [(start, size - start - kept) for start, size, kept in zip(starts, whole.shape, box.shape, strict=True)]
    if any(possible(before < 0) or possible(after < 0) for before, after in margins):
        return None
    result = base.create("empty", base.type)
    for axis, (before, after) in enumerate(margins):
        slabs = [whole.sliced(axis, 0, before), whole.sliced(axis, before + box.shape[axis], after)]
        if before == after:
            slabs = [Layout((2, *slabs[0].shape), (slabs[1].offset - slabs[0].offset, *whole.strides), whole.offset)]
        for slab in slabs:
            result = result.apply("update", base.full(fill, TensorType(base.dtype, slab.shape)), layout=slab)
        whole = whole.sliced(axis, before, box.shape[axis])
    return result


def simpler_update(base: Symbol, value: Symbol, *, layout: Layout) -> Symbol | None:
    """Return a simpler form of an update, if there is one."""
    (base_root, base_layout), (value_root, value_layout) = base.value.source(), value.value.source()
    held = compose(layout, base_layout) if value_root is base_root else None
    rewrites_itself = held is not None and coalesce(held) == coalesce(value_layout)
    if layout.is_empty or rewrites_itself:
        return base
    if is_reshape(layout, base.type.numel):
        return value.reshape(base.shape)
    if scattered := _scatter_into(base, value, layout):
        return scattered
    if layout.numel == base.type.numel and not base.value.traits.is_undefined:
        return base.create("empty", base.type).apply("update", value, layout=layout)
    in_place = value_root.type.numel == base.type.numel and coalesce(value_layout) == coalesce(layout)
    if in_place and value_root.traits.packs_results and base.value.traits.is_undefined:
        # The gradients of a joint projection already lie side by side.
        return Symbol(base.builder, value_root).reshape(base.shape)
    fill = fill_of(base)
    if fill is not None and (framed := _only_border(base, fill, layout)):
        return framed.apply("update", value, layout=layout)
    placed = _as_placement(value)
    if placed and (direct := compose(placed[1], layout)):
        return base.apply("update", placed[0], layout=direct)
    return None
