"""Numbers that are stored as integer codes with scales. The decompositions are the slow path that serves any reader.

Scales and zero points have the rank of the numbers, and each of their sizes divides the numbers'. So each serves a
block: the whole tensor, a channel, or a group within a channel.
"""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np

from gradkiln.ir.expr import Expr
from gradkiln.ir.op import Op, partials, require
from gradkiln.ir.ops.reductions import along_axis
from gradkiln.ir.sizes import Dim, exact_quotient, provable
from gradkiln.ir.traits import Kind
from gradkiln.ir.types import BF16, F16, F32, I8, I32, I64, U8, Array, Shape, TensorType, extreme

_E = TypeVar("_E", bound=Expr)

# `fake_quantize` gives the largest magnitude of a group this code. It never gives -128, so codes can be negated.
LARGEST_CODE = 127
# A smaller scale would be denormal, and too coarse to keep the codes within their range.
_LEAST_SCALE = float(np.finfo(np.float32).tiny)
# The last place of this float32 is 1. So adding it rounds a small number, and leaves that integer in the low bits.
_ROUNDER = 1.5 * 2**23


def block_of(shape: Shape, counts: Shape) -> Shape:
    """Return the shape of one block, if `shape` is cut into `counts` blocks along its axes."""
    require(len(counts) == len(shape), "scales and zero points must have the rank of the numbers")
    block = []
    for size, count in zip(shape, counts, strict=True):
        length = 1 if size == count else None if count == 0 else exact_quotient(size, count)
        require(length is not None, "each size of the scales and zero points must divide that of the numbers")
        assert length is not None
        block.append(length)
    return tuple(block)


def _split(shape: Shape, counts: Shape) -> Shape:
    """Return `shape` with each axis split in two: which block, and where in it."""
    return tuple(size for pair in zip(counts, block_of(shape, counts), strict=True) for size in pair)


def _blockwise(op: str, x: _E, y: _E) -> _E:
    """Apply an elementwise op to each block of `x` and that block's element of `y`."""
    if all(count == 1 or count == size for size, count in zip(x.shape, y.shape, strict=True)):
        return x.zip(op, y)
    return x.reshape(_split(x.shape, y.shape)).zip(op, y.reshape(_split(y.shape, y.shape))).reshape(x.shape)


def _spread(y: _E, shape: Shape) -> _E:
    """Repeat each element of `y` over its block."""
    if all(count == 1 or count == size for size, count in zip(shape, y.shape, strict=True)):
        return y.broadcast(shape)
    return y.reshape(_split(y.shape, y.shape)).broadcast(_split(shape, y.shape)).reshape(shape)


def _blockwise_arrays(function: Any, x: Array, y: Array) -> None:
    """Do the same in place, to an array in row-major order."""
    blocks = x.reshape(_split(x.shape, y.shape))
    function(blocks, y.astype(x.dtype).reshape(_split(y.shape, y.shape)), out=blocks)


def _check_blocks(shape: Shape, scales: TensorType, zeros: TensorType) -> None:
    require(scales.dtype in (F32, F16, BF16), "expected scales of f32, f16 or bf16")
    block_of(shape, scales.shape)
    block_of(shape, zeros.shape)


def _dequantize_type(codes: TensorType, scales: TensorType, zeros: TensorType, *, bits: int) -> TensorType:
    require(codes.dtype in (I8, U8, I32), "expected codes of i8, u8 or i32")
    require(zeros.dtype is codes.dtype, "expected zero points of the codes' element type")
    shape = codes.shape
    if bits == 4:
        require(codes.dtype.itemsize == 1 and shape, "expected an axis of bytes that each hold two codes")
        shape = (*shape[:-1], 2 * shape[-1])
    else:
        require(bits == 8 * codes.dtype.itemsize, "expected 4 bits, or those of the codes' element type")
    _check_blocks(shape, scales, zeros)
    return TensorType(F32, shape)


def unpacked(codes: Array) -> Array:
    """Return the two 4-bit codes of each byte, along the last axis."""
    # A shift to the right extends the sign, if the type has one.
    pairs = np.stack([codes << 4 >> 4, codes >> 4], -1)
    return pairs.reshape(*codes.shape[:-1], 2 * codes.shape[-1])


def _dequantize(codes: Array, scales: Array, zeros: Array, *, bits: int) -> Any:
    if bits == 4:
        codes = unpacked(codes)
    numbers = np.array(codes, np.int32 if bits == 32 else np.float32, order="C")
    if zeros.any():
        _blockwise_arrays(np.subtract, numbers, zeros)
    numbers = numbers.astype(np.float32, copy=False)
    _blockwise_arrays(np.multiply, numbers, scales)
    return numbers


def _centred(codes: _E, zeros: _E, bits: int) -> _E:
    """Return `codes - zeros` in float32, with one code in each element."""
    wide = codes.cast(I32)
    if bits == 4:
        pairs = wide.reshape((*codes.shape, 1)).broadcast((*codes.shape, 2))
        # The mask is made before it is broadcast, or it would be folded into a constant larger than the codes.
        is_low = pairs.create("iota", TensorType(I64, (2,))).eq(0).broadcast(pairs.shape)
        nibbles = is_low.where(pairs & 15, (pairs & 240) / 16)
        signed = nibbles.zip("xor", 8) - 8 if codes.dtype.is_signed else nibbles
        wide = signed.reshape((*codes.shape[:-1], 2 * codes.shape[-1]))
    return _blockwise("sub", wide, zeros.cast(I32)).cast(F32)


