"""Functions that share their operand's memory where they can, and the copies that they fall back on."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from gradkiln._core.modes import modes
from gradkiln._core.tape import TapeNode
from gradkiln._core.tensors import TensorBase, as_dim, detached, impl_of, read, shape_of, view_of, wrap
from gradkiln._core.viewability import decide_contiguous, decide_viewable, may_put_off, put_off
from gradkiln._ops.arguments import Dims, as_dtype, integers, with_numpy_keywords, wrap_dim, wrap_dims
from gradkiln._ops.devices import contiguous_format, memory_format, ordered_like, preserve_format, resolve_device
from gradkiln._ops.slicing import insert_axis, is_negative, take_index
from gradkiln.ir import layout as layouts
from gradkiln.ir.graph import Value
from gradkiln.ir.layout import Layout, broadcasts_to, is_contiguous
from gradkiln.ir.ops import OPS
from gradkiln.ir.sizes import (
    Dim,
    deciding,
    exact_quotient,
    expect,
    hint,
    holds,
    is_from_data,
    maximum,
    minimum,
    possible,
    provable,
    refined,
)
from gradkiln.ir.types import DType, Shape

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor

__all__ = [
    "chunk", "clone", "detach", "diagonal", "flatten", "narrow", "permute", "reshape", "select", "split", "squeeze",
    "t", "transpose", "unbind", "unsqueeze",
]  # fmt: skip

_LIST_THE_SIZES = "give split() a list of sizes, since the number of pieces must be known"


def strided_view(input: Tensor, transform: Callable[[Layout], Layout], edge: Value | None = None) -> Tensor:
    """Return a view that exists whatever the strides."""
    result = view_of(input, transform, edge)
    assert result is not None
    return result


def inferred(sizes: Shape, numel: Dim) -> Shape | None:
    """Return `sizes` as a shape of `numel` elements, with one -1 worked out, or None if there is no such shape."""
    unknown = [axis for axis, size in enumerate(sizes) if size < 0]
    if unknown:
        axis = unknown[0]
        known = sizes[:axis] + sizes[axis + 1 :]
        if len(unknown) > 1 or sizes[axis] != -1 or not all(known):
            return None
        # Factors that cancel are kept out of the division, so that a fact about a remainder does not involve them.
        dividend, divisor = numel, 1
        for size in known:
            quotient = exact_quotient(dividend, size)
            dividend, divisor = (dividend, divisor * size) if quotient is None else (quotient, divisor)
        sizes = layouts.replaced(sizes, axis, dividend // divisor)
    return sizes if expect(math.prod(sizes) == numel, "the shape is invalid for the input") else None


def _resolve(input: Tensor, sizes: Sequence[Any]) -> Shape:
    shape = inferred(integers(sizes), impl_of(input).layout.numel)
    if shape is None:
        raise RuntimeError(f"shape {list(integers(sizes))} is invalid for an input of shape {list(input.shape)}")
    return shape


def _reshaped(input: Tensor, shape: Shape, *, decide: bool) -> Tensor | None:
    """Return the view of that shape, if there provably is one. Where that depends on sizes, facts may `decide` it."""
    result = view_of(input, lambda layout: layouts.reshape(layout, shape))
    if result is not None or not decide:
        return result
    impl = impl_of(input)
    if not (decide_viewable(impl.layout, shape) and decide_viewable(impl.place, shape)):
        return None
    return view_of(input, lambda layout: layouts.reshape(refined(layout), refined(shape)))


@with_numpy_keywords
def view(input: Tensor, *size: int | Sequence[int]) -> Tensor:
    """Return the same memory in another shape; one size may be -1."""
    if size and isinstance(size[0], DType):
        raise NotImplementedError("view(dtype) is not supported")
    resolved = _resolve(input, size)
    result = _reshaped(input, resolved, decide=True)
    if result is None:
        raise RuntimeError(
            f"cannot view a tensor of shape {list(input.shape)} and strides {list(input.stride())} "
            f"as {list(resolved)}; use reshape()"
        )
    return result


@with_numpy_keywords
def reshape(input: Tensor, *shape: int | Sequence[int]) -> Tensor:
    """Return the same elements in another shape: a view if the strides allow, and otherwise a copy."""
    resolved = _resolve(input, shape)
    result = _reshaped(input, resolved, decide=False)
    if result is not None:
        return result
    if may_put_off(input, resolved):
        layout, copy = impl_of(input).layout, wrap(read(input).reshape(resolved))
        put_off(input, copy, lambda: decide_viewable(layout, resolved))
        return copy
    result = _reshaped(input, resolved, decide=True) if modes.trace else None
    return wrap(read(input).reshape(resolved)) if result is None else result


def view_as(input: Tensor, other: Tensor) -> Tensor:
    """Return a view in the shape of `other`."""
    return view(input, shape_of(other))


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merge a range of dimensions into one."""
    shape = shape_of(input)
    start, end = wrap_dim(start_dim, len(shape)), wrap_dim(end_dim, len(shape)) + 1
    if start >= end:
        raise RuntimeError("flatten: start_dim cannot come after end_dim")
    if shape and end - start == 1:
        return input
    return reshape(input, *shape[:start], math.prod(shape[start:end]), *shape[end:])


