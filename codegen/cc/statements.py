"""Lowers the body of a function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pycparser import c_ast

from gradkiln.codegen.cc.builder import Builder, Value
from gradkiln.codegen.cc.declarations import Node, Scope, unsupported
from gradkiln.codegen.cc.errors import CompileError, located
from gradkiln.codegen.cc.expressions import Expressions
from gradkiln.codegen.cc.initialisers import completed, flattened
from gradkiln.codegen.cc.module import Module
from gradkiln.codegen.cc.types import VOID, Function, Type


class _Loop(NamedTuple):
    """Where `continue` and `break` go."""

    next: str
    end: str


class _Statements:
    def __init__(self, module: Module, scope: Scope, builder: Builder, result: Type) -> None:
        self._scope, self._builder, self._result = scope, builder, result
        self._expressions = Expressions(module, scope, builder)
        self._loops: list[_Loop] = []

    def lower(self, node: Node | None) -> None:
        if node is None:
            return
        with located(node.coord):
            match node:
                case c_ast.Compound():
                    with self._scope.block():
                        for item in node.block_items or ():
                            self.lower(item)
                case c_ast.DeclList():
                    for declaration in node.decls:
                        self.lower(declaration)
                case c_ast.Decl():
                    self._declare(node)
                case c_ast.If():
                    self._if(node)
                case c_ast.While():
                    self._loop(node.cond, node.stmt)
                case c_ast.DoWhile():
                    self._loop(node.cond, node.stmt, tests_first=False)
                case c_ast.For():
                    with self._scope.block():
                        self.lower(node.init)
                        self._loop(node.cond, node.stmt, node.next)
                case c_ast.Break() if self._loops:
                    self._builder.jump(self._loops[-1].end)
                case c_ast.Continue() if self._loops:
                    self._builder.jump(self._loops[-1].next)
                case c_ast.Return():
                    self._return(node.expr)
                case c_ast.EmptyStatement():
                    pass
                case _:
                    self._expressions.evaluate(node)

    def _declare(self, node: Node) -> None:
        if node.storage:
            raise CompileError(f"{node.storage[0]} is not supported within a function")
        type = completed(self._scope.type_of(node), node.init)
        if not node.name:
            raise unsupported(node.type)
        variable = self._scope.names[node.name] = self._builder.slot(type)
        if isinstance(node.init, c_ast.InitList):
            self._builder.clear(variable)
            for initial in flattened(type, node.init):
                self._expressions.assign(self._builder.part(variable, initial.type, initial.offset), initial.expression)
        elif node.init:
            self._expressions.assign(variable, node.init)

    def _if(self, node: Node) -> None:
        builder = self._builder
        if_true, if_false, end = builder.label(), builder.label(), builder.label()
        self._expressions.branch(node.cond, if_true, if_false)
        builder.enter(if_true)
        self.lower(node.iftrue)
        builder.jump(end)
        builder.enter(if_false)
        self.lower(node.iffalse)
        builder.enter(end)

    def _loop(self, condition: Node | None, body: Node, step: Node | None = None, tests_first: bool = True) -> None:
        builder = self._builder
        test, start, loop = builder.label(), builder.label(), _Loop(builder.label(), builder.label())
        builder.jump(test if tests_first else start)
        builder.enter(test)
        if condition:
            self._expressions.branch(condition, start, loop.end)
        builder.enter(start)
        self._loops.append(loop)
        self.lower(body)
        self._loops.pop()
        builder.enter(loop.next)
        self.lower(step)
        builder.jump(test)
        builder.enter(loop.end)

    def _return(self, result: Node | None) -> None:
        if (result is None) != (self._result == VOID):
            raise CompileError(f"the function returns {self._result}")
        self._builder.terminate(f"ret {self._expressions.converted(result, self._result) if result else 'void'}")


def lower_body(module: Module, scope: Scope, type: Function, parameters: Sequence[str], body: Node) -> str:
    """Return the instructions of a function whose parameters have these names."""
    builder = Builder()
    with scope.block():
        for number, (name, parameter) in enumerate(zip(parameters, type.parameters, strict=True)):
            variable = scope.names[name] = builder.slot(parameter)
            builder.store(variable, Value(parameter, f"%p{number}"))
        _Statements(module, scope, builder, type.result).lower(body)
    if type.result == VOID:
        builder.emit("ret void")
    else:
        # Running off the end stops the program, rather than return anything.
        builder.emit("call void @llvm.trap()")
        builder.emit("unreachable")
    return str(builder)
