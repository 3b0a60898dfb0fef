"""Ops that make new tensors."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gradkiln._ops import creation
from gradkiln._ops.devices import memory_format as Format
from gradkiln._ops.devices import preserve_format
from gradkiln._pytorch.operators.record import translates
from gradkiln.ir.types import F32, DType

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor

translates("zeros _efficientzerotensor")(creation.zeros)
translates("ones")(creation.ones)
translates("full")(creation.full)
translates("eye eye.m")(creation.eye)
translates("linspace linspace.Tensor_Tensor linspace.Tensor_Scalar linspace.Scalar_Tensor")(creation.linspace)


def _needs_no_rounding(*bounds: Any, dtype: DType) -> bool:
    return dtype.is_floating_point or not any(isinstance(bound, float) and bound % 1 for bound in bounds)


translates("arange arange.start arange.start_step", accepts=_needs_no_rounding)(creation.arange)


@translates("scalar_tensor prims.scalar_tensor")
def _scalar_tensor(value: Any, dtype: DType | None) -> Tensor:
    return creation.full((), value, dtype=dtype or F32)


@translates("empty.memory_format")
def _empty(size: Sequence[int], dtype: DType | None, memory_format: Format | None) -> Tensor:
    return creation.empty(size, dtype=dtype)


@translates("empty_strided empty_permuted")
def _empty_strided(size: Sequence[int], arrangement: Sequence[int], dtype: DType | None) -> Tensor:
    return creation.empty(size, dtype=dtype)


@translates("full_like")
def _full_like(x: Tensor, fill_value: Any, dtype: DType | None, memory_format: Format | None) -> Tensor:
    return creation.full_like(x, fill_value, dtype=dtype, memory_format=memory_format or preserve_format)


@translates("new_full")
def _new_full(x: Tensor, size: Sequence[int], fill_value: Any, dtype: DType | None) -> Tensor:
    return creation.full(size, fill_value, dtype=dtype or x.dtype)


@translates("new_empty_strided")
def _new_empty_strided(x: Tensor, size: Sequence[int], strides: Sequence[int], dtype: DType | None) -> Tensor:
    return _empty_strided(size, strides, dtype or x.dtype)


translates("zeros_like empty_like")(functools.partial(_full_like, fill_value=0))
translates("ones_like")(functools.partial(_full_like, fill_value=1))
translates("new_zeros new_empty")(functools.partial(_new_full, fill_value=0))
translates("new_ones")(functools.partial(_new_full, fill_value=1))
