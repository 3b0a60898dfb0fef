"""ONNX Runtime's attention and rotary embeddings, as its CPU kernels compute them."""

from __future__ import annotations

import math
from typing import Any, Literal

from gradkiln._core.tensors import as_dim
from gradkiln._ops.creation import arange, zeros
from gradkiln._ops.indexing import require
from gradkiln._ops.pointwise import where
from gradkiln._ops.rearranging import cat, stack
from gradkiln._tensor import Tensor
from gradkiln.ir.sizes import maximum
from gradkiln.nn import functional as F
from gradkiln.nn.functional._precision import widened
from gradkiln.onnx._errors import UnsupportedError
from gradkiln.onnx._operators.attention import attended, heads, hiding
from gradkiln.onnx._operators.fused import biased, product_of_codes
from gradkiln.onnx._operators.record import Ints, Statistic, Translations, passes_attributes_to
from gradkiln.onnx._size_arrays import as_number


def _joined(y: Tensor, like: Tensor) -> Tensor:
    return y.transpose(1, 2).flatten(2).to(like.dtype)


def _unpadded(mask: Tensor, batch: int, queries: int, keys: int) -> Tensor:
    """Return which keys are no padding. A vector has each sample's end, and then perhaps each one's start."""
    if mask.ndim == 1 and (mask.size(0) == batch or mask.size(0) == 2 * batch):
        before_end = arange(keys) < mask[:batch, None, None, None]
        return before_end if mask.size(0) == batch else before_end & (arange(keys) >= mask[batch:, None, None, None])
    if mask.ndim == 2:
        return mask[:, None, None].expand(batch, 1, 1, keys) > 0
    if mask.ndim == 3:
        return mask[:, None].expand(batch, 1, queries, keys) > 0
    raise UnsupportedError(f"a mask of shape {list(mask.shape)} is not supported for a batch of {batch}")