@with_numpy_keywords
def squeeze(input: Tensor, dim: Dims = None) -> Tensor:
    """Remove the dimensions of size 1, or those of them in `dim`."""
    axes = [] if dim in ((), []) else wrap_dims(dim, input.ndim)
    with deciding("name the dimensions to squeeze, and leave out the one whose size comes from data"):
        kept = [axis for axis, size in enumerate(shape_of(input)) if axis not in axes or size != 1]
    return strided_view(input, lambda layout: layout.permuted(kept))


@with_numpy_keywords
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """Insert a dimension of size 1."""
    axis = wrap_dim(dim, input.ndim + 1)
    return strided_view(input, lambda layout: insert_axis(layout, axis))


@with_numpy_keywords
def permute(input: Tensor, *dims: int | Sequence[int]) -> Tensor:
    """Reorder the dimensions."""
    order, rank = integers(dims), input.ndim
    if len(order) != rank:
        raise RuntimeError(f"permute got {len(order)} dimensions for a tensor of {rank}")
    axes = wrap_dims(order, rank)
    return strided_view(input, lambda layout: layout.permuted(axes))


def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """Swap two dimensions."""
    a, b = wrap_dim(dim0, input.ndim), wrap_dim(dim1, input.ndim)
    order = [{a: b, b: a}.get(axis, axis) for axis in range(input.ndim)]
    return strided_view(input, lambda layout: layout.permuted(order))


def t(input: Tensor) -> Tensor:
    """Transpose a tensor of at most two dimensions."""
    if input.ndim > 2:
        raise RuntimeError(f"t() expects a tensor with at most 2 dimensions, but got {input.ndim}")
    return transpose(input, 0, -1)


@with_numpy_keywords
def expand(input: Tensor, *size: int | Sequence[int]) -> Tensor:
    """Repeat dimensions of size 1 without copying; -1 keeps a size."""
    wanted, old = integers(size), shape_of(input)
    added = len(wanted) - len(old)
    shape = tuple(
        old[i - added] if i >= added >= 0 and possible(n < 0) and holds(n == -1) else n for i, n in enumerate(wanted)
    )
    if any(n < 0 for n in shape) or not broadcasts_to(old, shape):
        raise RuntimeError(f"cannot expand a tensor of shape {list(old)} to {list(wanted)}")
    return strided_view(input, lambda layout: layout.broadcast(shape))


def expand_as(input: Tensor, other: Tensor) -> Tensor:
    """Expand to the shape of `other`."""
    return expand(input, shape_of(other))


def _existing_dim(name: str, input: Tensor, dim: int) -> int:
    rank = len(shape_of(input))
    if not rank:
        raise RuntimeError(f"{name} cannot be applied to a 0-d tensor")
    return wrap_dim(dim, rank)


