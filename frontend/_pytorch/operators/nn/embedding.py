"""Look-ups in tables."""

from __future__ import annotations

from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import read, shape_of, wrap
from gradkiln._ops.creation import empty
from gradkiln._ops.indexing import index_operand
from gradkiln._pytorch.operators.nn.gradients import pulled_back
from gradkiln._pytorch.operators.record import translates
from gradkiln._tensor import Tensor
from gradkiln.ir.types import I64, TensorType
from gradkiln.nn import functional

# PyTorch adds this to a length before it divides.
_RENORM_MARGIN = 1e-7

translates("one_hot")(functional.one_hot)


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


@translates("embedding_renorm")
def _embedding_renorm(weight: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    """Shorten the rows that are named and too long."""
    rows = functional.embedding(indices.flatten(), weight)
    lengths = rows.norm(norm_type, 1, keepdim=True)
    shortened = rows.where(~(lengths > max_norm), rows * (max_norm / (lengths + _RENORM_MARGIN)))
    return weight.index_copy(0, indices.flatten().long(), shortened)


@translates("embedding_dense_backward")
def _embedding_backward(
    grad: Tensor, indices: Tensor, count: int, padding_idx: int, scale_grad_by_freq: bool
) -> Tensor:
    weight = empty(count, grad.size(-1), dtype=grad.dtype, device=grad.device)
    return pulled_back(lambda table: _embedding(table, indices, padding_idx, scale_grad_by_freq), grad, weight)[0]
