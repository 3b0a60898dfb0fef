"""Evaluates the nodes that compute with symbolic sizes, so that their results can decide shapes without being fixed.

A rule gives exactly what its operator would for every value of the symbols, or else declines.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradkiln.ir.sizes import Dim, holds, is_from_data, is_symbolic, maximum, minimum, possible, provable
from gradkiln.ir.types import BOOL, F32, F64, MAX_RANK, Array, DType, TensorType
from gradkiln.onnx._graph import Node
from gradkiln.onnx._operators.record import axes_of
from gradkiln.onnx._quotients import Ask, Quotient, ceil, floor, is_exact, quotient
from gradkiln.onnx._size_arrays import SizeArray, array_of_sizes, as_size_array

# No operator takes more than two numbers an axis to decide a shape.
_MOST_ELEMENTS = 2 * MAX_RANK
_HIGHEST_POWER = 4
# These only move elements, and fill in zeros. The inputs that have the type of the result are those that they move.
_MOVING = frozenset({
    "Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Pad", "Reshape",
    "ScatterElements", "ScatterND", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze", "Where",
})  # fmt: skip
_ARITHMETIC = frozenset(
    {"Abs", "Add", "Ceil", "Clip", "Div", "Floor", "Max", "Min", "Mod", "Mul", "Neg", "Pow", "Sub", "Sum"}
)
_COMPARISONS = {
    "Equal": operator.eq, "Greater": operator.gt, "GreaterOrEqual": operator.ge, "Less": operator.lt,
    "LessOrEqual": operator.le,
}  # fmt: skip
_REDUCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "ReduceMax": maximum, "ReduceMin": minimum, "ReduceProd": operator.mul, "ReduceSum": operator.add
}  # fmt: skip
HAS_RULES = frozenset({*_MOVING, *_ARITHMETIC, *_COMPARISONS, *_REDUCTIONS, "Cast", "CastLike"})

Known = SizeArray | Array


class _Declined(Exception):
    """No rule is sure of the result."""


def _require(condition: bool) -> None:
    if not condition:
        raise _Declined


def _sizes(value: Any) -> SizeArray:
    _require(math.prod(value.shape) <= _MOST_ELEMENTS and (value.dtype.name not in ("float16", "bfloat16")))
    if (sizes := as_size_array(value)) is None:
        raise _Declined
    return sizes


def _positions(array: SizeArray, first: int = 0) -> Array:
    return np.arange(first, first + len(array.elements)).reshape(array.shape)


def _moved(node: Node, given: Sequence[Any], fold: Callable[[list[Any]], Sequence[Any]]) -> list[Known]:
    """Apply the operator itself to the positions of the elements in one table."""
    _require(node.attributes.get("reduction", "none") == "none")
    moved = {place: _sizes(x) for place, x in enumerate(given) if place in node.same_type_inputs and x is not None}
    _require(not any(isinstance(x, SizeArray) for place, x in enumerate(given) if place not in moved))
    dtype = next(iter(moved.values())).dtype
    table, inputs = [Quotient(0) if dtype.is_floating_point else 0], list(given)
    for place, array in moved.items():
        inputs[place] = _positions(array, len(table))
        table += array.elements
    results = fold(inputs)
    _require(all(result.size <= _MOST_ELEMENTS for result in results))
    return [array_of_sizes([table[i] for i in result.flat], result.shape, dtype) for result in results]


class _Rules:
    """The arithmetic on single elements of one type. Only if a result `decides` a shape is a fact worth having."""

    def __init__(self, dtype: DType, decides: bool) -> None:
        self.dtype = dtype
        self.decides = decides
        self.ask: Ask = holds if decides else provable

    def sign(self, divisor: Dim) -> int:
        if self.ask(divisor > 0):
            return 1
        _require(self.ask(divisor < 0))
        return -1

    def truncated(self, a: Dim, b: Dim) -> Dim:
        sign = self.sign(b)
        a, b = a * sign, b * sign
        return maximum(a, 0) // b - maximum(-a, 0) // b

    def exact(self, x: Quotient) -> Quotient:
        _require(is_exact(x, self.dtype, self.ask))
        return x

    def whole(self, rounding: Callable[[Quotient, DType, Ask], Dim | None], x: Quotient) -> Dim:
        if (result := rounding(x, self.dtype, self.ask)) is None:
            raise _Declined
        return result

    def compared(self, relation: Callable[[Any, Any], Any], a: Any, b: Any) -> bool:
        if self.dtype.is_floating_point:
            a, b = self.exact(a).numerator * b.denominator, self.exact(b).numerator * a.denominator
        condition = relation(a, b)
        # Nothing can be learnt of a size from data.
        if self.decides and not is_from_data((a, b)):
            return holds(condition)
        _require(provable(condition) or not possible(condition))
        return provable(condition)

    def cast(self, to: DType, x: Any) -> Any:
        if to is self.dtype:
            return x
        if to is BOOL:
            return not self.compared(operator.eq, x, Quotient(0) if self.dtype.is_floating_point else 0)
        if to.is_floating_point:
            _require(to in (F32, F64))
            return self.exact(x) if self.dtype.is_floating_point else Quotient(x)
        if not self.dtype.is_floating_point:
            return x
        if self.ask(x.numerator >= 0):
            return self.whole(floor, x)
        _require(self.ask(x.numerator <= 0))
        return self.whole(ceil, x)

    def on_integers(self, node: Node, xs: Sequence[Dim]) -> Dim:
        match node.op, xs:
            case "Add" | "Sum", _:
                return sum(xs)
            case "Sub", [a, b]:
                return a - b
            case "Mul", [a, b]:
                return a * b
            case "Div", [a, b]:
                return self.truncated(a, b)
            case "Mod", [a, b]:
                sign = self.sign(b)
                return a - b * (self.truncated(a, b) if node.attributes.get("fmod") else (a * sign) // (b * sign))
            case "Pow", [a, b] if not is_symbolic(b) and 0 <= b <= _HIGHEST_POWER:
                return math.prod([a] * b)
            case "Neg", [a]:
                return -a
            case "Abs", [a]:
                return maximum(a, 0) + maximum(-a, 0)
            case "Max" | "Min", _:
                return functools.reduce(maximum if node.op == "Max" else minimum, xs)
            case "Clip", [a, low, high]:
                return minimum(maximum(a, low), high)
        raise _Declined

    def on_floats(self, node: Node, xs: Sequence[Quotient]) -> Quotient:
        # A tensor gives the same, and keeps the sign of a zero.
        _require(self.decides)
        if node.op in ("Floor", "Ceil"):
            return Quotient(self.whole(floor if node.op == "Floor" else ceil, xs[0]))
        _require(node.op in ("Add", "Sub", "Mul", "Div", "Max", "Min", "Neg", "Abs"))
        common = math.lcm(*(self.exact(x).denominator for x in xs))
        numerators = [x.numerator * (common // x.denominator) for x in xs]
        if node.op == "Div":
            sign = self.sign(numerators[1])
            return quotient(numerators[0] * sign, numerators[1] * sign)
        return quotient(self.on_integers(node, numerators), common**2 if node.op == "Mul" else common)

    def fitting(self, elements: Sequence[Any], shape: tuple[int, ...], dtype: DType) -> Known:
        """Return a result, if no narrow integer wraps. The size program checks that none of 64 bits does."""
        if not dtype.is_floating_point and dtype is not BOOL:
            limits = np.iinfo(dtype.numpy)
            for x in elements:
                if dtype.itemsize < 8 or not is_symbolic(x):
                    _require(self.ask(x >= limits.min) and self.ask(x <= limits.max))
        return array_of_sizes(elements, shape, dtype)


def _reduced(node: Node, x: SizeArray, axes: Any, rules: _Rules) -> Known:
    _require(not x.dtype.is_floating_point and not isinstance(axes, SizeArray))
    listed = node.attributes.get("axes", []) if axes is None else axes.tolist()
    chosen = axes_of(listed or ([] if node.attributes.get("noop_with_empty_axes") else None), len(x.shape))
    kept = [axis for axis in range(len(x.shape)) if axis not in chosen]
    groups = _positions(x).transpose([*kept, *chosen]).reshape(-1, math.prod(x.shape[axis] for axis in chosen))
    elements = [functools.reduce(_REDUCTIONS[node.op], (x.elements[i] for i in group)) for group in groups]
    shape = [size if axis in kept else 1 for axis, size in enumerate(x.shape)]
    shape = shape if node.attributes.get("keepdims", 1) else [shape[axis] for axis in kept]
    return rules.fitting(elements, tuple(shape), x.dtype)


def _computed(node: Node, given: Sequence[Any], decides: bool) -> Known:
    _require(node.op in HAS_RULES)
    first = _sizes(given[0])
    rules, dtype = _Rules(first.dtype, decides), first.dtype
    if node.op in _REDUCTIONS:
        return _reduced(node, first, given[1] if len(given) > 1 else None, rules)
    if node.op in ("Cast", "CastLike"):
        to = given[1].dtype if isinstance(given[-1], TensorType) else node.attributes["to"]
        return rules.fitting([rules.cast(to, x) for x in first.elements], first.shape, to)
    _require(all(x is not None for x in given))
    arrays = list(map(_sizes, given))
    _require(all(x.dtype is dtype for x in arrays))
    rule: Callable[[Sequence[Any]], Any]
    if node.op in _COMPARISONS:
        rule, dtype = lambda xs: rules.compared(_COMPARISONS[node.op], *xs), BOOL
    else:
        rule = functools.partial(rules.on_floats if dtype.is_floating_point else rules.on_integers, node)
    places = np.broadcast_arrays(*map(_positions, arrays))
    columns = ([array.elements[i] for i in place.flat] for array, place in zip(arrays, places, strict=True))
    return rules.fitting(list(map(rule, zip(*columns, strict=True))), places[0].shape, dtype)


def symbolic_results(
    node: Node, given: Sequence[Any], decides: bool, fold: Callable[[list[Any]], Sequence[Any]]
) -> list[Known] | None:
    """Return a node's results for inputs that are constants or `SizeArray`s, or None if no rule gives them.

    `decides` says that a result decides a shape or a branch. `fold` evaluates the node on constants.
    """
    try:
        return _moved(node, given, fold) if node.op in _MOVING else [_computed(node, given, decides)]
    except _Declined:
        return None
