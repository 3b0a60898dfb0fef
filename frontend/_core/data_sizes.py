"""Sizes that come from data, as ops make them and meet them, in eager mode and in a trace."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from gradkiln._backend.devices import on_host
from gradkiln._core.modes import modes
from gradkiln._core.recorder import Operand, create
from gradkiln.ir.layout import broadcast_shapes, replaced
from gradkiln.ir.sizes import UNBOUNDED, Dim, holds, is_from_data, possible, provable, refined
from gradkiln.ir.sizes.estimates import typical
from gradkiln.ir.types import I64, Shape, TensorType

# What cost models take a size for, of which nothing is known. A plan for it is not far off at 10 or at 100,000.
_GUESS = 256


def check(is_met: Operand, message: str, value: Operand | None = None, error: str = "RuntimeError") -> None:
    """Raise, when the call runs, unless every element is true. `{}` in the message stands for the `value` there."""
    is_met.emit("check", (is_met, is_met.cast(I64) if value is None else value), {"error": error, "message": message})


def size_from(count: Operand, label: str = "a size from a tensor", at_most: Dim | None = None) -> Dim:
    """Return the size that an integer operand of one element holds. In a trace that is a symbol.

    Whoever gives `at_most` vouches that the size is from 0 to that. `label` says what it is, for messages.
    """
    count = count.detached().cast(I64).reshape(())
    if at_most is None:
        check(count >= 0, f"{label} is {{}}, and cannot be negative", count)
    if modes.trace is None:
        return int(on_host(count.data))
    bound, guess = (UNBOUNDED, _GUESS) if at_most is None else (refined(at_most), (typical(at_most) + 1) // 2)
    return modes.trace.root.data_sizes.size_from(count.data, label, min(guess, UNBOUNDED), bound)


def _number(size: Dim) -> Operand:
    return create("full", TensorType(I64, ()), value=0).full(refined(size))


def _common_size(a: Dim, b: Dim, error: str) -> Dim:
    """Return the size to which two broadcast, if one comes from data."""
    may_be_one = [possible(size == 1) if is_from_data(size) else holds(size == 1) for size in (a, b)]
    if not any(may_be_one):
        return broadcast_shapes((a,), (b,))[0]
    x, y = _number(a), _number(b)
    message = "sizes from data do not broadcast: a size of {} meets one of {limit}"
    is_met = x.eq(y) | x.eq(1) | y.eq(1)
    is_met.emit("check", (is_met, x), {"error": error, "message": message, "limit": refined(b)})
    if not all(may_be_one):
        return b if may_be_one[0] else a
    assert modes.trace is not None
    return modes.trace.root.data_sizes.joined(a, b, lambda: size_from(x.eq(1).where(y, x), "a broadcast size"))


def common_shape(shapes: Sequence[Shape], error: str = "RuntimeError") -> Shape:
    """Return the shape to which all broadcast, whatever the data. `stretched` brings an operand to it."""

    def common(a: Shape, b: Shape) -> Shape:
        rank = max(len(a), len(b))
        a, b = ((1,) * (rank - len(shape)) + shape for shape in (a, b))
        for axis, (x, y) in enumerate(zip(a, b, strict=True)):
            if is_from_data((x, y)) and not any(provable(pair) for pair in (x == y, x == 1, y == 1)):
                is_given_one = [not is_from_data(size) and holds(size == 1) for size in (x, y)]
                size = (y if is_given_one[0] else x) if any(is_given_one) else _common_size(x, y, error)
                a, b = replaced(a, axis, size), replaced(b, axis, size)
        return broadcast_shapes(a, b)

    return functools.reduce(common if modes.trace else broadcast_shapes, shapes, ())


def stretched(x: Operand, shape: Shape) -> Operand:
    """Broadcast an operand to a shape, where only the data may tell whether a size is 1."""
    if modes.trace is not None and x.shape != shape:
        for axis, (old, new) in enumerate(zip(x.shape, shape[len(shape) - len(x.shape) :], strict=True)):
            if is_from_data(old) and not provable(old == new):
                # A gather clamps its indices, so it repeats the only element, or else takes each.
                positions = x.full(0, TensorType(I64, replaced(x.shape, axis, new))).indices(axis)
                x = x.apply("gather", positions, axis=axis)
    return x.broadcast(shape)


def fitted(x: Operand, shape: Shape, message: str) -> Operand:
    """Return an operand whose sizes from data are those of a `shape` to which it is to be broadcast."""
    for axis in range(-min(len(x.shape), len(shape)), 0):
        old, new = x.shape[axis], shape[axis]
        if is_from_data(old) and possible(old == 1) and not provable(old == new):
            size = _number(old)
            check(size.eq(_number(new)) | size.eq(1), message, size)
            x = stretched(x, replaced(x.shape, axis % len(x.shape), new))
    return x
