"""Lowers expressions: each is a place or a value, and a condition is a pair of branches."""

from __future__ import annotations

from pycparser import c_ast

from gradkiln.codegen.cc.builder import Builder, Place, Value, integer
from gradkiln.codegen.cc.declarations import Node, Scope, unsupported
from gradkiln.codegen.cc.errors import CompileError, located
from gradkiln.codegen.cc.intrinsics import ATOMIC_FUNCTIONS, call_atomic
from gradkiln.codegen.cc.literals import number_literal, string_literal
from gradkiln.codegen.cc.module import Module
from gradkiln.codegen.cc.operators import binary, cast, common_type, convert, is_nonzero
from gradkiln.codegen.cc.types import INT, SIZE, Array, Function, Integer, Pointer, Struct, Type, promoted

# The other unary operators, as a binary one with a constant on its left.
_UNARY = {"+": (0, "+"), "-": (0, "-"), "~": (-1, "^"), "!": (0, "==")}


def _target_of(pointer: Value) -> Place:
    if not isinstance(pointer.type, Pointer):
        raise CompileError(f"expected a pointer, but got {pointer.type}")
    return Place(pointer.type.target, pointer.operand)


class Expressions:
    """Appends the code of expressions to a builder."""

    def __init__(self, module: Module, scope: Scope, builder: Builder) -> None:
        self._module, self._scope, self._builder = module, scope, builder

    def evaluate(self, node: Node) -> Place | Value:
        """Lower an expression, without reading the object that it may designate."""
        with located(node.coord):
            match node:
                case c_ast.ID():
                    return self._named(node.name)
                case c_ast.Constant(type="string"):
                    return self._module.string(string_literal(node.value))
                case c_ast.Constant():
                    return number_literal(node.value)
                case c_ast.StructRef():
                    return self._member(node)
                case c_ast.ArrayRef():
                    return _target_of(binary(self._builder, "+", self.value(node.name), self.value(node.subscript)))
                case c_ast.FuncCall():
                    return self._call(node)
                case c_ast.Cast():
                    return cast(self._builder, self.value(node.expr), self._scope.type_of(node.to_type))
                case c_ast.UnaryOp():
                    return self._unary(node.op, node.expr)
                case c_ast.BinaryOp(op="&&" | "||"):
                    return self._logical(node)
                case c_ast.BinaryOp():
                    return binary(self._builder, node.op, self.value(node.left), self.value(node.right))
                case c_ast.TernaryOp():
                    return self._conditional(node)
                case c_ast.Assignment(op="="):
                    return self.assign(self._place(node.lvalue), node.rvalue)
                case c_ast.Assignment():
                    operand = self.value(node.rvalue)
                    return self._update(self._place(node.lvalue), node.op.removesuffix("="), operand)[1]
            raise unsupported(node)

    def value(self, node: Node) -> Value:
        """Lower an expression to its value. An array or a function decays to a pointer."""
        result = self.evaluate(node)
        if isinstance(result, Value):
            return result
        match result.type:
            case Array(element):
                return Value(Pointer(element), result.address)
            case Function():
                return Value(Pointer(result.type), result.address)
        return self._builder.load(result)

    def converted(self, node: Node, type: Type) -> Value:
        """Lower an expression to a value of a type, as if by assignment."""
        return convert(self._builder, self.value(node), type)

    def assign(self, place: Place, node: Node) -> Place | Value:
        """Store an expression in a place, and return what the assignment gives."""
        if not isinstance(place.type, Struct):
            self._builder.store(place, value := self.converted(node, place.type))
            return value
        source = self.evaluate(node)
        if not isinstance(source, Place) or source.type != place.type:
            raise CompileError(f"{source.type} cannot be converted to {place.type}")
        self._builder.copy(place.address, source.address, integer(place.type.size, SIZE))
        return place

    def branch(self, node: Node, if_true: str, if_false: str) -> None:
        """Go to one of two blocks, evaluating no more of a condition than decides it."""
        match node:
            case c_ast.BinaryOp(op="&&"):
                self.branch(node.left, undecided := self._builder.label(), if_false)
                self._builder.enter(undecided)
                self.branch(node.right, if_true, if_false)
            case c_ast.BinaryOp(op="||"):
                self.branch(node.left, if_true, undecided := self._builder.label())
                self._builder.enter(undecided)
                self.branch(node.right, if_true, if_false)
            case c_ast.UnaryOp(op="!"):
                self.branch(node.expr, if_false, if_true)
            case _:
                value = self.value(node)
                if value.number is None:
                    self._builder.branch(is_nonzero(self._builder, value), if_true, if_false)
                else:
                    self._builder.jump(if_true if value.number else if_false)

    def _named(self, name: str) -> Place | Value:
        meaning = self._scope.names.get(name)
        if not isinstance(meaning, Place | Value):
            raise CompileError(f"{name} is not declared, here or in libc.h")
        return meaning

    def _place(self, node: Node) -> Place:
        if isinstance(result := self.evaluate(node), Value):
            raise CompileError("expected an lvalue")
        return result

    def _member(self, node: Node) -> Place:
        whole = _target_of(self.value(node.name)) if node.type == "->" else self._place(node.name)
        if not isinstance(whole.type, Struct):
            raise CompileError(f"expected a struct, but got {whole.type}")
        return self._builder.part(whole, *whole.type.member(node.field.name))

    def _update(self, place: Place, symbol: str, operand: Value) -> tuple[Value, Value]:
        """Lower a compound assignment, and return the old value and the new."""
        old = self._builder.load(place)
        new = convert(self._builder, binary(self._builder, symbol, old, operand), place.type)
        self._builder.store(place, new)
        return old, new

    def _unary(self, symbol: str, operand: Node) -> Place | Value:
        match symbol:
            case "*":
                return _target_of(self.value(operand))
            case "&":
                place = self._place(operand)
                return Value(Pointer(place.type), place.address)
            case "++" | "--":
                return self._update(self._place(operand), symbol[-1], integer(1))[1]
            # pycparser marks the postfix forms with a p.
            case "p++" | "p--":
                return self._update(self._place(operand), symbol[-1], integer(1))[0]
            case "sizeof":
                return integer(self._type_of(operand).size, SIZE)
            case "_Alignof":
                return integer(self._type_of(operand).alignment, SIZE)
        left, binary_symbol = _UNARY[symbol]
        return binary(self._builder, binary_symbol, integer(left), self.value(operand))

    def _type_of(self, node: Node) -> Type:
        """Return a type by its name, or that of an expression, whose code is thrown away."""
        if isinstance(node, c_ast.Typename):
            return self._scope.type_of(node)
        return Expressions(self._module, self._scope, Builder()).evaluate(node).type

    def _logical(self, node: Node) -> Value:
        builder = self._builder
        result, if_true, end = builder.slot(INT), builder.label(), builder.label()
        builder.store(result, integer(0))
        self.branch(node, if_true, end)
        builder.enter(if_true)
        builder.store(result, integer(1))
        builder.enter(end)
        return builder.load(result)

    def _conditional(self, node: Node) -> Value:
        builder = self._builder
        if_true, if_false, end = builder.label(), builder.label(), builder.label()
        self.branch(node.cond, if_true, if_false)
        # The result's type depends on both arms, so each is converted in a later block of its own.
        arms = {}
        for start, arm in ((if_true, node.iftrue), (if_false, node.iffalse)):
            builder.enter(start)
            arms[conversion := builder.label()] = self.value(arm)
            builder.jump(conversion)
        result = builder.slot(common_type(*arms.values()))
        for conversion, value in arms.items():
            builder.enter(conversion)
            builder.store(result, convert(builder, value, result.type))
            builder.jump(end)
        builder.enter(end)
        return builder.load(result)

    def _call(self, node: Node) -> Value:
        arguments = [self.value(each) for each in node.args.exprs] if node.args else []
        if isinstance(node.name, c_ast.ID) and node.name.name in ATOMIC_FUNCTIONS:
            return call_atomic(self._builder, node.name.name, arguments)
        type, address = _target_of(self.value(node.name))
        if not isinstance(type, Function):
            raise CompileError(f"expected a function, but got {type}")
        count = len(type.parameters)
        if len(arguments) < count or (len(arguments) > count and not type.is_variadic):
            raise CompileError(f"expected {count} arguments, but got {len(arguments)}")
        extra = [promoted(each.type) if isinstance(each.type, Integer) else each.type for each in arguments[count:]]
        passed = [convert(self._builder, *pair) for pair in zip(arguments, [*type.parameters, *extra], strict=True)]
        # It is C's way to read an unaligned word, which must cost one load.
        if address == "@memcpy":
            self._builder.copy(passed[0].operand, passed[1].operand, passed[2])
            return passed[0]
        return self._builder.call(type, address, passed)
