"""Lays a tensor out as PyTorch does. In a trace that is a view of a view, which the passes remove."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradkiln._core.tensors import impl_of, read, shape_of, wrap
from gradkiln._ops.arguments import integers
from gradkiln._ops.creation import zeros
from gradkiln._ops.inplace import copy_
from gradkiln._ops.views import strided_view
from gradkiln._tensor import Tensor
from gradkiln.ir.layout import Layout, dense, inverse_order, is_contiguous
from gradkiln.ir.sizes import maximum


def lies_as(x: Tensor, order: Sequence[int] | None, strides: Sequence[Any]) -> bool:
    """Whether a tensor provably has its axes in this order with no gaps or, without an order, has these strides."""
    layout = impl_of(x).layout
    if order is not None:
        return is_contiguous(layout.permuted(order))
    return all(
        size == 1 or a == b for size, a, b in zip(layout.shape, layout.strides, integers([strides]), strict=True)
    )


def arranged(x: Tensor, order: Sequence[int] | None, strides: Sequence[Any]) -> Tensor:
    """Return a copy that `lies_as` that."""
    shape = shape_of(x)
    if order is not None:
        return wrap(read(x), dense(dense(shape).permuted(order).shape).permuted(inverse_order(order)))
    layout = Layout(shape, integers([strides]))
    memory = zeros(maximum(layout.span()[1], 0), dtype=x.dtype, device=x.device)
    once = layout.without_repeats().shape
    copy_(
        strided_view(memory, lambda _: layout._replace(shape=once)),
        strided_view(x, lambda old: old._replace(shape=once)),
    )
    return strided_view(memory, lambda _: layout)
