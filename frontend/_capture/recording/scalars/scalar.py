"""The object that traced code gets in the place of a number that varies."""

from __future__ import annotations

import functools
import gc
import itertools
import math
import operator
import types
from collections.abc import Callable, Container
from typing import Any, NamedTuple, Protocol

import numpy as np

from gradkiln.ir.sizes import Dim, SymInt

# NumPy's scalars reach their operators by way of these.
_UFUNC_OPERATORS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul, np.true_divide: operator.truediv,
    np.floor_divide: operator.floordiv, np.remainder: operator.mod, np.less: operator.lt, np.less_equal: operator.le,
    np.greater: operator.gt, np.greater_equal: operator.ge, np.equal: operator.eq, np.not_equal: operator.ne,
}  # fmt: skip
# The types of other operands that ask a number for no more than its `__index__`.
_NOT_NUMERIC = (type(None), str, bytes, list, tuple)
# From most objects a way leads to all others.
_MOST_SEARCHED = 500


def can_be_symbolic(value: object) -> bool:
    """Whether a setting is of a type that a symbolic scalar can stand for."""
    return type(value) in (int, float, np.float64)


def is_real(value: object) -> bool:
    """Whether an argument or a result is of such a type. Unlike a setting, it need not fit a float64 of an export."""
    return type(value) in (int, float, np.float64, np.float32, np.int64, np.int32)


def is_number(operand: object) -> bool:
    """Whether an operand is a plain number of Python's or NumPy's."""
    return type(operand) in (bool, int, float, complex) or issubclass(type(operand), np.number | np.bool_)


def is_operand(operand: object) -> bool:
    """Whether a step can take it: it is a number, plain or symbolic."""
    return type(operand) in (SymbolicScalar, SymInt) or is_number(operand)


class Owner(Protocol):
    """The symbolic scalars of one trace (`steps.py`)."""

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Return the result of a pure function: symbolic if it is a number, and otherwise guarded."""

    def pin(self, value: Any) -> Any:
        """Return a plain value, on which the trace then depends."""

    def shown(self, scalar: SymbolicScalar) -> Any:
        """Return a plain value to make text of."""

    def final_size(self, scalar: SymbolicScalar) -> Dim:
        """Return the size that a scalar is, in the symbols that the trace has ended with."""


class Formula(NamedTuple):
    """How a number follows from sizes and constants alone. Written out, that takes `length` operations."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]
    length: int


class SymbolicScalar:
    """Stands for `value` during a trace, and is just that value afterwards. `subject` names what it comes from.

    It is no subclass of `int` or `float`, which C code would read unseen. An integer that is a symbolic size has that
    as its `dim`. Another number that depends only on sizes may have a `formula`.
    """

    __slots__ = ("dim", "formula", "scalars", "subject", "value")

    def __init__(self, scalars: Owner, value: Any, subject: str, dim: Dim | None = None) -> None:
        self.dim = dim
        self.formula: Formula | None = None
        self.scalars = scalars
        self.value = value
        self.subject = subject

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def __getattr__(self, name: str) -> Any:
        if name == "item" and isinstance(self.value, np.generic):
            return functools.partial(self.scalars.apply, type(self.value.item()), self)
        if not hasattr(self.value, name):
            # The type alone decides that, so asking fixes nothing.
            return getattr(self.value, name)
        return getattr(self.scalars.pin(self), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.scalars.pin(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        # NumPy has turned its scalar into an array if that is compared.
        if method == "__call__" and not options:
            operands = tuple(x[()] if type(x) is np.ndarray and x.shape == () else x for x in operands)
        # By way of `__array__`, a Python float would make a float32 array a float64 one.
        if method != "__call__" or options or not all(map(is_operand, operands)):
            return getattr(ufunc, method)(*self.scalars.pin(operands), **options)
        has_numpy = any(isinstance(operand, np.generic) for operand in operands)
        return self.scalars.apply(_UFUNC_OPERATORS.get(ufunc, ufunc) if has_numpy else ufunc, *operands)

    def __divmod__(self, other: Any) -> Any:
        return (self // other, self % other) if is_operand(other) else divmod(self.scalars.pin(self), other)

    def __rdivmod__(self, other: Any) -> Any:
        return (other // self, other % self) if is_operand(other) else divmod(other, self.scalars.pin(self))

    def __round__(self, digits: Any = None) -> Any:
        return self.scalars.apply(round, self) if digits is None else self.scalars.apply(round, self, digits)

    def __copy__(self) -> SymbolicScalar:
        return self

    def __deepcopy__(self, memo: object) -> SymbolicScalar:
        return self

    def __reduce_ex__(self, protocol: object) -> Any:
        return type(self.value), (self.scalars.pin(self),)


def value_of(operand: Any) -> Any:
    """Return what an operand is in the traced call."""
    return operand.value if type(operand) is SymbolicScalar else operand


def holds_scalar(obj: object, skipped: Container[int]) -> bool:
    """Whether a symbolic scalar lies within an object, apart from in modules and in what has a `skipped` `id`."""
    waiting: list[Any] = [obj]
    seen = set[int]()
    for item in itertools.islice(waiting, _MOST_SEARCHED):
        if type(item) is SymbolicScalar:
            return True
        if id(item) not in seen and id(item) not in skipped and not issubclass(type(item), types.ModuleType):
            seen.add(id(item))
            is_function = type(item) is types.FunctionType
            waiting += (item.__closure__, item.__defaults__) if is_function else gc.get_referents(item)
    return False


def _needs_plain_number(other: object) -> bool:
    """Whether the operators of an object are native code, which takes nothing but a true `int` or `float`."""
    cls = type(other)
    is_numeric = type(getattr(cls, "__add__", None)) is type(int.__add__)
    return is_numeric and not issubclass(cls, _NOT_NUMERIC)


def _applying(function: Callable[..., Any], *, swapped: bool = False) -> Callable[..., Any]:
    def method(self: SymbolicScalar, *others: Any) -> Any:
        operands = (*others, self) if swapped else (self, *others)
        if all(map(is_operand, others)):
            return self.scalars.apply(function, *operands)
        return function(*self.scalars.pin(operands)) if any(map(_needs_plain_number, others)) else NotImplemented

    return method


def _converting(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *arguments: function(self.scalars.pin(self), *arguments)


def _showing(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *arguments: function(self.scalars.shown(self), *arguments)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "lshift", "rshift", "and", "or", "xor"):
    setattr(SymbolicScalar, f"__{_name}__", _applying(getattr(operator, f"__{_name}__")))
    setattr(SymbolicScalar, f"__r{_name}__", _applying(getattr(operator, f"__{_name}__"), swapped=True))
for _name in ("neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(SymbolicScalar, f"__{_name}__", _applying(getattr(operator, _name)))
for _function in (pow, bool, math.floor, math.ceil, math.trunc):
    setattr(SymbolicScalar, f"__{_function.__name__}__", _applying(_function))
setattr(SymbolicScalar, "__rpow__", _applying(pow, swapped=True))  # noqa: B010
# Python requires a plain result of these.
for _conversion in (float, int, complex, operator.index, hash):
    setattr(SymbolicScalar, f"__{_conversion.__name__}__", _converting(_conversion))
for _text in (repr, str, format):
    setattr(SymbolicScalar, f"__{_text.__name__}__", _showing(_text))
