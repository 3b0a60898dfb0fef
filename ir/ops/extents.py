"""The op that gives a symbol its value from data."""

from __future__ import annotations

from gradkiln.ir.op import Op, require
from gradkiln.ir.sizes import Dim, size_of, symbols_of
from gradkiln.ir.traits import Kind
from gradkiln.ir.types import I64, Array, TensorType


def _definition_type(count: TensorType, *, symbol: Dim) -> tuple[()]:
    require(count == TensorType(I64, ()), "expected one i64")
    is_from_data = all(own.from_data and size_of(own) == symbol for own in symbols_of(symbol))
    require(is_from_data, "expected a symbol that is declared to come from data")
    return ()


def _definition(count: Array, *, symbol: int) -> tuple[()]:
    """In a specialised graph the symbol is a number already, and the data must agree with it."""
    if count != symbol:
        raise RuntimeError(f"the graph was specialised to a size of {symbol}, but the data gives {count}")
    return ()


RECORDS = (
    # It fails if the operand is not within the symbol's bounds. All that mentions the symbol comes after it.
    Op("define_size", Kind.DEFINITION, _definition_type, _definition),
)
