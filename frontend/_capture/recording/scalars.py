"""Symbolic scalars: an optimizer's settings, and arithmetic on them, which a trace takes as run-time inputs.

Each call repeats the arithmetic in Python, and passes the results that tensors use as inputs. What the traced code
learnt about a number, by comparing or converting it, becomes a guard.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from gradkiln._capture.recording.dynamism import Part
from gradkiln._capture.recording.sizes import Origin, SymbolicSizes
from gradkiln._core.modes import modes
from gradkiln.ir.graph import Graph, Value
from gradkiln.ir.sizes import UNBOUNDED, Dim, SymInt, hint, holds, is_symbolic, refined
from gradkiln.ir.types import F64, Shape, TensorType


def can_be_symbolic(value: object) -> bool:
    """Whether a setting is of a type that a symbolic scalar can stand for."""
    return type(value) in (int, float, np.float64)


class Step(NamedTuple):
    """A call that gave `result`. Its `operands` are earlier numbers, watched objects or constants."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]
    result: Any
    subject: str


class SymbolicScalar:
    """Stands for `value` during a trace. It is no subclass of float, which C code would read unseen.

    An integer that is a symbolic size has that as its `dim`.
    """

    __slots__ = ("dim", "scalars", "subject", "value")

    def __init__(self, scalars: SymbolicScalars, value: Any, subject: str, dim: Dim | None = None) -> None:
        self.dim = dim
        self.scalars = scalars
        self.value = value
        self.subject = subject

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.scalars.pin(self), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.scalars.pin(self), dtype)


def _is_number(operand: object) -> bool:
    return type(operand) in (bool, int, float) or issubclass(type(operand), np.number)


def _is_plain(operand: object) -> bool:
    return type(operand) in (SymbolicScalar, SymInt) or _is_number(operand)


def _applying(function: Callable[..., Any], *, swapped: bool = False) -> Callable[..., Any]:
    def method(self: SymbolicScalar, *others: Any) -> Any:
        if not all(map(_is_plain, others)):
            return NotImplemented
        return self.scalars.apply(function, *((*others, self) if swapped else (self, *others)))

    return method


