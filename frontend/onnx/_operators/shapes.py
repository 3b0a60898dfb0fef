"""Operators that make tensors, describe them, or move their elements without an index."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from gradkiln._core.tensors import read, wrap
from gradkiln._ops.arguments import wrap_dim
from gradkiln._ops.creation import arange, ones_like
from gradkiln._ops.indexing import taken
from gradkiln._ops.pointwise import where
from gradkiln._ops.rearranging import cat
from gradkiln._ops.shapes import broadcast_shapes
from gradkiln._tensor import Tensor
from gradkiln.ir.layout import dense, replaced
from gradkiln.ir.types import BOOL, Array, DType
from gradkiln.nn import functional as F
from gradkiln.onnx._graph import Body
from gradkiln.onnx._operators.record import Either, Ints, Known, Translations, Typed, axes_of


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


def _constant_of_shape(shape: Ints, *, value: Array | None = None) -> Array:
    return np.broadcast_to(np.float32(0) if value is None else value.reshape(()), shape)


def _shape(x: Typed, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


def _size(x: Typed) -> Array:
    return np.array(x.numel, np.int64)


def _eye_like(x: Typed, *, dtype: DType | None = None, k: int = 0) -> Array:
    rows, columns = x.shape
    return np.eye(rows, columns, k, (dtype or x.dtype).numpy)


def _range(start: Known, limit: Known, delta: Known, *, stash_type: Literal[1] = 1) -> Any:
    first, end, step = start.item(), limit.item(), delta.item()
    if isinstance(first, int):
        return np.arange(first, end, step, dtype=np.int64).astype(start.dtype)
    real = np.float64 if start.dtype == np.float64 else np.float32
    count = math.ceil((real(end) - real(first)) / real(step))
    return (first + np.arange(count) * step).astype(real).astype(start.dtype)


def _if(condition: Known, *, then_branch: Body, else_branch: Body) -> Body:
    return then_branch if condition.item() else else_branch


def _reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(shape)])


def _flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    if not -x.ndim <= axis <= x.ndim:
        raise IndexError(f"there is no axis {axis} in shape {list(x.shape)}")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    dropped = [axis for axis, size in enumerate(x.shape) if size == 1] if axes is None else axes_of(axes, x.ndim)
    if any(x.shape[axis] != 1 for axis in dropped):
        raise RuntimeError(f"cannot squeeze the axes {axes} of shape {list(x.shape)}")
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in dropped])


def _unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    for axis in sorted(axes_of(axes, x.ndim + len(axes))):
        x = x.unsqueeze(axis)
    return x


def _expand(x: Tensor, shape: Ints) -> Tensor:
    return x.expand(broadcast_shapes(x.shape, shape))


def _tile(x: Tensor, repeats: Ints) -> Tensor:
    if len(repeats) != x.ndim:
        raise RuntimeError(f"the repeats {repeats} do not fit shape {list(x.shape)}")
    return x.repeat(repeats)


def _slice(x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Tensor:
    layout = dense(tuple(x.shape))
    chosen = axes_of(list(range(len(starts))) if axes is None else axes, x.ndim)
    for axis, start, end, step in zip(chosen, starts, ends, steps or [1] * len(starts), strict=True):
        # Going backward, a start before the front still takes the first element.
        kept = range(*slice(max(start, -x.shape[axis]), end, step).indices(x.shape[axis]))
        layout = layout.sliced(axis, max(kept.start, 0), len(kept), step if len(kept) > 1 else 1)
    return wrap(read(x).view(layout))


def _split(
    x: Tensor, split: Ints | None = None, *, axis: int = 0, num_outputs: int | None = None, outputs: int
) -> tuple[Tensor, ...]:
    if not split:
        size, count = x.size(axis), num_outputs or outputs
        part = -(-size // count)
        split = [max(min(part, size - number * part), 0) for number in range(count)]
    return x.split(split, axis)


# For each mode, the index that fills position `i` of an axis of size `n`.
_SOURCES: dict[str, Callable[[Array, int], Any]] = {
    "edge": lambda i, n: i.clip(0, n - 1),
    "reflect": lambda i, n: n - 1 - abs(n - 1 - i % max(2 * n - 2, 1)),
    "wrap": lambda i, n: i % n,
}


def _pad(
    x: Tensor,
    pads: Ints,
    value: Either | None = None,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
) -> Tensor:
    chosen = axes_of(axes, x.ndim)
    margins = dict(zip(chosen, zip(pads[: len(chosen)], pads[len(chosen) :], strict=True), strict=True))
    amounts = [amount for axis in reversed(range(x.ndim)) for amount in margins.get(axis, (0, 0))]
    added, cropped = [max(amount, 0) for amount in amounts], [min(amount, 0) for amount in amounts]
    if mode == "constant":
        padded = F.pad(x, added, value=value.item() if isinstance(value, np.ndarray) else 0)
        if isinstance(value, Tensor) and value.numel():
            padded = where(F.pad(ones_like(x, dtype=BOOL), added, value=False), padded, value.reshape(()))
        return F.pad(padded, cropped)
    result = read(F.pad(x, cropped))
    for axis, (before, after) in margins.items():
        if max(before, after) > 0:
            size = result.shape[axis]
            if not size:
                raise RuntimeError(f"the axis {axis} has no elements to pad with")
            result = taken(result, axis, _SOURCES[mode](np.arange(-max(before, 0), size + max(after, 0)), size))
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
    # Runtimes pass over an empty part whatever its other sizes are, and exported caches rely on that.
    axis = wrap_dim(axis, parts[0].ndim)
    filled = [part for part in parts if part.numel()]
    shape = replaced(tuple(filled[0].shape), axis, 0) if filled else ()
    return cat([part.reshape(shape) if filled and not part.size(axis) else part for part in parts], axis)


TRANSLATIONS: Translations = {
    "Concat": _concat,
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "EyeLike": _eye_like,
    "Flatten": _flatten,
    "Identity": lambda x: x,
    "If": _if,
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
