"""Functions that copy elements to new places."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import TensorBase, impl_of, read, shape_of, wrap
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
from gradkiln._ops.autocast import follows_autocast
from gradkiln.ir.layout import dense, replaced, same_shape
from gradkiln.ir.sizes import Dim, maximum, minimum
from gradkiln.ir.types import Scalar, Shape, TensorType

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
    joined = parts
    if dim not in (0, -1) or any(len(part.shape) != 1 for part in parts):
        # As in PyTorch, an empty vector goes with any shape and any `dim`.
        joined = [part for part in parts if len(part.shape) != 1 or part.shape[0]]
    first, *rest = joined or parts[:1]
    if not first.shape:
        raise RuntimeError("0-d tensors cannot be concatenated; use stack()")
    axis = wrap_dim(dim, len(first.shape)) if joined else 0
    others = replaced(first.shape, axis, 0)
    if not all(len(p.shape) == len(others) and same_shape(replaced(p.shape, axis, 0), others) for p in rest):
        raise RuntimeError(f"cat: shapes {[list(part.shape) for part in parts]} must match except in dimension {axis}")
    return wrap(first.apply("concat", *rest, axis=axis))


@with_numpy_keywords
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors of one shape along a new dimension."""
    parts = _operands("stack", tensors)
    shape = parts[0].shape
    if not all(same_shape(part.shape, shape) for part in parts):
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
        # Clipping changes no remainder, but proves that a symbolic one lies within the dimension.
        cut = maximum(minimum(-distance % maximum(size, 1), size), 0)
        x = x.narrow(axis, cut, size - cut).apply("concat", x.narrow(axis, 0, cut), axis=axis)
    return wrap(x.reshape(shape_of(input)))


@with_numpy_keywords
def repeat(input: Tensor, *repeats: int | Sequence[int]) -> Tensor:
    """Tile the tensor so many times along each dimension."""
    counts = as_shape(repeats)
    if len(counts) < input.ndim:
        raise RuntimeError(
            f"repeat needs a count for each of the tensor's {input.ndim} dimensions, but got {len(counts)}"
        )
    pairs = list(zip(counts, (1,) * (len(counts) - input.ndim) + shape_of(input), strict=True))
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


def _added_and_cropped(amount: Dim) -> tuple[Dim, Dim]:
    return (amount, 0) if amount >= 0 else (0, -amount)


def _margins(x: Operand, axis: int, before: Dim, after: Dim, mode: str) -> tuple[Operand, Operand] | None:
    """Return what a mode adds on the two sides of an axis, or None if that is too short to give it."""
    size = x.shape[axis]
    if mode == "replicate":
        if size == 0 == before == after:
            return x, x
        if not size:
            return None
        first, last = x.narrow(axis, 0, 1), x.narrow(axis, size - 1, 1)
        return first.broadcast(replaced(x.shape, axis, before)), last.broadcast(replaced(x.shape, axis, after))
    if mode == "circular":
        if before > size or after > size:
            return None
        return x.narrow(axis, size - before, before), x.narrow(axis, 0, after)
    if before >= size or after >= size:
        return None
    whole = dense(x.shape)
    return x.view(whole.sliced(axis, before, before, -1)), x.view(whole.sliced(axis, size - 2, after, -1))


def _extended(x: Operand, pad: Shape, mode: str) -> Operand:
    for axis, *amounts in zip(reversed(range(len(x.shape))), pad[::2], pad[1::2], strict=False):
        (before, skipped), (after, _) = map(_added_and_cropped, amounts)
        size = x.shape[axis]
        margins = _margins(x, axis, before, after, mode)
        if margins is None or size + sum(amounts) < 0:
            raise RuntimeError(f"pad {list(pad)} in mode {mode!r} does not fit a dimension of size {size}")
        if mode == "circular" and any(amount < 0 for amount in amounts):
            raise NotImplementedError("pad mode 'circular' does not crop")
        x = margins[0].apply("concat", x, margins[1], axis=axis).narrow(axis, skipped, size + sum(amounts))
    return x


@follows_autocast
def _pad_from_border(input: Tensor, amounts: Shape, mode: str) -> Tensor:
    return wrap(_extended(read(input), amounts, mode))


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: Scalar | None = None) -> Tensor:
    """Add elements before and after each dimension, from the last; a negative amount crops."""
    if mode not in ("constant", "reflect", "replicate", "circular"):
        raise NotImplementedError(f"pad has no mode {mode!r}")
    if len(pad) % 2 or len(pad) > 2 * input.ndim:
        raise RuntimeError(f"pad needs two amounts for each of at most {input.ndim} dimensions, but got {list(pad)}")
    pad = integers([tuple(pad)])
    if mode != "constant":
        if value:
            raise RuntimeError(f"pad mode {mode!r} takes no value")
        # PyTorch has no autocast rule for these two.
        if mode == "circular" or (mode == "reflect" and len(pad) > 4):
            return wrap(_extended(read(input), pad, mode))
        return _pad_from_border(input, pad, mode)
    x = read(input)
    shape = shape_of(input)
    starts = [0] * input.ndim
    for axis, before, after in zip(reversed(range(input.ndim)), pad[::2], pad[1::2], strict=False):
        (starts[axis], skipped), (_, dropped) = _added_and_cropped(before), _added_and_cropped(after)
        kept = shape[axis] - skipped - dropped
        if kept < 0:
            raise RuntimeError(f"pad {list(pad)} crops more than shape {list(input.shape)} has")
        x = x.narrow(axis, skipped, kept)
        shape = replaced(shape, axis, shape[axis] + before + after)
    region = dense(shape)
    for axis, start in enumerate(starts):
        region = region.sliced(axis, start, x.shape[axis])
    # PyTorch takes the value as a float, which is never wrapped around as a negative integer is.
    check_fits((value or 0) if x.dtype.is_signed else float(value or 0), x.dtype)
    return wrap(filled(0 if value is None else value, TensorType(x.dtype, shape)).apply("update", x, layout=region))
