"""Whole layers that `quantize_dynamic` writes. Each is the float layer, on weights that are decoded as it runs."""

from __future__ import annotations

from typing import Any

from gradkiln._tensor import Tensor
from gradkiln.onnx._operators import fused, recurrent
from gradkiln.onnx._operators.quantization import dequantized
from gradkiln.onnx._operators.record import Statistic, Stored, Translations, passes_attributes_to

_LSTM, _EMBEDDING_NORM = recurrent.TRANSLATIONS["LSTM"], fused.TRANSLATIONS["com.microsoft.EmbedLayerNormalization"]


def _gate_weights(codes: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """The codes are directions by inputs by gates, with a scale for each direction, or for each gate of one."""
    scales, points = (table.reshape(len(codes), 1, -1) for table in (scale, zero))
    return dequantized(codes, scales, points).mT


@passes_attributes_to(_LSTM)
def _lstm(
    x: Tensor,
    w: Stored,
    r: Stored,
    biases: Tensor | None,
    lengths: Tensor | None,
    hidden: Tensor | None,
    memory: Tensor | None,
    peepholes: Tensor | None,
    w_scale: Statistic,
    w_zero: Tensor,
    r_scale: Statistic,
    r_zero: Tensor,
    *,
    outputs: int,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    w, r = _gate_weights(w, w_scale, w_zero), _gate_weights(r, r_scale, r_zero)
    results: tuple[Tensor, ...] = _LSTM(x, w, r, biases, lengths, hidden, memory, peepholes, **attributes)
    return results[:outputs]


def _embedding_norm(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Stored,
    positions: Stored,
    segments: Stored | None,
    scale: Stored,
    shift: Stored,
    mask: Tensor | None,
    *tables: Statistic | None,
    epsilon: float = 1e-12,
    outputs: int,
) -> tuple[Tensor, ...]:
    """`tables` has the scales of the five weights, and then their zero points."""
    weights = words, positions, segments, scale, shift
    if len(tables) != 2 * len(weights):
        raise RuntimeError(f"expected a scale and a zero point for each of {len(weights)} weights")
    decoded = [
        None if codes is None or step is None else dequantized(codes, step, zero)
        for codes, step, zero in zip(weights, tables[: len(weights)], tables[len(weights) :], strict=True)
    ]
    results: tuple[Tensor, ...] = _EMBEDDING_NORM(ids, segment_ids, *decoded, mask, epsilon=epsilon, outputs=outputs)
    return results


TRANSLATIONS: Translations = {
    "com.microsoft.DynamicQuantizeLSTM": _lstm,
    "com.microsoft.QEmbedLayerNormalization": _embedding_norm,
}
