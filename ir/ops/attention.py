"""Scaled dot-product attention and its gradient, whole and as FlashAttention (Dao et al., 2022).

The whole ops decompose into `attend` and `attend_gradient`, which work through tiles of the scores, so that their
memory is linear in the sequence length.

`attention` also gives `statistics`: for each query the largest score, and the factor that makes its weights sum to 1.
The tiled gradient rebuilds the weights from them. The paper keeps one log-sum-exp instead, but that would round away
under a huge bias. `overlap` is the paper's D: for each query, the dot product of its result and that result's gradient.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gradkiln.ir.expr import Expr
from gradkiln.ir.layout import Layout, are_disjoint, dense, inverse_order
from gradkiln.ir.op import VJP, Backward, Op, require
from gradkiln.ir.ops.movement import region_type, strided
from gradkiln.ir.ops.neural import safe_softmax, softmax_gradient
from gradkiln.ir.sizes import possible, provable
from gradkiln.ir.traits import Kind
from gradkiln.ir.types import Array, Shape, TensorType

# Fewer queries would leave the lanes of a tile idle, and their scores are small anyway.
_FEWEST_QUERIES = 8
# A block of queries must fit a thread's scratch memory.
WIDEST_HEAD = 512
# NumPy takes this many queries at a time.
_QUERY_BLOCK = 256


def _attention_type(
    q: TensorType, k: TensorType, v: TensorType, *bias: TensorType, scale: float, causal: bool
) -> tuple[TensorType, TensorType]:
    *batch, queries, width = q.shape
    keys = k.shape[-2]
    require(q.dtype.is_floating_point, "expected floating-point elements")
    require(k == (q.dtype, (*batch, keys, width)) and v == (q.dtype, (*batch, keys, v.shape[-1])), "the shapes differ")
    require(bias in ((), ((q.dtype, (*batch, queries, keys)),)), "the bias does not fit the scores")
    return TensorType(q.dtype, (*batch, queries, v.shape[-1])), TensorType(q.dtype, (*batch, 2, queries))


def _gradient_type(*operands: TensorType, **attrs: Any) -> Sequence[TensorType]:
    q, k, v, g, statistics, overlap, *bias = operands
    require((g, statistics) == _attention_type(q, k, v, *bias, **attrs), "the gradient or the statistics do not fit")
    require(overlap == (q.dtype, (*q.shape[:-2], 1, q.shape[-2])), "expected a row of one number for each query")
    return q, k, v


def _blocks(q: Array, k: Array, *bias: Array, scale: float, causal: bool) -> Iterator[tuple[slice, Array, Array]]:
    """Yield ranges of queries, with their weights and statistics. A query whose bias masks every key has none."""
    for start in range(0, q.shape[-2], _QUERY_BLOCK):
        rows = slice(start, start + _QUERY_BLOCK)
        scores = sum((b[..., rows, :] for b in bias), q[..., rows, :] @ k.mT * q.dtype.type(scale))
        if causal:
            np.copyto(scores, -np.inf, where=~np.tri(scores.shape[-2], scores.shape[-1], start, dtype=np.bool_))
        top = scores.max(-1, keepdims=True, initial=np.finfo(q.dtype).min)
        powers = np.exp(np.subtract(scores, top, out=scores), out=scores)
        total = powers.sum(-1, keepdims=True)
        factor = np.where(total == 0, 0, 1 / total) if bias else 1 / total
        yield rows, np.multiply(powers, factor, out=powers), np.concatenate([top, factor], -1).mT


def _attention(q: Array, k: Array, v: Array, *bias: Array, **attrs: Any) -> tuple[Array, Array]:
    y = np.empty((*q.shape[:-1], v.shape[-1]), q.dtype)
    statistics = np.empty((*q.shape[:-2], 2, q.shape[-2]), q.dtype)
    for rows, weights, block_statistics in _blocks(q, k, *bias, **attrs):
        y[..., rows, :] = weights @ v
        statistics[..., rows] = block_statistics
    return y, statistics


def _gradient(*operands: Array, **attrs: Any) -> tuple[Array, Array, Array]:
    q, k, v, g, _, overlap, *bias = operands
    g_q, g_k, g_v = (np.zeros(x.shape, x.dtype) for x in (q, k, v))
    for rows, weights, _ in _blocks(q, k, *bias, **attrs):
        g_v += weights.mT @ g[..., rows, :]
        g_product = (g[..., rows, :] @ v.mT - overlap[..., rows].mT) * weights * q.dtype.type(attrs["scale"])
        g_q[..., rows, :] = g_product @ k
        g_k += g_product.mT @ q[..., rows, :]
    return g_q, g_k, g_v


def _scores(q: Expr, k: Expr, *bias: Expr, scale: float, causal: bool) -> Expr:
    scores = sum(bias, q @ k.transposed() * scale)
    return (scores.indices(-1) <= scores.indices(-2)).where(scores, -math.inf) if causal else scores


def _statistics(q: Expr, k: Expr, *bias: Expr, **attrs: Any) -> Expr:
    scores = _scores(q, k, *bias, **attrs)
    top = scores.reduce("max", [-1]).zip("maximum", float(np.finfo(q.dtype.numpy).min))
    total = (scores - top).exp().sum([-1])
    factor = total.eq(0).where(0, 1 / total) if bias else 1 / total
    return top.transposed().apply("concat", factor.transposed(), axis=len(q.shape) - 2)


def attention_weights(q: Expr, k: Expr, *bias: Expr, scale: float, causal: bool) -> Expr:
    """Return how much each query attends to each key."""
    scores, axis = _scores(q, k, *bias, scale=scale, causal=causal), len(q.shape) - 1
    return safe_softmax(scores, axis) if bias else scores.apply("softmax", axis=axis)


def _spelled_gradients(q: Expr, k: Expr, v: Expr, g: Expr, *bias: Expr, **attrs: Any) -> tuple[Expr, ...]:
    weights = attention_weights(q, k, *bias, **attrs)
    g_scores = softmax_gradient(g @ v.transposed(), weights, -1)
    g_product = g_scores * attrs["scale"]
    return g_product @ k, g_product.transposed() @ q, weights.transposed() @ g, g_scores


def _attention_rule(step: Backward) -> Sequence[Expr | None]:
    q, k, v, *bias = step.operands
    y, statistics = step.results
    g, _ = step.grads
    if any(step.needed[3:]):
        return _spelled_gradients(q, k, v, g, *bias, **step.attrs)
    overlap = (g * y).sum([-1]).transposed()
    return [*g.emit("attention_gradient", (q, k, v, g, statistics, overlap, *bias), step.attrs), *(None for _ in bias)]


def _gradient_rule(step: Backward) -> Sequence[Expr | None]:
    """The statistics and the overlap follow from the other operands, whose gradients here are the whole ones."""
    q, k, v, g, _, _, *bias = step.operands
    # What reaches the gradients of q, k and v.
    a, b, c = step.grads
    scale = step.attrs["scale"]
    weights = attention_weights(q, k, *bias, **step.attrs)
    g_weights = g @ v.transposed()
    centred = g_weights - (g_weights * weights).sum([-1])
    g_scores = weights * centred
    # What reaches the scores' gradient, then the weights' gradient, the weights and the scores.
    pull = (a @ k.transposed() + q @ b.transposed()) * scale
    on_g_weights = softmax_gradient(pull, weights, -1)
    on_weights = pull * centred - (pull * weights).sum([-1]) * g_weights + g @ c.transposed()
    on_scores = softmax_gradient(on_weights, weights, -1)
    on_q = (on_scores @ k + g_scores @ b) * scale
    on_k = (on_scores.transposed() @ q + g_scores.transposed() @ a) * scale
    on_v, on_g = on_g_weights.transposed() @ g, on_g_weights @ v + weights @ c
    return [on_q, on_k, on_v, on_g, None, None, *(on_scores for _ in bias)]


def is_tiled(queries: Shape, values: Shape) -> bool:
    """Whether attention of such shapes works through blocks, instead of storing its scores."""
    heads_fit = all(provable(width <= WIDEST_HEAD) for width in (queries[-1], values[-1]))
    return heads_fit and possible(queries[-2] >= _FEWEST_QUERIES) and 0 not in (*queries, *values)


def _by_position(*shapes: Shape) -> list[Layout]:
    """Place matrices with the heads of a position side by side, as the projections around attention have them."""
    rank = len(shapes[0])
    order = [*range(rank - 3), rank - 2, rank - 3, rank - 1] if rank > 3 else list(range(rank))
    stored = [tuple(shape[axis] for axis in order) for shape in shapes]
    if len(set(stored)) == 1 and rank > 3:
        together = dense((*stored[0][:-2], len(stored), *stored[0][-2:]))
        axes = [axis for axis in range(rank + 1) if axis != rank - 2]
        layouts = [together.sliced(rank - 2, place, 1).permuted(axes) for place in range(len(stored))]
    else:
        starts = itertools.accumulate(map(math.prod, stored), initial=0)
        layouts = [dense(shape).shifted(start) for shape, start in zip(stored, starts, strict=False)]
    return [layout.permuted(inverse_order(order)) for layout in layouts]


def _attention_parts(q: Expr, k: Expr, v: Expr, *bias: Expr, **attrs: Any) -> tuple[Expr, ...]:
    y, statistics = _attention_type(q.type, k.type, v.type, *(b.type for b in bias), **attrs)
    if not is_tiled(q.shape, v.shape):
        return attention_weights(q, k, *bias, **attrs) @ v, _statistics(q, k, *bias, **attrs)
    layouts = *_by_position(y.shape), dense(statistics.shape).shifted(y.numel)
    return tuple(map(q.apply("attend", k, v, *bias, **attrs, layouts=layouts).view, layouts))


def _gradient_parts(*operands: Expr, **attrs: Any) -> tuple[Expr, ...]:
    q, k, v, g, _, _, *bias = operands
    if not is_tiled(q.shape, v.shape):
        return _spelled_gradients(q, k, v, g, *bias, **attrs)[:3]
    layouts = tuple(_by_position(q.shape, k.shape, v.shape))
    return tuple(map(q.apply("attend_gradient", *operands[1:], **attrs, layouts=layouts).view, layouts))


def _product_flops(q: TensorType, k: TensorType, width: int, causal: bool) -> int:
    """Count products that spend `width` multiply-adds on each score. A causal mask skips half of the scores."""
    scores = math.prod(q.shape[:-1]) * k.shape[-2]
    return scores * width if causal else 2 * scores * width


def _attend_flops(q: TensorType, k: TensorType, v: TensorType, *rest: TensorType, causal: bool, **attrs: Any) -> int:
    return _product_flops(q, k, q.shape[-1] + v.shape[-1], causal)


def _gradient_flops(q: TensorType, k: TensorType, v: TensorType, *rest: TensorType, causal: bool, **attrs: Any) -> int:
    """It makes the scores again, and has two products for each of the forward pass's."""
    return _product_flops(q, k, 3 * q.shape[-1] + 2 * v.shape[-1], causal)


