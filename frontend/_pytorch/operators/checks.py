"""Assertions, and the numbers and sizes that come from data. Only eager mode can have those."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gradkiln._ops.exchange import item
from gradkiln._ops.indexing import require
from gradkiln._ops.selections import argwhere
from gradkiln._pytorch.operators.record import translates
from gradkiln.ir.types import DType

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor

translates("item _local_scalar_dense")(item)
translates("nonzero")(argwhere)


@translates("_assert_scalar")
def _assert_scalar(condition: Any, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


@translates("sym_constrain_range")
def _constrain_range(number: int, *, min: int | None, max: int | None) -> None:
    if (min is not None and number < min) or (max is not None and number > max):
        raise RuntimeError(
            f"{number} is not within [{'-inf' if min is None else min}, {'inf' if max is None else max}]"
        )


@translates("sym_constrain_range_for_size")
def _constrain_size(number: int, *, min: int | None, max: int | None) -> None:
    _constrain_range(number, min=min or 0, max=max)


@translates("_assert_async _assert_async.msg")
def _assert_async(condition: Tensor, message: str = "expected a tensor with one value that is not zero") -> None:
    # In the message of a check, a pair of braces stands for a value.
    require(condition != 0, message.replace("{}", "{ }"))


@translates("gradkiln.assert_item")
def _assert_item(x: Tensor, number: int) -> None:
    require(x.long() == number, "a tensor does not hold the value that the model asserts")


@translates("_assert_tensor_metadata")
def _assert_metadata(x: Tensor, size: Sequence[int] | None, stride: Any, dtype: DType | None) -> None:
    """The strides are PyTorch's own affair, and held when it traced the model."""
    if dtype is not None and x.dtype is not dtype:
        raise RuntimeError(f"expected dtype {dtype.name}, but got {x.dtype.name}")
    if size is not None and list(x.shape) != list(size):
        raise RuntimeError(f"expected shape {list(size)}, but got {list(x.shape)}")