def _multi_head(
    qkv: tuple[Tensor, Tensor, Tensor],
    past: tuple[Tensor, ...],
    mask: Tensor | None,
    bias: Tensor | None,
    padding_bias: float,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the result, and the keys and values with those of the past before them."""
    q, k, v = qkv
    if is_causal and k.size(2) != q.size(2):
        if q.size(2) != 1:
            raise UnsupportedError(f"runtimes disagree on which of {k.size(2)} new keys {q.size(2)} queries may see")
        is_causal = False
    if past:
        k, v = cat([past[0], k], 2), cat([past[1], v], 2)
    if bias is not None and bias.size(-1) != k.size(2):
        raise RuntimeError(f"an attention_bias of shape {list(bias.shape)} does not fit {k.size(2)} keys")
    wide = widened(q)
    if mask is not None:
        padding = where(_unpadded(mask, q.size(0), q.size(2), k.size(2)), wide.new_zeros(()), padding_bias)
        bias = biased(padding, bias)
    visible = []
    if is_causal and past:
        visible.append(arange(k.size(2)) <= arange(q.size(2))[:, None] + past[0].size(2))
    bias = hiding(wide, k.size(2), bias, visible)
    y, *_ = attended(wide, widened(k), widened(v), bias, is_causal=is_causal and not past, scale=scale or None)
    return _joined(y, q), k, v


def _of_projections(
    qkv: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    attention_bias: Tensor | None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: list[int] | None = None,
    scale: float | None = None,
    unidirectional: int = 0,
    outputs: int,
) -> tuple[Tensor, ...]:
    q, k, v = (heads(part, num_heads) for part in qkv.split(qkv_hidden_sizes or [qkv.size(2) // 3] * 3, 2))
    before = () if past is None else past.unbind(0)
    y, k, v = _multi_head((q, k, v), before, mask, attention_bias, mask_filter_value, bool(unidirectional), scale)
    return (y, stack([k, v])) if outputs > 1 else (y,)


@passes_attributes_to(_of_projections)
def _attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Statistic | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: None = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    return _of_projections(biased(x @ weight, bias), mask, past, attention_bias, **attributes)


@passes_attributes_to(_of_projections)
def _quantized_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    x_scale: Statistic,
    weight_scale: Statistic,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Statistic | None = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    qkv = product_of_codes(x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _of_projections(qkv, mask, past, None, **attributes)


def _multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Statistic | None = None,
    past_value: Statistic | None = None,
    past_sequence_length: None = None,
    cache_indirection: None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000,
    scale: float | None = None,
    unidirectional: int = 0,
    outputs: int,
) -> tuple[Tensor, ...]:
    if key is None:
        query, key, value = (part.flatten(2) for part in query.unbind(3))
    elif value is None:
        key, value = (part.flatten(2) for part in key.unbind(3))
    if bias is not None:
        width = query.size(2)
        query = query + bias[:width]
        # Keys and values that are split into heads come from a cache, and have had their bias.
        if key.ndim == 3:
            key, value = key + bias[width : 2 * width], value + bias[2 * width :]
    qkv = heads(query, num_heads), heads(key, num_heads), heads(value, num_heads)
    if (past_key is None) != (past_value is None):
        raise RuntimeError("past_key and past_value must be given together")
    past = () if past_key is None or past_value is None else (past_key, past_value)
    return _multi_head(qkv, past, mask, attention_bias, mask_filter_value, bool(unidirectional), scale)


def _rotated(x: Tensor, positions: Tensor, cosines: Tensor, sines: Tensor, is_interleaved: int) -> Tensor:
    """Turn pairs of the first features of each head, by the angles in the rows `positions` of the tables."""
    cos, sin = (widened(F.embedding(positions, table)).unsqueeze(-3) for table in (cosines, sines))
    pairs, axis = cosines.size(1), -1 if is_interleaved else -2
    a, b = x.narrow(3, 0, 2 * pairs).unflatten(3, (pairs, 2) if is_interleaved else (2, pairs)).unbind(axis)
    turned = stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(3).to(x.dtype)
    return turned if 2 * pairs == x.size(3) else cat([turned, x[..., 2 * pairs :]], 3)


def _rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cosines: Statistic,
    sines: Statistic,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: Literal[1] = 1,
) -> Tensor:
    if rotary_embedding_dim and rotary_embedding_dim != 2 * cosines.size(1):
        # ONNX Runtime accepts wider tables, but reads them as if their rows had that width.
        raise UnsupportedError(f"a rotary_embedding_dim of {rotary_embedding_dim} needs tables of half that width")
    split = heads(x, num_heads or x.size(2) // (2 * cosines.size(1)))
    if positions.ndim < 2:
        positions = positions.reshape(()) + arange(split.size(2))
    y = _rotated(split, positions, cosines, sines, interleaved)
    return y if x.ndim == 4 else _joined(y, x)


def _appended(past: Tensor | None, new: Tensor, starts: Tensor, length: int) -> Tensor:
    """Return a cache of some length that has each sample's past up to its start, then what is new, and then zeros."""
    rows = (arange(length) - starts[:, None])[:, None, :, None]
    taken = new.gather(2, rows.clamp(0, new.size(2) - 1).expand(*new.shape[:2], length, new.size(3)))
    later = where((rows >= 0) & (rows < new.size(2)), taken, 0)
    return later if past is None else where(rows < 0, F.pad(past, [0, 0, 0, length - past.size(2)]), later)


def _group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Statistic | None,
    past_value: Statistic | None,
    last_positions: Tensor,
    total_length: Ints,
    cosines: Statistic | None = None,
    sines: Statistic | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    k_scale: None = None,
    v_scale: None = None,
    q_norm_weight: None = None,
    k_norm_weight: None = None,
    query_seqlens: None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    causal: Literal[1] = 1,
    do_rotary: int = 0,
    k_quant_type: Literal["NONE"] = "NONE",
    local_window_size: int = -1,
    qk_output: Literal[0] = 0,
    rotary_interleaved: int = 0,
    scale: float | None = None,
    sliding_window_cache: Literal[0] = 0,
    smooth_softmax: int = -1,
    softcap: float = 0,
    v_quant_type: Literal["NONE"] = "NONE",
    outputs: int,
) -> tuple[Tensor, ...]:
    if key is None or value is None:
        q, k, v = heads(query, num_heads + 2 * kv_num_heads).split([num_heads, kv_num_heads, kv_num_heads], 1)
    else:
        q, k, v = heads(query, num_heads), heads(key, kv_num_heads), heads(value, kv_num_heads)
    if k.size(2) != q.size(2):
        raise UnsupportedError(f"{k.size(2)} new keys for {q.size(2)} queries are not supported")
    # The past may be a buffer with room to spare. A first prompt may be padded at its end.
    cached, ends = 0 if past_key is None else past_key.size(2), last_positions.reshape(q.size(0)).long() + 1
    length = as_number(maximum(as_dim(total_length[0]), as_dim(cached)))
    starts = (ends - q.size(2)).clamp(min=0)
    fits = (ends > 0) & (starts <= cached) & (starts + q.size(2) <= length)
    require(fits, "seqlens_k does not fit the past, the new tokens and total_sequence_length")
    positions = starts[:, None] + arange(q.size(2))
    if do_rotary:
        if cosines is None or sines is None:
            raise RuntimeError("do_rotary needs cos_cache and sin_cache")
        turns = positions
        if position_ids is not None:
            # Of a first prompt's positions, only the very first counts.
            is_first = starts.new_full((), total_length[0]) == q.size(2)
            turns = where(is_first, position_ids.flatten()[0] + positions, position_ids)
        q, k = (_rotated(x, turns, cosines, sines, rotary_interleaved) for x in (q, k))
    present = _appended(past_key, k, starts, length), _appended(past_value, v, starts, length)
    q, k, v = map(widened, (q, *present))
    query_position, key_position = positions[:, None, :, None], arange(length)
    visible = [key_position <= query_position, key_position < ends[:, None, None, None]]
    if local_window_size >= 0:
        visible.append(key_position > query_position - local_window_size)
    bias = hiding(q, length, attention_bias, visible)
    if head_sink is not None or smooth_softmax == 1:
        # A sink is one more key, whose score is given and whose value is 0.
        assert bias is not None
        sinks = zeros(()) if head_sink is None else head_sink[:, None, None]
        bias = where(arange(length + 1) < length, F.pad(bias, [0, 1], value=-math.inf), sinks.to(q.dtype))
        k, v = F.pad(k, [0, 0, 0, 1]), F.pad(v, [0, 0, 0, 1])
    y, *_ = attended(q, k, v, bias, scale=scale or None, softcap=softcap)
    return _joined(y, query), *present


TRANSLATIONS: Translations = {
    "com.microsoft.Attention": _attention,
    "com.microsoft.GroupQueryAttention": _group_query_attention,
    "com.microsoft.MultiHeadAttention": _multi_head_attention,
    "com.microsoft.QAttention": _quantized_attention,
    "com.microsoft.RotaryEmbedding": _rotary_embedding,
}
