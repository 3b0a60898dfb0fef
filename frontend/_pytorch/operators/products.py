"""Matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gradkiln._ops import products
from gradkiln._ops.einsum import einsum
from gradkiln._pytorch.operators.record import translates

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor

for _name in ["addmm", "baddbmm", "bmm", "dot", "matmul", "mm", "mv", "outer"]:
    translates(_name)(getattr(products, _name))
translates("vdot")(products.dot)


@translates("einsum")
def _einsum(equation: str, tensors: Sequence[Tensor], path: Sequence[int] | None) -> Tensor:
    return einsum(equation, *tensors)
