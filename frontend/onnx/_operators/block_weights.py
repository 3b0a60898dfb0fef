"""ONNX Runtime's operators for weights of 4 or 8 bits, with a scale for each block. The other operand is float."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

from gradkiln._core.tensors import read, wrap
from gradkiln._ops.creation import full, tensor
from gradkiln._ops.rearranging import stack
from gradkiln._tensor import Tensor
from gradkiln.ir.ops.quantization import unpacked
from gradkiln.ir.types import U8, Array
from gradkiln.nn import functional as F
from gradkiln.onnx._operators import indexing
from gradkiln.onnx._operators.quantization import dequantized
from gradkiln.onnx._operators.record import Either, Stored, Table, Translations, Unrounded, unrounded

# With this `accuracy_level`, a file allows activations to be rounded to int8.
_INT8_ACCURACY = 4


def _tensor(x: Tensor | Array) -> Tensor:
    return x if isinstance(x, Tensor) else tensor(x)


def _shaped(name: str, x: Tensor, shape: Sequence[int]) -> Tensor:
    """Files store these tensors flat or in blocks, as the tool that wrote them chose."""
    if x.numel() != math.prod(shape):
        raise RuntimeError(f"the {name} have shape {list(x.shape)}, but {list(shape)} would fit the weight")
    return x.reshape(shape)


def _zero_points(zero: Tensor | Array | None, shape: Sequence[int], bits: int) -> Tensor:
    """Return a zero point for each scale of `shape`. With 4 bits they come in pairs, and a row ends with a byte."""
    if zero is None:
        return full((), 2 ** (bits - 1), dtype=U8)
    if zero.dtype.name != "uint8":
        raise RuntimeError(f"expected zero points of uint8, but got {zero.dtype.name}")
    if bits == 8:
        return _shaped("zero points", _tensor(zero), shape)
    # The passes would not fold a constant into one that is twice as large.
    points = stack([zero & 15, zero // 16], -1) if isinstance(zero, Tensor) else tensor(unpacked(zero.ravel()))
    return _shaped("unpacked zero points", points, (*shape[:-1], shape[-1] + shape[-1] % 2))[..., : shape[-1]]


def _product(
    a: Tensor,
    b: Stored,
    scales: Stored,
    zero: Table | None = None,
    g_idx: None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[4, 8] = 4,
    accuracy_level: int = 0,
    weight_prepacked: Literal[0] = 0,
) -> Tensor | Unrounded:
    if block_size < 2 or block_size % 2 or b.dtype is not U8 or not a.ndim or a.size(-1) != K:
        given = f"{list(a.shape)} and {b.dtype.name} in blocks of {block_size}"
        raise RuntimeError(f"expected rows of {K} numbers and codes of uint8 in even blocks, but got {given}")
    blocks = -(-K // block_size)
    length = blocks * block_size
    codes, scales = _shaped("codes", b, (N, length * bits // 8)), _shaped("scales", scales, (N, blocks))
    is_fractional = zero is not None and "float" in zero.dtype.name
    points = _zero_points(None if is_fractional else zero, (N, blocks), bits)
    weight = dequantized(codes, scales, points, 1, block_size, (N, length) if bits == 4 else None)
    rows = a.float() if length == K else F.pad(a.float(), [0, length - K])
    if accuracy_level == _INT8_ACCURACY:
        rows = wrap(read(rows).apply("fake_quantize", axis=rows.ndim - 1, group=block_size))
    result = rows @ weight.mT
    if zero is not None and is_fractional:
        # No code can stand for such a zero point, so the rest of it is applied to each block's sum.
        rests = (_shaped("zero points", _tensor(zero), (N, blocks)).float() - points) * scales.float()
        result = result - rows.unflatten(-1, (blocks, block_size)).sum(-1) @ rests.mT
    return unrounded(result if bias is None else result + bias.float(), a.dtype)


def _gather(
    codes: Stored,
    indices: Either,
    scales: Stored,
    zero: Table | None = None,
    *,
    bits: Literal[4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    packed: tuple[int, ...] | None = None,
    nibbles: bool = False,
) -> Tensor | Unrounded:
    if not nibbles:
        # The codes are typed as bytes, and laid out as those of a product are.
        zero = _zero_points(zero, scales.shape, bits)
        packed = (*codes.shape[:-1], 2 * codes.size(-1)) if bits == 4 else None
    table = dequantized(codes, scales, None if zero is None else _tensor(zero), quantize_axis, block_size, packed)
    return unrounded(indexing.TRANSLATIONS["Gather"](table, indices, axis=gather_axis), scales.dtype)


TRANSLATIONS: Translations = {"com.microsoft.GatherBlockQuantized": _gather, "com.microsoft.MatMulNBits": _product}
