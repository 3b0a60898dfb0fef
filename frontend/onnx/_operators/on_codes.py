"""Operators that take 8-bit codes. Most are a float operator between a dequantisation and a quantisation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradkiln._ops import pointwise
from gradkiln._ops.creation import zeros
from gradkiln._ops.rearranging import cat
from gradkiln._tensor import Tensor
from gradkiln.nn import functional as F
from gradkiln.onnx._operators import reductions, windows
from gradkiln.onnx._operators.quantization import BYTES, dequantized, quantized
from gradkiln.onnx._operators.record import Statistic, Stored, Translations, passes_attributes_to

_Zero = Tensor | None


def _check_bytes(codes: Tensor, zero: _Zero) -> None:
    if codes.dtype not in BYTES or (zero is not None and zero.dtype is not codes.dtype):
        given = codes.dtype.name + ("" if zero is None else f" and {zero.dtype.name}")
        raise RuntimeError(f"expected codes and zero points that are both int8 or both uint8, but got {given}")


def _numbers(codes: Tensor, scale: Tensor, zero: _Zero, axis: int | None = None) -> Tensor:
    _check_bytes(codes, zero)
    return dequantized(codes, scale, zero, axis)


def _codes(x: Tensor, scale: Tensor, zero: _Zero, like: Tensor) -> Tensor:
    return quantized(x, scale.float(), zeros((), dtype=like.dtype) if zero is None else zero)


def _centred(codes: Tensor, zero: _Zero) -> Tensor:
    return codes.int() if zero is None else codes.int() - zero.int()


def _by_row(setting: Tensor, matrix: Tensor) -> Tensor:
    """A vector has an element for each row of a left operand, as it has for each column of a right one."""
    return setting[:, None] if setting.ndim == 1 and matrix.ndim > 1 else setting


def _integer_product(a: Tensor, b: Tensor, a_zero: _Zero = None, b_zero: _Zero = None) -> Tensor:
    return _centred(a, None if a_zero is None else _by_row(a_zero, a)) @ _centred(b, b_zero)


@passes_attributes_to(windows.convolution)
def _integer_convolution(x: Tensor, w: Tensor, x_zero: _Zero = None, w_zero: _Zero = None, **attributes: Any) -> Tensor:
    _check_bytes(x, x_zero)
    _check_bytes(w, w_zero)
    image = _centred(x, None if x_zero is None else x_zero.reshape(()))
    filters = _centred(w, None if w_zero is None else w_zero.reshape(-1, *(1,) * (w.ndim - 1)).expand(w.shape))
    return windows.convolution(image, filters, **attributes)


def _product(
    a: Tensor,
    a_scale: Statistic,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Statistic,
    b_zero: Tensor,
    scale: Statistic,
    zero: Tensor,
) -> Tensor:
    left = _numbers(a, _by_row(a_scale, a), _by_row(a_zero, a))
    return _codes(left @ _numbers(b, b_scale, b_zero), scale, zero, a)


def _gemm(
    a: Tensor,
    a_scale: Statistic,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Statistic,
    b_zero: Tensor,
    c: Stored | None = None,
    scale: Statistic | None = None,
    zero: _Zero = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    """`c` is added to the integer sums. Without a scale for the result, that is float32."""
    left, right = _numbers(a, a_scale.reshape(()), a_zero), _numbers(b, b_scale, b_zero, 0 if transB else 1)
    result = (left.mT if transA else left) @ (right.mT if transB else right)
    if c is not None:
        result = result + (c.float() * (a_scale * b_scale)).expand(result.shape)
    result = result if alpha == 1 else result * alpha
    return result if scale is None else _codes(result, scale, zero, a)


@passes_attributes_to(windows.convolution)
def _convolution(
    x: Tensor,
    x_scale: Statistic,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Statistic,
    w_zero: Tensor,
    scale: Statistic,
    zero: Tensor,
    bias: Stored | None = None,
    **attributes: Any,
) -> Tensor:
    image, filters = _numbers(x, x_scale.reshape(()), x_zero), _numbers(w, w_scale, w_zero, 0)
    offsets = None if bias is None else dequantized(bias, x_scale * w_scale, None)
    return _codes(windows.convolution(image, filters, offsets, **attributes), scale, zero, x)


def _unary(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @passes_attributes_to(function)
    def translate(
        x: Tensor, x_scale: Statistic, x_zero: _Zero, scale: Statistic, zero: _Zero = None, **attributes: Any
    ) -> Tensor:
        return _codes(function(_numbers(x, x_scale, x_zero), **attributes), scale, zero, x)

    return translate


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def translate(
        a: Tensor,
        a_scale: Statistic,
        a_zero: _Zero,
        b: Tensor,
        b_scale: Statistic,
        b_zero: _Zero,
        scale: Statistic,
        zero: _Zero = None,
    ) -> Tensor:
        return _codes(function(_numbers(a, a_scale, a_zero), _numbers(b, b_scale, b_zero)), scale, zero, a)

    return translate


def _pooling(pool: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @passes_attributes_to(pool)
    def in_either_layout(x: Tensor, *, channels_last: int = 0, **attributes: Any) -> Tensor:
        return pool(x.movedim(-1, 1), **attributes).movedim(1, -1) if channels_last else pool(x, **attributes)

    return _unary(in_either_layout)


def _softmax(x: Tensor, *, axis: int = -1, opset: int) -> Tensor:
    """Unlike that of `Softmax`, the default axis is the last in every opset."""
    result: Tensor = reductions.TRANSLATIONS["Softmax"](x, axis=axis, opset=opset)
    return result


def _concat(scale: Statistic, zero: Tensor, *triples: Statistic, axis: int) -> Tensor:
    if not triples or len(triples) % 3:
        raise RuntimeError("expected a scale and a zero point after each tensor")
    # Each part is requantised before it is joined, so that only bytes are moved.
    parts = zip(triples[::3], triples[1::3], triples[2::3], strict=True)
    return cat([quantized(_numbers(*part), scale, zero) for part in parts], axis)


def _where(
    condition: Tensor,
    x: Tensor,
    x_scale: Statistic,
    x_zero: Tensor,
    y: Tensor,
    y_scale: Statistic,
    y_zero: Tensor,
    scale: Statistic,
    zero: Tensor,
) -> Tensor:
    chosen = pointwise.where(condition, _numbers(x, x_scale, x_zero), _numbers(y, y_scale, y_zero))
    return quantized(chosen, scale, zero)


TRANSLATIONS: Translations = {
    "ConvInteger": _integer_convolution,
    "MatMulInteger": _integer_product,
    "QLinearConv": _convolution,
    "QLinearMatMul": _product,
    "com.microsoft.QGemm": _gemm,
    "com.microsoft.QLinearAdd": _binary(pointwise.add),
    "com.microsoft.QLinearAveragePool": _pooling(windows.TRANSLATIONS["AveragePool"]),
    "com.microsoft.QLinearConcat": _concat,
    "com.microsoft.QLinearGlobalAveragePool": _pooling(windows.TRANSLATIONS["GlobalAveragePool"]),
    "com.microsoft.QLinearLeakyRelu": _unary(lambda x, *, alpha=0.01: F.leaky_relu(x, alpha)),
    "com.microsoft.QLinearMul": _binary(pointwise.mul),
    "com.microsoft.QLinearSigmoid": _unary(lambda x: x.sigmoid()),
    "com.microsoft.QLinearSoftmax": _unary(_softmax),
    "com.microsoft.QLinearWhere": _where,
}
