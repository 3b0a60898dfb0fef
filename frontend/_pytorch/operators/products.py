"""Matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from string import ascii_letters
from typing import TYPE_CHECKING, Any

from gradkiln._ops import products
from gradkiln._ops.einsum import einsum
from gradkiln._pytorch.operators.record import translates
from gradkiln.ir.types import I32

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor

for _name in ["addmm", "baddbmm", "bmm", "dot", "matmul", "mm", "mv", "outer"]:
    translates(_name)(getattr(products, _name))
translates("vdot")(products.dot)


def _is_plain(equation: str, tensors: Sequence[Any], path: Sequence[int] | None) -> bool:
    """PyTorch's decomposition promotes the factors that it does not contract, and follows a cheaper order if given."""
    return len({tensor.dtype for tensor in tensors}) == 1 and (path is None or len(tensors) < 3)


@translates("einsum", accepts=_is_plain)
def _einsum(equation: str, tensors: Sequence[Tensor], path: Sequence[int] | None) -> Tensor:
    return einsum(equation, *tensors)


@translates("_trilinear")
def _trilinear(a: Tensor, b: Tensor, c: Tensor, *dims: Any) -> Tensor:
    """The first three lists are the dimensions that each factor lacks, and the fourth those that are summed."""
    rank = a.ndim + len(dims[0])
    *terms, result = (
        "".join(ascii_letters[dim] for dim in range(rank) if dim not in absent and dim - rank not in absent)
        for absent in dims[:4]
    )
    return einsum(f"{','.join(terms)}->{result}", a, b, c)


@translates("addbmm")
def _addbmm(x: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Tensor:
    return products.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


@translates("_int_mm")
def _int_mm(a: Tensor, b: Tensor) -> Tensor:
    return products.mm(a.to(I32), b.to(I32))
