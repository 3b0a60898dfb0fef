"""Fixes some of a kernel's symbols at their hints."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import fields, is_dataclass
from typing import Any, cast

from gradkiln.codegen.loops.kernel import Kernel
from gradkiln.ir.sizes import SizeSymbol, SymInt
from gradkiln.ir.sizes.arithmetic import substitute
from gradkiln.ir.sizes.polynomials import Polynomial
from gradkiln.ir.sizes.symbolic import as_size


def with_hints(kernel: Kernel, symbols: Collection[SizeSymbol]) -> Kernel | None:
    """Return the kernel for calls in which these symbols equal their hints.

    There is none if it would have no points, or if a bound relates one of them to another symbol. Its sizes are
    computed in every call, and beyond the bounds a divisor may be zero.
    """
    used: set[SizeSymbol] = set()

    def meaning(symbol: SizeSymbol) -> Polynomial:
        used.add(symbol)
        return Polynomial.of(symbol.hint if symbol in symbols else symbol)

    def fixed(part: Any) -> Any:
        if isinstance(part, SymInt):
            return as_size(substitute(part.polynomial, meaning))
        if isinstance(part, tuple):
            return getattr(part, "_make", tuple)(map(fixed, part))
        if is_dataclass(part) and not isinstance(part, type):
            return type(part)(*(fixed(getattr(part, field.name)) for field in fields(part)))
        return part

    result = cast(Kernel, fixed(kernel))
    are_related = any(symbol.depends_on and not {symbol, *symbol.depends_on}.isdisjoint(symbols) for symbol in used)
    # A stride that has become 0 would take a store out of its sweep.
    is_alike = len(result.point_stores) == len(kernel.point_stores) and 0 not in result.domain.sizes
    return result if is_alike and not are_related else None
