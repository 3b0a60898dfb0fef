"""Casts, copies and fills."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gradkiln._ops import creation, inplace, views
from gradkiln._ops.devices import memory_format as Format
from gradkiln._ops.devices import preserve_format
from gradkiln._pytorch.operators.record import translates
from gradkiln.ir.types import DType

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor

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


@translates("copy")
def copy(x: Tensor, source: Tensor, non_blocking: bool) -> Tensor:
    """Return `source` in the shape, type and layout of `x`."""
    return inplace.copy_(creation.empty_like(x), source)


@translates("fill.Scalar fill.Tensor zero prims.fill")
def fill(x: Tensor, value: Any = 0) -> Tensor:
    """Return a tensor like `x` that holds one value."""
    return inplace.fill_(views.clone(x), value)
