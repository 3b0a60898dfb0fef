"""Twins of the native functions that would fix a symbolic scalar, or could tell it from a plain number.

The watcher puts a twin in the place of its function, just before traced code calls that.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gradkiln._capture.recording.scalars.scalar import SymbolicScalar, is_operand, value_of
from gradkiln._core.tensors import TensorBase, for_user, impl_of

_SEQUENCES = (list, tuple)


def _applied(function: Callable[..., Any], *operands: Any) -> Any:
    scalar = next((operand for operand in operands if type(operand) is SymbolicScalar), None)
    if scalar is None or not all(map(is_operand, operands)):
        return function(*operands)
    return scalar.scalars.apply(function, *operands)


def _symbolic(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands, **options: function(*operands, **options) if options else _applied(function, *operands)


def _in_halves(function: Callable[..., Any], integers: Sequence[Any]) -> Any:
    """Fold them so that the result nests only as deep as the logarithm of their count, and so stays a size."""
    if len(integers) == 1:
        return integers[0]
    middle = len(integers) // 2
    return _applied(function, _in_halves(function, integers[:middle]), _in_halves(function, integers[middle:]))


def _leading_numbers(iterable: Any) -> tuple[list[Any], Iterator[Any]]:
    """Return the numbers with which an iterable starts, and the rest. Unlike those, a later item may yet change."""
    items, numbers = iter(iterable), list[Any]()
    for item in items:
        # The first test spares a call, of which the watcher would be told.
        if type(item) not in (int, float) and not is_operand(item):
            return numbers, itertools.chain([item], items)
        numbers.append(item)
    return numbers, iter(())


def _extreme(function: Callable[..., Any]) -> Callable[..., Any]:
    def stand_in(*operands: Any, **options: Any) -> Any:
        if options or not operands:
            return function(*operands, **options)
        numbers, rest = _leading_numbers(operands if operands[1:] else operands[0])
        if SymbolicScalar in map(type, numbers):
            are_integers = all(type(value_of(number)) is int for number in numbers)
            pairwise = functools.partial(_applied, function)
            numbers = [_in_halves(function, numbers) if are_integers else functools.reduce(pairwise, numbers)]
        return function(itertools.chain(numbers, rest))

    return stand_in


def _sum_of(start: Any, *numbers: Any) -> Any:
    return sum(numbers, start)


def _sum(iterable: Any, /, start: Any = 0) -> Any:
    """From Python 3.12, `sum` adds floats with more care than `+` does."""
    if not is_operand(start):
        return sum(iterable, start)
    numbers, rest = _leading_numbers(iterable)
    if SymbolicScalar in map(type, (start, *numbers)):
        # Up to two terms, that comes to the same.
        terms = len(numbers) + (type(start) is not int or start != 0)
        if terms > 2 and any(isinstance(number, float) for number in (start, *numbers)):
            return sum(rest, _applied(_sum_of, start, *numbers))
    return sum(itertools.chain(numbers, rest), start)


def _type(obj: Any, *others: Any, **options: Any) -> Any:
    return type(obj.value if type(obj) is SymbolicScalar else obj, *others, **options)


def _len(obj: Any) -> Any:
    if not (issubclass(type(obj), TensorBase) and type(obj).__len__ is TensorBase._concrete.__len__):
        return len(obj)
    impl = impl_of(obj)
    return for_user(impl, impl.layout.shape[:1])[0] if impl.layout.shape else len(obj)


def _numpy_product(sizes: Any, *others: Any, **options: Any) -> Any:
    is_sequence = issubclass(type(sizes), _SEQUENCES)
    if others or options or not (is_sequence and sizes and all(isinstance(size, int) for size in sizes)):
        return np.prod(sizes, *others, **options)
    return math.prod(sizes) * np.int64(1)


# Those that take sequences use the methods of the items.
_MATHS = [f for name, f in vars(math).items() if callable(f) and name[0] != "_" and name not in ("prod", "sumprod")]
# They are found by `id`, which runs no code.
_STAND_INS: dict[int, Callable[..., Any]] = {
    **{id(function): _symbolic(function) for function in (*_MATHS, int, float, operator.index)},
    **{id(min): _extreme(min), id(max): _extreme(max), id(sum): _sum, id(type): _type, id(len): _len},
    id(np.prod): _numpy_product,
}
# These may find their numbers in an iterable.
_REDUCING = frozenset(map(id, (min, max, sum, np.prod)))
# The native functions that only call another, each with the position of that among its arguments.
_CALLERS = {
    **{id(function): 0 for function in (map, itertools.starmap, functools.reduce, operator.call)},
    **{id(function): 1 for function in (itertools.accumulate, itertools.groupby)},
}


def stand_in_for(function: object) -> Callable[..., Any] | None:
    """Return the twin of a function, or of a `partial` of one, or else None."""
    if type(function) is functools.partial and id(function.func) in _STAND_INS and not function.keywords:
        return functools.partial(_STAND_INS[id(function.func)], *function.args)
    return _STAND_INS.get(id(function))


def _may_meet_scalar(function: object, args: Sequence[Any]) -> bool:
    bound = function.args if type(function) is functools.partial else ()
    if SymbolicScalar in map(type, (*bound, *args)):
        return True
    if not args:
        return False
    if function is len:
        return issubclass(type(args[0]), TensorBase)
    if id(function) not in _REDUCING:
        return False
    if issubclass(type(args[0]), _SEQUENCES):
        base: Any = list if issubclass(type(args[0]), list) else tuple
        return SymbolicScalar in map(type, base.__iter__(args[0]))
    return type(args[0]) in (types.GeneratorType, map)


def _holds_only_values(obj: Any) -> bool:
    """Whether iterating an object is sure to give no symbolic scalar, and nothing that leads to one."""
    if type(obj) in _SEQUENCES:
        return {bool, int, float, str}.issuperset(map(type, obj))
    return type(obj) in (range, str, bytes, np.ndarray, int, float)


def with_stand_ins(function: object, args: Sequence[Any]) -> list[Any] | None:
    """Return a function and its arguments, changed so that calling it fixes no symbolic scalar. None means no need."""
    if stand_in := stand_in_for(function):
        return [stand_in, *args] if _may_meet_scalar(function, args) else None
    position = _CALLERS.get(id(function), len(args))
    if position < len(args) and (stand_in := stand_in_for(args[position])):
        before, after = args[:position], args[position + 1 :]
        # A twin is far slower than its function. A `partial` may bring scalars of its own.
        if type(args[position]) is functools.partial or not all(map(_holds_only_values, (*before, *after))):
            return [function, *before, stand_in, *after]
    return None