def _tiled(
    name: str, whole_type: Callable[..., Sequence[TensorType]], whole: Callable[..., Sequence[Array]], **traits: Any
) -> Op:
    """Return the op whose one result holds the results of a whole op at `layouts`."""

    def infer(*operands: TensorType, layouts: Sequence[Layout], **attrs: Any) -> TensorType:
        types = whole_type(*operands, **attrs)
        flat = TensorType(types[0].dtype, (sum(type.numel for type in types),))
        require(all(provable(x.shape[-1] <= WIDEST_HEAD) for x in operands[:3]), "the heads are too wide")
        require([region_type(flat, layout) for layout in layouts] == list(types), "the layouts do not fit the results")
        require(all(layout.strides[-1] == 1 for layout in layouts), "the rows of a result must be contiguous")
        require(all(are_disjoint(*pair) for pair in itertools.combinations(layouts, 2)), "the results overlap")
        return flat

    def evaluate(*operands: Array, layouts: Sequence[Layout], **attrs: Any) -> Array:
        flat = np.empty(sum(layout.numel for layout in layouts), operands[0].dtype)
        for layout, result in zip(layouts, whole(*operands, **attrs), strict=True):
            strided(flat, layout)[...] = result
        return flat

    return Op(name, Kind.ATTENTION, infer, evaluate, **traits)


RECORDS = (
    Op(
        "attention",
        Kind.COMPOSITE,
        _attention_type,
        _attention,
        VJP(_attention_rule, lambda needed: range(len(needed) + 2)),
        _attention_parts,
    ),
    # Its operands are q, k, v, the result's gradient, the statistics, each query's sum of gradient times result (the
    # overlap), and any bias.
    Op(
        "attention_gradient",
        Kind.COMPOSITE,
        _gradient_type,
        _gradient,
        VJP(_gradient_rule, lambda needed: (0, 1, 2, 3, *range(6, len(needed))), needs_every_gradient=True),
        _gradient_parts,
    ),
    # Tiles read the rows of every operand but the bias as vectors.
    _tiled("attend", _attention_type, _attention, contiguous_rows=3, flops=_attend_flops),
    _tiled("attend_gradient", _gradient_type, _gradient, contiguous_rows=6, flops=_gradient_flops),
)
