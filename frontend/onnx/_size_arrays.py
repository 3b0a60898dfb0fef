"""Small arrays whose elements follow from symbolic sizes, such as the result of `Shape`."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradkiln._core.modes import modes
from gradkiln._core.recorder import repeated
from gradkiln._core.tensors import wrap
from gradkiln._ops.rearranging import stack
from gradkiln._tensor import Tensor
from gradkiln.ir.sizes import Dim, holds, is_symbolic, refined
from gradkiln.ir.types import F64, I64, Array, DType, TensorType, dtype_of
from gradkiln.onnx._quotients import Quotient, is_exact


@dataclass(frozen=True, eq=False)
class SizeArray:
    """`elements` are in row-major order: `Dim`s if the type is an integer, and `Quotient`s if it is a float."""

    elements: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: DType

    def fixed(self) -> Array:
        """Return the elements as they are in the traced call, which all calls must then share."""
        if self.dtype.is_floating_point:
            numbers = [operator.index(x.numerator) / operator.index(x.denominator) for x in self.elements]
        else:
            numbers = list(map(operator.index, self.elements))
        return np.array(numbers, self.dtype.numpy).reshape(self.shape)

    def tensor(self) -> Tensor:
        """Return a tensor that each call fills with its own values."""
        if self.dtype.is_floating_point:
            parts = [_scalar(x.numerator, F64) / _scalar(x.denominator, F64) for x in self.elements]
        else:
            parts = [_scalar(x, I64) for x in self.elements]
        return (parts[0] if len(parts) == 1 else stack(parts)).to(self.dtype).reshape(self.shape)


def _scalar(size: Dim, dtype: DType) -> Tensor:
    return wrap(repeated(size if is_symbolic(size) or dtype is I64 else float(size), TensorType(dtype, ())))


def as_number(size: Dim) -> int:
    """Return a size as `Tensor.shape` would give it: a number that is right in any Python expression."""
    return modes.trace.root.scalars.for_user((size,))[0] if modes.trace else size


def array_of_sizes(elements: Sequence[Any], shape: tuple[int, ...], dtype: DType = I64) -> SizeArray | Array:
    """Return a `SizeArray`, or a plain array if no element is symbolic."""
    array = SizeArray(refined(tuple(elements)), shape, dtype)
    return array if is_symbolic(array.elements) else array.fixed()


def as_size_array(value: SizeArray | Array) -> SizeArray | None:
    """Return a constant in the same form, unless it has a float that no quotient is."""
    if isinstance(value, SizeArray):
        return value
    dtype, numbers = dtype_of(value.dtype), value.ravel().tolist()
    if not dtype.is_floating_point:
        return SizeArray(tuple(numbers), value.shape, dtype)
    if not all(math.isfinite(x) and (x or math.copysign(1, x) > 0) for x in numbers):
        return None
    return SizeArray(tuple(Quotient(*x.as_integer_ratio()) for x in numbers), value.shape, dtype)


def numbers_of(value: SizeArray | Array) -> list[Any]:
    """Return the elements as Python's numbers. Whole ones stay symbolic."""
    if isinstance(value, SizeArray):
        if not value.dtype.is_floating_point:
            return list(map(as_number, value.elements))
        if all(x.denominator == 1 and is_exact(x, value.dtype, holds) for x in value.elements):
            return [as_number(x.numerator) for x in value.elements]
    numbers: list[Any] = (value.fixed() if isinstance(value, SizeArray) else value).ravel().tolist()
    return numbers
