"""Casts of values and of bits, copies and fills."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import read, wrap
from gradkiln._ops import creation, inplace, views
from gradkiln._ops.devices import memory_format as Format
from gradkiln._ops.devices import preserve_format
from gradkiln._pytorch.operators.record import translates
from gradkiln.ir.types import BOOL, I8, I16, I32, I64, DType, TensorType

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor

_INTEGER_OF_SIZE = {dtype.itemsize: dtype for dtype in (I8, I16, I32, I64)}

translates("copy_")(inplace.copy_)
translates("fill_.Scalar fill_.Tensor")(inplace.fill_)
translates("zero_")(inplace.zero_)


@translates("to.dtype to.dtype_layout to.device")
def _to(x: Tensor, dtype: DType | None, non_blocking: bool, copy: bool, memory_format: Format | None) -> Tensor:
    return views.to(x, dtype=dtype, copy=copy, memory_format=memory_format or preserve_format)


@translates("to.other")
def _to_other(x: Tensor, other: Tensor, non_blocking: bool, copy: bool, memory_format: Format | None) -> Tensor:
    return _to(x, other.dtype, non_blocking, copy, memory_format)


@translates("type_as")
def _type_as(x: Tensor, other: Tensor) -> Tensor:
    return views.to(x, dtype=other.dtype)


@translates("_to_copy clone lift_fresh_copy prims.clone prims.convert_element_type")
def _to_copy(
    x: Tensor, dtype: DType | None = None, non_blocking: bool = False, memory_format: Format | None = None
) -> Tensor:
    return _to(x, dtype, non_blocking, True, memory_format)


def _place_values(like: Operand, bits: int, count: int) -> Operand:
    """Return the factor of each of the digits, of so many bits, that make up an integer. The lowest comes first."""
    digit = like.create("iota", TensorType(I64, (count,))).cast(like.dtype)
    return digit.full(2).zip("pow", digit * bits)


def _cut(words: Operand, dtype: DType) -> Operand:
    count = words.dtype.itemsize // dtype.itemsize
    column, factors = words.reshape((*words.shape, 1)), _place_values(words, 8 * dtype.itemsize, count)
    # Without its lower bits a number divides exactly, even if it is negative.
    digits = ((column & -factors) / factors).cast(dtype)
    return digits.reshape((*words.shape[:-1], words.shape[-1] * count))


def _joined(digits: Operand, dtype: DType) -> Operand:
    count, bits = dtype.itemsize // digits.dtype.itemsize, 8 * digits.dtype.itemsize
    shape = (*digits.shape[:-1], digits.shape[-1] // count)
    unsigned: Operand = digits.reshape((*shape, count)).cast(dtype) & (2**bits - 1)
    return (unsigned * _place_values(unsigned, bits, count)).sum([len(shape)]).reshape(shape)


def _keep_their_bits(x: Any, dtype: DType) -> bool:
    """A narrow float passes through float32, and a boolean through one bit."""
    return not any(each.is_narrow or each is BOOL for each in (x.dtype, dtype))


@translates("view.dtype", accepts=_keep_their_bits)
def _reinterpreted(x: Tensor, dtype: DType) -> Tensor:
    """The result is a copy. The reader refuses a write that could show it."""
    words, whole = (
        read(x).detached().apply("bitcast", dtype=_INTEGER_OF_SIZE[x.dtype.itemsize]),
        _INTEGER_OF_SIZE[dtype.itemsize],
    )
    if whole is not words.dtype:
        words = (_cut if whole.itemsize < words.dtype.itemsize else _joined)(words, whole)
    return wrap(words.apply("bitcast", dtype=dtype))


@translates("copy")
def copy(x: Tensor, source: Tensor, non_blocking: bool) -> Tensor:
    """Return `source` in the shape, type and layout of `x`."""
    return inplace.copy_(creation.empty_like(x), source)


@translates("fill.Scalar fill.Tensor zero prims.fill")
def fill(x: Tensor, value: Any = 0) -> Tensor:
    """Return a tensor like `x` that holds one value."""
    return inplace.fill_(views.clone(x), value)
