"""What is known of a number that depends only on sizes: its bounds, and the ratio of sizes that it may be."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from gradkiln._capture.recording.scalars.integers import COMPARISONS, LARGEST_I64
from gradkiln._capture.recording.scalars.scalar import Formula, SymbolicScalar
from gradkiln.ir.sizes import Dim, hint, holds
from gradkiln.ir.sizes.symbolic import as_polynomial

# The ops by which a graph computes a step in float64, by the function and its number of operands.
GRAPH_OPS: dict[tuple[Callable[..., Any], int], str] = {
    **{(getattr(operator, name), 2): name for name in ("add", "sub", "mul")},
    **{(getattr(operator, name), 1): name for name in ("neg", "abs")},
    **{(getattr(math, name), 1): name for name in ("sqrt", "exp", "log", "sin", "cos", "floor", "ceil", "trunc")},
    **{(operator.truediv, 2): "div", (pow, 2): "pow", (math.pow, 2): "pow", (int, 1): "trunc", (round, 1): "rint"},
    **{(min, 2): "minimum", (max, 2): "maximum", (float, 1): "cast"},
}
_LONGEST = 200
# A float64 holds every integer up to this.
_EXACT = 2**53
# A float with a longer numerator, such as 0.1, makes a product that is rounded.
_LONGEST_NUMERATOR = 2**12
_LONGEST_DENOMINATOR = 2**40

Bounds = tuple[float, float]


def depends_only_on_sizes(operand: object) -> bool:
    """Whether an operand is a size, has a formula, or is a constant."""
    if type(operand) is SymbolicScalar:
        return operand.dim is not None or operand.formula is not None
    return type(operand) in (bool, int, float) or isinstance(operand, float)


def length_of(operand: object) -> int:
    """Return how many operations its formula takes, if an operand has one."""
    return operand.formula.length if type(operand) is SymbolicScalar and operand.formula else 0


def formula_of(function: Callable[..., Any], operands: tuple[Any, ...]) -> Formula | None:
    """Return the formula of a step's result, if a graph can compute that from sizes."""
    if (function, len(operands)) not in GRAPH_OPS or not all(map(depends_only_on_sizes, operands)):
        return None
    length = 1 + sum(map(length_of, operands))
    return Formula(function, operands, length) if length <= _LONGEST else None


def sizes_in(operands: Sequence[Any]) -> Iterator[Dim]:
    """Yield the sizes among some operands, and those in their formulas."""
    for operand in operands:
        if type(operand) is SymbolicScalar and operand.dim is not None:
            yield operand.dim
        elif type(operand) is SymbolicScalar and operand.formula:
            yield from sizes_in(operand.formula.operands)


# Bounds.


def bounds_of(operand: Any, largest_size: float = math.inf) -> Bounds | None:
    """Return bounds on a number, unless it may be NaN or computing it may raise."""
    if type(operand) is not SymbolicScalar:
        return (operand, operand) if depends_only_on_sizes(operand) and operand == operand else None
    if operand.dim is not None:
        lowest, highest = as_polynomial(operand.dim).interval
        return max(lowest, -largest_size), min(highest, largest_size)
    return formula_bounds(operand.formula, largest_size) if operand.formula else None


def formula_bounds(formula: Formula, largest_size: float = math.inf) -> Bounds | None:
    """Return bounds on a formula. Where a function is monotonic in each operand, its extremes lie at the corners."""
    function, operands, _ = formula
    ranges = [bounds for operand in operands if (bounds := bounds_of(operand, largest_size))]
    if len(ranges) < len(operands):
        return None
    if function is operator.truediv and ranges[1][0] <= 0 <= ranges[1][1]:
        return None
    if function in (pow, math.pow) and ranges[0][0] < 0:
        return None
    try:
        # In floats, since a power of large integers would take for ever.
        corners = [float(function(*map(float, corner))) for corner in itertools.product(*ranges)]
    except (ArithmeticError, ValueError):
        return None
    if not all(map(math.isfinite, corners)):
        return None
    if function in (math.sin, math.cos):
        return -1, 1
    return 0 if function is operator.abs and ranges[0][0] < 0 else min(corners), max(corners)


def is_defined(formula: Formula) -> bool:
    """Whether a formula raises for no sizes. If it would for small ones, as `1 / n` does, their size becomes a fact."""
    if formula_bounds(formula, LARGEST_I64):
        return True
    # A divisor, and not what it divides.
    sizes = list(sizes_in(formula.operands[1:] if formula.function is operator.truediv else formula.operands))
    for least in (1, 2):
        for size in sizes:
            if abs(hint(size)) >= least:
                holds(size >= least if hint(size) > 0 else size <= -least)
            if formula_bounds(formula, LARGEST_I64):
                return True
    return False


