"""Operators that make tensors, describe them, or move their elements without an index."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Literal

import numpy as np

from gradkiln._core.recorder import Operand, create, repeated
from gradkiln._core.tensors import as_dim, read, shape_of, wrap
from gradkiln._ops.arguments import wrap_dim
from gradkiln._ops.creation import arange, full, ones_like
from gradkiln._ops.indexing import along, flat, require
from gradkiln._ops.pointwise import where
from gradkiln._ops.rearranging import cat
from gradkiln._ops.shapes import broadcast_shapes
from gradkiln._ops.slicing import take_slice
from gradkiln._tensor import Tensor
from gradkiln.ir.expr import Expr
from gradkiln.ir.layout import dense, replaced, same_shape
from gradkiln.ir.sizes import Dim, hint, holds, is_from_data, is_symbolic, maximum, minimum, possible, provable
from gradkiln.ir.types import BOOL, I64, Array, DType, TensorType, dtype_of
from gradkiln.nn import functional as F
from gradkiln.nn.functional._precision import widened
from gradkiln.nn.functional._tables import tables
from gradkiln.onnx._operators.record import Axes, Bounds, Decision, Either, Ints, Translations, Typed, axes_of
from gradkiln.onnx._size_arrays import SizeArray, array_of_sizes, as_number, numbers_of
from gradkiln.onnx._values import as_tensor

# Exporters end a slice at the greatest or least int64, or thereabouts. No axis is that long.
_ENDLESS = 2**62


def _constant(
    *,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Array:
    options = (value, None), (value_float, "f4"), (value_floats, "f4"), (value_int, "i8"), (value_ints, "i8")
    (array,) = (np.asarray(given, dtype) for given, dtype in options if given is not None)
    return array


def _constant_of_shape(shape: Ints, *, value: Array | None = None) -> Tensor:
    element = np.zeros((), np.float32) if value is None else value
    if any(size < 0 for size in shape):
        raise RuntimeError(f"the shape {shape} has a negative size")
    return full((), element.item(), dtype=dtype_of(element.dtype)).expand(shape)


def _shape(x: Typed, *, start: int = 0, end: int | None = None) -> SizeArray | Array:
    sizes = x.shape[start:end]
    return array_of_sizes(sizes, (len(sizes),))


def _size(x: Typed) -> SizeArray | Array:
    return array_of_sizes([x.numel], ())


def _eye_like(x: Typed, *, dtype: DType | None = None, k: int = 0) -> Tensor | Array:
    rows, columns = x.shape
    if is_symbolic(x.shape):
        matrix = repeated(0, TensorType(I64, x.shape))
        return wrap((matrix.indices(1) - matrix.indices(0)).eq(k).cast(dtype or x.dtype))
    return np.eye(rows, columns, k, (dtype or x.dtype).numpy)


def _range_of_data(start: Decision, limit: Decision, delta: Decision) -> Tensor:
    first, end, step = (as_tensor(x).detach().reshape(()) for x in (start, limit, delta))
    require(step != 0, "the delta of a Range cannot be 0")
    if not first.is_floating_point():
        return (arange((-((first.long() - end) // step)).clamp(min=0)) * step + first).to(first.dtype)
    count = ((widened(end) - first) / step).ceil().clamp(min=0).long()
    return (arange(count).double() * step + first).to(first.dtype)


def _range(start: Decision, limit: Decision, delta: Decision, *, stash_type: Literal[1] = 1) -> Tensor | Array:
    if isinstance(start, Tensor) or isinstance(limit, Tensor) or isinstance(delta, Tensor):
        return _range_of_data(start, limit, delta)
    dtype = start.dtype if isinstance(start, SizeArray) else dtype_of(start.dtype)
    (first,), (end,), (step,) = map(numbers_of, (start, limit, delta))
    # Floats count as integers do while they are whole and small.
    if all(isinstance(x, int) or (x.is_integer() and abs(x) < 2**23) for x in (first, end, step)):
        first, end, step = (x if isinstance(x, int) else int(x) for x in (first, end, step))
        count = maximum(as_dim(-((first - end) // step)), 0)
        return (wrap(create("iota", TensorType(I64, (count,)))) * step + first).to(dtype)
    first, end, step = map(float, (first, end, step))
    real = np.float64 if dtype.numpy == np.float64 else np.float32
    count = math.ceil((real(end) - real(first)) / real(step))
    elements: Array = (first + np.arange(count) * step).astype(real).astype(dtype.numpy)
    return elements


def gathered_into(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """Return the elements in a shape that has as many when the call runs, though nothing proves that."""
    if x.ndim == len(shape) and all(provable(a == b) for a, b in zip(shape_of(x), shape, strict=True)):
        return x
    places = create("iota", TensorType(I64, (math.prod(shape),)))
    return wrap(flat(read(x)).apply("gather", places, axis=0).reshape(tuple(shape)))


def _reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    old, new = shape_of(x), list(map(as_dim, shape))
    for axis, size in enumerate(new):
        # Whether a size is 0, which keeps the old one, is asked only if that could be another.
        if not allowzero and not (axis < len(old) and provable(size == old[axis])) and not size:
            new[axis] = old[axis]
    is_product = sum(map(is_from_data, new)) > 1 and all(provable(size >= 0) for size in new)
    if is_product and not provable(math.prod(new) == math.prod(old)):
        # No symbol can be solved from a product of several.
        count = full((), as_number(math.prod(new)), dtype=I64)
        require(count == x.numel(), "a shape from data does not have as many elements as the tensor")
        return gathered_into(x, new)
    return x.reshape(new)


def _flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    if not -x.ndim <= axis <= x.ndim:
        raise IndexError(f"there is no axis {axis} in shape {list(x.shape)}")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _squeeze(x: Tensor, axes: Axes | None = None) -> Tensor:
    dropped = [axis for axis, size in enumerate(x.shape) if size == 1] if axes is None else axes_of(axes, x.ndim)
    if any(x.shape[axis] != 1 for axis in dropped):
        raise RuntimeError(f"cannot squeeze the axes {axes} of shape {list(x.shape)}")
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in dropped])


def _unsqueeze(x: Tensor, axes: Axes) -> Tensor:
    for axis in sorted(axes_of(axes, x.ndim + len(axes))):
        x = x.unsqueeze(axis)
    return x


def _expand(x: Tensor, shape: Ints) -> Tensor:
    return x.expand(broadcast_shapes(x.shape, shape))


def _tile(x: Tensor, repeats: Ints) -> Tensor:
    if len(repeats) != x.ndim:
        raise RuntimeError(f"the repeats {repeats} do not fit shape {list(x.shape)}")
    return x.repeat(repeats)


def _bound(bound: Dim | Tensor, size: Dim) -> Dim:
    """Return the place on an axis that a bound stands for, as in a slice of Python's."""
    if not isinstance(bound, Tensor) and not is_symbolic(bound) and abs(bound) >= _ENDLESS:
        return size if bound > 0 else 0
    return take_slice(dense((size,)), 0, slice(bound)).shape[0]


