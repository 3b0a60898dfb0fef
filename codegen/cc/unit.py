"""Lowers a translation unit: the typedefs, functions and variables of one preprocessed file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pycparser import c_ast, c_parser

from gradkiln.codegen.cc.builder import Builder, Place, Value, prototype
from gradkiln.codegen.cc.declarations import Node, Scope, parameters_of, unsupported
from gradkiln.codegen.cc.errors import CompileError, located
from gradkiln.codegen.cc.expressions import Expressions
from gradkiln.codegen.cc.initialisers import completed, flattened
from gradkiln.codegen.cc.intrinsics import LLVM_NAMES, MACHINE_CODE
from gradkiln.codegen.cc.module import Module
from gradkiln.codegen.cc.statements import lower_body
from gradkiln.codegen.cc.types import LONG, Function, Type


def _is_const(declarator: Node) -> bool:
    """Whether the declared object itself is `const`, rather than what it points to."""
    return _is_const(declarator.type) if isinstance(declarator, c_ast.ArrayDecl) else "const" in declarator.quals


class _Unit:
    def __init__(self, data: Mapping[str, Any]) -> None:
        self.module = Module()
        self._data = data
        self._scope = Scope(self._constant_integer)
        self._static_functions: set[str] = set()

    def _constant(self, node: Node, type: Type) -> Value:
        builder = Builder()
        value = Expressions(self.module, self._scope, builder).converted(node, type)
        if not builder.is_empty:
            raise CompileError("expected a constant")
        return value

    def _constant_integer(self, node: Node) -> int:
        return int(self._constant(node, LONG).operand)

    def lower(self, node: Node) -> None:
        match node:
            case c_ast.Typedef():
                self._scope.names[node.name] = self._scope.type_of(node)
            case c_ast.FuncDef():
                self._define_function(node)
            case c_ast.Decl():
                type = self._scope.type_of(node)
                if isinstance(type, Function):
                    self._declare_function(node, type)
                elif node.name:
                    self._define_variable(node, completed(type, node.init))
            case _:
                raise unsupported(node)

    def _declare_function(self, node: Node, type: Function) -> str:
        place = Place(type, f"@{LLVM_NAMES.get(node.name, node.name)}")
        if self._scope.names.setdefault(node.name, place) != place:
            raise CompileError(f"{node.name} was declared differently before")
        if "static" in node.storage:
            self._static_functions.add(node.name)
        if code := MACHINE_CODE.get(node.name):
            # LLVM puts a function's prologue data before its first instruction.
            prologue = f"prologue [{len(code)} x i8] [{', '.join(f'i8 {byte}' for byte in code)}]"
            header = f"define internal {prototype(type, place.address)} naked noinline {prologue}"
            self.module.define(place.address, f"{header} {{\n  unreachable\n}}")
        self.module.declare(place.address, type)
        return place.address

    def _define_function(self, node: Node) -> None:
        declaration, type = node.decl, self._scope.type_of(node.decl)
        if not isinstance(type, Function) or type.is_variadic:
            raise CompileError("a variadic function cannot be defined")
        symbol = self._declare_function(declaration, type)
        parameters = [each.name for each in parameters_of(declaration.type)]
        body = lower_body(self.module, self._scope, type, parameters, node.body)
        linkage = "internal" if declaration.name in self._static_functions else "external"
        attributes = "alwaysinline" if "inline" in declaration.funcspec else ""
        self.module.define(symbol, f"define {linkage} {prototype(type, symbol)} {attributes} {{\n{body}\n}}")

    def _define_variable(self, node: Node, type: Type) -> None:
        variable = self._scope.names[node.name] = Place(type, f"@{node.name}")
        is_constant = _is_const(node.type)
        if node.storage == ["static"]:
            initials = flattened(type, node.init) if node.init else ()
            scalars = [(each.offset, self._constant(each.expression, each.type)) for each in initials]
        elif node.storage == ["extern"] and is_constant and node.name in self._data:
            scalars = list(self.module.scalars_of(type, self._data[node.name]))
        else:
            raise CompileError(f"{node.name} must be static, or else extern const and given as data")
        self.module.define_variable(variable, scalars, is_constant)


def lower_unit(text: str, data: Mapping[str, Any]) -> str:
    """Return preprocessed C as LLVM text. `data` has the values of its `extern const` variables."""
    try:
        tree = c_parser.CParser().parse(text)
    except c_parser.ParseError as error:
        raise CompileError(str(error)) from None
    unit = _Unit(data)
    for node in tree.ext:
        with located(node.coord):
            unit.lower(node)
    return str(unit.module)
