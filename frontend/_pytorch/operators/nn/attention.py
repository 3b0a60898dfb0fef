"""Attention. Every form of it lands on the IR's one op, and so on FlashAttention."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import impl_of, read, shape_of, wrap
from gradkiln._ops.views import without_repeats
from gradkiln._pytorch.operators.record import translates
from gradkiln._tensor import Tensor
from gradkiln.ir.layout import dense, same_shape
from gradkiln.ir.op import Backward
from gradkiln.ir.ops import OPS
from gradkiln.ir.ops.attention import WIDEST_HEAD
from gradkiln.ir.sizes import holds
from gradkiln.ir.types import F32
from gradkiln.nn import functional
from gradkiln.nn.functional._linear import attention_bias, shared_heads

translates("scaled_dot_product_attention")(functional.scaled_dot_product_attention)


def _flash_step(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> tuple[list[Operand], dict[str, Any]]:
    """Return the operands and the attributes of the op `attention`."""
    q = read(query)
    k, v = (shared_heads(read(x), q) for x in (key, value))
    # PyTorch's fake kernel does not tie these sizes, so each tensor of a cache may come with a symbol of its own.
    if not (same_shape(k.shape[:-1], v.shape[:-1]) and same_shape(q.shape[::3], k.shape[::3])):
        raise RuntimeError(f"the shapes {list(q.shape)}, {list(k.shape)} and {list(v.shape)} do not fit each other")
    bias = [] if mask is None else [attention_bias(mask, q, (*q.shape[:-1], k.shape[-2]))]
    # Asking makes this a fact, without which all the scores would be stored.
    holds(q.shape[-1] <= WIDEST_HEAD)
    factor = max(operator.index(q.shape[-1]), 1) ** -0.5 if scale is None else float(scale)
    return [q, k, v, *bias], {"scale": factor, "causal": bool(is_causal)}


@translates("_scaled_dot_product_flash_attention_for_cpu", accepts=lambda q, k, v, dropout_p, *_, **__: not dropout_p)
def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    operands, attrs = _flash_step(query, key, value, attn_mask, is_causal, scale)
    result, statistics = operands[0].emit("attention", operands, attrs)
    statistics = statistics.detached().cast(F32 if query.dtype.is_narrow else query.dtype)
    top, factor = statistics.narrow(2, 0, 1), statistics.narrow(2, 1, 1)
    # As in PyTorch, a query that sees no key has 0.
    logsumexp = factor.eq(0).where(0, top - factor.apply("log")).reshape(result.shape[:-1])
    return wrap(result, impl_of(query).layout), wrap(logsumexp)


def _for_heads_of(tensor: Tensor, gradient: Operand) -> Tensor:
    """Sum a gradient over the heads that share one of the tensor's, and lay it out with a position's heads together."""
    batch, heads, length, width = shape = shape_of(tensor)
    if gradient.shape != shape:
        gradient = gradient.reshape((batch, heads, gradient.shape[1] // heads, length, width)).sum([2]).reshape(shape)
    return wrap(gradient, dense((batch, length, heads, width)).permuted((0, 2, 1, 3)))


@translates(
    "_scaled_dot_product_flash_attention_for_cpu_backward",
    accepts=lambda grad, q, k, v, result, logsumexp, dropout_p, *_, **__: not dropout_p,
)
def _flash_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None,
    scale: float | None,
) -> list[Tensor]:
    operands, attrs = _flash_step(query, key, value, attn_mask, is_causal, scale)
    batch, heads, queries = shape_of(logsumexp)
    # Scores less their log-sum-exp need no factor to make weights that sum to 1.
    top = read(logsumexp).reshape((batch, heads, 1, queries)).unrounded(query.dtype)
    statistics = top.apply("concat", top.full(1), axis=2)
    needed = [place < 3 for place in range(len(operands))]
    step = Backward([read(grad), None], operands, [read(result), statistics], [x.type for x in operands], needed, attrs)
    vjp = OPS["attention"].vjp
    assert vjp is not None
    gradients: Any = vjp.rule(step)
    return list(map(_for_heads_of, (query, key, value), gradients))


def _hidden_keys(mask: Tensor, mask_type: int | None) -> Tensor:
    """Return which scores a mask of the fused layers hides: any that is not 0. Type 1 has a row for each sample."""
    return (mask[:, None, None] if mask_type == 1 and mask.ndim == 2 else mask).bool()


@translates("_native_multi_head_attention")
def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None,
    need_weights: bool,
    averages_weights: bool,
    mask_type: int | None,
) -> tuple[Tensor, Tensor]:
    if query is key is value:
        projected = functional.linear(query, in_weight, in_bias).chunk(3, -1)
    else:
        projected = tuple(map(functional.linear, (query, key, value), in_weight.chunk(3), in_bias.chunk(3)))
    q, k, v = (x.unflatten(-1, (heads, width // heads)).transpose(1, 2) for x in projected)
    hidden = None if mask is None else _hidden_keys(without_repeats(mask), mask_type)
    attended = functional.scaled_dot_product_attention(q, k, v, None if hidden is None else ~hidden)
    if hidden is not None:
        # Unlike `scaled_dot_product_attention`, this op gives NaN to a query that sees no key.
        attended = attended.masked_fill(hidden.all(-1, keepdim=True), math.nan)
    output = functional.linear(attended.transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return output, query.new_empty(0)
    scores = q @ k.mT * (width // heads) ** -0.5
    weights = (scores if hidden is None else scores.masked_fill(hidden, -math.inf)).softmax(-1)
    return output, weights.mean(1) if averages_weights else weights


@translates("_transformer_encoder_layer_fwd")
def _encoder_layer(x: Tensor, width: int, *rest: Any) -> Tensor:
    *projections, uses_gelu, norm_first, eps = rest[:8]
    first_norm, second_norm, widening, narrowing, (mask, mask_type) = (rest[at : at + 2] for at in range(8, 18, 2))

    def attend(x: Tensor) -> Tensor:
        heads, in_weight, in_bias, out_weight, out_bias = projections
        return _multi_head_attention(
            x, x, x, width, heads, in_weight, in_bias, out_weight, out_bias, mask, False, False, mask_type
        )[0]

    def feed_forward(x: Tensor) -> Tensor:
        inner = functional.linear(x, *widening)
        return functional.linear(functional.gelu(inner) if uses_gelu else inner.relu(), *narrowing)

    for block, (weight, bias) in ((attend, first_norm), (feed_forward, second_norm)):
        norm = functools.partial(functional.layer_norm, normalized_shape=(width,), weight=weight, bias=bias, eps=eps)
        x = x + block(norm(x)) if norm_first else norm(x + block(x))
    return x
