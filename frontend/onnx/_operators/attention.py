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


def _heads(x: Tensor, count: int | None) -> Tensor:
    if x.ndim == 4:
        return x
    if not count:
        raise RuntimeError(f"an input of shape {list(x.shape)} needs q_num_heads and kv_num_heads")
    return x.unflatten(2, (count, x.size(2) // count)).transpose(1, 2)


def _bias(q: Tensor, keys: int, mask: Tensor | None, visible: list[Tensor]) -> Tensor | None:
    """Return what is added to the scores. A mask that is too short hides the other keys."""
    bias = None
    if mask is not None:
        bias = where(mask, 0.0, -math.inf).to(q.dtype) if mask.dtype is BOOL else mask.to(q.dtype)
        bias = F.pad(bias, [0, keys - bias.size(-1)], value=-math.inf) if bias.size(-1) < keys else bias
    for allowed in visible:
        bias = where(allowed, q.new_zeros(()) if bias is None else bias, -math.inf)
    return bias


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
    q, k, v = _heads(query, q_num_heads), _heads(key, kv_num_heads), _heads(value, kv_num_heads)
    if past_key is not None and past_value is not None:
        k, v = cat([past_key, k], 2), cat([past_value, v], 2)
    present, (queries, width) = (k, v), q.shape[2:]
    q, k, v = (x.double() if softmax_precision is F64 else widened(x) for x in (q, k, v.to(q.dtype)))
    # A query's place among the keys, after those of the cache.
    here, there = arange(queries)[:, None] + (0 if past_key is None else past_key.size(2)), arange(k.size(2))
    visible = []
    if lengths is not None:
        visible.append(there < lengths.reshape(-1, 1, 1, 1))
        here = here + (lengths.reshape(-1, 1, 1, 1) - queries) if past_key is None else here
    is_spelled_out = softcap > 0 or outputs > 3
    is_triangle = bool(is_causal) and lengths is None and past_key is None and not is_spelled_out
    visible += [there <= here] * (bool(is_causal) and not is_triangle)
    visible += [there >= here - left_window_size] * (left_window_size >= 0)
    visible += [there <= here + right_window_size] * (right_window_size >= 0)
    bias, factor, shown = _bias(q, k.size(2), mask, visible), width**-0.5 if scale is None else scale, []
    if is_spelled_out:
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
        product = q @ k.mT * factor
        capped = (product / softcap).tanh() * softcap if softcap > 0 else product
        scores = capped if bias is None else capped + bias
        is_blind = (scores == -math.inf).all(-1, True)
        weights = scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)
        y, shown = weights @ v, [(product, capped, scores, weights)[qk_matmul_output_mode].to(query.dtype)]
    else:
        y = F.scaled_dot_product_attention(q, k, v, bias, is_causal=is_triangle, scale=factor, enable_gqa=True)
    return (y if query.ndim == 4 else y.transpose(1, 2).flatten(2)).to(query.dtype), *present, *shown


TRANSLATIONS: Translations = {"Attention": _attention}
