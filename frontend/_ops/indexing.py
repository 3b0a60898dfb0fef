"""Functions that address elements through index tensors. Every index is checked, eager or compiled."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from gradkiln._backend.devices import on_host
from gradkiln._core.data_sizes import check, size_from
from gradkiln._core.frames import at_users_line
from gradkiln._core.modes import modes
from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import TensorBase, element_type, impl_of, read, shape_of, wrap
from gradkiln._ops.arguments import check_fits, check_no_wrap, operand_as, with_numpy_keywords, wrap_dim
from gradkiln._ops.autocast import follows_autocast
from gradkiln.ir.layout import Layout, dense, replaced, same_shape
from gradkiln.ir.sizes import Dim, expect, hint, holds, is_from_data, maximum
from gradkiln.ir.types import BOOL, I32, I64, Scalar, Shape, TensorType

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor

__all__ = ["gather", "index_add", "index_copy", "index_fill", "index_select", "scatter", "scatter_add"]


def index_operand(index: Tensor) -> Operand:
    """Return an index tensor as int64."""
    operand = read(index)
    if operand.dtype not in (I32, I64):
        raise RuntimeError(f"expected indices of dtype int64 or int32, but got {operand.dtype.name}")
    return operand.cast(I64)


def checked(index: Operand, size: Dim, axis: int, error: str = "IndexError", *, wraps: bool = False) -> Operand:
    """Return `index` after a check that it is in range. If it `wraps`, negative values count from the end."""
    message = f"index {{}} is out of bounds for dimension {axis} with size {{limit}}"
    lowest = -size if wraps else 0
    is_valid = (index >= lowest) & (index < size)
    index.emit("check", (is_valid, index), {"error": error, "message": message, "limit": size})
    return (index < 0).where(index + size, index) if wraps else index


def require(condition: Tensor, message: str) -> None:
    """Raise RuntimeError, when the call runs, unless every element of `condition` is true."""
    check(read(condition), message)


def flat(x: Operand) -> Operand:
    """Return the elements as a vector."""
    return x.reshape((x.type.numel,))


def true_positions(x: Operand, label: str = "the number of selected elements") -> Operand:
    """Return the row-major positions of the nonzero elements. `label` says what their number is."""
    mask = flat(x.detached().cast(BOOL))
    if modes.trace is None:
        found = np.flatnonzero(on_host(mask.data)).astype(np.int64, copy=False)
        return Operand(found, TensorType(I64, found.shape), fresh=True).moved(mask.device)
    ones = mask.cast(I64)
    count = size_from(ones.sum([0]), label, at_most=mask.shape[0])
    # Each element stores its position where the next true one belongs, and the last to do so is that one.
    room = ones.full(0, TensorType(I64, (count + 1,)))
    return room.scatter(ones.apply("cumsum", axis=0) - ones, ones.indices(0), 0, accumulate=False).narrow(0, 0, count)


def true_indices(x: Operand) -> list[Operand]:
    """Return the indices of the nonzero elements along each dimension. A 0-d operand counts as a vector."""
    rest, indices = true_positions(x), []
    for size in reversed(x.shape[1:]):
        rest, position = rest / maximum(size, 1), rest
        indices.append(position - rest * size)
    return [rest, *reversed(indices)]


def along(index: Operand, shape: Shape, axis: int) -> Operand:
    """Spread a list of indices over `shape`, in which it takes the place of `axis`."""
    count = index.type.numel
    return index.reshape(replaced((1,) * len(shape), axis, count)).broadcast(replaced(shape, axis, count))


def _at_least_1d(x: Operand) -> Operand:
    return x.reshape(x.shape or (1,))


def _corner(name: str, x: Operand, shape: Shape) -> Operand:
    """Return `x[:shape[0], :shape[1], ...]`."""
    if len(shape) != len(x.shape) or not all(
        expect(a <= b, f"{name}: the index does not fit") for a, b in zip(shape, x.shape, strict=True)
    ):
        raise RuntimeError(f"{name}: the index does not fit a tensor of shape {list(x.shape)}")
    return x.view(dense(x.shape)._replace(shape=shape))


def _pointwise_index(name: str, input: Tensor, dim: int, index: Tensor) -> tuple[Operand, Operand, Operand, int]:
    """Return the input, the part of it that the index can reach, the index, and the axis."""
    x = _at_least_1d(read(input))
    positions = _at_least_1d(index_operand(index))
    axis = wrap_dim(dim, input.ndim)
    if len(positions.shape) != len(x.shape):
        raise RuntimeError(
            f"{name}: the index must have {input.ndim} dimensions, as the input has, but has {index.ndim}"
        )
    part = _corner(name, x, replaced(positions.shape, axis, x.shape[axis]))
    return x, part, checked(positions, x.shape[axis], axis, "RuntimeError"), axis


def _is_empty(index: Tensor) -> bool:
    """PyTorch looks at neither the dtype nor the shape of such an index. A size that only later is 0 needs no fact."""
    return any(hint(size) == 0 and not is_from_data(size) and holds(size == 0) for size in shape_of(index))


@with_numpy_keywords
@at_users_line
def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """For each element of `index`, take the element of `input` that has that index along `dim`."""
    if _is_empty(index):
        wrap_dim(dim, input.ndim)
        return input.flatten()[:0].reshape(index.shape).clone()
    _, part, positions, axis = _pointwise_index("gather", input, dim, index)
    return wrap(part.apply("gather", positions, axis=axis).reshape(shape_of(index)))


def _same_dtype(name: str, input: Tensor, source: Tensor) -> Operand:
    if element_type(source) is not element_type(input):
        raise RuntimeError(f"{name}: the source has dtype {source.dtype.name}, but the tensor {input.dtype.name}")
    return _at_least_1d(read(source))


def scatter_operands(
    name: str, input: Tensor, dim: int, index: Tensor, src: Tensor | Scalar
) -> tuple[Operand, Operand, Operand, int]:
    """Return the input, the checked index, the values in the shape of that, and the axis."""
    if _is_empty(index):
        nothing = (0,) * max(input.ndim, 1)
        index = wrap(read(index).reshape(nothing).cast(I64))
        src = src.flatten()[:0].reshape(nothing) if isinstance(src, TensorBase) else src
    x, _, positions, axis = _pointwise_index(name, input, dim, index)
    if isinstance(src, TensorBase):
        values = _corner(name, _same_dtype(name, input, src), positions.shape)
    else:
        check_fits(src, x.dtype)
        values = operand_as(src, TensorType(x.dtype, positions.shape))
    return x, positions, values, axis


def corner_reached(x: Operand, index: Operand, axis: int) -> Layout:
    """Return the region of `x` to which a scatter can write."""
    return dense(x.shape)._replace(shape=replaced(index.shape, axis, x.shape[axis]))


def _scatter(name: str, input: Tensor, dim: int, index: Tensor, src: Tensor | Scalar, accumulate: bool) -> Tensor:
    x, positions, values, axis = scatter_operands(name, input, dim, index, src)
    result = x.scatter(positions, values, axis, accumulate, corner_reached(x, positions, axis))
    return wrap(result.reshape(shape_of(input)), impl_of(input).layout)


class _MissingReductionError(NotImplementedError, TypeError):
    """Programs for version 0.1.0, where `scatter` has no `reduce`, catch `TypeError`."""


@with_numpy_keywords
def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor | Scalar | None = None,
    *,
    value: Scalar | None = None,
    reduce: str | None = None,
) -> Tensor:
    """Write or add each element of `src`, or one `value`, to the index along `dim` that `index` gives for it."""
    if reduce not in (None, "add"):
        raise _MissingReductionError(f"scatter: reduce must be 'add' or None, but got {reduce!r}")
    source = value if src is None else src
    if source is None:
        raise TypeError("scatter needs src or value")
    return _scatter("scatter", input, dim, index, source, accumulate=reduce == "add")


@with_numpy_keywords
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """Add each element of `src` at the index along `dim` that `index` gives for it."""
    return _scatter("scatter_add", input, dim, index, src, accumulate=True)


def _list_index(name: str, input: Tensor, dim: int, index: Tensor) -> tuple[Operand, Operand, int]:
    if index.ndim > 1:
        raise IndexError(f"{name}: the index must be a vector, but has shape {list(index.shape)}")
    x, axis = _at_least_1d(read(input)), wrap_dim(dim, input.ndim)
    return x, along(checked(index_operand(index), x.shape[axis], axis), x.shape, axis), axis


@with_numpy_keywords
@at_users_line
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """Take the listed indices of `dim`."""
    x, positions, axis = _list_index("index_select", input, dim, index)
    if not input.ndim and index.numel() != 1:
        raise RuntimeError(f"index_select: a 0-d tensor takes one index, but got {index.numel()}")
    result = x.apply("gather", positions, axis=axis)
    return wrap(result if input.ndim else result.reshape(()))


def _index_write(name: str, input: Tensor, dim: int, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    x, positions, axis = _list_index(name, input, dim, index)
    values = _same_dtype(name, input, source)
    if not same_shape(values.shape, positions.shape):
        raise RuntimeError(f"{name}: expected a source of shape {list(positions.shape)}, but got {list(source.shape)}")
    return wrap(x.scatter(positions, values, axis, accumulate).reshape(shape_of(input)))


@with_numpy_keywords
@follows_autocast
def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """Write the slices of `source` to the listed indices of `dim`."""
    return _index_write("index_copy", input, dim, index, source, accumulate=False)


@with_numpy_keywords
def index_fill(input: Tensor, dim: int, index: Tensor, value: Tensor | Scalar) -> Tensor:
    """Write one value to the listed indices of `dim`."""
    x, axis = _at_least_1d(read(input)), wrap_dim(dim, input.ndim)
    listed = checked(index_operand(index), x.shape[axis], axis, wraps=True).reshape((impl_of(index).layout.numel,))
    chosen = listed.full(False, TensorType(BOOL, (x.shape[axis],)))
    chosen = chosen.scatter(listed, listed.full(True, TensorType(BOOL, listed.shape)), 0, accumulate=False)
    check_fits(value, x.dtype)
    return wrap(along(chosen, x.shape, axis).where(operand_as(value, x.type), x).reshape(shape_of(input)))


@with_numpy_keywords
def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Scalar = 1) -> Tensor:
    """Add `alpha` times the slices of `source` at the listed indices of `dim`."""
    if source.ndim != input.ndim:
        raise RuntimeError(f"index_add: a source of shape {list(source.shape)} does not fit {list(input.shape)}")
    check_no_wrap(alpha, input.dtype)
    return _index_write("index_add", input, dim, index, source if alpha == 1 else source * alpha, accumulate=True)
