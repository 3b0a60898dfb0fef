"""Turns fake tensors, symbolic numbers and PyTorch's constants into plain data."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import sympy
import torch

from gradkiln._pytorch.formulas import FUNCTIONS
from gradkiln._pytorch.graph import Formula, Number, Symbol, Value
from gradkiln.ir.types import DTYPES, Array, DType

DTYPE_OF: dict[Any, DType] = {getattr(torch, dtype.name): dtype for dtype in DTYPES.values()}
TORCH_DTYPE = {ours: theirs for theirs, ours in DTYPE_OF.items()}
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# Stands in for a size that comes from data, where any that is not special will do.
_SOME_SIZE = 3


class Lacking(Exception):
    """gradkiln cannot do something. The text says why, and is empty if it just has no such op."""


class Declaration(NamedTuple):
    """A symbol as PyTorch has it. The `hint` is None if it comes from data."""

    symbol: Any
    environment: Any
    hint: int | float | None


def dtype_of(dtype: Any) -> DType:
    """Return gradkiln's dtype for one of PyTorch's."""
    if dtype not in DTYPE_OF:
        raise Lacking(f"gradkiln has no dtype {str(dtype).removeprefix('torch.')}")
    return DTYPE_OF[dtype]


def array_of(tensor: Any) -> Array:
    """Return a copy of a real tensor's elements."""
    with torch.utils._python_dispatch._disable_current_modes():
        if getattr(tensor, "fake_mode", None) is not None:
            if tensor.constant is None:
                raise Lacking("a constant has no data")
            tensor = tensor.constant
        dtype, flat = DTYPE_OF[tensor.dtype], tensor.detach().resolve_neg().clone(memory_format=torch.contiguous_format)
        array: Array = (flat.view(torch.int16) if dtype.is_narrow else flat).numpy().view(dtype.numpy)
    return array


def _check_kind(tensor: Any) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise Lacking(f"gradkiln has no {'nested' if tensor.is_nested else str(tensor.layout)[6:]} tensors")
    # A fake tensor's `device` goes through the dispatcher.
    device = getattr(tensor, "fake_device", None) or tensor.device
    if device.type != "cpu":
        raise Lacking(f"a tensor is on the device {device}, and not on the CPU")
    if hasattr(tensor, "__tensor_flatten__"):
        raise Lacking(f"gradkiln has no tensors of the class {type(tensor).__name__}")


class Converter:
    """Converts the values of one graph, and keeps what PyTorch knows of their symbols."""

    def __init__(self) -> None:
        self.declarations: dict[Symbol, Declaration] = {}
        self.hints: dict[Symbol, int | float] = {}
        self._numbers: dict[Any, Number] = {}

    def declare(self, symbol: Any, environment: Any) -> Symbol:
        """Note one of sympy's symbols."""
        # Releases of PyTorch differ in this name.
        name = "backed_var_to_val" if hasattr(environment, "backed_var_to_val") else "var_to_val"
        hint = None if environment is None else getattr(environment, name).get(symbol)
        hint = None if hint is None else int(hint) if symbol.is_integer else float(hint)
        ours = Symbol(symbol.name)
        self.declarations[ours] = Declaration(symbol, environment, hint)
        self.hints[ours] = _SOME_SIZE if hint is None else hint
        return ours

    def number(self, expression: Any, environment: Any) -> Number:
        """Convert one of sympy's expressions."""
        if expression.is_Number or expression is sympy.true or expression is sympy.false:
            if expression.is_Boolean:
                return bool(expression)
            return (
                int(expression) if type(expression) is not sympy.Float and expression.is_Integer else float(expression)
            )
        if expression not in self._numbers:
            self._numbers[expression] = self._converted(expression, environment)
        return self._numbers[expression]

    def _converted(self, expression: Any, environment: Any) -> Number:
        if expression.is_Symbol:
            return self.declare(expression, environment)
        name = type(expression).__name__
        if name == "Piecewise":
            *cases, (last, _) = expression.args
            number = self.number(last, environment)
            for then, condition in reversed(cases):
                number = Formula("Where", (self.number(condition, environment), self.number(then, environment), number))
            return number
        if name not in FUNCTIONS:
            raise Lacking(f"gradkiln has no function {name} of sizes")
        operands = tuple(self.number(operand, environment) for operand in expression.args)
        if name in ("Add", "Mul") and expression.is_integer is not False and _has_fraction(expression):
            # Sympy writes an exact quotient as a product with a fraction.
            numerator, denominator = sympy.fraction(sympy.together(expression))
            if numerator.is_integer and denominator.is_integer:
                parts = self.number(numerator, environment), self.number(denominator, environment)
                return Formula("CleanDiv", parts)
        return Formula(name, operands)

    def symbolic(self, number: Any) -> Number:
        """Convert a `SymInt` or the like."""
        return self.number(number.node.expr, number.node.shape_env)

    def tensor(self, fake: Any, dtype: Any) -> Value:
        """Return a new value that is laid out as a tensor is."""
        _check_kind(fake)
        shape, strides = tuple(map(self.plain, fake.shape)), tuple(map(self.plain, fake.stride()))
        return Value(dtype_of(dtype), shape, strides, self.plain(fake.storage_offset()))

    def plain(self, obj: Any) -> Any:
        """Convert tensors and symbolic numbers, alone or in lists. Each tensor gives a new `Value`."""
        if type(obj) is int or obj is None:
            return obj
        if isinstance(obj, torch.Tensor):
            return self.tensor(obj, obj.dtype)
        if isinstance(obj, SYMBOLIC):
            return self.symbolic(obj)
        return [self.plain(item) for item in obj] if isinstance(obj, list | tuple) else obj


def _has_fraction(expression: Any) -> bool:
    coefficients = [term.as_coeff_Mul()[0] for term in sympy.Add.make_args(expression)]
    return math.prod(number.q for number in coefficients if number.is_Rational) != 1
