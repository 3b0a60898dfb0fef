"""Look-ups in tables."""

from __future__ import annotations

import functools
from typing import Any

from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import read, shape_of, wrap
from gradkiln._ops.creation import empty, ones_like
from gradkiln._ops.indexing import index_operand, require
from gradkiln._pytorch.operators.nn.gradients import pulled_back
from gradkiln._pytorch.operators.record import translates
from gradkiln._tensor import Tensor
from gradkiln.ir.types import F16, F32, I64, TensorType
from gradkiln.nn import functional
from gradkiln.nn.functional._precision import widened

# ATen's numbers for the modes of a bag.
_SUM, _MEAN = range(2)
_BAD_OFFSETS = "embedding_bag: the offsets must start at 0, never fall, and not exceed the number of indices"

translates("one_hot", accepts=lambda classes, count: count != -1)(functional.one_hot)


def _scaled_by_frequency(rows: Tensor, indices: Tensor, weight: Tensor) -> Tensor:
    """Return the same rows, whose gradients are divided by how often their index occurs."""
    x, index = read(rows), index_operand(indices)
    index = index.reshape((index.type.numel,))
    counts = index.full(0, TensorType(I64, shape_of(weight)[:1])).scatter(index, index.full(1), 0, accumulate=True)
    scaled = x / counts.apply("gather", index, axis=0).reshape((*x.shape[:-1], 1)).unrounded(x.dtype)
    return wrap(Operand(x.data, x.type, scaled.edge))


@translates("embedding")
def _embedding(
    weight: Tensor, indices: Tensor, padding_idx: int, scale_grad_by_freq: bool, sparse: bool = False
) -> Tensor:
    """A sparse gradient has the same elements as the dense one."""
    rows = functional.embedding(indices, weight, padding_idx if padding_idx >= 0 else None)
    return _scaled_by_frequency(rows, indices, weight) if scale_grad_by_freq else rows


@translates("embedding_dense_backward")
def _embedding_backward(
    grad: Tensor, indices: Tensor, count: int, padding_idx: int, scale_grad_by_freq: bool
) -> Tensor:
    weight = empty(count, grad.size(-1), dtype=grad.dtype, device=grad.device)
    return pulled_back(lambda table: _embedding(table, indices, padding_idx, scale_grad_by_freq), grad, weight)[0]


def _bag_numbers(indices: Tensor, offsets: Tensor) -> Tensor:
    """Return for each index the number of the last offset that is not beyond it."""
    count, starts = indices.size(0), offsets.long()
    require((starts[:1] == 0).all() & (starts[1:] >= starts[:-1]).all() & (starts <= count).all(), _BAD_OFFSETS)
    return starts.new_zeros(count + 1).index_add(0, starts, ones_like(starts)).cumsum(0)[:count] - 1


def _bags(
    weight: Tensor, indices: Tensor, offsets: Tensor, count: int, mode: int, factors: Tensor | None, padding_idx: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the first `count` bags, the bag of each index, and the size of each bag."""
    numbers, counted = _bag_numbers(indices, offsets), indices != padding_idx
    rows = functional.embedding(indices, widened(weight))
    rows = (rows if factors is None else rows * factors[:, None]).masked_fill(~counted[:, None], 0)
    sums = rows.new_zeros(offsets.size(0), weight.size(1)).index_add(0, numbers, rows)[:count]
    sizes = numbers.new_zeros(offsets.size(0)).index_add(0, numbers, counted.long())
    return (sums / sizes[:count, None].clamp(min=1) if mode == _MEAN else sums).to(weight.dtype), numbers, sizes


def _sums_or_averages(weight: Any, indices: Any, offsets: Any, by_frequency: bool, mode: int, *rest: Any) -> bool:
    return mode in (_SUM, _MEAN) and not by_frequency and indices.ndim == 1


def _embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    factors: Tensor | None,
    has_last_offset: bool,
    padding_idx: int,
    *,
    for_backward: bool,
) -> list[Tensor]:
    """The backward ops here do not read the results after the first, which only have the shapes that PyTorch's do."""
    count = offsets.size(0) - has_last_offset
    bags, numbers, sizes = _bags(weight, indices, offsets, count, mode, factors, padding_idx)
    is_strided = weight.stride(1) != 1 or (factors is not None and factors.stride(0) != 1)
    has_numbers = mode == _MEAN or weight.dtype not in (F32, F16) or padding_idx >= 0 or is_strided
    others = numbers if has_numbers else numbers[:0], sizes[:count] if for_backward else sizes, sizes[:count]
    return [bags, *(other.to(offsets.dtype, copy=True) for other in others)]


translates("_embedding_bag", accepts=_sums_or_averages)(functools.partial(_embedding_bag, for_backward=True))
translates("_embedding_bag_forward_only", accepts=_sums_or_averages)(
    functools.partial(_embedding_bag, for_backward=False)
)


@translates("_embedding_bag_backward", accepts=lambda *args: args[8] in (_SUM, _MEAN) and not args[7] and not args[9])
def _embedding_bag_backward(grad: Tensor, indices: Tensor, offsets: Tensor, *rest: Any) -> Tensor:
    _, _, _, rows, _, mode, _, factors, padding_idx = rest
    weight = grad.new_empty(rows, grad.size(1))
    return pulled_back(
        lambda table: _bags(table, indices, offsets, grad.size(0), mode, factors, padding_idx)[0], grad, weight
    )[0]


@translates("_embedding_bag_per_sample_weights_backward")
def _bag_factors_backward(
    grad: Tensor, weight: Tensor, indices: Tensor, offsets: Tensor, numbers: Tensor, mode: int, padding_idx: int
) -> Tensor:
    def forward(factors: Tensor) -> Tensor:
        return _bags(weight, indices, offsets, grad.size(0), mode, factors, padding_idx)[0]

    return pulled_back(forward, grad, grad.new_ones(indices.shape))[0]
