"""Small triangular systems, such as those of each chunk of a gated delta rule.

Substitution would take a kernel for each row. So the matrix is inverted, in blocks whose width doubles at each step.
That is done in float64, since an inverse loses more digits than substitution does.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gradkiln._ops.creation import ones_like, zeros_like
from gradkiln._ops.rearranging import cat, pad
from gradkiln._pytorch.operators.record import translates

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor

# The work grows with the cube of the rows, and that of substitution with their square.
_MOST_ROWS = 256


def _inverse_of_lower(matrix: Tensor, has_unit_diagonal: bool) -> Tensor:
    """Return the inverse of the lower triangle. The other elements are not read."""
    rows, diagonal = matrix.size(-1), matrix.diagonal(0, -2, -1)
    missing = (1 << (rows - 1).bit_length()) - rows
    diagonal = pad(ones_like(diagonal) if has_unit_diagonal else 1 / diagonal, (0, missing), value=1)
    matrix, blocks = pad(matrix, (0, missing, 0, missing)), diagonal[..., None, None]
    while pairs := blocks.size(-3) // 2:
        first, second = blocks.unflatten(-3, (pairs, 2)).unbind(-3)
        halves = matrix.unflatten(-1, (pairs, 2, blocks.size(-1))).unflatten(-4, (pairs, 2, blocks.size(-1)))
        corners = halves[..., 1, :, :, 0, :].diagonal(0, -4, -2).movedim(-1, -3)
        blocks = cat([cat([first, zeros_like(first)], -1), cat([-(second @ corners @ first), second], -1)], -2)
    return blocks[..., 0, :rows, :rows]


def _is_small(matrix: Any, sides: Any, **options: bool) -> bool:
    return type(matrix.shape[-1]) is int and matrix.shape[-1] <= _MOST_ROWS and matrix.dtype is sides.dtype


@translates("linalg_solve_triangular", accepts=_is_small)
def _solve_triangular(matrix: Tensor, sides: Tensor, *, upper: bool, left: bool, unitriangular: bool) -> Tensor:
    inverse = _inverse_of_lower((matrix.mT if upper else matrix).double(), unitriangular).to(matrix.dtype)
    inverse = inverse.mT if upper else inverse
    return inverse @ sides if left else sides @ inverse
