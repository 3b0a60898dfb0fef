"""Functions on shapes that are short compositions of views and copies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gradkiln._core.data_sizes import fitted
from gradkiln._core.modes import modes
from gradkiln._core.tensors import TensorBase, read, shape_of, wrap
from gradkiln._ops import creation, indexing, rearranging, selections, views
from gradkiln._ops.arguments import Size, as_shape, integers, with_numpy_keywords, wrap_dim, wrap_dims
from gradkiln._ops.autocast import follows_autocast
from gradkiln.ir import layout

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor

__all__ = [
    "broadcast_shapes", "broadcast_tensors", "broadcast_to", "diag", "hstack", "is_floating_point", "is_tensor",
    "meshgrid", "movedim", "numel", "repeat_interleave", "swapaxes", "tile", "trace", "unflatten", "vstack",
]  # fmt: skip


def numel(input: Tensor) -> int:
    """Return the number of elements."""
    return input.numel()


def is_tensor(obj: object) -> bool:
    """Whether `obj` is a tensor."""
    return isinstance(obj, TensorBase)


def is_floating_point(input: Tensor) -> bool:
    """Whether the elements are floats."""
    return input.dtype.is_floating_point


def reshape_as(input: Tensor, other: Tensor) -> Tensor:
    """Reshape to the shape of `other`."""
    return views.reshape(input, other.shape)


@with_numpy_keywords
def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """Cut one dimension into several; one size may be -1."""
    axis, shape = wrap_dim(dim, input.ndim), shape_of(input)
    parts = views.inferred(integers([sizes]), shape[axis])
    if not parts:
        raise RuntimeError(f"unflatten: the sizes {list(sizes)} do not multiply up to {shape[axis]}")
    return views.view(input, *shape[:axis], *parts, *shape[axis + 1 :])


def movedim(input: Tensor, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """Move dimensions to new places, and keep the order of the others."""
    olds, news = integers([source]), integers([destination])
    if len(olds) != len(news):
        raise RuntimeError(f"movedim got {len(olds)} sources and {len(news)} destinations")
    placed = dict(zip(wrap_dims(news, input.ndim), wrap_dims(olds, input.ndim), strict=True))
    others = (axis for axis in range(input.ndim) if axis not in placed.values())
    return views.permute(input, [placed[axis] if axis in placed else next(others) for axis in range(input.ndim)])


def swapaxes(input: Tensor, axis0: int, axis1: int) -> Tensor:
    """Swap two dimensions."""
    return views.transpose(input, axis0, axis1)


@with_numpy_keywords
def broadcast_to(input: Tensor, *size: int | Sequence[int]) -> Tensor:
    """Expand to a shape."""
    return views.expand(input, *size)


def broadcast_shapes(*shapes: int | Sequence[int]) -> Size:
    """Return the shape to which all of `shapes` broadcast."""
    common: tuple[int, ...] = ()
    for shape in shapes:
        common = layout.broadcast_shapes(common, as_shape([shape]))
    return Size(modes.trace.root.scalars.for_user(common) if modes.trace else common)


def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Expand tensors to one shape."""
    shape = broadcast_shapes(*(tensor.shape for tensor in tensors))
    return tuple(views.expand(tensor, shape) for tensor in tensors)


def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    """Spread vectors over a grid, each along its own dimension; `indexing="xy"` swaps the first two."""
    vectors = list(tensors[0] if isinstance(tensors[0], list | tuple) else tensors)
    if indexing not in (None, "ij", "xy") or any(v.ndim > 1 or v.dtype is not vectors[0].dtype for v in vectors):
        raise RuntimeError("meshgrid expects vectors of one dtype, and an indexing of 'ij' or 'xy'")
    rank = len(vectors)
    grids = broadcast_tensors(
        *(v.view(layout.replaced((1,) * rank, axis, v.numel())) for axis, v in enumerate(vectors))
    )
    return tuple(grid.transpose(0, 1) for grid in grids) if indexing == "xy" and rank > 1 else grids


@with_numpy_keywords
def tile(input: Tensor, *dims: int | Sequence[int]) -> Tensor:
    """Repeat the tensor; missing counts at the front are 1."""
    counts = integers(dims)
    return rearranging.repeat(input, (1,) * (input.ndim - len(counts)) + counts)


@with_numpy_keywords
def repeat_interleave(
    input: Tensor, repeats: int | Tensor | None = None, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    """Repeat each index of `dim`, or each element. Counts alone give the indices that they repeat."""
    total = None if output_size is None else as_shape([output_size])[0]
    if repeats is None:
        if input.ndim != 1:
            raise RuntimeError(f"repeat_interleave takes a vector of counts, but got shape {list(input.shape)}")
        return wrap(selections.repeated_indices(read(input), total).cast(input.dtype))
    x, axis = (input.flatten(), 0) if dim is None or not input.ndim else (input, wrap_dim(dim, input.ndim))
    if isinstance(repeats, int):
        spread = x.unsqueeze(axis + 1)
        shape = layout.replaced(shape_of(spread), axis + 1, *as_shape([repeats]))
        return spread.expand(shape).flatten(axis, axis + 1).clone()
    shape = shape_of(x)
    counts = fitted(read(repeats), shape[axis : axis + 1], "repeat_interleave: {} counts do not fit the dimension")
    if not layout.broadcasts_to(counts.shape, shape[axis : axis + 1]):
        raise RuntimeError(f"repeat_interleave: {list(repeats.shape)} counts do not fit size {x.shape[axis]}")
    indices = selections.repeated_indices(counts.broadcast(shape[axis : axis + 1]), total)
    return wrap(read(x).apply("gather", indexing.along(indices, shape, axis), axis=axis))


def _at_least(rank: int, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.reshape((1,) * (rank - tensor.ndim) + tuple(tensor.shape)) for tensor in tensors]


def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join tensors side by side."""
    parts = _at_least(1, tensors)
    return rearranging.cat(parts, 1 if parts and parts[0].ndim > 1 else 0)


def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join tensors one above another; a vector is a row."""
    return rearranging.cat(_at_least(2, tensors))


def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """Return a diagonal of a matrix, or the square matrix that has a vector there."""
    if input.ndim not in (1, 2):
        raise RuntimeError(f"diag expects a vector or a matrix, but got shape {list(input.shape)}")
    if input.ndim == 2:
        return input.diagonal(diagonal).clone()
    matrix = creation.zeros([input.shape[0] + abs(diagonal)] * 2, dtype=input.dtype, device=input.device)
    matrix.diagonal(diagonal).copy_(input)
    return matrix


@follows_autocast
def trace(input: Tensor) -> Tensor:
    """Return the sum of a matrix's diagonal."""
    if input.ndim != 2:
        raise RuntimeError(f"trace expects a matrix, but got shape {list(input.shape)}")
    return input.diagonal().sum()
