"""From numbers to integer codes and back. The passes make integer kernels of the products between the two."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gradkiln._core.tensors import read, shape_of, wrap
from gradkiln._ops.arguments import wrap_dim
from gradkiln._ops.creation import ones, zeros
from gradkiln._ops.dtypes import iinfo
from gradkiln._ops.encodings import dequantize
from gradkiln._ops.pointwise import where
from gradkiln._tensor import Tensor
from gradkiln.ir.layout import replaced
from gradkiln.ir.sizes import is_symbolic, provable
from gradkiln.ir.types import F32, I8, U8, DType
from gradkiln.nn import functional as F
from gradkiln.onnx._errors import UnsupportedError
from gradkiln.onnx._operators.record import Statistic, Stored, Translations, Unrounded, unrounded

BYTES = (I8, U8)
# With fewer codes to a block, the scales would be a large part of a weight.
_SHORTEST_BLOCK = 16


def _table(setting: Tensor, shape: Sequence[int], axis: int | None, block_size: int) -> Tensor:
    """Give scales or zero points the rank of the numbers. Without an axis, they broadcast as in NumPy."""
    single = (1,) * len(shape)
    if setting.numel() == 1:
        return setting.reshape(single)
    most, blocked, table = tuple(shape), None, setting
    if axis is None:
        table = setting.reshape(*single[setting.ndim :], *setting.shape)
    elif block_size:
        blocked = wrap_dim(axis, len(shape))
        most = replaced(most, blocked, -(-shape[blocked] // block_size))
    else:
        table = setting.reshape(replaced(single, wrap_dim(axis, len(shape)), -1))
    # Where one element serves a whole axis, nothing is asked of that axis's size, which may be symbolic.
    varying = (place for place, n in enumerate(shape_of(table)) if not provable(n == 1) or place == blocked)
    if table.ndim != len(shape) or any(table.size(place) != most[place] for place in varying):
        how = "" if axis is None else f" along axis {axis}" + (f" in blocks of {block_size}" if block_size else "")
        raise RuntimeError(f"scales or zero points of shape {list(setting.shape)} do not fit {list(shape)}{how}")
    return table


def _apply(codes: Tensor, tables: Sequence[Tensor], bits: int) -> Tensor:
    scales, points = tables
    return wrap(dequantize(read(codes), scales, read(points), bits))


def _unpacked(codes: Tensor, shape: tuple[int, ...]) -> Tensor:
    numbers = _apply(codes.flatten(), (ones(1, dtype=F32), zeros(1, dtype=codes.dtype)), 4)
    return numbers.to(codes.dtype).reshape(shape)


def _decoded(codes: Tensor, tables: Sequence[Tensor], packed: tuple[int, ...] | None) -> Tensor:
    """Apply scales and zero points whose sizes divide those of the numbers."""
    if not packed:
        return _apply(codes, tables, 8 * codes.element_size())
    # Axes that share their tables are merged until a row ends with a whole byte, as 3 x 3 filters need.
    last = len(packed) - 1
    while last and math.prod(packed[last:]) % 2 and all(math.prod(x.shape[last - 1 :]) == 1 for x in tables):
        last -= 1
    if math.prod(packed[last:]) % 2:
        return _apply(_unpacked(codes, packed), tables, 8)
    return _apply(codes.reshape(*packed[:last], -1), [x.flatten(last) for x in tables], 4).reshape(packed)


def _repeated(table: Tensor, axis: int, times: int, count: int) -> Tensor:
    return table if table.size(axis) == 1 else table.repeat_interleave(times, axis).narrow(axis, 0, count)


def _in_blocks(
    codes: Tensor, tables: Sequence[Tensor], shape: tuple[int, ...], axis: int, block_size: int, *, is_packed: bool
) -> Tensor:
    """Decode blocks along `axis`, of which the last may be short."""
    size = shape[axis]
    common = 1 if is_symbolic(shape_of(codes)) else math.gcd(size, block_size)
    if common >= min(block_size, _SHORTEST_BLOCK):
        # Shorter blocks that are all whole let a product read the codes as they are.
        if common < block_size:
            tables = [_repeated(x, axis, block_size // common, size // common) for x in tables]
        return _decoded(codes, tables, shape if is_packed else None)
    whole = max(x.size(axis) for x in tables) * block_size
    codes = _unpacked(codes, shape) if is_packed else codes
    filled = F.pad(codes, [0, 0] * (len(shape) - 1 - axis) + [0, whole - size])
    return _decoded(filled, tables, None).narrow(axis, 0, size)


def dequantized(
    codes: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    axis: int | None = None,
    block_size: int = 0,
    packed: tuple[int, ...] | None = None,
) -> Tensor:
    """Return `(codes - zero) * scale` in float32. If bytes hold two codes each, `packed` is the shape of those."""
    if codes.is_floating_point() or not scale.is_floating_point() or block_size < 0:
        raise RuntimeError(f"cannot dequantise {codes.dtype.name} by {scale.dtype.name} in blocks of {block_size}")
    zero = zeros((), dtype=codes.dtype) if zero is None else zero
    if packed:
        zero = zero.to(codes.dtype)
    elif codes.dtype not in BYTES or zero.dtype is not codes.dtype:
        codes, zero = codes.int(), zero.int()
    shape = packed or tuple(codes.shape)
    tables = [_table(x, shape, axis, block_size) for x in (scale, zero)]
    if block_size and axis is not None and any(x.size(axis) != 1 for x in tables):
        return _in_blocks(codes, tables, shape, wrap_dim(axis, len(shape)), block_size, is_packed=bool(packed))
    return _decoded(codes, tables, packed)


def quantized(x: Tensor, scale: Tensor, zero: Tensor, axis: int | None = None, block_size: int = 0) -> Tensor:
    """Return the nearest codes, in the type of `zero`. The division has the precision of `scale`."""
    if not scale.is_floating_point():
        raise UnsupportedError("a scale that is an integer is not supported")

    def spread(setting: Tensor) -> Tensor:
        table = _table(setting, x.shape, axis, block_size)
        return _repeated(table, axis, block_size, x.size(axis)) if block_size and axis is not None else table

    x, scales, points = x.to(scale.dtype), spread(scale), spread(zero)
    if zero.dtype not in BYTES:
        limits = iinfo(zero.dtype)
        return ((x / scales).round().float() + points).clamp(limits.min, limits.max).to(zero.dtype)
    if scale.dtype is not F32:
        x, scales = (x / scales).float(), ones((1,) * x.ndim, dtype=F32)
    return wrap(read(x).apply("quantize", read(scales), read(points)))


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
    nibbles: bool = False,
) -> Tensor:
    dtype = output_dtype or (U8 if zero is None else zero.dtype)
    zero = zeros((), dtype=dtype) if zero is None else zero.to(dtype)
    codes = quantized(x, scale.to(precision or scale.dtype), zero, axis, block_size)
    return codes.clamp(*((-8, 7) if dtype is I8 else (0, 15))) if nibbles else codes


def _dequantize(
    x: Stored,
    scale: Stored,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
    packed: tuple[int, ...] | None = None,
) -> Tensor | Unrounded:
    return unrounded(dequantized(x, scale, zero, axis, block_size, packed), output_dtype or scale.dtype)


def _extreme(x: Tensor, end: str) -> Tensor:
    """Rows of features are reduced first, in the kernel that makes them, such as a layer norm's."""
    rows = read(x).reduce(end, [-1]) if x.ndim in (2, 3) else read(x)
    return wrap(rows.reduce(end, range(x.ndim)).reshape(()))


def _quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The codes span the range of the numbers, widened to hold 0."""
    # Otherwise the scale alone would pass a gradient, to the least and the greatest element.
    x = x.detach()
    low, high = _extreme(x, "min").clamp(max=0), _extreme(x, "max").clamp(min=0)
    scale = where(high == low, 1, (high - low) / 255)
    zero = (-low / scale).clamp(0, 255).round().to(U8)
    return quantized(x, scale, zero), scale, zero


TRANSLATIONS: Translations = {
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _quantize_dynamically,
    "QuantizeLinear": _quantize,
    "com.microsoft.DequantizeLinear": _dequantize,
    "com.microsoft.QuantizeLinear": _quantize,
}