def _converting(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *arguments: function(self.scalars.pin(self), *arguments)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(SymbolicScalar, f"__{_name}__", _applying(getattr(operator, _name)))
    setattr(SymbolicScalar, f"__r{_name}__", _applying(getattr(operator, _name), swapped=True))
for _name in ("neg", "pos", "abs", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(SymbolicScalar, f"__{_name}__", _applying(getattr(operator, _name)))
setattr(SymbolicScalar, "__bool__", _applying(bool))  # noqa: B010
for _function in (float, int, operator.index, hash, repr, str, format, round, math.floor, math.ceil, math.trunc):
    setattr(SymbolicScalar, f"__{_function.__name__}__", _converting(_function))


def _symbolic(function: Callable[..., Any]) -> Callable[..., Any]:
    def stand_in(*operands: Any) -> Any:
        scalar = next((operand for operand in operands if type(operand) is SymbolicScalar), None)
        if scalar is None or not all(map(_is_plain, operands)):
            return function(*operands)
        return scalar.scalars.apply(function, *operands)

    return stand_in


# These would convert a symbolic scalar to a float, and so fix its value. They are found by `id`, which runs no code.
_STAND_INS = {id(f): _symbolic(f) for f in (math.sqrt, math.exp, math.log, math.pow, math.sin, math.cos)}
# The native functions that only call another, each with the position of that among its arguments.
_CALLERS = {id(f): 0 for f in (map, itertools.starmap, functools.reduce, operator.call)} | {id(itertools.accumulate): 1}


def stand_in_for(function: object) -> Callable[..., Any] | None:
    """Return the twin that keeps scalars symbolic of a function of `math`, or of a `partial` of one, or else None."""
    if type(function) is functools.partial and id(function.func) in _STAND_INS and not function.keywords:
        return functools.partial(_STAND_INS[id(function.func)], *function.args)
    return _STAND_INS.get(id(function))


def with_stand_ins(function: object, args: Sequence[Any]) -> list[Any] | None:
    """Return a function and its arguments, changed so that calling it fixes no symbolic scalar. None means no need."""
    if stand_in := stand_in_for(function):
        bound = function.args if type(function) is functools.partial else ()
        return [stand_in, *args] if SymbolicScalar in map(type, (*bound, *args)) else None
    position = _CALLERS.get(id(function), len(args))
    if position < len(args) and (stand_in := stand_in_for(args[position])):
        return [function, *args[:position], stand_in, *args[position + 1 :]]
    return None


_ON_SIZES = {getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "neg", "abs")}
_COMPARISONS = {getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")} | {bool}


def _identity(value: Any) -> Any:
    return value


class SymbolicScalars:
    """The steps by which one trace came to its symbolic scalars, and to what it knows of them."""

    def __init__(
        self, graph: Graph, sizes: SymbolicSizes, setting_path: Callable[[dict[str, Any], str, Any], str | None]
    ) -> None:
        self._sizes = sizes
        self._setting_path = setting_path
        self._graph = graph
        self.steps: dict[Hashable, Step] = {}
        self.inputs: dict[int, Value] = {}

    def _step(self, function: Callable[..., Any], operands: tuple[Any, ...], result: Any, subject: str) -> Any:
        key: Any = (
            function,
            *((type(x), repr(x)) if _is_number(x) or type(x) is str else id(x) for x in operands),
        )
        if can_be_symbolic(result) and function is not _identity:
            result = SymbolicScalar(self, result, subject)
        return self.steps.setdefault(key, Step(function, operands, result, subject)).result

    def setting(self, group: dict[str, Any], key: str, value: Any) -> Any:
        """Return an entry of a group, as a symbolic scalar or a tuple of them if the caller's group holds it."""
        subject = self._setting_path(group, key, value)
        if subject is None:
            return value
        if type(value) is tuple and all(map(can_be_symbolic, value)):
            self._step(_length, (group, key), str(len(value)), subject)
            return tuple(self._step(_element, (group, key, i), item, f"{subject}[{i}]") for i, item in enumerate(value))
        return self._step(dict.__getitem__, (group, key), value, subject) if can_be_symbolic(value) else value

    def argument(self, value: Any, path: str) -> Any:
        """Return an argument of the call, as a symbolic scalar if it is a number that varies."""
        if not (can_be_symbolic(value) and self._sizes.number_varies(path, value)):
            return value
        scalar = SymbolicScalar(self, value, path)
        if type(value) is int and abs(value) <= UNBOUNDED:
            origin = Origin(f"-{path}" if value < 0 else path, scalar, Part.NUMBER, is_negated=value < 0)
            size = self._sizes.declare(origin, abs(value))
            scalar.dim = -size if value < 0 else size
        return scalar

    def for_user(self, sizes: Shape) -> Shape:
        """Return sizes as users get them: a symbolic one behaves as an `int` does, and guards what is learnt of it."""
        return tuple(map(self._of_size, sizes)) if self._sizes.scope.has_symbols else sizes

    def _of_size(self, size: Dim) -> Any:
        size = refined(size)
        return SymbolicScalar(self, hint(size), "a size", size) if is_symbolic(size) else size

    def size_of(self, number: Any) -> Dim | None:
        """Return the size that a symbolic scalar or a `SymInt` is, or None for any other number."""
        if type(number) is SymbolicScalar and number.scalars is self:
            return refined(number.dim)
        return cast(Dim, refined(number)) if type(number) is SymInt else None

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Return the result of a function: symbolic if it is a number, and otherwise guarded."""
        if modes.trace is None or modes.trace.root.scalars is not self:
            return function(*map(_value_of, operands))
        sizes = [operand if type(operand) is int else self.size_of(operand) for operand in operands]
        if not any(size is None for size in sizes):
            if function in _ON_SIZES:
                return self._of_size(function(*sizes))
            if function in _COMPARISONS:
                return holds(function(*sizes))
            if function is _identity:
                return operator.index(sizes[0])  # type: ignore[arg-type]
        operands = tuple(self._of_size(x) if type(x) is SymInt else x for x in operands)  # type: ignore[arg-type]
        symbolic = [operand for operand in operands if type(operand) is SymbolicScalar]
        return self._step(function, operands, function(*map(_value_of, operands)), symbolic[0].subject)

    def settled(self, value: Any) -> Any:
        """Return a size, or nested tuples, in the symbols as they now are, with no symbolic scalar left in it."""
        if issubclass(type(value), tuple):
            return getattr(value, "_make", tuple)(map(self.settled, value))
        if type(value) is SymbolicScalar and self.size_of(value) is None:
            return self.pin(value)
        return self.size_of(value) if type(value) in (SymbolicScalar, SymInt) else value

    def pin(self, value: Any) -> Any:
        """Return a plain value, on which the trace then depends."""
        if type(value) is tuple:
            return tuple(map(self.pin, value))
        return self.apply(_identity, value) if type(value) is SymbolicScalar else value

    def input_for(self, number: Any) -> Value | None:
        """Return the input that each call fills with a symbolic scalar, or None for any other."""
        if type(number) is not SymbolicScalar or number.scalars is not self:
            return None
        if id(number) not in self.inputs:
            name = number.subject.rpartition("['")[2].partition("'")[0]
            self.inputs[id(number)] = self._graph.add_input(TensorType(F64, ()), name)
        return self.inputs[id(number)]


def _value_of(operand: Any) -> Any:
    return operand.value if type(operand) is SymbolicScalar else operand


def _length(group: dict[str, Any], key: str) -> str:
    """Return the length of a tuple as text, which is guarded and not symbolic."""
    return str(tuple.__len__(dict.__getitem__(group, key)))


def _element(group: dict[str, Any], key: str, index: int) -> Any:
    return dict.__getitem__(group, key)[index]
