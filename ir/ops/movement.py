"""Ops that select and place elements without computing."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from gradkiln.ir.expr import Expr
from gradkiln.ir.layout import Layout, compose, dense, is_permutation, may_repeat, memory_order, replaced
from gradkiln.ir.op import VJP, Backward, Op, partials, require, require_fixed
from gradkiln.ir.sizes import Dim, is_symbolic
from gradkiln.ir.traits import Kind, no_flops
from gradkiln.ir.types import Array, TensorType


def strided(array: Array, layout: Layout) -> Array:
    """Return the positions of `layout` in a contiguous array, sharing its memory."""
    if 0 in layout.shape:
        return np.empty(layout.shape, array.dtype)
    size = array.itemsize
    return np.ndarray(layout.shape, array.dtype, array, layout.offset * size, [s * size for s in layout.strides])


def _view(x: Array, *, layout: Layout) -> Array:
    if x.flags.c_contiguous:
        return strided(x, layout)
    size = x.itemsize
    direct = compose(layout, Layout(x.shape, tuple(s // size for s in x.strides)))
    if direct is None or layout.is_empty:
        return strided(np.ascontiguousarray(x), layout)
    first = x[tuple(slice(i, None) for i in np.unravel_index(layout.offset, x.shape))] if layout.offset else x
    return np.lib.stride_tricks.as_strided(first, direct.shape, [s * size for s in direct.strides])


@functools.lru_cache(4096)
def _view_type(x: TensorType, *, layout: Layout) -> TensorType:
    start, end = layout.span()
    require(all(size >= 0 for size in layout.shape), "a size is negative")
    require(layout.is_empty or (start >= 0 and end <= x.numel), "the layout reaches outside the operand")
    return TensorType(x.dtype, layout.shape)


def separate_parts(layout: Layout) -> Iterator[tuple[Layout, Layout]]:
    """Cut a layout along its shortest axes until no part repeats a position. Yield each, and its place in the whole."""
    cut: list[int] = []

    def part(whole: Layout, indices: Sequence[int]) -> Layout:
        for axis, index in zip(cut, indices, strict=True):
            whole = whole.sliced(axis, index, 1)
        return whole

    axes = sorted(range(len(layout.shape)), key=lambda a: math.inf if is_symbolic(layout.shape[a]) else layout.shape[a])
    while may_repeat(part(layout, [0] * len(cut))):
        cut.append(axes[len(cut)])
        require_fixed(layout.shape[cut[-1]], "for the gradient of a view whose windows may overlap, their size")
    # An axis that was cut on the way may not have needed it.
    for axis in cut[-2::-1]:
        cut.remove(axis)
        if may_repeat(part(layout, [0] * len(cut))):
            cut.append(axis)
    for indices in itertools.product(*(range(layout.shape[axis]) for axis in cut)):
        yield part(layout, indices), part(dense(layout.shape), indices)


def _added_at(base: Expr, value: Expr, layout: Layout) -> Expr:
    """Return `base` with the elements of `value` added at the positions of `layout`, which may repeat."""
    for place, part in separate_parts(layout):
        base = base.apply("update", base.view(place) + value.view(part), layout=place)
    return base


def _view_gradient(g: Expr, type: TensorType, layout: Layout) -> Expr:
    broadcast_axes = [
        axis for axis, size in enumerate(layout.shape) if size not in (0, 1) and layout.strides[axis] == 0
    ]
    g = g.sum(broadcast_axes)
    layout = layout._replace(shape=g.shape)
    if not layout.is_empty and is_permutation(layout, type.numel):
        return g.permute(memory_order(layout)).reshape(type.shape)
    if may_repeat(layout):
        return _added_at(g.create("absent", type), g, layout)
    return g.create("absent", type).apply("update", g, layout=layout)


def _update(base: Array, value: Array, *, layout: Layout) -> Array:
    result = base.copy(order="C")
    strided(result, layout)[...] = value
    return result


def region_type(base: TensorType, layout: Layout) -> TensorType:
    """Return the type of a region that can be written."""
    require(not may_repeat(layout), "the region repeats elements")
    return _view_type(base, layout=layout)


def _update_type(base: TensorType, value: TensorType, *, layout: Layout) -> TensorType:
    require(value == region_type(base, layout), "the value does not fit the region")
    return base


def _update_base_gradient(g: Expr, layout: Layout) -> Expr:
    return g.apply("update", g.full(0, TensorType(g.dtype, layout.shape)), layout=layout)


def _ranges(sizes: Sequence[Dim]) -> Iterator[tuple[Dim, Dim]]:
    """Yield the start and length of each piece."""
    return zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)


def _concat_type(*parts: TensorType, axis: int) -> TensorType:
    first = parts[0]
    require(0 <= axis < len(first.shape), "no such axis")
    others = {(part.dtype, replaced(part.shape, axis, 0), len(part.shape)) for part in parts}
    require(len(others) == 1, "the operands differ outside the axis")
    return TensorType(first.dtype, replaced(first.shape, axis, sum(part.shape[axis] for part in parts)))


def _concat_gradient(step: Backward) -> list[Expr | None]:
    axis = step.attrs["axis"]
    ranges = _ranges([type.shape[axis] for type in step.types])
    return [step.grads[0].narrow(axis, *r) if needed else None for r, needed in zip(ranges, step.needed, strict=True)]


def _concat_as_updates(*parts: Expr, axis: int) -> Expr:
    type = _concat_type(*(part.type for part in parts), axis=axis)
    result = parts[0].create("empty", type)
    for part, (start, length) in zip(parts, _ranges([part.shape[axis] for part in parts]), strict=True):
        result = result.apply("update", part, layout=dense(type.shape).sliced(axis, start, length))
    return result


def _split_type(x: TensorType, *, axis: int, sizes: Sequence[Dim]) -> list[TensorType]:
    require(sizes and all(size >= 0 for size in sizes), "expected some sizes, and none that is negative")
    require(axis >= 0 and sum(sizes) == x.shape[axis], "the sizes do not add up to the axis")
    return [TensorType(x.dtype, replaced(x.shape, axis, size)) for size in sizes]


RECORDS = (
    Op("view", Kind.VIEW, _view_type, _view, partials("x", _view_gradient)),
    Op(
        "update",
        Kind.UPDATE,
        _update_type,
        _update,
        partials("base value", _update_base_gradient, lambda g, layout: g.view(layout)),
        stores=True,
    ),
    # Puts a value into memory of its own; `why` tells the reader of a dump what needs that.
    Op(
        "copy",
        Kind.ELEMENTWISE,
        lambda x, why: x,
        lambda x, why: x.copy(),
        partials("x", lambda g: g),
        stores=True,
        # It is there for the layout that it gives.
        is_permutable=False,
        cost=0,
        flops=no_flops,
        is_exact=True,
        only_moves=True,
    ),
    Op(
        "concat",
        Kind.COMPOSITE,
        _concat_type,
        lambda *parts, axis: np.concatenate(parts, axis),
        VJP(_concat_gradient),
        _concat_as_updates,
        is_exact=True,
        only_moves=True,
    ),
    Op(
        "split",
        Kind.COMPOSITE,
        _split_type,
        lambda x, axis, sizes: tuple(np.split(x, np.cumsum(sizes[:-1], dtype=int), axis)),
        VJP(
            lambda step: [step.grads[0].apply("concat", *step.grads[1:], axis=step.attrs["axis"])],
            needs_every_gradient=True,
        ),
        lambda x, axis, sizes: tuple(x.narrow(axis, *r) for r in _ranges(sizes)),
        is_exact=True,
        only_moves=True,
    ),
)
