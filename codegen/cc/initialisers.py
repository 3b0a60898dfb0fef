"""Finds where in an object each expression of its initialiser goes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pycparser import c_ast

from gradkiln.codegen.cc.declarations import Node
from gradkiln.codegen.cc.errors import CompileError
from gradkiln.codegen.cc.types import Array, Member, Struct, Type


class Initial(NamedTuple):
    """An expression for the part of an object that has this type and offset."""

    type: Type
    offset: int
    expression: Node


def completed(type: Type, initialiser: Node | None) -> Type:
    """Give an array that was declared with `[]` the length of its initialiser."""
    if isinstance(type, Array) and type.length is None and isinstance(initialiser, c_ast.InitList):
        return Array(type.element, len(initialiser.exprs))
    return type


def _parts(type: Type) -> Mapping[Any, Member]:
    """Return a struct's members by name, or an array's elements by index."""
    match type:
        case Struct():
            return type.members
        case Array(element, int(length)):
            return {index: Member(element, index * element.size) for index in range(length)}
    raise CompileError(f"{type} cannot be initialised with braces")


def flattened(type: Type, initialiser: Node, offset: int = 0) -> Iterator[Initial]:
    """Yield the expressions of an initialiser. Every array and struct within it needs braces of its own."""
    if not isinstance(initialiser, c_ast.InitList):
        yield Initial(type, offset, initialiser)
        return
    parts = _parts(type)
    keys, position, done = list(parts), 0, set()
    for item in initialiser.exprs:
        match item:
            case c_ast.NamedInitializer(name=[c_ast.ID(name=name)]) if name in parts:
                position, item = keys.index(name), item.expr
            case c_ast.NamedInitializer():
                raise CompileError(f"a designator must name one member of {type}")
        if position == len(keys) or position in done:
            raise CompileError(f"there are too many initialisers for {type}")
        part = parts[keys[position]]
        yield from flattened(part.type, item, offset + part.offset)
        done.add(position)
        position += 1