def decided(comparison: Callable[..., Any], left: Bounds | None, right: Bounds | None) -> bool | None:
    """Return the result of a comparison, if it is the same for all numbers within the bounds."""
    if left is None or right is None:
        return None
    if comparison in (operator.eq, operator.ne):
        return comparison is operator.ne if left[1] < right[0] or right[1] < left[0] else None
    first, last = bool(comparison(left[0], right[1])), bool(comparison(left[1], right[0]))
    return first if first == last else None


# Ratios.


class Ratio(NamedTuple):
    """A number is this quotient, or unless it `is_exact` the float nearest to it, if all `parts` fit a float64."""

    numerator: Dim
    denominator: Dim
    is_exact: bool = True
    parts: tuple[Dim, ...] = ()


def _ratio_of_constant(number: Any) -> Ratio | None:
    if not depends_only_on_sizes(number) or not abs(number) <= _EXACT:
        return None
    numerator, denominator = number.as_integer_ratio()
    is_short = denominator == 1 or (abs(numerator) <= _LONGEST_NUMERATOR and denominator <= _LONGEST_DENOMINATOR)
    return Ratio(numerator, denominator) if is_short else None


def _combined(function: Callable[..., Any], a: Ratio, b: Ratio) -> tuple[Dim, Dim] | None:
    if function in (operator.add, operator.sub):
        denominator = math.lcm(a.denominator, b.denominator)
        scaled = (ratio.numerator * (denominator // ratio.denominator) for ratio in (a, b))
        return function(*scaled), denominator
    if function is operator.mul:
        return a.numerator * b.numerator, a.denominator * b.denominator
    if function is operator.truediv:
        return a.numerator * b.denominator, a.denominator * b.numerator
    return None


def _ratio_of(operand: Any) -> Ratio | None:
    if type(operand) is not SymbolicScalar:
        return _ratio_of_constant(operand)
    if operand.dim is not None:
        return Ratio(operand.dim, 1, parts=(operand.dim,))
    if operand.formula is None or operand.formula.length > 8:
        return None
    function, operands, _ = operand.formula
    ratios = [ratio for ratio in map(_ratio_of, operands) if ratio]
    if len(ratios) < len(operands):
        return None
    if function in (float, operator.neg):
        return ratios[0] if function is float else ratios[0]._replace(numerator=-ratios[0].numerator)
    quotient = _combined(function, *ratios) if len(ratios) == 2 and all(r.is_exact for r in ratios) else None
    if quotient is None:
        return None
    numerator, denominator = quotient
    is_exact = type(denominator) is int and denominator > 0 and denominator.bit_count() == 1
    return Ratio(numerator, denominator, is_exact, (*ratios[0].parts, *ratios[1].parts, numerator, denominator))


def _usable(operand: Any) -> Ratio | None:
    """Return a ratio with a positive denominator that lies between the same two integers as a number does.

    Rounding moves a quotient by less than its distance from any integer, as long as its numerator fits a float64.
    """
    ratio = _ratio_of(operand)
    if ratio is None or any(abs(hint(part)) >= _EXACT for part in ratio.parts):
        return None
    for part in ratio.parts:
        holds(part < _EXACT)
        holds(part > -_EXACT)
    if holds(ratio.denominator > 0):
        return ratio
    return ratio._replace(numerator=-ratio.numerator, denominator=-ratio.denominator)


def rounded(function: Callable[..., Any], operand: Any) -> Dim | None:
    """Return the size to which `floor`, `ceil`, `trunc` or `int` rounds a float, if that is provably one."""
    ratio = _usable(operand) if function in (math.floor, math.ceil, math.trunc, int) else None
    if ratio is None:
        return None
    if function is math.floor or (function is not math.ceil and holds(ratio.numerator >= 0)):
        return ratio.numerator // ratio.denominator
    return -(-ratio.numerator // ratio.denominator)


def compared(comparison: Callable[..., Any], left: Any, right: Any) -> bool | None:
    """Answer a comparison by a fact about sizes, if one says just the same."""
    assert comparison in COMPARISONS
    for size, number, order in ((left, right, 1), (right, left, -1)):
        is_constant = type(number) is not SymbolicScalar and isinstance(number, float) and math.isfinite(number)
        if is_constant and size.dim is not None:
            # No integer lies between a fraction and the middle of the two around it.
            twice = math.floor(number) + math.ceil(number)
            return holds(comparison(*(2 * size.dim, twice)[::order]))
    a, b = _ratio_of(left), _ratio_of(right)
    if (
        a is None
        or b is None
        or not any(x.is_exact and (y.is_exact or x.denominator == 1) for x, y in ((a, b), (b, a)))
    ):
        return None
    a, b = _usable(left), _usable(right)
    return holds(comparison(a.numerator * b.denominator, b.numerator * a.denominator)) if a and b else None
