"""Products with weights, table look-ups and attention."""

from __future__ import annotations

import functools
import math
import operator

from gradkiln._core.frames import at_users_line
from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import as_dim, impl_of, read, shape_of, wrap
from gradkiln._ops.autocast import follows_autocast
from gradkiln._ops.indexing import along, checked, index_operand
from gradkiln._ops.products import product
from gradkiln._ops.views import without_repeats
from gradkiln._tensor import Tensor
from gradkiln.ir.layout import broadcast_shapes, broadcasts_to, same_shape
from gradkiln.ir.ops.attention import WIDEST_HEAD, attention_weights
from gradkiln.ir.sizes import Dim, holds
from gradkiln.ir.types import BOOL, F32, Shape
from gradkiln.nn._options import refuse_embedding_options
from gradkiln.nn.functional._dropout import dropped
from gradkiln.nn.functional._sizes import varies


@follows_autocast
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `input @ weight.T + bias`."""
    x, w = read(input), read(weight)
    if len(w.shape) not in (1, 2) or not same_shape(x.shape[-1:], w.shape[-1:]):
        raise RuntimeError(f"linear: an input of shape {list(x.shape)} does not fit a weight of shape {list(w.shape)}")
    y = product(x, w.transposed() if len(w.shape) == 2 else w)
    if bias is None:
        return wrap(y)
    b = read(bias)
    if b.dtype is not y.dtype or not broadcasts_to(b.shape, y.shape):
        raise RuntimeError(f"linear: a bias of type {b.type} does not fit a result of type {y.type}")
    return wrap(y + b)


def padding_row(padding_idx: int, count: Dim) -> Dim:
    """Return the row that `padding_idx` names among `count`."""
    if not -count <= padding_idx < count:
        raise AssertionError(f"padding_idx {padding_idx} is not within the {count} embeddings")
    return padding_idx + count if padding_idx < 0 else padding_idx


@at_users_line
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """Return the rows of `weight` that `input` names. The row `padding_idx` gets no gradient."""
    refuse_embedding_options(max_norm, scale_grad_by_freq, sparse)
    table = read(weight)
    if len(table.shape) != 2:
        raise RuntimeError(f"embedding: the weight must be a matrix, but has shape {list(table.shape)}")
    positions = along(checked(index_operand(input), table.shape[0], 0), table.shape, 0)
    rows = table.apply("gather", positions, axis=0)
    if padding_idx is not None:
        rows = positions.eq(padding_row(as_dim(padding_idx), table.shape[0])).where(Operand(rows.data, rows.type), rows)
    return wrap(rows.reshape((*shape_of(input), table.shape[1])))


def attention_bias(mask: Tensor, query: Operand, scores: Shape) -> Operand:
    """Return what a mask adds to the scores."""
    if mask.dtype not in (BOOL, F32, query.dtype) or not broadcasts_to(shape_of(mask), scores):
        raise RuntimeError(f"attention: a mask of type {read(mask).type} does not fit scores of shape {list(scores)}")
    # Converting an expanded mask whole would take quadratic memory.
    bias = read(mask if mask.requires_grad else without_repeats(mask))
    if bias.dtype is BOOL:
        bias = bias.where(bias.cast(query.dtype).full(0), -math.inf)
    return bias.unrounded(query.dtype).broadcast(scores)


def shared_heads(x: Operand, query: Operand) -> Operand:
    """Repeat each head of keys or values for the query heads of its group."""
    if min(len(x.shape), len(query.shape)) < 3:
        raise IndexError(f"attention: enable_gqa needs a dimension of heads, but got {query.type} and {x.type}")
    *batch, heads, length, width = x.shape
    wanted = query.shape[-3]
    if not heads or wanted % heads:
        raise RuntimeError(f"attention: {heads} heads of keys or values do not divide {wanted} heads of queries")
    grouped = x.reshape((*batch, heads, 1, length, width)).broadcast((*batch, heads, wanted // heads, length, width))
    return grouped.reshape((*batch, wanted, length, width))


@follows_autocast
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Return `softmax(query @ key.mT * scale + mask) @ value`. A bool mask is true where attention is allowed.

    With `enable_gqa`, consecutive heads of queries share each head of keys and values, along dimension -3.
    """
    q, k, v = read(query), read(key), read(value)
    if enable_gqa:
        k, v = shared_heads(k, q), shared_heads(v, q)
    operands = q, k, v
    fits = min(len(x.shape) for x in operands) >= 2 and same_shape(
        (q.shape[-1], k.shape[-2]), (k.shape[-1], v.shape[-2])
    )
    if not (fits and q.dtype is k.dtype is v.dtype and q.dtype.is_floating_point):
        raise RuntimeError(f"attention: query {q.type}, key {k.type} and value {v.type} do not fit together")
    batch = functools.reduce(broadcast_shapes, (x.shape[:-2] for x in operands))
    q, k, v = (x.broadcast((*batch, *x.shape[-2:])) for x in operands)
    bias = [] if attn_mask is None else [attention_bias(attn_mask, q, (*q.shape[:-1], k.shape[-2]))]
    if scale is None:
        scale = max(operator.index(q.shape[-1]), 1) ** -0.5
    # The op's scale is a constant.
    q, factor = (q * scale, 1.0) if varies(scale) else (q, float(scale))
    if dropout_p:
        weights = attention_weights(q, k, *bias, scale=factor, causal=bool(is_causal))
        assert isinstance(weights, Operand)
        return wrap(dropped(weights, dropout_p) @ v)
    # Asking makes these facts, without which all the scores would be stored.
    for x in (q, v):
        holds(x.shape[-1] <= WIDEST_HEAD)
    result = q.apply("attention", k, v, *bias, scale=factor, causal=bool(is_causal))
    # As in PyTorch, the heads stay where the query has them, so that transposing them back needs no copy.
    layout = impl_of(query).layout
    follows = query.ndim == 4 and result.shape == layout.shape and layout.strides[-1] == 1
    return wrap(result, layout if follows else None)
