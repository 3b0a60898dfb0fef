"""PyTorch's arithmetic on sizes, done on Python's numbers or on a trace's symbolic scalars."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

from gradkiln._capture.recording.scalars.stand_ins import stand_in_for
from gradkiln._pytorch.graph import Formula, Number, Symbol, Value
from gradkiln.ir.layout import Layout, is_permutation


def _twin(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the form of a built-in that keeps a scalar symbolic. No watcher puts it in place here."""
    return stand_in_for(function) or function


def _folded(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(function, operands)


_float, _max, _min = _twin(float), _twin(max), _twin(min)


def _extreme(function: Callable[..., Any]) -> Callable[..., Any]:
    """In PyTorch, the extreme of an integer and a float is a float."""
    return lambda *xs: function(*map(_float, xs)) if any(isinstance(x, float) for x in xs) else function(*xs)


def _is_dense(*sizes_and_strides: int) -> int:
    numbers, rank = tuple(map(operator.index, sizes_and_strides)), len(sizes_and_strides) // 2
    layout = Layout(numbers[:rank], numbers[rank:])
    return int(is_permutation(layout, layout.numel))


_MATHS = ["sqrt", "cos", "cosh", "sin", "sinh", "tan", "tanh", "asin", "acos", "atan", "exp", "log", "asinh", "log2"]
# By the names of sympy's classes, and PyTorch's own.
COMPARISONS: dict[str, Callable[..., Any]] = {
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": _folded(operator.add),
    "Sub": operator.sub,
    "Neg": operator.neg,
    "Mul": _folded(operator.mul),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), operator.pow),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    "CeilDiv": lambda a, b: -(-a // b),
    "ModularIndexing": lambda a, divisor, modulus: a // divisor % modulus,
    "LShift": operator.lshift,
    "RShift": operator.rshift,
    "Max": _extreme(_max),
    "Min": _extreme(_min),
    "Abs": operator.abs,
    "Identity": lambda x: x,
    **dict.fromkeys(("CeilToInt", "ceiling"), math.ceil),
    **dict.fromkeys(("FloorToInt", "floor"), math.floor),
    "TruncToInt": math.trunc,
    "TruncToFloat": lambda x: _float(math.trunc(x)),
    **dict.fromkeys(("RoundToInt", "RoundDecimal"), round),
    "ToFloat": _float,
    **COMPARISONS,
    **dict.fromkeys(("And", "BitwiseFn_bitwise_and"), _folded(operator.and_)),
    **dict.fromkeys(("Or", "BitwiseFn_bitwise_or"), _folded(operator.or_)),
    **dict.fromkeys(("Xor", "BitwiseFn_bitwise_xor"), _folded(operator.xor)),
    "Not": operator.not_,
    **dict.fromkeys(("Where", "ITE"), lambda condition, a, b: a if condition else b),
    "IsNonOverlappingAndDenseIndicator": _is_dense,
    **{f"OpaqueUnaryFn_{name}": _twin(getattr(math, name)) for name in _MATHS},
}


def value_of(number: Number, known: Mapping[Any, Any], functions: Mapping[str, Callable[..., Any]] = FUNCTIONS) -> Any:
    """Evaluate a number from the symbols and the formulas that are `known`."""
    if type(number) is Formula and number not in known:
        return functions[number.function](*(value_of(operand, known, functions) for operand in number.operands))
    return known[number] if isinstance(number, Symbol | Formula) else number


def follows(number: Any, known: Container[Any]) -> bool:
    """Whether a number can be evaluated."""
    if type(number) is Formula:
        return number in known or all(follows(operand, known) for operand in number.operands)
    return type(number) is not Symbol or number in known


def symbols_in(number: Any) -> set[Symbol]:
    """Return the symbols on which a number depends."""
    if type(number) is Formula:
        return set().union(*map(symbols_in, number.operands))
    return {number} if type(number) is Symbol else set()


def difference(a: Number, b: Number) -> Number:
    """Return `a - b`, without the terms that they have in common."""
    ours, theirs = (list(x.operands) if type(x) is Formula and x.function == "Add" else [x] for x in (a, b))
    for term in [term for term in ours if term in theirs]:
        ours.remove(term)
        theirs.remove(term)
    formula = Formula("Sub", (Formula("Add", (0, *ours)), Formula("Add", (0, *theirs))))
    return formula if symbols_in(formula) else int(value_of(formula, {}))


def solved(number: Number, known: Container[Any]) -> list[tuple[Number, Number]]:
    """Return the parts of a number that follow once it is known, each with its formula: `n` from `2 * n + 1`."""
    if type(number) is not Formula:
        return []
    unknown = [operand for operand in number.operands if not follows(operand, known)]
    rest = tuple(operand for operand in number.operands if operand not in unknown)
    if len(unknown) != 1 or not rest:
        return []
    if number.function == "Add":
        solution = Formula("Sub", (number, Formula("Add", rest)))
    elif number.function == "Mul" and all(type(factor) is int for factor in rest):
        solution = Formula("FloorDiv", (number, Formula("Mul", rest)))
    else:
        return []
    return [(unknown[0], solution), *solved(unknown[0], known)]


class Source(NamedTuple):
    """Where a call gives a number: as an input itself, or as a size or a stride along an axis of one."""

    number: Number
    input: int
    axis: int | None = None
    is_stride: bool = False


def sources(inputs: Sequence[Value | Number | None]) -> list[Source]:
    """Return the numbers of some inputs that vary, in an order in which each is best solved from those before it."""
    found = []
    for place, input in enumerate(inputs):
        if type(input) is Value:
            found += [Source(size, place, axis) for axis, size in enumerate(input.shape) if type(size) is not int]
            found += [Source(s, place, axis, True) for axis, s in enumerate(input.strides) if type(s) is not int]
        elif isinstance(input, Symbol | Formula):
            found.append(Source(input, place))
    return sorted(found, key=lambda s: (s.is_stride, type(s.number) is Formula, len(symbols_in(s.number))))
