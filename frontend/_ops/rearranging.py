"""Functions that copy elements to new places."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import TensorBase, impl_of, read, wrap
from gradkiln._ops.arguments import (
    Dims,
    as_shape,
    check_fits,
    filled,
    integers,
    promote_types,
    with_numpy_keywords,
    wrap_dim,
    wrap_dims,
)
from gradkiln._ops.indexing import taken
from gradkiln.ir.layout import dense, replaced
from gradkiln.ir.types import Array, Scalar, TensorType

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor

__all__ = ["cat", "flip", "roll", "stack", "tril", "triu"]


def _operands(name: str, tensors: Sequence[Tensor]) -> list[Operand]:
    if isinstance(tensors, TensorBase):
        raise TypeError(f"{name} expects a sequence of tensors, not a tensor")
    parts = [read(tensor) for tensor in tensors]
    if not parts:
        raise ValueError(f"{name} expects at least one tensor")
    dtype = functools.reduce(promote_types, (part.dtype for part in parts))
    return [part.cast(dtype) for part in parts]


@with_numpy_keywords
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors along an existing dimension."""
    parts = _operands("cat", tensors)
    first, *rest = [part for part in parts if part.shape != (0,)] or parts[:1]
    if not first.shape:
        raise RuntimeError("0-d tensors cannot be concatenated; use stack()")
    axis = 0 if first.shape == (0,) else wrap_dim(dim, len(first.shape))
    if any(
        len(p.shape) != len(first.shape) or replaced(p.shape, axis, 0) != replaced(first.shape, axis, 0) for p in rest
    ):
        raise RuntimeError(f"cat: shapes {[list(part.shape) for part in parts]} must match except in dimension {axis}")
    return wrap(first.apply("concat", *rest, axis=axis))


@with_numpy_keywords
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors of one shape along a new dimension."""
    parts = _operands("stack", tensors)
    shape = parts[0].shape
    if any(part.shape != shape for part in parts):
        raise RuntimeError(f"stack expects tensors of one shape, but got {[list(part.shape) for part in parts]}")
    axis = wrap_dim(dim, len(shape) + 1)
    first, *rest = (part.reshape((*shape[:axis], 1, *shape[axis:])) for part in parts)
    return wrap(first.apply("concat", *rest, axis=axis))


@with_numpy_keywords
def flip(input: Tensor, *dims: int | Sequence[int]) -> Tensor:
    """Reverse the order of the elements along `dims`."""
    axes = integers(dims)
    # An empty list flips nothing, where `wrap_dims` would take it for all.
    flipped = wrap_dims(axes, input.ndim) if axes else []
    x = read(input)
    for axis in flipped:
        x = x.flip(axis)
    return wrap(x, impl_of(input).layout)


def roll(input: Tensor, shifts: int | Sequence[int], dims: Dims = None) -> Tensor:
    """Move elements along `dims`, or in flattened order, with those that fall off the end coming round."""
    x, distances = read(input), integers([shifts])
    axes = integers([dims]) if dims is not None else ()
    if not axes:
        x, axes = x.reshape((x.type.numel,)), (0,)
    if len(axes) != len(distances):
        raise RuntimeError(f"roll got {len(distances)} shifts for {len(axes)} dimensions")
    for dim, distance in zip(axes, distances, strict=True):
        axis = wrap_dim(dim, len(x.shape))
        size = x.shape[axis]
        cut = -distance % max(size, 1)
        x = x.narrow(axis, cut, size - cut).apply("concat", x.narrow(axis, 0, cut), axis=axis)
    return wrap(x.reshape(tuple(input.shape)))


@with_numpy_keywords
def repeat(input: Tensor, *repeats: int | Sequence[int]) -> Tensor:
    """Tile the tensor so many times along each dimension."""
    counts = as_shape(repeats)
    if len(counts) < input.ndim:
        raise RuntimeError(
            f"repeat needs a count for each of the tensor's {input.ndim} dimensions, but got {len(counts)}"
        )
    pairs = list(zip(counts, (1,) * (len(counts) - input.ndim) + tuple(input.shape), strict=True))
    spread = read(input).reshape(tuple(n for _, size in pairs for n in (1, size)))
    tiled = spread.broadcast(tuple(n for pair in pairs for n in pair))
    return wrap(tiled.reshape(tuple(count * size for count, size in pairs)))


def _above_diagonal(name: str, input: Tensor) -> tuple[Operand, Operand]:
    if input.ndim < 2:
        raise RuntimeError(f"{name} expects at least 2 dimensions, but got {input.ndim}")
    x = read(input)
    return x, x.indices(-1) - x.indices(-2)


def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """Zero the elements above a diagonal of the last two dimensions."""
    x, height = _above_diagonal("tril", input)
    return wrap((height <= diagonal).where(x, 0))


def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """Zero the elements below a diagonal of the last two dimensions."""
    x, height = _above_diagonal("triu", input)
    return wrap((height >= diagonal).where(x, 0))


# For each mode, the index that fills position `i` of a dimension of size `n`, and how far out that may lie.
_SOURCES: dict[str, tuple[Callable[[Array, int], Any], Callable[[int], float]]] = {
    "reflect": (lambda i, n: n - 1 - abs(n - 1 - abs(i)), lambda n: n - 1),
    "replicate": (lambda i, n: i.clip(0, n - 1), lambda n: math.inf if n else 0),
    "circular": (lambda i, n: i % n, lambda n: n),
}


def _extended(x: Operand, pad: Sequence[int], mode: str) -> Operand:
    source, reach = _SOURCES[mode]
    for axis, before, after in zip(reversed(range(len(x.shape))), pad[::2], pad[1::2], strict=False):
        size = x.shape[axis]
        if max(before, after) > reach(size) or size + before + after < 0:
            raise RuntimeError(f"pad {list(pad)} in mode {mode!r} does not fit a dimension of size {size}")
        if mode == "circular" and min(before, after) < 0:
            raise NotImplementedError("pad mode 'circular' does not crop")
        x = taken(x, axis, source(np.arange(-before, size + after), size))
    return x


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: Scalar | None = None) -> Tensor:
    """Add elements before and after each dimension, from the last; a negative amount crops."""
    if mode not in ("constant", *_SOURCES):
        raise NotImplementedError(f"pad has no mode {mode!r}")
    if len(pad) % 2 or len(pad) > 2 * input.ndim:
        raise RuntimeError(f"pad needs two amounts for each of at most {input.ndim} dimensions, but got {list(pad)}")
    if mode != "constant":
        if value:
            raise RuntimeError(f"pad mode {mode!r} takes no value")
        return wrap(_extended(read(input), pad, mode))
    x = read(input)
    shape = tuple(input.shape)
    starts = [0] * input.ndim
    for axis, before, after in zip(reversed(range(input.ndim)), pad[::2], pad[1::2], strict=False):
        kept = shape[axis] + min(before, 0) + min(after, 0)
        if kept < 0:
            raise RuntimeError(f"pad {list(pad)} crops more than shape {list(input.shape)} has")
        x = x.narrow(axis, max(-before, 0), kept)
        starts[axis] = max(before, 0)
        shape = replaced(shape, axis, shape[axis] + before + after)
    region = dense(shape)
    for axis, start in enumerate(starts):
        region = region.sliced(axis, start, x.shape[axis])
    # PyTorch takes the value as a float, which is never wrapped around as a negative integer is.
    check_fits((value or 0) if x.dtype.is_signed else float(value or 0), x.dtype)
    return wrap(filled(0 if value is None else value, TensorType(x.dtype, shape)).apply("update", x, layout=region))
