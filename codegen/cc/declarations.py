"""Turns the syntax of declarations into types, and keeps what each name means."""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pycparser import c_ast

from gradkiln.codegen.cc.builder import Place, Value, integer
from gradkiln.codegen.cc.errors import CompileError, located
from gradkiln.codegen.cc.types import BOOL, INT, VOID, Array, Atomic, Function, Integer, Pointer, Struct, Type

# A node of pycparser's syntax tree.
Node = Any

# By the words that remain without `signed` and `unsigned`, in alphabetical order.
_INTEGER_BITS = {
    "char": 8,
    "short": 16,
    "int short": 16,
    "": 32,
    "int": 32,
    "long": 64,
    "int long": 64,
    "long long": 64,
    "int long long": 64,
}


def unsupported(node: Node) -> CompileError:
    """Return the error for syntax outside the subset."""
    return CompileError(f"{type(node).__name__} is not supported here")


def parameters_of(function: Node) -> list[Node]:
    """Return the declarations of a function declarator's parameters. `(void)` has none."""
    if function.args is None:
        raise CompileError("a function without parameters must say (void)")
    match function.args.params:
        case [c_ast.Typename(type=c_ast.TypeDecl(type=c_ast.IdentifierType(names=["void"])))]:
            return []
    return [node for node in function.args.params if not isinstance(node, c_ast.EllipsisParam)]


class Scope:
    """The names that are visible at a point of a file. `evaluate` gives the value of a constant expression."""

    def __init__(self, evaluate: Callable[[Node], int]) -> None:
        # A variable or function is a place, an enumerator a value, and a typedef a type.
        self.names: ChainMap[str, Place | Value | Type] = ChainMap()
        self._evaluate = evaluate
        self._structs: dict[str, Struct] = {}
        self._enums: dict[str, Integer] = {}
        # The declarators of `struct { ... } a, b;` share one node, and so one type.
        self._defined: dict[Node, Struct] = {}

    @property
    def _is_in_block(self) -> bool:
        return len(self.names.maps) > 1

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        """Forget afterwards the names that are declared within."""
        self.names = self.names.new_child()
        yield
        self.names = self.names.parents

    def type_of(self, node: Node) -> Type:
        """Return the type that a declaration, a declarator or a type name stands for."""
        qualifiers = set(getattr(node, "quals", ()))
        if refused := qualifiers - {"const", "restrict", "_Atomic"}:
            raise CompileError(f"{min(refused)} is not supported")
        match node:
            case c_ast.Decl() if node.bitsize or node.align:
                raise CompileError("bit-fields are not supported, and _Alignas only on members")
            case c_ast.Decl() | c_ast.Typedef() | c_ast.Typename():
                return self.type_of(node.type)
            case c_ast.TypeDecl() if "_Atomic" in qualifiers:
                if isinstance(type := self.type_of(node.type), Integer):
                    return Atomic(type)
                raise CompileError(f"only integers can be _Atomic, not {type}")
            case c_ast.TypeDecl():
                return self.type_of(node.type)
            case c_ast.PtrDecl() if "_Atomic" not in qualifiers:
                return Pointer(self.type_of(node.type))
            case c_ast.ArrayDecl():
                return Array(self.type_of(node.type), self._evaluate(node.dim) if node.dim else None)
            case c_ast.FuncDecl():
                parameters = tuple(self._parameter(each) for each in parameters_of(node))
                is_variadic = isinstance(node.args.params[-1], c_ast.EllipsisParam)
                return Function(self.type_of(node.type), parameters, is_variadic)
            case c_ast.IdentifierType():
                return self._named(node.names)
            case c_ast.Struct(decls=[_, *_]) | c_ast.Enum(values=c_ast.EnumeratorList()) if self._is_in_block:
                raise CompileError("a type cannot be defined within a function")
            case c_ast.Struct():
                return self._struct(node)
            case c_ast.Enum():
                return self._enum(node)
        raise unsupported(node)

    def _named(self, words: Sequence[str]) -> Type:
        name = " ".join(sorted(word for word in words if word not in ("signed", "unsigned")))
        if name in _INTEGER_BITS:
            return Integer(_INTEGER_BITS[name], is_signed="unsigned" not in words)
        type = {"void": VOID, "_Bool": BOOL}.get(name) or self.names.get(name)
        if not isinstance(type, Type):
            raise CompileError(f"the type {' '.join(words)} is not supported")
        return type

    def _parameter(self, node: Node) -> Type:
        match type := self.type_of(node):
            case Array():
                return Pointer(type.element)
            case Function():
                return Pointer(type)
        return type

    def _member(self, node: Node) -> tuple[str, Type, int]:
        with located(node.coord):
            if not isinstance(node, c_ast.Decl) or not node.name or node.bitsize:
                raise CompileError("a member must have a name, and bit-fields are not supported")
            type = self.type_of(node.type)
            return node.name, type, max([type.alignment, *(self._evaluate(each.alignment) for each in node.align)])

    def _struct(self, node: Node) -> Struct:
        if node in self._defined:
            return self._defined[node]
        struct = self._structs.setdefault(node.name, Struct(node.name)) if node.name else Struct("(unnamed)")
        if node.decls:
            struct.define([self._member(each) for each in node.decls])
            self._defined[node] = struct
        return struct

    def _enum(self, node: Node) -> Type:
        number, is_signed = 0, False
        for enumerator in node.values.enumerators if node.values else ():
            if enumerator.value:
                number = self._evaluate(enumerator.value)
            if INT.wrap(number) != number:
                raise CompileError(f"{enumerator.name} does not fit an int")
            self.names[enumerator.name] = integer(number)
            is_signed = is_signed or number < 0
            number += 1
        # As in gcc, the enumerators are `int`, but the type is unsigned unless one of them is negative.
        type = Integer(INT.bits, is_signed)
        return self._enums.setdefault(node.name, type) if node.name else type
