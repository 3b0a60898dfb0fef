"""Attention with several heads, and the projections around it."""

from __future__ import annotations

import math
from typing import Any

from gradkiln._core.tensors import element_type
from gradkiln._ops.creation import empty, zeros_like
from gradkiln._ops.rearranging import cat
from gradkiln._tensor import Tensor
from gradkiln.ir.types import BOOL, DType
from gradkiln.nn import functional, init
from gradkiln.nn._modules.linear import Linear
from gradkiln.nn._modules.module import Module
from gradkiln.nn.functional._precision import widened
from gradkiln.nn.parameter import Parameter


def _additive(name: str, mask: Tensor, dtype: DType) -> Tensor:
    """Return what a mask adds to the scores. A bool mask is true where attention is forbidden."""
    if element_type(mask) is BOOL:
        return zeros_like(mask, dtype=dtype).masked_fill(mask, -math.inf)
    if not mask.dtype.is_floating_point:
        raise AssertionError(f"{name} must be bool or floating-point, but is {mask.dtype.name}")
    return mask.to(dtype)


class MultiheadAttention(Module):
    """Projects queries, keys and values, lets each of `num_heads` heads attend, and projects the joined results."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        if embed_dim <= 0 or num_heads <= 0:
            raise ValueError(f"embed_dim and num_heads must be positive, but got {embed_dim} and {num_heads}")
        if embed_dim % num_heads:
            raise AssertionError(f"embed_dim {embed_dim} does not divide into {num_heads} heads")
        self.embed_dim = embed_dim
        self.num_heads = num_heads
        self.head_dim = embed_dim // num_heads
        self.dropout = dropout
        self.add_zero_attn = add_zero_attn
        self.kdim = embed_dim if kdim is None else kdim
        self.vdim = embed_dim if vdim is None else vdim
        self.batch_first = batch_first
        packed = self.kdim == self.vdim == embed_dim
        for name, shape, wanted in (
            ("in_proj_weight", (3 * embed_dim, embed_dim), packed),
            ("q_proj_weight", (embed_dim, embed_dim), not packed),
            ("k_proj_weight", (embed_dim, self.kdim), not packed),
            ("v_proj_weight", (embed_dim, self.vdim), not packed),
            ("in_proj_bias", (3 * embed_dim,), bias),
            ("bias_k", (1, 1, embed_dim), add_bias_kv),
            ("bias_v", (1, 1, embed_dim), add_bias_kv),
        ):
            self.register_parameter(name, Parameter(empty(shape, dtype=dtype, device=device)) if wanted else None)
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        """The name is PyTorch's, which subclasses call and override."""
        for parameters, fill in (
            ((self.in_proj_weight, self.q_proj_weight, self.k_proj_weight, self.v_proj_weight), init.xavier_uniform_),
            ((self.in_proj_bias, self.out_proj.bias), init.zeros_),
            ((self.bias_k, self.bias_v), init.xavier_normal_),
        ):
            for parameter in parameters:
                if parameter is not None:
                    fill(parameter)

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        if self.in_proj_weight is None:
            weights = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        elif query is key is value:
            return functional.linear(query, self.in_proj_weight, self.in_proj_bias).chunk(3, -1)
        else:
            weights = self.in_proj_weight.chunk(3)
        biases = (None,) * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return tuple(map(functional.linear, (query, key, value), weights, biases))

    def _batch_major(self, x: Tensor) -> Tensor:
        if x.ndim == 2:
            return x.unsqueeze(0)
        return x if self.batch_first else x.transpose(0, 1)

    def _heads(self, x: Tensor) -> Tensor:
        return x.reshape(*x.shape[:2], self.num_heads, self.head_dim).transpose(1, 2)

    def _extended(self, x: Tensor, learnt: Tensor | None) -> Tensor:
        """Return keys or values followed by the learnt one and the zero one, if the layer has those."""
        x = x if learnt is None else cat([x, learnt.expand(x.size(0), 1, -1)], 1)
        return functional.pad(x, (0, 0, 0, 1)) if self.add_zero_attn else x

    def _mask(
        self, attn_mask: Tensor | None, padding: Tensor | None, q: Tensor, keys: int, batched: bool
    ) -> Tensor | None:
        """Return the sum of both masks, in a shape that broadcasts to `(batch, heads, queries, keys)`."""
        batch, queries, _ = q.shape
        mask = None
        if attn_mask is not None:
            shapes = (queries, keys), (batch * self.num_heads, queries, keys)
            if attn_mask.shape != shapes[attn_mask.ndim == 3]:
                raise RuntimeError(f"attn_mask must have shape {shapes[0]} or {shapes[1]}, not {list(attn_mask.shape)}")
            mask = _additive("attn_mask", attn_mask, q.dtype)
            mask = mask if mask.ndim == 2 else mask.reshape(batch, self.num_heads, queries, keys)
        if padding is not None:
            shape = (batch, keys) if batched else (keys,)
            if padding.shape != shape:
                raise AssertionError(f"key_padding_mask must have shape {list(shape)}, not {list(padding.shape)}")
            padding = _additive("key_padding_mask", padding, q.dtype).reshape(batch, 1, 1, keys)
            mask = padding if mask is None else mask + padding
        # The keys that `_extended` adds are never masked.
        extra = 0 if self.bias_k is None else 1
        if self.add_zero_attn:
            extra += 1
        return functional.pad(mask, (0, extra)) if mask is not None and extra else mask

    def _check(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        fits = query.ndim in (2, 3) and query.ndim == key.ndim and key.shape[:-1] == value.shape[:-1]
        if not fits or query.shape[-1] != self.embed_dim:
            shapes = f"query {list(query.shape)}, key {list(key.shape)} and value {list(value.shape)}"
            raise AssertionError(f"{shapes} do not fit attention over {self.embed_dim} features")
        if self._batch_major(query).size(0) != self._batch_major(key).size(0):
            raise RuntimeError(f"query {list(query.shape)} and key {list(key.shape)} differ in the size of the batch")

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the result and, if `need_weights`, how much each query attended to each key.

        Float masks are added to the scores, and bool masks are true where attention is forbidden. `is_causal` is the
        caller's word that `attn_mask` is the causal mask.
        """
        self._check(query, key, value)
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal only describes attn_mask; see Transformer.generate_square_subsequent_mask")
        batched = query.ndim == 3
        causal = bool(is_causal) and key_padding_mask is None and not need_weights
        q, k, v = map(self._batch_major, self._project(query, key, value))
        mask = None if causal else self._mask(attn_mask, key_padding_mask, q, k.shape[1], batched)
        q, k, v = map(self._heads, (q, self._extended(k, self.bias_k), self._extended(v, self.bias_v)))
        dropout = self.dropout if self.training else 0.0
        weights = None
        if need_weights:
            scores = widened(q) @ widened(k).mT * self.head_dim**-0.5
            weights = functional.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
            heads = (weights @ widened(v)).to(q.dtype)
            weights = (weights.mean(1) if average_attn_weights else weights).to(q.dtype)
            weights = weights if batched else weights.squeeze(0)
        else:
            heads = functional.scaled_dot_product_attention(q, k, v, mask, dropout, causal)
        joined = heads.permute(2, 0, 1, 3) if batched and not self.batch_first else heads.transpose(1, 2)
        return functional.linear(joined.reshape(query.shape), self.out_proj.weight, self.out_proj.bias), weights
