"""Strided layouts and their algebra: the one model of views, from tensors down to loops."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from gradkiln.ir.types import Shape


class Layout(NamedTuple):
    """Element `i` of `shape` stands at `offset + sum(i * strides)` of a flat sequence."""

    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def span(self) -> tuple[int, int]:
        """Return the half-open range of the positions used."""
        if 0 in self.shape:
            return self.offset, self.offset
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.offset + sum(r for r in reaches if r < 0), self.offset + sum(r for r in reaches if r > 0) + 1

    def shifted(self, distance: int) -> Layout:
        """Move every position by `distance`."""
        return Layout(self.shape, self.strides, self.offset + distance)

    def without_repeats(self) -> Layout:
        """Keep one index of each broadcast axis."""
        sizes = (size if stride else min(size, 1) for size, stride in zip(self.shape, self.strides, strict=True))
        return self._replace(shape=tuple(sizes))

    def permuted(self, order: Sequence[int]) -> Layout:
        """Keep the axes in `order`, in that order."""
        return Layout(tuple(self.shape[a] for a in order), tuple(self.strides[a] for a in order), self.offset)

    def sliced(self, axis: int, start: int, length: int, step: int = 1) -> Layout:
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


def replaced(items: tuple[int, ...], axis: int, value: int) -> tuple[int, ...]:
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
        stride *= max(size, 1)
    return Layout(shape, tuple(reversed(strides)))


@lru_cache(maxsize=4096)
def coalesce(layout: Layout) -> Layout:
    """Return the layout of fewest axes that visits the same positions in the same order."""
    if 0 in layout.shape:
        return Layout((0,), (1,))
    shape: list[int] = []
    strides: list[int] = []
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


def is_reshape(layout: Layout, numel: int) -> bool:
    """Whether `layout` visits a whole sequence of `numel` elements in order."""
    flat = coalesce(layout)
    return flat.offset == 0 and flat.strides in ((), (1,)) and flat.numel == numel


def memory_order(layout: Layout) -> list[int]:
    """Return the axes from the longest stride to the shortest. Repeating and unit axes keep their place."""
    order = list(range(len(layout.shape)))
    moving = [a for a in order if layout.shape[a] > 1 and layout.strides[a]]
    for place, axis in zip(moving, sorted(moving, key=lambda a: -abs(layout.strides[a])), strict=True):
        order[place] = axis
    return order


def is_permutation(layout: Layout, numel: int) -> bool:
    """Whether `layout` visits each of `numel` elements once, by reordering axes."""
    return is_reshape(layout.permuted(memory_order(layout)), numel)


@lru_cache(maxsize=4096)
def may_repeat(layout: Layout) -> bool:
    """Whether two elements may share a position."""
    flat, reach = coalesce(layout), 0
    for stride, size in sorted(zip(map(abs, flat.strides), flat.shape, strict=True)):
        if stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def are_disjoint(a: Layout, b: Layout) -> bool:
    """Whether two layouts provably share no position."""
    (a_start, a_end), (b_start, b_end) = a.span(), b.span()
    if a_end <= b_start or b_end <= a_start or not a.numel or not b.numel:
        return True
    # Interleaved layouts, such as two columns, occupy separate ranges modulo a common stride.
    for period in {abs(s) for s in (*a.strides, *b.strides)} - {0, 1}:
        (a_start, a_end), (b_start, b_end) = (
            Layout(x.shape, tuple(s if s % period else 0 for s in x.strides), x.offset).span() for x in (a, b)
        )
        gap = (b_start - a_start) % period
        if a_end - a_start <= gap and gap + b_end - b_start <= period:
            return True
    return False


@lru_cache(maxsize=4096)
def compose(outer: Layout, inner: Layout) -> Layout | None:
    """Return the single layout for `outer` applied to the row-major elements of `inner`, if there is one."""
    if 0 in outer.shape:
        return dense(outer.shape).shifted(inner.offset)
    inner = coalesce(inner)
    units = dense(inner.shape).strides
    # Each outer axis must move one digit of the inner index, and no digit may carry.
    lowest = [outer.offset // unit % size for unit, size in zip(units, inner.shape, strict=True)]
    highest = list(lowest)
    offset = inner.offset + sum(digit * stride for digit, stride in zip(lowest, inner.strides, strict=True))
    strides = []
    for size, stride in zip(outer.shape, outer.strides, strict=True):
        axis = next((a for a, unit in enumerate(units) if abs(stride) >= unit), None)
        if axis is None:
            strides.append(0)
            continue
        step, remainder = divmod(stride, units[axis])
        (highest if step > 0 else lowest)[axis] += step * (size - 1)
        if (remainder and size > 1) or lowest[axis] < 0 or highest[axis] >= inner.shape[axis]:
            return None
        strides.append(step * inner.strides[axis])
    return Layout(outer.shape, tuple(strides), offset)


def reshape(layout: Layout, shape: Shape) -> Layout | None:
    """Return the same positions in another shape, if strides can express that."""
    return dense(shape).shifted(layout.offset) if is_contiguous(layout) else compose(dense(shape), layout)


@lru_cache(maxsize=4096)
def broadcast_shapes(a: Shape, b: Shape) -> Shape:
    """Return the shape to which both broadcast."""
    if a == b:
        return a
    rank = max(len(a), len(b))
    shape = []
    for axis, (x, y) in enumerate(zip((1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b, strict=True)):
        if x != y and 1 not in (x, y):
            raise RuntimeError(
                f"shapes {list(a)} and {list(b)} do not broadcast: sizes {x} and {y} at dimension {axis}"
            )
        shape.append(y if x == 1 else x)
    return tuple(shape)
