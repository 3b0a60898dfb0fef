"""Writes the LLVM text of one function: blocks, memory and calls. Variables are stack slots, which LLVM promotes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from gradkiln.codegen.cc.types import INT, VOID, Function, Integer, Type


class Value(NamedTuple):
    """An integer or a pointer in a register (C's rvalue). `number` is set if it is an integer constant."""

    type: Type
    operand: str
    number: int | None = None

    def __str__(self) -> str:
        return f"{self.type.llvm} {self.operand}"


class Place(NamedTuple):
    """An object or a function at an address (C's lvalue)."""

    type: Type
    address: str


def integer(number: int, type: Integer = INT) -> Value:
    """Return a constant, wrapped into the range of its type."""
    number = type.wrap(number)
    return Value(type, str(number), number)


def _extension(type: Type) -> str:
    """Return the attribute with which a narrow argument or result fills its register, as C compilers expect."""
    if isinstance(type, Integer) and type.bits < INT.bits:
        return "signext " if type.is_signed else "zeroext "
    return ""


def _result(type: Function) -> str:
    return "void" if type.result == VOID else _extension(type.result) + type.result.llvm


def prototype(type: Function, symbol: str) -> str:
    """Return what follows `define` or `declare`. The parameters are `%p0`, `%p1` and so on."""
    parameters = [f"{each.llvm} {_extension(each)}%p{number}" for number, each in enumerate(type.parameters)]
    if type.is_variadic:
        parameters.append("...")
    return f"{_result(type)} {symbol}({', '.join(parameters)})"


class Builder:
    """The body of a function under construction. There is always an open block, though it may be unreachable."""

    def __init__(self) -> None:
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def __str__(self) -> str:
        return "\n".join([*self._slots, *self._lines])

    @property
    def is_empty(self) -> bool:
        """Whether nothing has been emitted, so that all values so far are constants."""
        return not self._lines

    def emit(self, instruction: str) -> None:
        """Append an instruction that has no result."""
        self._lines.append(f"  {instruction}")

    def assign(self, instruction: str) -> str:
        """Append an instruction, and return the name of its result."""
        name = f"%v{next(self._numbers)}"
        self.emit(f"{name} = {instruction}")
        return name

    def label(self) -> str:
        """Return the name for a new block."""
        return f"b{next(self._numbers)}"

    def enter(self, label: str) -> None:
        """Begin a block, into which the open one falls."""
        self.emit(f"br label %{label}")
        self._lines.append(f"{label}:")

    def terminate(self, instruction: str) -> None:
        """End the open block."""
        self.emit(instruction)
        self._lines.append(f"{self.label()}:")

    def jump(self, label: str) -> None:
        """Go to a block."""
        self.terminate(f"br label %{label}")

    def branch(self, condition: str, if_true: str, if_false: str) -> None:
        """Go to one of two blocks, by an `i1`."""
        self.terminate(f"br i1 {condition}, label %{if_true}, label %{if_false}")

    def slot(self, type: Type) -> Place:
        """Return new memory on the stack."""
        name = f"%v{next(self._numbers)}"
        self._slots.append(f"  {name} = alloca [{type.size} x i8], align {type.alignment}")
        return Place(type, name)

    def part(self, whole: Place, type: Type, offset: int) -> Place:
        """Return the object that lies `offset` bytes into another."""
        return Place(type, self.assign(f"getelementptr i8, ptr {whole.address}, i64 {offset}"))

    def load(self, place: Place) -> Value:
        """Read an integer or a pointer."""
        type = place.type
        return Value(type, self.assign(f"load {type.llvm}, ptr {place.address}, align {type.alignment}"))

    def store(self, place: Place, value: Value) -> None:
        """Write a value of the place's type."""
        self.emit(f"store {value}, ptr {place.address}, align {place.type.alignment}")

    def clear(self, place: Place) -> None:
        """Fill an object with zeros."""
        self.emit(f"call void @llvm.memset.p0.i64(ptr {place.address}, i8 0, i64 {place.type.size}, i1 false)")

    def copy(self, to: str, source: str, size: Value) -> None:
        """Copy bytes between addresses that are equal or do not overlap."""
        self.emit(f"call void @llvm.memcpy.p0.p0.i64(ptr {to}, ptr {source}, {size}, i1 false)")

    def call(self, type: Function, address: str, arguments: Sequence[Value]) -> Value:
        """Call a function with arguments that have been converted."""
        signature = f"({', '.join(each.llvm for each in type.parameters)}, ...) " if type.is_variadic else ""
        passed = ", ".join(f"{each.type.llvm} {_extension(each.type)}{each.operand}" for each in arguments)
        instruction = f"call {_result(type)} {signature}{address}({passed})"
        if type.result == VOID:
            self.emit(instruction)
            return Value(VOID, "")
        return Value(type.result, self.assign(instruction))
