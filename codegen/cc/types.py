"""C's types under LP64: their sizes, their layouts, and their names in LLVM."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from gradkiln.codegen.cc.errors import CompileError


class Type:
    """A C type, without `const`."""

    @property
    def size(self) -> int:
        """What `sizeof` gives."""
        raise CompileError(f"{self} has no size")

    @property
    def alignment(self) -> int:
        """What `_Alignof` gives."""
        return self.size

    @property
    def llvm(self) -> str:
        """The type of the register that holds a value. Arrays and structs are only ever in memory."""
        raise CompileError(f"{self} cannot be used as a value")


@dataclass(frozen=True)
class Void(Type):
    """`void`."""

    def __str__(self) -> str:
        return "void"


@dataclass(frozen=True)
class Integer(Type):
    """An integer type. `long` and `long long` are the same."""

    bits: int
    is_signed: bool
    is_bool: bool = False

    def __str__(self) -> str:
        return "bool" if self.is_bool else f"{'int' if self.is_signed else 'uint'}{self.bits}_t"

    @property
    def size(self) -> int:
        """What `sizeof` gives."""
        return self.bits // 8

    @property
    def llvm(self) -> str:
        """LLVM's integers have no sign."""
        return f"i{self.bits}"

    def wrap(self, number: int) -> int:
        """Return what a number becomes when it is converted to this type."""
        if self.is_bool:
            return int(number != 0)
        least = -(1 << self.bits - 1) if self.is_signed else 0
        return (number - least) % (1 << self.bits) + least


@dataclass(frozen=True)
class Atomic(Type):
    """An `_Atomic` integer. It has no `llvm` type, so only the atomic functions can read or write it."""

    integer: Integer

    def __str__(self) -> str:
        return f"_Atomic {self.integer}"

    @property
    def size(self) -> int:
        """What `sizeof` gives."""
        return self.integer.size


@dataclass(frozen=True)
class Pointer(Type):
    """A pointer."""

    target: Type

    def __str__(self) -> str:
        return f"{self.target} *"

    @property
    def size(self) -> int:
        """What `sizeof` gives."""
        return 8

    @property
    def llvm(self) -> str:
        """LLVM's pointers have no target."""
        return "ptr"


@dataclass(frozen=True)
class Array(Type):
    """An array. `length` is None for `[]`."""

    element: Type
    length: int | None

    def __str__(self) -> str:
        return f"{self.element}[{'' if self.length is None else self.length}]"

    @property
    def size(self) -> int:
        """What `sizeof` gives."""
        return super().size if self.length is None else self.length * self.element.size

    @property
    def alignment(self) -> int:
        """That of an element."""
        return self.element.alignment


@dataclass(frozen=True)
class Function(Type):
    """A function's prototype."""

    result: Type
    parameters: tuple[Type, ...]
    is_variadic: bool = False

    def __str__(self) -> str:
        return f"{self.result} ({', '.join(map(str, self.parameters))})"


class Member(NamedTuple):
    """A member of a struct, so many bytes from its start."""

    type: Type
    offset: int


class Struct(Type):
    """A struct. It is incomplete until `define` is called, and equal only to itself."""

    def __init__(self, tag: str) -> None:
        self.tag = tag
        self.members: dict[str, Member] = {}
        self._size = self._alignment = 0

    def __str__(self) -> str:
        return f"struct {self.tag}"

    def define(self, members: Iterable[tuple[str, Type, int]]) -> None:
        """Lay out members, each given by its name, type and alignment."""
        if self.members:
            raise CompileError(f"{self} is defined twice")
        end = 0
        for name, type, alignment in members:
            offset = end + -end % alignment
            self.members[name] = Member(type, offset)
            is_flexible = isinstance(type, Array) and type.length is None
            end = offset if is_flexible else offset + type.size
            self._alignment = max(self._alignment, alignment)
        self._size = end + -end % self._alignment

    def member(self, name: str) -> Member:
        """Return a member by its name."""
        if name not in self.members:
            raise CompileError(f"{self} has no member {name}")
        return self.members[name]

    @property
    def size(self) -> int:
        """What `sizeof` gives."""
        return self._size or super().size

    @property
    def alignment(self) -> int:
        """That of the most aligned member."""
        return self._alignment or super().alignment


VOID = Void()
BOOL = Integer(8, is_signed=False, is_bool=True)
CHAR = Integer(8, is_signed=True)
INT = Integer(32, is_signed=True)
LONG = Integer(64, is_signed=True)
SIZE = Integer(64, is_signed=False)


def promoted(type: Type) -> Integer:
    """Apply the integer promotions."""
    if not isinstance(type, Integer):
        raise CompileError(f"expected an integer, but got {type}")
    return INT if type.bits < INT.bits else type


def common_integer(left: Type, right: Type) -> Integer:
    """Apply the usual arithmetic conversions: the wider type wins, and at one width the unsigned."""
    return max(promoted(left), promoted(right), key=lambda type: (type.bits, not type.is_signed))
