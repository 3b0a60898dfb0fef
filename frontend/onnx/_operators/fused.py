"""The norms, activations and products that ONNX Runtime's optimisers fuse. Each is taken apart again."""

from __future__ import annotations

from typing import Any, Literal

from gradkiln._ops.creation import arange, zeros
from gradkiln._tensor import Tensor
from gradkiln.ir.types import I32
from gradkiln.nn import functional as F
from gradkiln.nn.functional._precision import widened
from gradkiln.onnx._operators import elementwise, on_codes, quantization
from gradkiln.onnx._operators.normalization import layer_norm, rms_norm
from gradkiln.onnx._operators.products import gemm
from gradkiln.onnx._operators.record import Statistic, Translations, passes_attributes_to
from gradkiln.onnx._operators.windows import convolution

_Activation = Literal[
    "Clip", "Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Selu", "Sigmoid", "Softplus", "Softsign", "Tanh",
    "ThresholdedRelu",
]  # fmt: skip


def biased(x: Tensor, bias: Tensor | None) -> Tensor:
    """Add a bias, if there is one."""
    return x if bias is None else x + bias


def _simplified_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: Literal[1, 11] = 1, outputs: int
) -> tuple[Tensor, ...]:
    y = rms_norm(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    squares = widened(x).square() if outputs > 1 else None
    return (y,) if squares is None else (y, (squares.mean(list(range(x.ndim))[axis:], True) + epsilon).rsqrt().float())


def _skip_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    outputs: int,
) -> tuple[Tensor, ...]:
    total = biased(widened(x) + skip, bias)
    y, *statistics = layer_norm(total, scale, shift, epsilon=epsilon, outputs=outputs)
    return y.to(x.dtype), *statistics, total.to(x.dtype)


def _skip_simplified_norm(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12, outputs: int
) -> tuple[Tensor, ...]:
    total = biased(widened(x) + skip, bias)
    y, *factors = _simplified_norm(total, scale.to(total.dtype), epsilon=epsilon, outputs=outputs)
    # No mean is subtracted.
    return y.to(x.dtype), *(factor.new_zeros(factor.shape) for factor in factors), *factors, total.to(x.dtype)


def _embedding_norm(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
    outputs: int,
) -> tuple[Tensor, ...]:
    places = arange(ids.size(1)) if position_ids is None else position_ids
    total = widened(F.embedding(ids, words)) + F.embedding(places, positions)
    if segments is not None:
        total = total + (segments[0] if segment_ids is None else F.embedding(segment_ids, segments))
    elif segment_ids is not None:
        raise RuntimeError("segment_ids needs segment_embedding")
    (y,) = layer_norm(total, scale, shift, epsilon=epsilon, outputs=1)
    lengths = zeros(ids.size(0), dtype=I32) if mask is None else (mask == 1).sum(1).to(I32)
    return y.to(words.dtype), lengths, total.to(words.dtype)


def _fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.gelu(biased(x, bias), approximate="tanh")


def _gemm_fast_gelu(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _fast_gelu(x @ weight, bias)


def _bias_split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    values, gates = (x + bias).chunk(2, -1)
    return values * F.gelu(gates)


def _matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, has_rows_first: int, is_transposed: int) -> Tensor:
        x = x.movedim(0, -2) if has_rows_first else x
        return x.mT if is_transposed and x.ndim > 1 else x

    product = arranged(a, transBatchA, transA) @ arranged(b, transBatchB, transB)
    return product if alpha == 1 else product * alpha


def product_of_codes(
    a: Tensor,
    b: Tensor,
    a_scale: Statistic,
    b_scale: Statistic,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Translate `MatMulIntegerToFloat`."""
    sums: Tensor = on_codes.TRANSLATIONS["MatMulInteger"](a, b, a_zero, b_zero)
    return biased(sums.float() * (a_scale * b_scale), bias).to(a_scale.dtype)


def _dynamic_product(
    x: Tensor, b: Tensor, b_scale: Statistic, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    a, a_scale, a_zero = quantization.TRANSLATIONS["DynamicQuantizeLinear"](x)
    return product_of_codes(a, b, a_scale, b_scale, a_zero, b_zero, bias)


def _activated(x: Tensor, name: str | None, **settings: float | None) -> Tensor:
    given = {key: value for key, value in settings.items() if value is not None}
    return x if name is None else elementwise.TRANSLATIONS[name](x, **given)


@passes_attributes_to(gemm)
def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: _Activation | None = None,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Tensor:
    y = gemm(a, b, c, **attributes)
    return _activated(y, activation, alpha=activation_alpha, beta=activation_beta, gamma=activation_gamma)


@passes_attributes_to(convolution)
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: _Activation | None = None,
    activation_params: list[float] | None = None,
    **attributes: Any,
) -> Tensor:
    names = ("low", "high") if activation == "Clip" else ("alpha", "beta")
    y = biased(convolution(x, weight, bias, **attributes), residual)
    return _activated(y, activation, **dict(zip(names, activation_params or (), strict=False)))


TRANSLATIONS: Translations = {
    "com.microsoft.BiasAdd": lambda x, bias, skip: x + bias + skip,
    "com.microsoft.BiasGelu": lambda x, bias: F.gelu(x + bias),
    "com.microsoft.BiasSplitGelu": _bias_split_gelu,
    "com.microsoft.DynamicQuantizeMatMul": _dynamic_product,
    "com.microsoft.EmbedLayerNormalization": _embedding_norm,
    "com.microsoft.FastGelu": _fast_gelu,
    "com.microsoft.FusedConv": _convolution,
    "com.microsoft.FusedGemm": _gemm,
    "com.microsoft.FusedMatMul": _matmul,
    "com.microsoft.Gelu": lambda x: F.gelu(x),
    "com.microsoft.GemmFastGelu": _gemm_fast_gelu,
    "com.microsoft.LayerNormalization": layer_norm,
    "com.microsoft.MatMulIntegerToFloat": product_of_codes,
    "com.microsoft.QuickGelu": lambda x, *, alpha=1.702: x * (x * alpha).sigmoid(),
    "com.microsoft.SimplifiedLayerNormalization": _simplified_norm,
    "com.microsoft.SkipLayerNormalization": _skip_norm,
    "com.microsoft.SkipSimplifiedLayerNormalization": _skip_simplified_norm,
}
