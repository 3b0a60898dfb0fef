"""Ops that address elements by index, and the check that guards them.

`gather` and `scatter` clamp their indices, so no order of kernels can reach outside a buffer.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gradkiln.ir.expr import Expr
from gradkiln.ir.layout import Layout, replaced
from gradkiln.ir.op import Op, partials, require
from gradkiln.ir.ops.movement import region_type, strided
from gradkiln.ir.sizes import Dim
from gradkiln.ir.traits import Kind
from gradkiln.ir.types import BOOL, I64, Array, TensorType

ERRORS: dict[str, type[Exception]] = {"IndexError": IndexError, "RuntimeError": RuntimeError}


def with_limit(message: str, limit: int) -> str:
    """Return the message of a `check` with its attribute `limit`, a size, in the place of `{limit}`."""
    return message.replace("{limit}", str(limit))


def failure(error: str, message: str, value: int, where: str = "") -> Exception:
    """Return the exception of a failed `check`: `{}` in its message stands for the offending value."""
    return ERRORS[error](message.replace("{}", str(value)) + where)


def _gather_type(source: TensorType, index: TensorType, *, axis: int) -> TensorType:
    require(index.dtype is I64 and 0 <= axis < len(source.shape), "expected an i64 index and an axis of the source")
    require(replaced(source.shape, axis, index.shape[axis]) == index.shape, "the shapes differ outside the axis")
    return TensorType(source.dtype, index.shape)


def _key(index: Array, axis: int, size: int) -> tuple[Any, ...]:
    """Return the NumPy key of the indexed elements, with whole slices where one index serves them."""
    others = [a for a in range(index.ndim) if a != axis]
    if all(index.strides[a] == 0 or index.shape[a] == 1 for a in others):
        line = index[tuple(slice(None) if a == axis else 0 for a in range(index.ndim))]
        return (*(slice(None),) * axis, line.clip(0, size - 1))
    grid: list[Array] = list(np.indices(index.shape, sparse=True))
    grid[axis] = index.clip(0, size - 1)
    return tuple(grid)


def _gather(source: Array, index: Array, *, axis: int) -> Any:
    if not source.size or not index.size:
        return np.zeros(index.shape, source.dtype)
    return source[_key(index, axis, source.shape[axis])]


def _gather_shortcut(source: Expr, index: Expr, *, axis: int) -> Expr | None:
    return source.full(0, TensorType(source.dtype, index.shape)) if source.type.is_empty else None


def _gather_gradient(g: Expr, index: Expr, type: TensorType, axis: int) -> Expr:
    return g.create("absent", type).scatter(index, g, axis, accumulate=True)


def _written_type(base: TensorType, index: TensorType, value: TensorType, *, layout: Layout, axis: int) -> TensorType:
    require(value == _gather_type(region_type(base, layout), index, axis=axis), "the value does not fit the index")
    return base


def _scatter_type(*operands: TensorType, layout: Layout, axis: int, accumulate: bool) -> TensorType:
    return _written_type(*operands, layout=layout, axis=axis)


def _written(put: Callable[..., None], base: Array, index: Array, value: Array, *, layout: Layout, axis: int) -> Array:
    """The indices count along `axis` of the region `layout`."""
    result = base.copy(order="C")
    if layout.numel and index.size:
        put(strided(result, layout), _key(index, axis, layout.shape[axis]), value)
    return result


def _scatter(*operands: Array, layout: Layout, axis: int, accumulate: bool) -> Array:
    """Of writes to one element, the last wins."""
    return _written(np.add.at if accumulate else operator.setitem, *operands, layout=layout, axis=axis)


def _scatter_shortcut(base: Expr, index: Expr, value: Expr, *, layout: Layout, **attrs: Any) -> Expr | None:
    return base if index.type.is_empty or layout.is_empty else None


def _scatter_base_gradient(g: Expr, index: Expr, layout: Layout, axis: int, accumulate: bool) -> Expr:
    return g if accumulate else g.scatter(index, g.full(0, TensorType(g.dtype, index.shape)), axis, False, layout)


def _joining_scatter(name: str, combine: str, function: np.ufunc, **traits: Any) -> Op:
    """Return a scatter that joins each value to what is there. The front-end supplies its gradient."""

    def infer(base: TensorType, *others: TensorType, layout: Layout, axis: int) -> TensorType:
        require(base.dtype is not BOOL, "the element type is not supported")
        return _written_type(base, *others, layout=layout, axis=axis)

    evaluate = functools.partial(_written, function.at)
    return Op(name, Kind.SCATTER, infer, evaluate, shortcut=_scatter_shortcut, combine=combine, **traits)


def _check_type(ok: TensorType, value: TensorType, *, error: str, message: str, limit: Dim = 0) -> tuple[()]:
    require(ok.dtype is BOOL and value == TensorType(I64, ok.shape), "expected a mask and i64 values of its shape")
    require(error in ERRORS and isinstance(message, str), f"expected a message and one of {', '.join(ERRORS)}")
    return ()


def _check(ok: Array, value: Array, *, error: str, message: str, limit: Dim = 0) -> tuple[()]:
    if not ok.all():
        raise failure(error, with_limit(message, limit), int(value[~ok][0]))
    return ()


RECORDS = (
    Op(
        "gather",
        Kind.GATHER,
        _gather_type,
        _gather,
        partials("source index", _gather_gradient, None),
        shortcut=_gather_shortcut,
        cost=4,
    ),
    Op(
        "scatter",
        Kind.SCATTER,
        _scatter_type,
        _scatter,
        partials(
            "base index value",
            _scatter_base_gradient,
            None,
            lambda g, index, layout, axis: g.view(layout).apply("gather", index, axis=axis),
        ),
        shortcut=_scatter_shortcut,
    ),
    _joining_scatter("scatter_max", "maximum", np.maximum),
    _joining_scatter("scatter_prod", "mul", np.multiply, only_moves=False),
    Op("check", Kind.CHECK, _check_type, _check),
)
