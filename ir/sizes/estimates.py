"""The size to plan for, where a plan that suits only small sizes would be far too slow for large ones."""

from __future__ import annotations

from gradkiln.ir.sizes.interning import remembered
from gradkiln.ir.sizes.polynomials import Polynomial
from gradkiln.ir.sizes.symbolic import Dim, as_polynomial

# A symbol with a smaller hint counts as this. It fills two of the widest vectors.
_LEAST_TYPICAL = 32


def typical(size: Dim) -> int:
    """Return the hint of a size, but as if no symbol were tiny unless its bounds say so.

    A traced call may have a batch of 1 where later calls have 500. Small calls are quick under any plan.
    """
    return size if isinstance(size, int) else _typical(as_polynomial(size))


@remembered
def _typical(size: Polynomial) -> int:
    symbols = size.symbols.union(*(symbol.depends_on for symbol in size.symbols))
    raised = {symbol: min(max(symbol.hint, _LEAST_TYPICAL), symbol.highest) for symbol in symbols}
    if not all(symbol.admits(raised) for symbol in symbols):
        # Beyond the bounds a divisor may be zero.
        return max(size.hint, _LEAST_TYPICAL)
    return max(size.evaluate(raised), size.hint, 1)
