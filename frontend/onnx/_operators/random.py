"""Random numbers. They come from gradkiln's default generator, so a node's own `seed` is not used."""

from __future__ import annotations

from collections.abc import Sequence

from gradkiln._ops.random import multinomial, rand, randn
from gradkiln._tensor import Tensor
from gradkiln.ir.types import F32, F64, I32, DType
from gradkiln.onnx._operators.record import Statistic, Translations, Typed
from gradkiln.onnx._size_arrays import as_number


def _normal(*, shape: Sequence[int], dtype: DType = F32, mean: float = 0, scale: float = 1, seed: float = 0) -> Tensor:
    return randn(shape, dtype=dtype) * scale + mean


def _normal_like(x: Typed, *, dtype: DType | None = None, mean: float = 0, scale: float = 1, seed: float = 0) -> Tensor:
    return _normal(shape=list(map(as_number, x.shape)), dtype=dtype or x.dtype, mean=mean, scale=scale)


def _uniform(*, shape: Sequence[int], dtype: DType = F32, high: float = 1, low: float = 0, seed: float = 0) -> Tensor:
    return rand(shape, dtype=dtype) * (high - low) + low


def _uniform_like(x: Typed, *, dtype: DType | None = None, high: float = 1, low: float = 0, seed: float = 0) -> Tensor:
    return _uniform(shape=list(map(as_number, x.shape)), dtype=dtype or x.dtype, high=high, low=low)


def _bernoulli(chance: Statistic, *, dtype: DType | None = None, seed: float = 0) -> Tensor:
    return (rand(chance.shape, dtype=F64) < chance).to(dtype or chance.dtype)


def _multinomial(logits: Statistic, *, dtype: DType = I32, sample_size: int = 1, seed: float = 0) -> Tensor:
    return multinomial(logits.softmax(-1), sample_size, replacement=True).to(dtype)


TRANSLATIONS: Translations = {
    "Bernoulli": _bernoulli,
    "Multinomial": _multinomial,
    "RandomNormal": _normal,
    "RandomNormalLike": _normal_like,
    "RandomUniform": _uniform,
    "RandomUniformLike": _uniform_like,
}
