"""C's conversions and binary operators on values. Those of integer constants are folded."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import NamedTuple

from gradkiln.codegen.cc.builder import Builder, Value, integer
from gradkiln.codegen.cc.errors import CompileError
from gradkiln.codegen.cc.types import BOOL, INT, LONG, SIZE, VOID, Integer, Pointer, Type, common_integer, promoted


class _Operator(NamedTuple):
    signed: str
    unsigned: str
    fold: Callable[[int, int], int]


def _quotient(a: int, b: int) -> int:
    """Divide, rounding towards zero."""
    if b == 0:
        raise CompileError("a constant is divided by zero")
    return a // b if (a < 0) == (b < 0) else -(-a // b)


_ARITHMETIC = {
    "+": _Operator("add", "add", operator.add),
    "-": _Operator("sub", "sub", operator.sub),
    "*": _Operator("mul", "mul", operator.mul),
    "/": _Operator("sdiv", "udiv", _quotient),
    "%": _Operator("srem", "urem", lambda a, b: a - b * _quotient(a, b)),
    "&": _Operator("and", "and", operator.and_),
    "|": _Operator("or", "or", operator.or_),
    "^": _Operator("xor", "xor", operator.xor),
}
_SHIFTS = {
    "<<": _Operator("shl", "shl", operator.lshift),
    ">>": _Operator("ashr", "lshr", operator.rshift),
}
_COMPARISONS = {
    "==": _Operator("icmp eq", "icmp eq", operator.eq),
    "!=": _Operator("icmp ne", "icmp ne", operator.ne),
    "<": _Operator("icmp slt", "icmp ult", operator.lt),
    "<=": _Operator("icmp sle", "icmp ule", operator.le),
    ">": _Operator("icmp sgt", "icmp ugt", operator.gt),
    ">=": _Operator("icmp sge", "icmp uge", operator.ge),
}


def is_nonzero(builder: Builder, value: Value) -> str:
    """Return a value's truth as an `i1`."""
    return builder.assign(f"icmp ne {value}, zeroinitializer")


def cast(builder: Builder, value: Value, to: Type) -> Value:
    """Convert as a cast does."""
    if to == value.type:
        return value
    if to == VOID:
        return Value(VOID, "")
    match value.type, to:
        case Integer(), Integer() as narrow if value.number is not None:
            return integer(value.number, narrow)
        case Integer() | Pointer(), Integer(is_bool=True):
            return Value(to, builder.assign(f"zext i1 {is_nonzero(builder, value)} to {to.llvm}"))
        case Integer() as old, Integer() as new if old.bits != new.bits:
            widen = "sext" if old.is_signed else "zext"
            return Value(to, builder.assign(f"{widen if old.bits < new.bits else 'trunc'} {value} to {to.llvm}"))
        case (Integer(), Integer()) | (Pointer(), Pointer()):
            return Value(to, value.operand)
        case Integer(), Pointer() if value.number == 0:
            return Value(to, "null")
        case Integer(), Pointer():
            return Value(to, builder.assign(f"inttoptr {cast(builder, value, SIZE)} to ptr"))
        case Pointer(), Integer():
            return Value(to, builder.assign(f"ptrtoint {value} to {to.llvm}"))
    raise CompileError(f"{value.type} cannot be converted to {to}")


def convert(builder: Builder, value: Value, to: Type) -> Value:
    """Convert as assignment does."""
    match value.type, to:
        case Pointer(old), Pointer(new):
            needs_cast = old != new and VOID not in (old, new)
        case Integer(), Pointer():
            needs_cast = value.number != 0
        case Pointer(), Integer():
            needs_cast = to != BOOL
        case _:
            needs_cast = False
    if needs_cast:
        raise CompileError(f"{value.type} needs a cast to become {to}")
    return cast(builder, value, to)


def common_type(left: Value, right: Value) -> Type:
    """Return the type in which two values are compared, or in which `?:` chooses between them."""
    pointers = [value for value in (left, right) if isinstance(value.type, Pointer)]
    if not pointers:
        return common_integer(left.type, right.type)
    # `void *` wins over another pointer, unless it is only NULL.
    types = [value.type for value in pointers if value.operand != "null"] or [value.type for value in pointers]
    return Pointer(VOID) if Pointer(VOID) in types else types[0]


def _apply(builder: Builder, op: _Operator, left: Value, right: Value) -> str:
    is_signed = isinstance(left.type, Integer) and left.type.is_signed
    return builder.assign(f"{op.signed if is_signed else op.unsigned} {left}, {right.operand}")


def _compare(builder: Builder, op: _Operator, left: Value, right: Value) -> Value:
    type = common_type(left, right)
    left, right = convert(builder, left, type), convert(builder, right, type)
    if left.number is not None and right.number is not None:
        return integer(op.fold(left.number, right.number))
    return Value(INT, builder.assign(f"zext i1 {_apply(builder, op, left, right)} to {INT.llvm}"))


def _calculate(builder: Builder, op: _Operator, left: Value, right: Value, type: Integer) -> Value:
    left, right = convert(builder, left, type), convert(builder, right, type)
    if left.number is not None and right.number is not None:
        return integer(op.fold(left.number, right.number), type)
    return Value(type, _apply(builder, op, left, right))


def _advance(builder: Builder, pointer: Value, element: Type, count: Value) -> Value:
    return Value(pointer.type, builder.assign(f"getelementptr [{element.size} x i8], {pointer}, {count}"))


def binary(builder: Builder, symbol: str, left: Value, right: Value) -> Value:
    """Apply a binary operator other than `&&` and `||`."""
    if symbol in _COMPARISONS:
        return _compare(builder, _COMPARISONS[symbol], left, right)
    if symbol in _SHIFTS:
        type = promoted(left.type)
        if right.number is not None and not 0 <= right.number < type.bits:
            raise CompileError(f"{type} cannot be shifted by {right.number}")
        return _calculate(builder, _SHIFTS[symbol], left, right, type)
    match left.type, symbol, right.type:
        case Pointer(element), "+", Integer():
            return _advance(builder, left, element, cast(builder, right, LONG))
        case Integer(), "+", Pointer():
            return binary(builder, "+", right, left)
        case Pointer(element), "-", Integer():
            return _advance(builder, left, element, binary(builder, "-", integer(0), cast(builder, right, LONG)))
        case Pointer(element), "-", Pointer(other) if element == other:
            distance = binary(builder, "-", cast(builder, left, LONG), cast(builder, right, LONG))
            return binary(builder, "/", distance, integer(element.size, LONG))
    return _calculate(builder, _ARITHMETIC[symbol], left, right, common_integer(left.type, right.type))
