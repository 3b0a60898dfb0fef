"""PyTorch's arithmetic on sizes, done on Python's numbers or on a trace's symbolic scalars."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

from gradkiln._pytorch.graph import Formula, Number, Symbol

# By the names of sympy's classes, and PyTorch's own.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: functools.reduce(operator.add, terms),
    "Mul": lambda *factors: functools.reduce(operator.mul, factors),
    "Pow": operator.pow,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
}


def value_of(number: Number, symbols: Mapping[Symbol, Any]) -> Any:
    """Evaluate a number."""
    if isinstance(number, Formula):
        return FUNCTIONS[number.function](*(value_of(operand, symbols) for operand in number.operands))
    return symbols[number] if isinstance(number, Symbol) else number
