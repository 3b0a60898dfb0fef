"""Attention, with its caches, masks and windows."""

from __future__ import annotations

import math
from typing import Literal

from gradkiln._ops.creation import arange
from gradkiln._ops.pointwise import where
from gradkiln._ops.rearranging import cat
from gradkiln._tensor import Tensor
from gradkiln.ir.types import BOOL, F64, DType
from gradkiln.nn import functional as F
from gradkiln.nn.functional._precision import widened
from gradkiln.onnx._operators.record import Statistic, Translations


def heads(x: Tensor, count: int | None) -> Tensor:
    """Return [batch, heads, length, width], which the input may be already."""
    if x.ndim == 4:
        return x
    if not count:
        raise RuntimeError(f"an input of shape {list(x.shape)} needs q_num_heads and kv_num_heads")
    return x.unflatten(2, (count, x.size(2) // count)).transpose(1, 2)


def hiding(q: Tensor, keys: int, mask: Tensor | None, visible: list[Tensor]) -> Tensor | None:
    """Return what is added to the scores. A mask that is too short hides the other keys."""
    bias = None
    if mask is not None:
        bias = where(mask, 0.0, -math.inf).to(q.dtype) if mask.dtype is BOOL else mask.to(q.dtype)
        bias = F.pad(bias, [0, keys - bias.size(-1)], value=-math.inf) if bias.size(-1) < keys else bias
    for allowed in visible:
        bias = where(allowed, q.new_zeros(()) if bias is None else bias, -math.inf)
    return bias


def attended(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    *,
    scale: float | None,
    is_causal: bool = False,
    softcap: float = 0,
    is_unfused: bool = False,
) -> tuple[Tensor, ...]:
    """Return the result. Unfused, it takes no `is_causal`, and the scores follow: plain, capped, biased, normalised."""
    factor = q.size(3) ** -0.5 if scale is None else scale
    if not is_unfused and softcap <= 0:
        return (F.scaled_dot_product_attention(q, k, v, bias, is_causal=is_causal, scale=factor, enable_gqa=True),)
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    product = q @ k.mT * factor
    capped = (product / softcap).tanh() * softcap if softcap > 0 else product
    scores = capped if bias is None else capped + bias
    is_all_masked = (scores == -math.inf).all(-1, True)
    weights = scores.masked_fill(is_all_masked, 0).softmax(-1).masked_fill(is_all_masked, 0)
    return weights @ v, product, capped, scores, weights


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Statistic | None = None,
    past_value: Statistic | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0,
    softmax_precision: DType | None = None,
    outputs: int,
) -> tuple[Tensor, ...]:
    q, k, v = heads(query, q_num_heads), heads(key, kv_num_heads), heads(value, kv_num_heads)
    if past_key is not None and past_value is not None:
        k, v = cat([past_key, k], 2), cat([past_value, v], 2)
    present = k, v
    queries = q.size(2)
    q, k, v = (x.double() if softmax_precision is F64 else widened(x) for x in (q, k, v.to(q.dtype)))
    # The queries come after the keys of the cache.
    query_position = arange(queries)[:, None] + (0 if past_key is None else past_key.size(2))
    key_position = arange(k.size(2))
    visible = []
    if lengths is not None:
        visible.append(key_position < lengths.reshape(-1, 1, 1, 1))
        if past_key is None:
            query_position = query_position + (lengths.reshape(-1, 1, 1, 1) - queries)
    # The fused op can neither cap its scores nor return them.
    is_unfused = softcap > 0 or outputs > 3
    is_plain_causal = bool(is_causal) and lengths is None and past_key is None and not is_unfused
    if is_causal and not is_plain_causal:
        visible.append(key_position <= query_position)
    if left_window_size >= 0:
        visible.append(key_position >= query_position - left_window_size)
    if right_window_size >= 0:
        visible.append(key_position <= query_position + right_window_size)
    bias = hiding(q, k.size(2), mask, visible)
    y, *stages = attended(q, k, v, bias, is_causal=is_plain_causal, scale=scale, softcap=softcap, is_unfused=is_unfused)
    qk_output = [stages[qk_matmul_output_mode].to(query.dtype)] if outputs > 3 else []
    if query.ndim != 4:
        y = y.transpose(1, 2).flatten(2)
    return y.to(query.dtype), *present, *qk_output


TRANSLATIONS: Translations = {"Attention": _attention}
