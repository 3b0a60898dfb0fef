"""`tensor[key]`, read and written. Integers, slices and None make a view; index tensors then gather or scatter."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gradkiln._core.data_sizes import common_shape, fitted, stretched
from gradkiln._core.frames import at_users_line
from gradkiln._core.modes import CompileError
from gradkiln._core.pytorch import is_pytorch, kind_of, refuse_pytorch
from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import TensorBase, as_dim, read, shape_of, wrap, write
from gradkiln._ops import creation
from gradkiln._ops.arguments import check_fill, is_number, operand_as
from gradkiln._ops.indexing import along, checked, true_positions
from gradkiln._ops.slicing import insert_axis, take_index, take_slice
from gradkiln._ops.views import strided_view
from gradkiln.ir.layout import Layout, broadcasts_to, inverse_order, same_shape
from gradkiln.ir.sizes import expect, holds, is_from_data
from gradkiln.ir.types import BOOL, I32, I64, U8, DType, Shape, TensorType

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor

__all__ = ["index_put"]


def _is_empty(data: Any) -> bool:
    """Whether nested lists hold no number. Unlike NumPy, this does not look at one, and so leaves a size symbolic."""
    if isinstance(data, list | tuple | range):
        return all(map(_is_empty, data))
    return not is_number(data) and not np.size(data)


def _parse(input: Tensor, key: Any) -> list[Any]:
    """Return the items of a key, with lists and arrays as tensors, and the ellipsis spelled out."""
    items: list[Any] = []
    for item in key if isinstance(key, tuple) else (key,):
        if type(item) in (int, slice):
            items.append(item)
            continue
        if isinstance(item, list | tuple | range | np.ndarray | bool | np.bool_):
            item = creation.tensor(item, dtype=I64 if _is_empty(item) else None, device=input.device)
        # One with a single element would pass for a number, and lose its dimensions.
        if is_pytorch(item) and (item.ndim or type(item.item()) is not int):
            refuse_pytorch(item, "an index")
        if isinstance(item, TensorBase):
            dtype = read(item).dtype
            if dtype not in (BOOL, U8, I32, I64):
                raise IndexError(f"tensors used as indices must be int64, int32 or bool, not {dtype.name}")
        elif not (item is None or item is ... or isinstance(item, slice) or hasattr(item, "__index__")):
            raise IndexError(f"only integers, slices, ..., None and tensors are valid indices, not {kind_of(item)}")
        # Indices may come from the CPU.
        items.append(item.cuda() if isinstance(item, TensorBase) and input.is_cuda else item)  # type: ignore[attr-defined]
    used = sum(item.ndim if _is_mask(item) else 1 for item in items if item is not None and item is not ...)
    ellipses = [position for position, item in enumerate(items) if item is ...]
    if used > input.ndim:
        raise IndexError(f"too many indices for a tensor of dimension {input.ndim}")
    if len(ellipses) > 1:
        raise IndexError("an index can only have a single ellipsis")
    if ellipses:
        items[ellipses[0] : ellipses[0] + 1] = [slice(None)] * (input.ndim - used)
    return items


def _is_mask(item: Any) -> bool:
    return isinstance(item, TensorBase) and read(item).dtype in (BOOL, U8)


def _basic(input: Tensor, items: Sequence[Any]) -> tuple[Tensor, dict[int, Tensor]]:
    """Apply integers, slices and None. Return that view, and the index tensors by their first axis in it."""
    tensors: dict[int, Tensor] = {}

    def transform(layout: Layout) -> Layout:
        axis = 0
        for item in items:
            if item is None:
                layout = insert_axis(layout, axis)
                axis += 1
            elif isinstance(item, slice):
                layout = take_slice(layout, axis, item)
                axis += 1
            elif not isinstance(item, TensorBase):
                layout = take_index(layout, axis, as_dim(item))
            else:
                index: Any = item
                if _is_mask(index):
                    if not index.ndim:
                        layout, index = insert_axis(layout, axis), index[None]
                    if not same_shape(shape_of(index), layout.shape[axis : axis + index.ndim], "IndexError"):
                        raise IndexError(f"a mask of shape {list(index.shape)} does not fit shape {list(input.shape)}")
                tensors[axis] = index
                axis += index.ndim if _is_mask(index) else 1
        return layout

    return strided_view(input, transform), tensors


class _Selection(NamedTuple):
    """Advanced indexing as one gather: permute by `order`, reshape to `merged`, and take `positions` along `axis`."""

    order: list[int]
    merged: Shape
    axis: int
    positions: Operand
    shape: Shape

    @staticmethod
    def of(shape: Shape, tensors: dict[int, Tensor]) -> _Selection:
        # The positions within each run of axes that a tensor indexes.
        indices: dict[range, Operand] = {}
        for axis, index in tensors.items():
            if _is_mask(index):
                indices[range(axis, axis + index.ndim)] = true_positions(read(index))
            else:
                indices[range(axis, axis + 1)] = checked(read(index).cast(I64), shape[axis], axis, wraps=True)
        try:
            common = common_shape([index.shape for index in indices.values()], "IndexError")
        except CompileError:
            raise
        except RuntimeError as error:
            raise IndexError(f"the index tensors do not fit together: {error}") from None
        axes = [axis for run in indices for axis in run]
        (_, positions), *later = ((run, stretched(index, common)) for run, index in indices.items())
        for run, digits in later:
            positions = positions * math.prod(shape[run.start : run.stop]) + digits
        others = [axis for axis in range(len(shape)) if axis not in axes]
        # Indexed axes that are adjacent stay in place; otherwise their result comes first. As in PyTorch, and unlike
        # in NumPy, a 0-d index counts as an integer does, which is not at all.
        places = {
            sum(axis < run.start for axis in others) for run, index in indices.items() if index.shape or not common
        }
        front = places.pop() if len(places) == 1 else 0
        before, after = tuple(shape[a] for a in others[:front]), tuple(shape[a] for a in others[front:])
        merged = (*before, math.prod(shape[axis] for axis in axes), *after)
        order = [*others[:front], *axes, *others[front:]]
        return _Selection(order, merged, front, along(positions, merged, front), (*before, *common, *after))


@at_users_line
def getitem(input: Tensor, key: Any) -> Tensor:
    """Return a view for integers, slices and None, and a copy if the key has index tensors."""
    view, tensors = _basic(input, _parse(input, key))
    if not tensors:
        return view
    x = read(view)
    order, merged, axis, positions, shape = _Selection.of(x.shape, tensors)
    return wrap(x.permute(order).reshape(merged).apply("gather", positions, axis=axis).reshape(shape))


def assigned(value: Any, dtype: DType, shape: Shape) -> Operand:
    """Return a number or a tensor as it is assigned to elements of `shape`."""
    if is_number(value):
        # PyTorch assigns a number as a tensor of one element.
        check_fill(value, dtype, 1)
        return operand_as(value, TensorType(dtype, shape))
    x = fitted(read(value), shape, "a value with a size of {} does not fit the elements that it is assigned to")
    sizes = x.shape
    while len(sizes) > len(shape) and expect(sizes[0] == 1, "the value has too many dimensions"):
        sizes = sizes[1:]
    if sizes != shape and not broadcasts_to(sizes, shape):
        raise RuntimeError(f"a value of shape {list(x.shape)} cannot be assigned to elements of shape {list(shape)}")
    return x.reshape(sizes).cast(dtype).broadcast(shape)


def _has_one_element(value: Tensor) -> bool:
    count = math.prod(shape_of(value))
    return not is_from_data(count) and holds(count == 1)


def _put(view: Tensor, tensors: dict[int, Tensor], value: Any, accumulate: bool) -> Operand:
    x = read(view)
    (first, mask), *others = tensors.items()
    if not others and _is_mask(mask) and (is_number(value) or _has_one_element(value)):
        # One value needs no count of the selected elements.
        chosen = read(mask).cast(BOOL).reshape((*shape_of(mask), *(1,) * (view.ndim - first - mask.ndim)))
        new = assigned(value, x.dtype, ()).broadcast(x.shape)
        return chosen.where(x.zip("or" if x.dtype is BOOL else "add", new) if accumulate else new, x)
    order, merged, axis, positions, shape = _Selection.of(x.shape, tensors)
    values = assigned(value, x.dtype, shape).reshape(positions.shape)
    permuted = x.permute(order)
    result = permuted.reshape(merged).scatter(positions, values, axis, accumulate)
    return result.reshape(permuted.shape).permute(inverse_order(order))


@at_users_line
def setitem(input: Tensor, key: Any, value: Any) -> None:
    """Assign a number or a tensor to the selected elements."""
    view, tensors = _basic(input, _parse(input, key))
    if tensors:
        write(view, _put(view, tensors, value, accumulate=False))
    else:
        write(view, assigned(value, view.dtype, shape_of(view)), from_old=False)


def index_put(input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False) -> Tensor:
    """Return a copy in which `values` are assigned, or added, at `indices`."""
    view, tensors = _basic(input, _parse(input, tuple(indices)))
    return wrap(_put(view, tensors, values, accumulate).reshape(shape_of(input)))