@with_numpy_keywords
def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    """Keep `length` indices of a dimension, from `start`."""
    axis = _existing_dim("narrow", input, dim)
    size, start, length = shape_of(input)[axis], as_dim(start), as_dim(length)
    if not all(
        expect(within, "narrow: the start is out of range", "IndexError") for within in (-size <= start, start <= size)
    ):
        raise IndexError(f"start out of range (expected to be in range of [{-size}, {size}], but got {start})")
    first = start + size if is_negative(start) else start
    if not all(expect(fits, "narrow: the length does not fit") for fits in (length >= 0, first + length <= size)):
        raise RuntimeError(f"start ({start}) + length ({length}) does not fit in dimension size ({size})")
    # As in `take_index`, clipping only gives the proof.
    first = minimum(maximum(first, 0), size)
    length = minimum(maximum(length, 0), size - first)
    return strided_view(input, lambda layout: layout.sliced(axis, first, length))


@with_numpy_keywords
def select(input: Tensor, dim: int, index: int) -> Tensor:
    """Keep one index of a dimension, and drop the dimension."""
    axis = _existing_dim("select", input, dim)
    return strided_view(input, lambda layout: take_index(layout, axis, as_dim(index)))


def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """Return a diagonal of two dimensions, as the last dimension."""
    a, b = wrap_dims((dim1, dim2), input.ndim)
    shape, offset = shape_of(input), as_dim(offset)
    rows, columns = (minimum(-offset, shape[a]), 0) if offset < 0 else (0, minimum(offset, shape[b]))
    length = minimum(shape[a] - rows, shape[b] - columns)

    def transform(layout: Layout) -> Layout:
        rest = layout.permuted([axis for axis in range(input.ndim) if axis not in (a, b)])
        strides = layout.strides
        start = rest.offset + rows * strides[a] + columns * strides[b]
        return Layout((*rest.shape, length), (*rest.strides, strides[a] + strides[b]), start)

    return strided_view(input, transform)


