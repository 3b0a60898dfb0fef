"""Writes the LLVM text of one file: its functions, its data, and the declarations of what it uses from outside."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gradkiln.codegen.cc.builder import Place, Value, integer, prototype
from gradkiln.codegen.cc.errors import CompileError
from gradkiln.codegen.cc.types import CHAR, Array, Function, Integer, Pointer, Struct, Type

# The constants within an object, each with its offset. All other bytes are zero.
Scalars = Iterable[tuple[int, Value]]


def _aggregate(size: int, scalars: Scalars) -> str:
    """Return an object as a packed LLVM struct, whose layout therefore is ours on any target."""
    fields, end = [], 0
    for offset, value in sorted(dict(scalars).items()):
        if offset > end:
            fields.append((f"[{offset - end} x i8]", "zeroinitializer"))
        fields.append((value.type.llvm, value.operand))
        end = offset + value.type.size
    if size > end:
        fields.append((f"[{size - end} x i8]", "zeroinitializer"))
    types = ", ".join(type for type, _ in fields)
    return f"<{{ {types} }}> <{{ {', '.join(f'{type} {operand}' for type, operand in fields)} }}>"


class Module:
    """The global symbols of a file."""

    def __init__(self) -> None:
        self._symbols: dict[str, str] = {}
        self._constants: dict[str, str] = {}

    def __str__(self) -> str:
        return "\n".join([*self._symbols.values(), ""])

    def declare(self, symbol: str, type: Function) -> None:
        """Declare a function, in case this file does not define it."""
        self._symbols.setdefault(symbol, f"declare {prototype(type, symbol)}")

    def define(self, symbol: str, definition: str) -> None:
        """Add the text of a function or of a variable."""
        if not self._symbols.get(symbol, "declare").startswith("declare"):
            raise CompileError(f"{symbol[1:]} is defined twice")
        self._symbols[symbol] = definition

    def define_variable(self, place: Place, scalars: Scalars, is_constant: bool) -> None:
        """Add a variable that only this file sees."""
        kind, contents = "constant" if is_constant else "global", _aggregate(place.type.size, scalars)
        self.define(place.address, f"{place.address} = internal {kind} {contents}, align {place.type.alignment}")

    def _constant(self, contents: str, alignment: int) -> str:
        definition = f"private unnamed_addr constant {contents}, align {alignment}"
        if definition not in self._constants:
            symbol = self._constants[definition] = f"@.constant{len(self._constants)}"
            self.define(symbol, f"{symbol} = {definition}")
        return self._constants[definition]

    def string(self, data: bytes) -> Place:
        """Return an array of these bytes and a zero. Every byte is escaped, so that no text can become code."""
        type = Array(CHAR, len(data) + 1)
        escaped = "\\" + (data + b"\0").hex("\\")
        return Place(type, self._constant(f'[{type.size} x i8] c"{escaped}"', 1))

    def scalars_of(self, type: Type, data: Any, offset: int = 0) -> Iterator[tuple[int, Value]]:
        """Lay Python data out as an object of a C type.

        A struct takes a dict with exactly its members. A pointer takes None, a list of what it points to, a string or
        bytes for `char *`, or the symbol of a function that another module defines.
        """
        match type, data:
            case Integer() as kind, int() if kind.wrap(data) == data:
                yield offset, integer(data, kind)
            case Struct() as struct, Mapping() if data.keys() == struct.members.keys():
                for name, member in struct.members.items():
                    yield from self.scalars_of(member.type, data[name], offset + member.offset)
            case Pointer(target), _:
                yield offset, Value(type, self._address_of(target, data))
            case _:
                raise CompileError(f"{type} cannot hold {data!r:.200}")

    def _address_of(self, target: Type, data: Any) -> str:
        match data:
            case None:
                return "null"
            case str() if isinstance(target, Function):
                self.declare(f"@{data}", target)
                return f"@{data}"
            case str() if target == CHAR:
                return self.string(data.encode(errors="backslashreplace")).address
            case bytes() if target == CHAR:
                return self.string(data).address
            case list():
                scalars: list[tuple[int, Value]] = []
                for index, element in enumerate(data):
                    scalars += self.scalars_of(target, element, index * target.size)
                return self._constant(_aggregate(len(data) * target.size, scalars), target.alignment)
        raise CompileError(f"{Pointer(target)} cannot hold {data!r:.200}")
