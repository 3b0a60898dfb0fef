"""Ops that share memory or copy, depending on the strides."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gradkiln._ops import shapes, views
from gradkiln._pytorch.operators.record import translates

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor

translates("view _unsafe_view reshape prims.reshape")(views.reshape)
translates("view_as reshape_as")(shapes.reshape_as)
translates("flatten.using_ints")(views.flatten)
translates("unflatten.int")(shapes.unflatten)


@translates("contiguous")
def _contiguous(x: Tensor, memory_format: Any) -> Tensor:
    return views.contiguous(x)