def _dequantize_parts(codes: Expr, scales: Expr, zeros: Expr, *, bits: int) -> Expr:
    return _blockwise("mul", _centred(codes, zeros, bits), scales.cast(F32))


def _scales_gradient(g: Expr, codes: Expr, zeros: Expr, bits: int, type: TensorType) -> Expr:
    terms = (g * _centred(codes, zeros, bits)).reshape(_split(g.shape, type.shape))
    return terms.sum(range(1, len(terms.shape), 2)).reshape(type.shape).cast(type.dtype)


def _quantize_type(x: TensorType, scales: TensorType, zeros: TensorType) -> TensorType:
    require(x.dtype is F32 and zeros.dtype in (I8, U8), "expected f32 numbers, and zero points of i8 or u8")
    _check_blocks(x.shape, scales, zeros)
    return TensorType(zeros.dtype, x.shape)


def _quantize(x: Array, scales: Array, zeros: Array) -> Any:
    """A quotient that is NaN gets the code 0."""
    numbers, limits = np.array(x, order="C"), np.iinfo(zeros.dtype)
    _blockwise_arrays(np.divide, numbers, scales)
    np.rint(numbers, out=numbers)
    _blockwise_arrays(np.add, numbers, zeros)
    return np.where(np.isnan(numbers), 0, numbers.clip(limits.min, limits.max)).astype(zeros.dtype)


def _saturated(steps: _E, zeros: _E) -> _E:
    """Clamp to what codes less `zeros` can be. Each bound takes one instruction, since an epilogue waits for all."""
    zero = _spread(zeros.cast(I32), steps.shape)
    lowest, highest = ((extreme(zeros.dtype, highest=end) - zero).cast(F32) for end in (False, True))
    if zeros.dtype.is_signed:
        steps = steps.eq(steps).where(steps, (-zero).cast(F32))
    steps = (steps > lowest).where(steps, lowest)
    return (steps < highest).where(steps, highest)


def rounded_codes(steps: _E, zeros: _E) -> _E:
    """Round, add the zero points and saturate."""
    bits = (_saturated(steps, zeros) + _ROUNDER).apply("bitcast", dtype=I32)
    return (bits + _spread(zeros.cast(I32), steps.shape)).cast(zeros.dtype)


def rounded_steps(steps: _E, zeros: _E) -> _E:
    """Return those codes less their zero points, without leaving float32."""
    return _saturated(steps, zeros) + _ROUNDER + -_ROUNDER


def _quantize_parts(x: Expr, scales: Expr, zeros: Expr) -> Expr:
    return rounded_codes(_blockwise("div", x, scales.cast(F32)), zeros)


def _group_counts(shape: Shape, axis: int, group: Dim) -> Shape:
    """Return the shape of the scales, of which there is one for each `group` elements along `axis`."""
    count = 1 if group == shape[axis] else exact_quotient(shape[axis], group) if provable(group > 0) else None
    require(count is not None, "the group must divide the axis")
    assert count is not None
    return (*shape[:axis], count, *shape[axis + 1 :])


def _fake_type(x: TensorType, *, axis: int, group: Dim) -> TensorType:
    require(along_axis(x, axis=axis).dtype is F32, "expected f32 elements")
    _group_counts(x.shape, axis, group)
    return x


def _fake_quantize(x: Array, *, axis: int, group: int) -> Any:
    """A NaN or an infinity is its group's scale, and so makes the whole group NaN."""
    counts = _group_counts(x.shape, axis, group)
    groups = np.abs(x).reshape(*counts[: axis + 1], group, *counts[axis + 1 :])
    scales = np.maximum(groups.max(axis + 1, initial=0) / np.float32(LARGEST_CODE), np.float32(_LEAST_SCALE))
    zeros = np.zeros((1,) * x.ndim, np.int8)
    return _dequantize(_quantize(x, scales, zeros), scales, zeros, bits=8)


def symmetric_codes(x: _E, *, axis: int, group: Dim) -> tuple[_E, _E, _E]:
    """Return the codes, scales and zero points to which `fake_quantize` rounds."""
    counts = _group_counts(x.shape, axis, group)
    groups = x.reshape((*counts[: axis + 1], group, *counts[axis + 1 :])).apply("abs")
    scales = (groups.reduce("max", [axis + 1]) / LARGEST_CODE).zip("maximum", _LEAST_SCALE).reshape(counts)
    zeros = x.full(0, TensorType(I8, (1,) * len(x.shape)))
    return x.apply("quantize", scales, zeros), scales, zeros


def _fake_parts(x: Expr, *, axis: int, group: Dim) -> Expr:
    if x.type.is_empty:
        return x
    codes, scales, zeros = symmetric_codes(x, axis=axis, group=group)
    return codes.apply("dequantize", scales, zeros, bits=8)


RECORDS = (
    # `(codes - zeros) * scales`. With 4 bits, each byte of the last axis holds two codes, the low nibble first.
    Op(
        "dequantize",
        Kind.COMPOSITE,
        _dequantize_type,
        _dequantize,
        partials("codes scales zeros", None, _scales_gradient, None),
        _dequantize_parts,
        stores=True,
    ),
    # `x / scales`, rounded half to even, plus `zeros`, and saturated to their type.
    Op("quantize", Kind.COMPOSITE, _quantize_type, _quantize, None, _quantize_parts, stores=True),
    # `x` rounded to symmetric int8, with a scale for each `group` elements along `axis`. The gradient ignores that.
    Op("fake_quantize", Kind.COMPOSITE, _fake_type, _fake_quantize, partials("x", lambda g: g), _fake_parts),
)
