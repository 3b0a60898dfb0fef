"""The contraction whose right operand stays narrow in memory, and is decoded as it is read.

    decoding_contract(a, b)                                          b holds narrow floats
    decoding_contract(a, b, scales[, zeros])                         b holds codes of 8 or 4 bits
    decoding_contract(a, b, a_scales, a_sums, scales[, zeros])       a holds codes too, of int8 from -127 to 127

The last three of the `depth` summed axes are groups, the words of a group, and the elements of a word. A word is
4 bytes of `b`, so in `a` the last axis has as many elements as those bytes hold numbers. The other operands lack the
last two axes, and have an element for each group of their own operand.

A code of `b` means `(code - zero - zeros) * scales`, where `zero` is an attribute. `a_sums` must hold the sum of each
group's codes in `a`, with which a kernel applies zero points after an integer dot product.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from gradkiln.ir.layout import Layout, broadcast_shapes, coalesce, is_contiguous
from gradkiln.ir.op import Op, require
from gradkiln.ir.ops.products import WORD_BYTES, contraction
from gradkiln.ir.ops.quantization import unpacked
from gradkiln.ir.sizes import is_symbolic
from gradkiln.ir.traits import Kind
from gradkiln.ir.types import BF16, F16, F32, I8, I32, U8, Array, TensorType

_T = TypeVar("_T")

# A group has at most so many terms, so that a block of K can consist of whole ones.
LONGEST_GROUP = 256
_MOST_OPERANDS = 6


class Operands(NamedTuple, Generic[_T]):
    """Something for each operand that a decoding contraction has."""

    a: _T
    b: _T
    a_scales: _T | None = None
    a_sums: _T | None = None
    scales: _T | None = None
    zeros: _T | None = None

    def listed(self) -> list[_T]:
        """Return them in the op's order."""
        return [operand for operand in self if operand is not None]


def named(operands: Sequence[_T]) -> Operands[_T]:
    """Tell the operands apart, by their number."""
    a, b, *tables = operands
    return Operands(a, b, *tables) if len(tables) > 2 else Operands(a, b, None, None, *tables)


def has_whole_words(a: Layout, b: Layout) -> tuple[bool, bool]:
    """Whether a kernel can read each operand where it lies: `a` in runs of groups, and `b` in evenly spaced words."""
    rank, unit = len(a.shape), b.shape[-1]
    are_aligned = all(size == 1 or step % unit == 0 for size, step in zip(b.shape[:-1], b.strides, strict=False))
    are_even = len(coalesce(b.permuted([rank - 3, rank - 2])).shape) <= 1
    return is_contiguous(a.permuted(range(rank - 3, rank))), b.strides[-1] == 1 and are_aligned and are_even


def _type(*operands: TensorType, depth: int, bits: int, zero: int) -> TensorType:
    require(len(operands) <= _MOST_OPERANDS, "there are too many operands")
    a, b, a_scales, a_sums, scales, zeros = named(operands)
    if scales is None:
        require(b.dtype in (F16, BF16) and bits == 16 and zero == 0, "without scales, expected narrow floats")
    else:
        require(b.dtype in (I8, U8) and bits in (4, 8) and abs(zero) < 256, "expected codes of 4 or 8 bits")
        require(scales.dtype in (F32, F16, BF16) and scales.shape == b.shape[:-2], "expected a scale for each group")
        require(zeros in (None, (b.dtype, scales.shape)), "expected a zero point of the codes' type for each group")
    if a_scales is None:
        require(a.dtype is F32, "without scales, expected a left operand of f32")
    else:
        groups = a.shape[:-2]
        fits = a.dtype is I8 and a_scales == (F32, groups) and a_sums == (I32, groups)
        require(fits, "expected left codes of i8, with an f32 scale and an i32 sum for each group")
    require(len(a.shape) == len(b.shape) > depth >= 3, "expected operands of one rank, with groups of words to sum")
    require(not is_symbolic(b.shape) and b.numel > 0, "the right operand must have fixed sizes, and elements")
    require(a.shape[-depth:-1] == b.shape[-depth:-1], "the summed axes differ")
    require(b.shape[-1] * b.dtype.itemsize == WORD_BYTES == a.shape[-1] * bits / 8, "the last axes must make a word")
    require(math.prod(a.shape[-2:]) <= LONGEST_GROUP, "the groups are too long")
    rows, columns = a.shape[:-depth], b.shape[:-depth]
    require(all(1 in pair for pair in zip(rows, columns, strict=True)), "the operands share an axis of the result")
    require(columns[-1] > 1, "the last axis of the result must be the right operand's")
    return TensorType(F32, broadcast_shapes(rows, columns))


def _evaluate(*operands: Array, depth: int, bits: int, zero: int) -> Any:
    a, b, a_scales, _, scales, zeros = named(operands)

    def spread(table: Array) -> Array:
        return table.astype(np.float32)[..., None, None]

    left, right = a.astype(np.float32, copy=False), (unpacked(b) if bits == 4 else b).astype(np.float32)
    if scales is not None:
        right -= zero if zeros is None else zero + spread(zeros)
        right *= spread(scales)
    return contraction(left if a_scales is None else left * spread(a_scales), right, depth=depth)


def _flops(*operands: TensorType, depth: int, **attrs: Any) -> int:
    return 2 * _type(*operands, depth=depth, **attrs).numel * math.prod(operands[0].shape[-depth:])


RECORDS = (
    Op("decoding_contract", Kind.CONTRACTION, _type, _evaluate, addressed=_MOST_OPERANDS, stores=True, flops=_flops),
)
