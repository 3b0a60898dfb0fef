"""Sizes that may vary. A `Dim` is an `int`, or a `SymInt`: a polynomial over symbols that have bounds and a hint.

Both kinds take `+`, `-`, `*`, `//` and `%`, so most code need not know which it has. Code that decides something asks:

- `provable(n > 1)` or `possible(n > 1)` where being right rests on the answer. What is not provable gets the way that
  is right for every size: no rewrite, a copy, "may overlap".
- `hint(n)` where any answer is right and one is faster, as in a cost model.

Nothing becomes a number or a truth value in silence. `range(n)` raises `SizeError`, and so do `if n > 1`, `if n != 1`
and `if n` unless the bounds decide them. Within a trace its `SizeScope` answers them instead, and notes a fact.

The exception is `==`, on which tuples and dicts rely. `if a == b` means "provably equal": the normal forms are the
same, and so are the hashes. Its `else` does not mean "different", nor does `!=` between shapes, nor `not in`.
Where meaning rests on the answer, ask `holds(a == b)`.

A size that comes from data has no value in the traced call, so what a scope answers about it is checked at run time.
An op says with `expect` which answer it needs, and with `deciding` that it must know.

To the type checker a `Dim` is an `int`, as a size in a `torch.Size` is. A `SymInt` does what an `int` does or raises,
so the same annotations serve the front-end and the back ends, which see only numbers, without a cast. What a union
would have caught when checking is caught by `SizeError` when running.
"""

from gradkiln.ir.sizes.polynomials import UNBOUNDED, Bindings, SizeSymbol
from gradkiln.ir.sizes.scope import Fact, SizeScope, deciding
from gradkiln.ir.sizes.symbolic import (
    Dim,
    SizeError,
    SymInt,
    at_hints,
    exact_quotient,
    expect,
    hint,
    holds,
    is_from_data,
    is_symbolic,
    long_division,
    maximum,
    minimum,
    possible,
    provable,
    refined,
    size_of,
    symbols_of,
    upper_bound,
    value_at,
)

__all__ = [
    "UNBOUNDED",
    "Bindings",
    "Dim",
    "Fact",
    "SizeError",
    "SizeScope",
    "SizeSymbol",
    "SymInt",
    "at_hints",
    "deciding",
    "exact_quotient",
    "expect",
    "hint",
    "holds",
    "is_from_data",
    "is_symbolic",
    "long_division",
    "maximum",
    "minimum",
    "possible",
    "provable",
    "refined",
    "size_of",
    "symbols_of",
    "upper_bound",
    "value_at",
]
