"""Strided layouts and their algebra: the one model of views, from tensors down to loops.

Sizes, strides and offsets may be symbolic. An answer then holds for all values of the symbols, and what cannot be
proved gets the cautious one: not contiguous, not disjoint, may repeat, no composition.
The functions that match shapes, at the end, are exact instead: while tracing, their answers are facts.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from gradkiln.ir.sizes import (
    Dim,
    exact_quotient,
    expect,
    hint,
    holds,
    is_from_data,
    long_division,
    maximum,
    minimum,
    possible,
    provable,
    upper_bound,
)
from gradkiln.ir.types import Shape, TensorType


class Layout(NamedTuple):
    """Element `i` of `shape` stands at `offset + sum(i * strides)` of a flat sequence.

    Where `shape` is empty the strides and the offset mean nothing.
    """

    shape: Shape
    strides: tuple[Dim, ...]
    offset: Dim = 0

    @property
    def numel(self) -> Dim:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def is_empty(self) -> bool:
        """Whether there is provably no element."""
        return 0 in self.shape

    def span(self) -> tuple[Dim, Dim]:
        """Return the half-open range of the positions used."""
        if 0 in self.shape:
            return self.offset, self.offset
        first = last = self.offset
        for size, stride in zip(self.shape, self.strides, strict=True):
            if provable(stride >= 0):
                last += (size - 1) * stride
            else:
                first += (size - 1) * minimum(stride, 0)
                last += (size - 1) * maximum(stride, 0)
        return first, last + 1

    def shifted(self, distance: Dim) -> Layout:
        """Move every position by `distance`."""
        return Layout(self.shape, self.strides, self.offset + distance)

    def without_repeats(self) -> Layout:
        """Keep one index of each broadcast axis."""
        shape = list(self.shape)
        for axis, stride in enumerate(self.strides):
            # A size that only may be 0 becomes 1 all the same, so that the result still broadcasts.
            if stride == 0 and possible(shape[axis] != 0):
                shape[axis] = 1
        return Layout(tuple(shape), self.strides, self.offset)

    def permuted(self, order: Sequence[int]) -> Layout:
        """Keep the axes in `order`, in that order."""
        return Layout(tuple(self.shape[a] for a in order), tuple(self.strides[a] for a in order), self.offset)

    def sliced(self, axis: int, start: Dim, length: Dim, step: int = 1) -> Layout:
        """Keep `length` indices of `axis`."""
        stride = self.strides[axis]
        return Layout(
            replaced(self.shape, axis, length),
            replaced(self.strides, axis, stride * step),
            self.offset + start * stride,
        )

    def broadcast(self, shape: Shape) -> Layout:
        """Repeat axes of size 1, and add leading axes, to reach `shape`."""
        added = len(shape) - len(self.shape)
        kept = zip(self.shape, self.strides, shape[added:], strict=True)
        return Layout(shape, (0,) * added + tuple(s if old == new else 0 for old, s, new in kept), self.offset)


def replaced(items: tuple[Dim, ...], axis: int, value: Dim) -> tuple[Dim, ...]:
    """Return a shape or strides with the entry at `axis` changed."""
    return (*items[:axis], value, *items[axis + 1 :])


def inverse_order(order: Sequence[int]) -> list[int]:
    """Return the permutation that undoes `order`."""
    return sorted(range(len(order)), key=order.__getitem__)


@lru_cache(maxsize=4096)
def dense(shape: Shape) -> Layout:
    """Return the row-major layout of `shape`."""
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= 1 if size == 0 else size
    return Layout(shape, tuple(reversed(strides)))


@lru_cache(maxsize=4096)
def coalesce(layout: Layout) -> Layout:
    """Return the layout of fewest axes that visits the same positions in the same order."""
    if layout.is_empty:
        return Layout((0,), (1,))
    shape: list[Dim] = []
    strides: list[Dim] = []
    for size, stride in zip(layout.shape, layout.strides, strict=True):
        if size == 1:
            continue
        if shape and strides[-1] == size * stride:
            shape[-1] *= size
            strides[-1] = stride
        else:
            shape.append(size)
            strides.append(stride)
    return Layout(tuple(shape), tuple(strides), layout.offset)


def is_contiguous(layout: Layout) -> bool:
    """Whether the elements follow each other without gaps."""
    return coalesce(layout).strides in ((), (1,))


def is_reshape(layout: Layout, numel: Dim) -> bool:
    """Whether `layout` visits a whole sequence of `numel` elements in order."""
    flat = coalesce(layout)
    return flat.offset == 0 and flat.strides in ((), (1,)) and flat.numel == numel


def _length(stride: Dim) -> int:
    """Rank strides. Hints would not do: at a hint of 1, strides tie that otherwise differ."""
    return upper_bound(abs(stride))


def memory_order(layout: Layout) -> list[int]:
    """Return the axes from the longest stride to the shortest. Repeating and unit axes keep their place."""
    return list(_memory_order(layout))


@lru_cache(maxsize=4096)
def _memory_order(layout: Layout) -> tuple[int, ...]:
    order = list(range(len(layout.shape)))
    moving = [a for a in order if possible(layout.shape[a] > 1) and possible(layout.strides[a] != 0)]
    for place, axis in zip(moving, sorted(moving, key=lambda a: -_length(layout.strides[a])), strict=True):
        order[place] = axis
    return tuple(order)


def is_permutation(layout: Layout, numel: Dim) -> bool:
    """Whether `layout` visits each of `numel` elements once, by reordering axes."""
    return is_reshape(layout.permuted(memory_order(layout)), numel)


@lru_cache(maxsize=4096)
def may_repeat(layout: Layout) -> bool:
    """Whether two elements may share a position."""
    flat, reach = coalesce(layout), 0
    for size, stride in sorted(zip(flat.shape, flat.strides, strict=True), key=lambda axis: _length(axis[1])):
        if provable(size <= 1):
            continue
        # A margin of one of the sizes will do as well, since nothing repeats while that is 0.
        if all(possible(abs(stride) - reach < least) for least in (1, *layout.shape)):
            return True
        reach += (size - 1) * abs(stride)
    return False


def _span_modulo(layout: Layout, period: Dim) -> tuple[Dim, Dim]:
    """Return the span of the axes that do not move by whole periods."""
    strides = tuple(stride if exact_quotient(stride, period) is None else 0 for stride in layout.strides)
    return Layout(layout.shape, strides, layout.offset).span()


def are_disjoint(a: Layout, b: Layout) -> bool:
    """Whether two layouts provably share no position."""
    (a_start, a_end), (b_start, b_end) = a.span(), b.span()
    if provable(a_end <= b_start) or provable(b_end <= a_start) or a.is_empty or b.is_empty:
        return True
    # Interleaved layouts, such as two columns, occupy separate ranges modulo a common stride.
    for period in {abs(s) for s in (*a.strides, *b.strides)} - {0, 1}:
        (a_start, a_end), (b_start, b_end) = _span_modulo(a, period), _span_modulo(b, period)
        _, gap = long_division(b_start - a_start, period)
        if provable(a_end - a_start <= gap) and provable(gap + b_end - b_start <= period):
            return True
    return False


def unravel(position: Dim, shape: Shape) -> list[Dim]:
    """Return the index of a row-major position. Of a symbolic one, it is not known to lie within `shape`."""
    index = []
    for unit in dense(shape).strides:
        digit, position = long_division(position, unit)
        index.append(digit)
    return index


@lru_cache(maxsize=4096)
def compose(outer: Layout, inner: Layout) -> Layout | None:
    """Return the single layout for `outer` applied to the row-major elements of `inner`, if there is one."""
    if outer.is_empty:
        return dense(outer.shape).shifted(inner.offset)
    inner = coalesce(inner)
    units = dense(inner.shape).strides
    # Each outer axis must move one digit of the inner index, and no digit may carry.
    first = unravel(outer.offset, inner.shape)
    lowest, highest = list(first), list(first)
    strides = []
    for size, stride in zip(outer.shape, outer.strides, strict=True):
        axis = next((a for a, unit in enumerate(units) if _length(stride) >= _length(unit)), None)
        if axis is None:
            strides.append(0)
            continue
        step, remainder = long_division(stride, units[axis])
        if possible(remainder != 0) and possible(size > 1):
            return None
        lowest[axis] += minimum(step, 0) * (size - 1)
        highest[axis] += maximum(step, 0) * (size - 1)
        strides.append(step * inner.strides[axis])
    for low, high, size in zip(lowest, highest, inner.shape, strict=True):
        if not (provable(low >= 0) and (high == 0 or provable(high < size))):
            return None
    offset = inner.offset + sum(digit * stride for digit, stride in zip(first, inner.strides, strict=True))
    return Layout(outer.shape, tuple(strides), offset)


def reshape(layout: Layout, shape: Shape) -> Layout | None:
    """Return the same positions in another shape, if strides can express that."""
    return dense(shape).shifted(layout.offset) if is_contiguous(layout) else compose(dense(shape), layout)


def same_shape(a: Shape, b: Shape, error: str = "RuntimeError") -> bool:
    """Whether two shapes are equal. Sizes that are so in the traced call are tied.

    So are sizes from data, and a call in which they differ raises that `error`.
    """
    return a == b or (
        len(a) == len(b) and all(expect(x == y, "the shapes differ", error) for x, y in zip(a, b, strict=True))
    )


def same_type(a: TensorType, b: TensorType) -> bool:
    """Whether two types have one element type and the `same_shape`."""
    return a.dtype is b.dtype and same_shape(a.shape, b.shape)


def _any_equal(*pairs: tuple[Dim, Dim]) -> bool:
    """Whether the sizes of some pair are equal. If so, the only fact is that the first such pair stays equal."""
    if any(a == b for a, b in pairs):
        return True
    if is_from_data(pairs[0]):
        given = (holds(a == b) for a, b in pairs if not is_from_data((a, b)))
        return any(given) or any(expect(a == b, "the shapes do not broadcast") for a, b in pairs)
    return any(holds(a == b) for a, b in sorted(pairs, key=lambda pair: hint(pair[0]) != hint(pair[1])))


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    """Whether `shape` broadcasts to `target`, which does not grow."""
    added = len(target) - len(shape)
    sizes = zip(shape, target[added:], strict=True)
    return added >= 0 and all(old == new or old == 1 or _any_equal((old, new), (old, 1)) for old, new in sizes)


@lru_cache(maxsize=4096)
def broadcast_shapes(a: Shape, b: Shape) -> Shape:
    """Return the shape to which both broadcast. Sizes that are equal in the traced call are tied."""
    if a == b:
        return a
    rank = max(len(a), len(b))
    shape = []
    for axis, (x, y) in enumerate(zip((1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b, strict=True)):
        if not _any_equal((x, y), (x, 1), (y, 1)):
            raise RuntimeError(
                f"shapes {list(a)} and {list(b)} do not broadcast: sizes {x} and {y} at dimension {axis}"
            )
        shape.append(y if x == 1 else x)
    return tuple(shape)
