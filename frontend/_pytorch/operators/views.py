"""Views that exist whatever the strides, and the ops that put a value in the place of one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from gradkiln._core.tensors import as_dim, read, wrap
from gradkiln._ops import creation, inplace, shapes, views
from gradkiln._ops.arguments import as_shape, wrap_dim
from gradkiln._ops.slicing import take_index, take_slice
from gradkiln._pytorch.operators.record import translates
from gradkiln.ir.layout import Layout, dense
from gradkiln.ir.types import TensorType

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor

# PyTorch spells an open end of a slice as the largest integer.
_OPEN_END = 2**63 - 1

translates("t")(views.t)
translates("transpose.int")(views.transpose)
translates("permute prims.transpose")(views.permute)
translates("movedim.int movedim.intlist")(shapes.movedim)
translates("unsqueeze")(views.unsqueeze)
translates("squeeze squeeze.dim squeeze.dims prims.squeeze")(views.squeeze)
translates("select.int")(views.select)
translates("narrow")(views.narrow)
translates("diagonal")(views.diagonal)
translates("unfold")(views.unfold)
translates("expand_as")(views.expand_as)
translates("split.Tensor split.sizes split_with_sizes unsafe_split.Tensor unsafe_split_with_sizes")(views.split)
translates("chunk unsafe_chunk")(views.chunk)
translates("unbind.int")(views.unbind)
translates("detach detach_copy")(views.detach)


@translates("alias lift_fresh prims.view_of")
def _alias(x: Tensor) -> Tensor:
    return views.strided_view(x, lambda layout: layout)


@translates("expand broadcast_to")
def _expand(x: Tensor, size: Sequence[int], implicit: bool = False) -> Tensor:
    return views.expand(x, size)


def _sliced(layout: Layout, dim: int, start: int | None, end: int | None, step: int) -> Layout:
    is_open = type(end) is int and end >= _OPEN_END
    return take_slice(layout, wrap_dim(dim, len(layout.shape)), slice(start, None if is_open else end, step))


@translates("slice.Tensor")
def _slice(x: Tensor, *where: Any) -> Tensor:
    return views.strided_view(x, lambda layout: _sliced(layout, *where))


def _scatter_of(view: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def scatter(base: Tensor, source: Tensor, *where: Any) -> Tensor:
        result = views.clone(base)
        inplace.copy_(view(result, *where), source)
        return result

    return scatter


translates("slice_scatter")(_scatter_of(_slice))
translates("select_scatter")(_scatter_of(views.select))
translates("diagonal_scatter")(_scatter_of(views.diagonal))


def _among_zeros(grad: Tensor, sizes: Sequence[int], transform: Callable[[Layout], Layout]) -> Tensor:
    """Place a gradient as autodiff does, so that those of several slices of a tensor are written into one buffer."""
    value, shape = read(grad), as_shape([sizes])
    region = transform(dense(shape))
    zeros = value.create("absent", TensorType(value.dtype, shape))
    return wrap(zeros.apply("update", read(views.expand(grad, region.shape)), layout=region))


@translates("slice_backward")
def _slice_backward(grad: Tensor, sizes: Sequence[int], *where: Any) -> Tensor:
    return _among_zeros(grad, sizes, lambda layout: _sliced(layout, *where))


@translates("select_backward")
def _select_backward(grad: Tensor, sizes: Sequence[int], dim: int, index: int) -> Tensor:
    return _among_zeros(grad, sizes, lambda layout: take_index(layout, wrap_dim(dim, len(sizes)), as_dim(index)))


@translates("diagonal_backward")
def _diagonal_backward(grad: Tensor, sizes: Sequence[int], *where: int) -> Tensor:
    return _scatter_of(views.diagonal)(creation.zeros(sizes, dtype=grad.dtype), grad, *where)
