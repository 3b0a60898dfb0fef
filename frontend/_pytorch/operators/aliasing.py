"""Ops whose meaning depends on how a tensor lies in memory.

A tensor has PyTorch's strides only where that can be seen (`reading/sharing.py`). Elsewhere the reader puts
`_unsafe_view` and `alias` in the place of these ops, which never fail and ask nothing about symbolic sizes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gradkiln._core.impl import CUT_OFF, TensorImpl
from gradkiln._core.modes import modes
from gradkiln._core.tape import view_edge
from gradkiln._core.tensors import as_dim, impl_of, new_tensor, read, shape_of, view_of, wrap
from gradkiln._ops import creation, shapes, views
from gradkiln._ops.arguments import integers
from gradkiln._pytorch.operators.record import translates
from gradkiln.ir import layout as layouts
from gradkiln.ir.layout import Layout
from gradkiln.ir.sizes import holds

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor

translates("view")(views.view)
translates("view_as")(views.view_as)
translates("reshape prims.reshape")(views.reshape)
translates("reshape_as")(shapes.reshape_as)
translates("flatten.using_ints")(views.flatten)
translates("unflatten.int")(shapes.unflatten)
translates("gradkiln.constant")(creation.tensor)


@translates("contiguous")
def _contiguous(x: Tensor, memory_format: Any) -> Tensor:
    return views.contiguous(x)


@translates("_unsafe_view _reshape_alias")
def _view_or_copy(x: Tensor, size: Sequence[int], stride: Sequence[int] = ()) -> Tensor:
    shape = views.inferred(integers([size]), impl_of(x).layout.numel)
    if shape is None:
        raise RuntimeError(f"shape {list(integers([size]))} is invalid for an input of shape {list(shape_of(x))}")
    view = view_of(x, lambda layout: layouts.reshape(layout, shape))
    return wrap(read(x).reshape(shape)) if view is None else view


@translates("gradkiln.same")
def _same(*results: Any) -> Sequence[Any]:
    """Give the results of an expansion, or any other tensors and numbers, new names."""
    return results


@translates("as_strided")
def _as_strided(x: Tensor, size: Sequence[int], stride: Sequence[int], offset: int) -> Tensor:
    """The reader has made `offset` count from the tensor's own first element."""
    impl, window = impl_of(x), Layout(integers([size]), integers([stride]), as_dim(offset))
    layout, base = window.shifted(impl.layout.offset), impl.view_base
    is_cut_off = base.role == CUT_OFF or (base.edge is not None and not modes.grad_enabled)
    # History is kept for the base's elements with no gaps between them, which must be how they lie in memory.
    place = window.shifted(impl.place.offset)
    steps = zip(impl.layout.shape, impl.layout.strides, impl.place.strides, strict=True)
    start, end = place.span()
    has_place = (
        all(size == 1 or a == b for size, a, b in steps) and holds(start >= 0) and holds(end <= base.layout.numel)
    )
    if is_cut_off or not has_place:
        if base.edge is not None and not is_cut_off:
            raise NotImplementedError("as_strided has no gradient for a tensor with gaps in its memory; clone() it")
        return new_tensor(TensorImpl.new_base(impl.storage, layout, impl.trace, CUT_OFF))
    view = TensorImpl(impl.storage, layout, base, place, True, impl.trace)
    if base.edge is not None:
        view.set_edge(view_edge(base.edge, place))
    return new_tensor(view)
