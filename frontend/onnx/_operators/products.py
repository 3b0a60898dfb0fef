"""Matrix products, and the quantisation around products of integers."""

from __future__ import annotations

from gradkiln._ops.arguments import wrap_dim
from gradkiln._ops.dtypes import iinfo
from gradkiln._ops.einsum import einsum
from gradkiln._ops.products import matmul
from gradkiln._tensor import Tensor
from gradkiln.ir.layout import replaced
from gradkiln.ir.types import U8, DType
from gradkiln.nn.functional._precision import widened
from gradkiln.onnx._errors import UnsupportedError
from gradkiln.onnx._operators.record import Statistic, Translations


def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    def scaled(x: Tensor, factor: float) -> Tensor:
        if factor == 1:
            return x
        return (x if x.is_floating_point() else x.double()) * factor

    result = scaled(widened(a.mT if transA and a.ndim > 1 else a) @ widened(b.mT if transB else b), alpha)
    if c is not None and beta:
        result = result + scaled(widened(c), beta).expand(result.shape)
    return result.to(a.dtype)


def _spread(setting: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """Let a scale or a zero point broadcast over a whole tensor, along an axis, or in blocks."""
    if setting.numel() == 1:
        return setting.reshape(())
    if block_size:
        return setting.repeat_interleave(block_size, axis).narrow(axis, 0, x.size(axis))
    return setting.reshape(replaced((1,) * x.ndim, wrap_dim(axis, x.ndim), -1))


def _quantize(
    x: Tensor,
    scale: Statistic,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
    precision: DType | None = None,
    saturate: int = 1,
) -> Tensor:
    dtype = output_dtype or (U8 if zero is None else zero.dtype)
    real = precision or scale.dtype
    if not real.is_floating_point:
        raise UnsupportedError("a scale that is an integer is not supported")
    steps = widened((x.to(real) / _spread(scale, x, axis, block_size).to(real)).round())
    steps = steps if zero is None else steps + _spread(zero, x, axis, block_size)
    return steps.clamp(iinfo(dtype).min, iinfo(dtype).max).to(dtype)


def _dequantize(
    x: Tensor,
    scale: Statistic,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> Tensor:
    steps = x if zero is None else x.int() - _spread(zero, x, axis, block_size).int()
    return (steps.float() * _spread(scale, x, axis, block_size).float()).to(output_dtype or scale.dtype)


def _integer_product(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    # A vector has a zero point for each row of `a`, or for each column of `b`.
    left = a.int()
    if a_zero is not None:
        is_per_row = a_zero.ndim == 1 and a.ndim > 1
        left = left - (a_zero[:, None] if is_per_row else a_zero).int()
    return left @ (b.int() if b_zero is None else b.int() - b_zero.int())


TRANSLATIONS: Translations = {
    "DequantizeLinear": _dequantize,
    "Einsum": lambda *xs, equation: einsum(equation, *xs).to(xs[0].dtype),
    "Gemm": _gemm,
    "MatMul": matmul,
    "MatMulInteger": _integer_product,
    "QuantizeLinear": _quantize,
}
