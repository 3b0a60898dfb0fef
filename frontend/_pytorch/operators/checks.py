"""Assertions, and the numbers and sizes that come from data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gradkiln._core.data_sizes import size_from
from gradkiln._core.modes import modes
from gradkiln._core.tensors import as_dim, index_of
from gradkiln._ops import selections
from gradkiln._ops.exchange import item
from gradkiln._ops.indexing import require
from gradkiln._pytorch.operators.record import translates
from gradkiln.ir.sizes import expect
from gradkiln.ir.types import BOOL, I64, DType

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor

translates("nonzero")(selections.argwhere)
translates("masked_select")(selections.masked_select)
translates("bincount")(selections.bincount)


@translates("item _local_scalar_dense")
def _item(x: Tensor) -> Any:
    """In a trace an integer becomes a size from data."""
    if modes.trace is None or x.dtype is BOOL or x.dtype.is_floating_point:
        return item(x)
    return modes.trace.root.scalars.for_user((size_from(index_of(x), "the integer that item() gives"),))[0]


def _padded(found: Any, asked: tuple[bool, bool], x: Tensor) -> tuple[Tensor, ...]:
    """ATen gives an empty tensor in the place of an inverse or of counts that are not asked for."""
    values, *others = found
    return values, *(
        other if wanted else x.new_empty(0, dtype=I64) for other, wanted in zip(others, asked, strict=True)
    )


@translates("_unique2")
def _unique(x: Tensor, sorted: bool, return_inverse: bool, return_counts: bool) -> tuple[Tensor, ...]:
    return _padded(selections.unique(x, True, True, True), (return_inverse, return_counts), x)


@translates("unique_dim")
def _unique_slices(x: Tensor, dim: int, *options: bool) -> Any:
    return selections.unique(x, True, True, True, dim)


@translates("unique_consecutive")
def _unique_runs(x: Tensor, return_inverse: bool, return_counts: bool, dim: int | None) -> Any:
    found = selections.unique_consecutive(x, True, True, dim)
    return found if dim is not None else _padded(found, (return_inverse, return_counts), x)


@translates("_assert_scalar")
def _assert_scalar(condition: Any, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


@translates("sym_constrain_range")
def _constrain_range(number: int, *, min: int | None, max: int | None) -> None:
    size = as_dim(number)
    if not all(map(expect, (min is None or size >= min, max is None or size <= max))):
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