def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """Return the windows of `size` along a dimension, `step` apart, with a new last dimension within them."""
    if not input.ndim:
        return unfold(unsqueeze(input, 0), dimension, size, step)[0]
    axis = wrap_dim(dimension, input.ndim)
    # The gradient of windows that overlap takes a node for each place within them.
    size, step = operator.index(size), operator.index(step)
    if step <= 0 or not 0 <= size <= shape_of(input)[axis]:
        raise RuntimeError(f"unfold: windows of size {size} and step {step} do not fit size {input.shape[axis]}")

    def transform(layout: Layout) -> Layout:
        starts = layout.sliced(axis, 0, (layout.shape[axis] - size) // step + 1, step)
        return Layout((*starts.shape, size), (*starts.strides, layout.strides[axis]), starts.offset)

    return strided_view(input, transform)


def _pieces(total: Dim, size: Dim) -> Shape:
    """Cut `total` into pieces of `size`, the last perhaps smaller. Their number is fixed, and their sizes are not."""
    if size <= 0 and (total or size):
        raise RuntimeError(f"split expects a positive size, but got {size}")
    if is_from_data((total, size)) and not provable(total <= size):
        with deciding(_LIST_THE_SIZES):
            total, size = operator.index(total), operator.index(size)
    if hint(total) <= hint(size) and total <= size:
        return (total,)
    whole = (hint(total) - 1) // hint(size)
    last = total - whole * size
    if not (0 < last <= size and provable(last >= 0)):
        # The facts say more than bounds on the symbols can.
        size, last = operator.index(size), operator.index(last)
    return (size,) * whole + (last,)


@with_numpy_keywords
def split(tensor: Tensor, split_size_or_sections: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """Cut a dimension into views of one size, the last perhaps smaller, or of the sizes listed."""
    axis = _existing_dim("split", tensor, dim)
    total, wanted = shape_of(tensor)[axis], split_size_or_sections
    sizes = integers([wanted]) if isinstance(wanted, Sequence) else _pieces(total, as_dim(wanted))
    if not all(
        expect(fits, "split: the sizes do not add up") for fits in (sum(sizes) == total, *(n >= 0 for n in sizes))
    ):
        raise RuntimeError(f"the sizes {list(sizes)} do not add up to {total}, the size of dimension {axis}")
    # One node for all pieces lets backward join their gradients at once.
    edge = impl_of(tensor).edge()
    node = None
    if edge is not None and modes.grad_enabled and sizes:
        attrs = {"axis": axis, "sizes": sizes}
        node = TapeNode(OPS["split"], (edge,), attrs, OPS["split"].result_types([edge.type], attrs))
    return tuple(
        strided_view(tensor, operator.methodcaller("sliced", axis, start, size), node.edge(index) if node else None)
        for index, (start, size) in enumerate(zip(itertools.accumulate(sizes, initial=0), sizes, strict=False))
    )


@with_numpy_keywords
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Cut a dimension into at most `chunks` views."""
    if chunks <= 0:
        raise RuntimeError(f"chunk expects a positive number of chunks, but got {chunks}")
    total, chunks = shape_of(input)[_existing_dim("chunk", input, dim)], operator.index(chunks)
    if total % chunks == 0:
        return split(input, [total // chunks] * chunks, dim)
    with deciding(_LIST_THE_SIZES):
        is_short = bool(total <= (chunks - 1) ** 2)
    if is_short:
        # Below this, whether there are fewer views changes from one size to the next.
        total = operator.index(total)
    return split(input, -(-total // chunks) or [0] * chunks, dim)


@with_numpy_keywords
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """Return a view for each index of a dimension."""
    axis = _existing_dim("unbind", input, dim)
    return tuple(squeeze(piece, axis) for piece in split(input, [1] * operator.index(shape_of(input)[axis]), axis))


def detach(input: Tensor) -> Tensor:
    """Return a tensor that shares the memory and has no history."""
    return detached(input)


def clone(input: Tensor, *, memory_format: memory_format = preserve_format) -> Tensor:
    """Return a copy, whose dimensions by default lie in memory in the same order."""
    return wrap(read(input), ordered_like(input, memory_format))


def contiguous(input: Tensor, memory_format: memory_format = contiguous_format) -> Tensor:
    """Return the tensor itself if it lies in row-major order, and otherwise such a copy."""
    layout = impl_of(input).layout
    if is_contiguous(layout):
        return input
    if may_put_off(input):
        copy = clone(input, memory_format=memory_format)
        put_off(input, copy, lambda: decide_contiguous(layout), itself=True)
        return copy
    return input if modes.trace and decide_contiguous(layout) else clone(input, memory_format=memory_format)


def to(
    input: Tensor,
    *args: Any,
    dtype: DType | None = None,
    device: Any = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: memory_format = preserve_format,
) -> Tensor:
    """Convert to a dtype, a device, or those of another tensor. Without a change or `copy`, return `input`."""
    place = impl_of(input).storage.device if device is None else resolve_device(device)
    # Flags by position are `non_blocking` and then `copy`.
    flags = [argument for argument in args if isinstance(argument, bool)]
    copy = copy or any(flags[1:])
    for argument in args[: len(args) - len(flags)]:
        if isinstance(argument, TensorBase):
            dtype, place = impl_of(argument).type.dtype, impl_of(argument).storage.device
        elif isinstance(argument, DType | type):
            dtype = as_dtype(argument)
        elif argument is not None:
            place = resolve_device(argument)
    dtype = as_dtype(dtype or input.dtype)
    if dtype is input.dtype and place == impl_of(input).storage.device and not copy:
        return input
    return wrap(read(input).cast(dtype).moved(place), ordered_like(input, memory_format))


def without_repeats(input: Tensor, *, to_write: bool = False) -> Tensor:
    """Return the view that has size 1 along each expanded dimension, or the tensor itself if there is none.

    One that is empty in some calls gets size 1 too, so that it still broadcasts, unless the view is `to_write` to.
    """
    layout = impl_of(input).layout
    shape = layout.without_repeats().shape
    if to_write:
        shape = tuple(map(minimum, shape, layout.shape))
    return input if shape == layout.shape else strided_view(input, lambda old: old._replace(shape=shape))
