"""Operators that address elements by index. Negative indices count from the end, and all are checked."""

from __future__ import annotations

import math
from typing import Literal

from gradkiln._core.tensors import shape_of, wrap
from gradkiln._ops.arguments import wrap_dim
from gradkiln._ops.creation import arange, zeros
from gradkiln._ops.indexing import checked, index_operand, require
from gradkiln._ops.pointwise import where
from gradkiln._ops.scatter_reductions import scatter_reduce
from gradkiln._tensor import Tensor
from gradkiln.ir.layout import replaced
from gradkiln.ir.types import I64
from gradkiln.onnx._operators.record import Either, Sizes, Statistic, Translations
from gradkiln.onnx._size_arrays import numbers_of

_Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


def _gather(x: Tensor, indices: Either, *, axis: int = 0) -> Tensor:
    before = (slice(None),) * wrap_dim(axis, x.ndim)
    if isinstance(indices, Tensor):
        return x[*before, indices.long()]
    # One known index is only a view.
    return x[*before, *(None,) * indices.ndim, indices.item()]


def _from_the_front(indices: Tensor, x: Tensor, axis: int) -> Tensor:
    axis = wrap_dim(axis, x.ndim)
    return wrap(checked(index_operand(indices), shape_of(x)[axis], axis, wraps=True))


def _gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_the_front(indices, x, axis))


def _scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: _Reduction = "none"
) -> Tensor:
    positions = _from_the_front(indices, x, axis)
    if reduction == "none":
        return x.scatter(axis, positions, updates)
    return scatter_reduce(x, axis, positions, updates, _REDUCTIONS[reduction], include_self=True)


def _along(size: int, axis: int, rank: int) -> Tensor:
    return arange(size).reshape(replaced((1,) * rank, axis, size))


def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batch = [_along(x.size(axis), axis, indices.ndim - 1) for axis in range(batch_dims)]
    return x[*batch, *indices.long().unbind(-1)]


def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: _Reduction = "none") -> Tensor:
    # The new axis gives an empty tuple of indices something to address.
    positions = zeros(indices.shape[:-1], dtype=I64), *indices.long().unbind(-1)
    if reduction in ("none", "add"):
        return x[None].index_put(positions, updates, accumulate=reduction == "add")[0]
    addressed, rest = x.shape[: indices.size(-1)], x.shape[indices.size(-1) :]
    rows = arange(math.prod(addressed)).reshape(1, *addressed)[positions]
    slices = updates.reshape(rows.numel(), *rest)
    spread = rows.reshape(rows.numel(), *(1,) * len(rest)).expand(slices.shape)
    return _scatter_elements(x.reshape(math.prod(addressed), *rest), spread, slices, reduction=reduction).view_as(x)


def _reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Tensor:
    if batch_axis == time_axis or lengths.shape != (x.size(batch_axis),):
        raise RuntimeError(f"lengths of shape {list(lengths.shape)} do not fit the axes of shape {list(x.shape)}")
    require((lengths >= 0) & (lengths <= x.size(time_axis)), "sequence_lens must lie within the steps of the input")
    steps, ends = _along(x.size(time_axis), time_axis, x.ndim), lengths.reshape(replaced((1,) * x.ndim, batch_axis, -1))
    return x.gather(time_axis, where(steps < ends, ends - 1 - steps, steps).expand(x.shape))


def _tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor:
    positions = _along(update.size(axis), wrap_dim(axis, cache.ndim), cache.ndim)
    if starts is not None:
        positions = positions + starts.reshape(-1, *(1,) * (cache.ndim - 1))
    positions = positions % cache.size(axis) if mode == "circular" else positions
    return cache.scatter(axis, positions.expand(update.shape), update)


def _one_hot(indices: Tensor, depth: Sizes, values: Statistic, *, axis: int = -1) -> Tensor:
    (count,) = numbers_of(depth)
    count = count if isinstance(count, int) else int(count)
    axis = wrap_dim(axis, indices.ndim + 1)
    chosen = indices.long().unsqueeze(axis)
    is_hot = where(chosen < 0, chosen + count, chosen) == _along(count, axis, chosen.ndim)
    return where(is_hot, values[1], values[0])


def _top_k(x: Tensor, k: Sizes, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, ...]:
    (count,) = numbers_of(k)
    return tuple(x.topk(count, axis, bool(largest)))


TRANSLATIONS: Translations = {
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "OneHot": _one_hot,
    "ReverseSequence": _reverse_sequence,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "TensorScatter": _tensor_scatter,
    "TopK": _top_k,
}
