"""What an integer, a slice or None does to a layout."""

from __future__ import annotations

import operator
from typing import Any

from gradkiln._core.data_sizes import size_from
from gradkiln._core.modes import modes
from gradkiln._core.recorder import Operand, repeated
from gradkiln._core.tensors import TensorBase, as_dim, index_of
from gradkiln.ir.layout import Layout
from gradkiln.ir.sizes import (
    Dim,
    deciding,
    expect,
    hint,
    holds,
    is_from_data,
    maximum,
    minimum,
    possible,
)
from gradkiln.ir.types import I64, TensorType


def insert_axis(layout: Layout, axis: int) -> Layout:
    """Return `layout` with a new axis of size 1."""
    shape, strides, offset = layout
    stride = shape[axis] * strides[axis] if axis < len(shape) else 1
    return Layout((*shape[:axis], 1, *shape[axis:]), (*strides[:axis], stride, *strides[axis:]), offset)


def is_negative(index: Dim) -> bool:
    """Whether an index counts from the end."""
    with deciding("clip it with max(), or make a tensor of it, which may have either sign"):
        return bool(index < 0)


def take_index(layout: Layout, axis: int, index: Dim) -> Layout:
    """Return `layout` at one index of `axis`, without that axis."""
    size = layout.shape[axis]
    if not all(expect(within, "an index is out of bounds", "IndexError") for within in (-size <= index, index < size)):
        raise IndexError(f"index {index} is out of bounds for dimension {axis} with size {size}")
    # Clipping changes nothing, but proves what a fact such as `n // 3 < m` cannot say in bounds on the symbols.
    first = maximum(index + size, 0) if is_negative(index) else minimum(index, size - 1)
    return layout.sliced(axis, first, 1).permuted([a for a in range(len(layout.shape)) if a != axis])


def _at_most(bound: Dim, limit: Dim) -> Dim:
    """Clip a slice's bound. A fixed one needs no fact, so `x[1:]` and `x[-8:]` serve every size."""
    if type(bound) is not int and not is_from_data((bound, limit)) and hint(bound) <= hint(limit):
        # One that varies is meant to fit, as in `cache[start : start + t]`. With that as a fact, the length is `t`.
        holds(bound <= limit)
    return minimum(bound, limit)


def _bounds_from_data(key: slice, size: Dim) -> tuple[Dim, Dim]:
    """Return where a slice starts and stops, if the data decides whether a bound counts from the end or is clipped."""

    def clipped(bound: Any) -> Operand:
        index = index_of(bound) if isinstance(bound, TensorBase) else repeated(bound, TensorType(I64, ()))
        return (index < 0).where((index + size).zip("maximum", 0), index.zip("minimum", size))

    stop = size if key.stop is None else size_from(clipped(key.stop), "the end of a slice", size)
    if key.start is None:
        return 0, stop
    return minimum(size_from(clipped(key.start), "the start of a slice", size), stop), stop


def _has_unknown_sign(bound: Any) -> bool:
    if isinstance(bound, TensorBase):
        return True
    size = 0 if bound is None else as_dim(bound)
    return is_from_data(size) and possible(size < 0) and possible(size >= 0)


def take_slice(layout: Layout, axis: int, key: slice) -> Layout:
    """Return `layout` at a slice of `axis`."""
    step = 1 if key.step is None else operator.index(key.step)
    if step <= 0:
        raise ValueError("step must be greater than zero")
    start, stop = 0, (size := layout.shape[axis])
    if modes.trace and any(map(_has_unknown_sign, (key.start, key.stop))):
        (start, stop), key = _bounds_from_data(key, size), slice(None)
    if key.stop is not None:
        stop = as_dim(key.stop)
        stop = size - _at_most(-stop, size) if stop < 0 else _at_most(stop, size)
    if key.start is not None:
        start = as_dim(key.start)
        if start < 0:
            start = minimum(size - _at_most(-start, size), stop)
        else:
            # `x[n:]` asks for no particular length, so it needs no fact.
            start = minimum(start, stop) if key.stop is None else _at_most(start, stop)
    return layout.sliced(axis, start, (stop - start + step - 1) // step, step)
