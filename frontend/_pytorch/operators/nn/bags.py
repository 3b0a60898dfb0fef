"""`embedding_bag`: the sum, mean or maximum of the rows that each range of some indices names."""

from __future__ import annotations

import functools
import math
from typing import Any

from gradkiln._core.tensors import read, wrap
from gradkiln._ops.creation import arange, ones_like
from gradkiln._ops.indexing import along, require
from gradkiln._pytorch.operators.nn.gradients import pulled_back
from gradkiln._pytorch.operators.record import translates
from gradkiln._tensor import Tensor
from gradkiln.ir.layout import dense
from gradkiln.ir.types import F16, F32
from gradkiln.nn import functional
from gradkiln.nn.functional._precision import widened

# ATen's numbers for the modes.
_SUM, _MEAN, _MAX = range(3)


class _Bags:
    """The bag of each index, whether that index counts, and how many do in each bag. Each offset starts a bag."""

    def __init__(self, indices: Tensor, offsets: Tensor, padding_idx: int) -> None:
        count, starts = indices.size(0), offsets.long()
        are_ordered = (starts[:1] == 0).all() & (starts[1:] >= starts[:-1]).all() & (starts <= count).all()
        require(are_ordered, "embedding_bag: the offsets must rise from 0 to at most the number of indices")
        self.indices = indices
        self.numbers = starts.new_zeros(count + 1).index_add(0, starts, ones_like(starts)).cumsum(0)[:count] - 1
        self.counted = indices != padding_idx
        self.sizes = starts.new_zeros(starts.shape).index_add(0, self.numbers, self.counted.long())

    def sums(self, weight: Tensor, factors: Tensor | None, mode: int) -> Tensor:
        """Return the sum or the mean of each bag."""
        rows = functional.embedding(self.indices, weight)
        rows = (widened(rows) if factors is None else widened(rows) * factors[:, None]).masked_fill(
            ~self.counted[:, None], 0
        )
        sums = rows.new_zeros(self.sizes.size(0), weight.size(1)).index_add(0, self.numbers, rows)
        return (sums / self.sizes[:, None].clamp(min=1) if mode == _MEAN else sums).to(weight.dtype)

    def _largest(self, rows: Tensor, lowest: float) -> Tensor:
        base, values = read(rows.new_full((self.sizes.size(0), rows.size(1)), lowest)), read(rows)
        index = along(read(self.numbers), values.shape, 0)
        return wrap(base.apply("scatter_max", index, values, layout=dense(base.shape), axis=0))

    def winners(self, weight: Tensor) -> Tensor:
        """Return for each bag and column the first index whose row is largest there, or 0 for an empty bag."""
        rows = functional.embedding(self.indices, weight.detach()).masked_fill(~self.counted[:, None], -math.inf)
        wins = ((rows == self._largest(rows, -math.inf)[self.numbers]) | rows.isnan()) & self.counted[:, None]
        from_end = self._largest(arange(rows.size(0), 0, -1)[:, None] * wins, 0)
        return functional.pad(self.indices.flip(0), (1, 0))[from_end]


def _maxima(weight: Tensor, winners: Tensor, sizes: Tensor) -> Tensor:
    return weight.gather(0, winners).masked_fill(sizes[: winners.size(0), None] == 0, 0)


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
    """Also return each index's bag, the bags' sizes and their winners, in the shapes that PyTorch infers for them."""
    bags, count = _Bags(indices, offsets, padding_idx), offsets.size(0) - has_last_offset
    winners = (bags.winners(weight) if mode == _MAX else bags.sizes)[:count]
    result = _maxima(weight, winners, bags.sizes) if mode == _MAX else bags.sums(weight, factors, mode)[:count]
    is_strided = weight.stride(1) != 1 or (factors is not None and factors.stride(0) != 1)
    has_numbers = mode != _SUM or weight.dtype not in (F32, F16) or padding_idx >= 0 or is_strided
    others = (
        bags.numbers if has_numbers else bags.numbers[:0],
        bags.sizes[:count] if for_backward else bags.sizes,
        winners,
    )
    return [result, *(other.to(offsets.dtype, copy=True) for other in others)]


def _is_plain(weight: Any, indices: Any, offsets: Any, by_frequency: bool, *rest: Any) -> bool:
    return not by_frequency and indices.ndim == 1


translates("_embedding_bag", accepts=_is_plain)(functools.partial(_embedding_bag, for_backward=True))
translates("_embedding_bag_forward_only", accepts=_is_plain)(functools.partial(_embedding_bag, for_backward=False))


def _is_plain_and_dense(*args: Any) -> bool:
    *_, by_frequency, _, sparse, _, _ = args
    return not by_frequency and not sparse


@translates("_embedding_bag_backward", accepts=_is_plain_and_dense)
def _embedding_bag_backward(grad: Tensor, indices: Tensor, offsets: Tensor, *rest: Any) -> Tensor:
    _, _, winners, rows, _, mode, _, factors, padding_idx = rest
    bags = _Bags(indices, offsets, padding_idx)

    def forward(weight: Tensor) -> Tensor:
        return (
            _maxima(weight, winners, bags.sizes) if mode == _MAX else bags.sums(weight, factors, mode)[: grad.size(0)]
        )

    return pulled_back(forward, grad, grad.new_empty(rows, grad.size(1)))[0]


@translates("_embedding_bag_per_sample_weights_backward")
def _factors_backward(
    grad: Tensor, weight: Tensor, indices: Tensor, offsets: Tensor, numbers: Tensor, mode: int, padding_idx: int
) -> Tensor:
    bags = _Bags(indices, offsets, padding_idx)
    return pulled_back(
        lambda factors: bags.sums(weight, factors, mode)[: grad.size(0)], grad, grad.new_ones(indices.shape)
    )[0]
