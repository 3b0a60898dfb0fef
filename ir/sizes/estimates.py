"""The size to plan for, where a plan that suits only small sizes would be far too slow for large ones."""

from __future__ import annotations

from gradkiln.ir.sizes.symbolic import Dim, hint, symbols_of, value_at

# A symbol with a smaller hint counts as this. It fills two of the widest vectors.
_LEAST_TYPICAL = 32


def typical(size: Dim) -> int:
    """Return the hint of a size, but as if no symbol were tiny unless its bounds say so.

    A traced call may have a batch of 1 where later calls have 500. Small calls are quick under any plan.
    """
    if isinstance(size, int):
        return size
    symbols = symbols_of(size)
    symbols = symbols.union(*(symbol.depends_on for symbol in symbols))
    raised = {symbol: min(max(symbol.hint, _LEAST_TYPICAL), symbol.highest) for symbol in symbols}
    if not all(symbol.admits(raised) for symbol in symbols):
        # Beyond the bounds a divisor may be zero.
        return max(hint(size), _LEAST_TYPICAL)
    return max(value_at(size, raised), hint(size), 1)
