"""Normalisation. A narrow float is widened for the statistics, as `stash_type` asks by default."""

from __future__ import annotations

from typing import Literal

from gradkiln._core.tensors import read, wrap
from gradkiln._ops.arguments import wrap_dim
from gradkiln._ops.pointwise import where
from gradkiln._tensor import Tensor
from gradkiln.ir.types import F32, F64
from gradkiln.nn import functional as F
from gradkiln.nn.functional._precision import widened
from gradkiln.onnx._errors import UnsupportedError
from gradkiln.onnx._operators.record import Statistic, Translations

# ONNX's numbers for float32 and float64.
_Stash = Literal[1, 11]


def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Statistic,
    variance: Statistic,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    outputs: int,
) -> tuple[Tensor, ...]:
    if outputs > 1 and not training_mode:
        raise UnsupportedError("the statistics of training are supported only with training_mode, from opset 14 on")
    wide = widened(x if x.ndim > 1 else x[:, None])
    centre, spread, factor, term = (setting.to(wide.dtype) for setting in (mean, variance, scale, bias))
    y = F.batch_norm(
        wide,
        None if training_mode else centre,
        None if training_mode else spread,
        factor,
        term,
        bool(training_mode),
        eps=epsilon,
    )
    axes = [0, *range(2, x.ndim)]
    pairs = [(mean, wide.mean(axes)), (variance, wide.var(axes, correction=0))] if outputs > 1 else []
    moved = ((old * momentum + new.detach() * (1 - momentum)).to(old.dtype) for old, new in pairs)
    return y.reshape(x.shape).to(x.dtype), *moved


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    return x.double() if stash_type == 11 else widened(x)


def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: _Stash = 1,
    outputs: int,
) -> tuple[Tensor, ...]:
    """Translate `LayerNormalization`."""
    wide = _stashed(x, stash_type)
    axes = tuple(range(wrap_dim(axis, x.ndim), x.ndim))
    operand = read(wide)
    normal, factor = map(wrap, operand.emit("normalize", [operand], {"axes": axes, "eps": float(epsilon)}))
    y = normal.to(x.dtype) * scale
    statistics = [wide.mean(axes, True), factor] if outputs > 1 else []
    return y if bias is None else y + bias, *(s.to(F64 if stash_type == 11 else F32) for s in statistics)


def rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: _Stash = 1) -> Tensor:
    """Translate `RMSNormalization`."""
    normal = F.rms_norm(_stashed(x, stash_type), x.shape[wrap_dim(axis, x.ndim) :], eps=epsilon)
    return normal.to(x.dtype).to(scale.dtype) * scale


def _group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: _Stash = 1,
    opset: int,
) -> Tensor:
    wide = _stashed(x, stash_type)
    # Before opset 21 there is a scale and a bias for each group, not for each channel.
    repeats = x.size(1) // num_groups if opset < 21 else 1
    scale, bias = (setting.to(wide.dtype).repeat_interleave(repeats) for setting in (scale, bias))
    return F.group_norm(wide, num_groups, scale, bias, epsilon).to(x.dtype)


def _length_norm(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    length = x.norm(p, axis, True)
    return x / where(length == 0, 1, length)


def _response_norm(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1) -> Tensor:
    squares = F.pad(widened(x).square(), [0, 0] * (x.ndim - 2) + [(size - 1) // 2, size // 2])
    return (x / (squares.unfold(1, size, 1).sum(-1) * (alpha / size) + bias) ** beta).to(x.dtype)


TRANSLATIONS: Translations = {
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": lambda x, scale, bias, *, epsilon=1e-5: F.group_norm(x, x.size(1), scale, bias, epsilon),
    "LRN": _response_norm,
    "LayerNormalization": layer_norm,
    "LpNormalization": _length_norm,
    "RMSNormalization": rms_norm,
}