def _sliced(x: Operand, axis: int, start: Dim | Tensor, end: Dim | Tensor, step: int) -> Operand:
    size = x.shape[axis]
    if step > 0:
        first, stop = _bound(start, size), _bound(end, size)
    else:
        # Counted from the other end, the slice goes forward. A start before the front still takes the first element.
        x, step = x.flip(axis), -step
        first, stop = minimum(_bound(-start - 1, size), maximum(size - 1, 0)), _bound(-end - 1, size)
    if is_symbolic(start) and not is_from_data((first, stop)) and hint(first) <= hint(stop):
        # A start that varies is meant to come before the end. With that as a fact, the length is their difference.
        holds(first <= stop)
    first = minimum(first, stop)
    if step > 1 and (step >= _ENDLESS or provable(stop - first <= step)):
        return x.narrow(axis, first, minimum(stop - first, 1))
    return x.view(dense(x.shape).sliced(axis, first, (stop - first + step - 1) // step, step))


def _slice(x: Tensor, starts: Bounds, ends: Bounds, axes: Axes | None = None, steps: Axes | None = None) -> Tensor:
    result = read(x)
    chosen = axes_of(list(range(len(starts))) if axes is None else axes, x.ndim)
    for axis, start, end, step in zip(chosen, starts, ends, steps or [1] * len(starts), strict=True):
        start, end = (bound if isinstance(bound, Tensor) else as_dim(bound) for bound in (start, end))
        result = _sliced(result, axis, start, end, operator.index(step))
    return wrap(result)


def _split(
    x: Tensor, split: Ints | None = None, *, axis: int = 0, num_outputs: int | None = None, outputs: int
) -> tuple[Tensor, ...]:
    if not split:
        rest, count = as_dim(x.size(axis)), num_outputs or outputs
        part, split = -(-rest // count), []
        for _ in range(count - 1):
            split.append(minimum(part, rest))
            rest -= split[-1]
        split.append(rest)
    return x.split(split, axis)


def _padding_sources(index: Expr, before: Dim, size: Dim, mode: str) -> tuple[Expr]:
    """Return the element of an axis that fills each position, once that is padded."""
    position = index - before
    if mode == "edge":
        return (position.zip("maximum", 0).zip("minimum", size - 1),)
    period = size if mode == "wrap" else maximum(2 * size - 2, 1)
    position = (position.zip("rem", period) + period).zip("rem", period)
    return (position if mode == "wrap" else position.zip("minimum", period - position),)


def _pad(
    x: Tensor,
    pads: Ints,
    value: Either | None = None,
    axes: Axes | None = None,
    *,
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
) -> Tensor:
    chosen = axes_of(axes, x.ndim)
    margins = dict(zip(chosen, zip(pads[: len(chosen)], pads[len(chosen) :], strict=True), strict=True))
    amounts = [amount for axis in reversed(range(x.ndim)) for amount in margins.get(axis, (0, 0))]
    added, cropped = [0 if n < 0 else n for n in amounts], [n if n < 0 else 0 for n in amounts]
    if mode == "constant":
        padded = F.pad(x, added, value=value.item() if isinstance(value, np.ndarray) else 0)
        if isinstance(value, Tensor) and value.numel():
            padded = where(F.pad(ones_like(x, dtype=BOOL), added, value=False), padded, value.reshape(()))
        return F.pad(padded, cropped)
    result = read(F.pad(x, cropped))
    for axis, pair in margins.items():
        before, after = (0 if n < 0 else as_dim(n) for n in pair)
        if possible(before + after > 0):
            size = result.shape[axis]
            if not size:
                raise RuntimeError(f"the axis {axis} has no elements to pad with")
            (sources,) = tables(_padding_sources, before + size + after, before, size, mode)
            result = result.apply("gather", along(sources, result.shape, axis), axis=axis)
    return wrap(result)


def _depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, x.size(1) // blocksize**2)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


def _space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    blocks = x.reshape(batch, channels, height // blocksize, blocksize, width // blocksize, blocksize)
    return blocks.permute((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)).flatten(1, 3)


def _triangle(x: Tensor, k: Either | None = None, *, upper: int = 1) -> Tensor:
    diagonal: Tensor | int = 0
    if k is not None:
        diagonal = k.reshape(()) if isinstance(k, Tensor) else k.item()
    height = arange(x.size(-1)) - arange(x.size(-2))[:, None]
    return x.masked_fill(height < diagonal if upper else height > diagonal, 0)


def _concat(*parts: Tensor, axis: int) -> Tensor:
    axis = wrap_dim(axis, parts[0].ndim)
    first, *others = (shape[:axis] + shape[axis + 1 :] for shape in map(shape_of, parts))
    if all(same_shape(first, other) for other in others):
        return cat(parts, axis)
    # Runtimes pass over an empty part whatever its other sizes are, and exported caches rely on that.
    filled = [part for part in parts if part.numel()]
    shape = replaced(shape_of(filled[0]), axis, 0) if filled else ()
    return cat([part.reshape(shape) if filled and not part.size(axis) else part for part in parts], axis)


TRANSLATIONS: Translations = {
    "Concat": _concat,
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "EyeLike": _eye_like,
    "Flatten": _flatten,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": _size,
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": lambda x, *, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
    "Trilu": _triangle,
    "Unsqueeze": _unsqueeze,
}
