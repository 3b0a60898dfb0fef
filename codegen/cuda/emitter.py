"""Writes a kernel as Python source, in which every statement is one operation on scalars of stated types.

numba widens integers and NumPy does not, so each result is cast. The names that the source uses, apart from `cuda`, are
defined once for the compiler in `ptx.py`, and once for the simulator in `runtime/cuda/simulator.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from gradkiln.codegen.loops.builder import FunctionBuilder, Mutable
from gradkiln.codegen.loops.registers import Register
from gradkiln.ir.types import BOOL, I64, U8, DType, Scalar, convert_scalar

# The instructions that Python has an operator for. The others are functions of the same name.
_OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shl": "<<",
    "ashr": ">>",
    "fadd": "+",
    "fsub": "-",
    "fcmp oeq": "==",
    "fcmp olt": "<",
    "fcmp ole": "<=",
    "icmp eq": "==",
    "icmp slt": "<",
    "icmp ult": "<",
    "icmp sle": "<=",
    "icmp ule": "<=",
}
# A second operand that changes nothing, and one that makes the result 0. Index arithmetic is full of these.
_IDENTITY = {"add": 0, "sub": 0, "mul": 1, "udiv": 1}
_GIVES_ZERO = {"mul": 0, "urem": 1}


def type_name(dtype: DType) -> str:
    """Return the name of a register's type. A narrow float is held as its bits."""
    if dtype.is_narrow:
        return "i16"
    return "boolean" if dtype is BOOL else dtype.short


class Reg(Register):
    """A scalar register, which never changes. `known` is its value, if it is a constant."""

    __slots__ = ("dtype", "fn", "known", "ref")
    fn: Function
    lanes = 1

    def __init__(self, fn: Function, ref: str, dtype: DType, known: Scalar | None = None) -> None:
        self.fn = fn
        self.ref = ref
        self.dtype = dtype
        self.known = known

    def __str__(self) -> str:
        return self.ref

    def _simplified(self, instruction: str, b: Reg) -> Reg | None:
        """Return the result of an integer instruction, if a constant operand makes it simpler."""
        if b.known is None:
            # Put a constant second.
            return b.binary(instruction, self) if instruction in ("add", "mul") and self.known is not None else None
        if b.known == _IDENTITY.get(instruction):
            return self
        if b.known == _GIVES_ZERO.get(instruction) or (instruction == "mul" and self.known == 0):
            return self.like(0)
        return None

    def binary(self, instruction: str, other: Reg | Scalar, dtype: DType | None = None) -> Reg:
        """Apply an instruction of two operands."""
        b = self.like(other)
        result = dtype or self.dtype
        if simplified := self._simplified(instruction, b):
            return simplified
        if instruction == "fcmp uno":
            return self.fn.value(f"({self} != {self}) | ({b} != {b})", BOOL)
        if instruction in ("fmul", "fdiv"):
            # As calls, they are rounded by themselves instead of being fused with an addition.
            return self.intrinsic(instruction, b)
        # numba lets the optimizer assume that + and - do not overflow 64 bits.
        if instruction not in _OPERATORS or (result is I64 and instruction in ("add", "sub")):
            return self.fn.value(f"{instruction}({self}, {b})", result)
        expression = f"{self} {_OPERATORS[instruction]} {b}"
        is_integer = not (result is BOOL or result.is_floating_point)
        return self.fn.value(f"{type_name(result)}({expression})" if is_integer else expression, result)

    def intrinsic(self, name: str, *others: Reg | Scalar) -> Reg:
        """Call a function of floats of one type."""
        operands = ", ".join(map(str, (self, *map(self.like, others))))
        return self.fn.value(f"{name}_{self.dtype.short}({operands})", self.dtype)

    def convert(self, instruction: str, dtype: DType) -> Reg:
        """Apply a conversion."""
        source = f"u16({self})" if self.dtype.is_narrow else self.ref
        if instruction == "bitcast" and self.dtype.is_floating_point != dtype.is_floating_point:
            return self.fn.value(f"bitcast({source}, {type_name(dtype)})", dtype)
        return self.fn.value(f"{type_name(dtype)}({source})", dtype)

    def select(self, a: Reg | Scalar, b: Reg | Scalar) -> Reg:
        """Choose `a` if this is true, and otherwise `b`. At most one may be a number."""
        model = next(x for x in (a, b) if isinstance(x, Reg))
        if self.known is not None:
            return model.like(a if self.known else b)
        return self.fn.value(f"select({self}, {model.like(a)}, {model.like(b)})", model.dtype)

    def negated(self) -> Reg:
        """Flip the sign of a float."""
        return self.fn.value(f"-{self}", self.dtype)


class Variable(NamedTuple):
    """A scalar that can be set again."""

    slot: str
    like: Reg

    def get(self) -> Reg:
        """Return the present value."""
        return self.like.fn.value(self.slot, self.like.dtype, is_pure=False)

    def set(self, value: Reg | Scalar) -> None:
        """Replace the value."""
        self.like.fn.emit(f"{self.slot} = {self.like.like(value)}")

    def add_product(self, a: Reg, b: Reg) -> None:
        """Add a product, with one rounding. One statement, since numba's time goes with their number."""
        kind = a.dtype.short
        if a.dtype.is_floating_point:
            total = f"fmuladd_{kind}({a}, {b}, {self.slot})"
        else:
            total = f"{kind}(add(i64({self.slot}), i64({a} * {b})))"
        a.fn.emit(f"{self.slot} = {total}")


class Memory(NamedTuple):
    """Elements in global, shared or local memory. A boolean is stored as a byte."""

    fn: Function
    ref: str
    dtype: DType

    def load(self, index: Reg | int) -> Reg:
        """Read an element."""
        element = f"{self.ref}[{index}]"
        return self.fn.value(f"{element} != 0" if self.dtype is BOOL else element, self.dtype, is_pure=False)

    def store(self, index: Reg | int, value: Reg) -> None:
        """Write an element."""
        stored = f"u8({value})" if self.dtype is BOOL else value
        self.fn.emit(f"{self.ref}[{index}] = {stored}")


def _stored_name(dtype: DType) -> str:
    return type_name(U8 if dtype is BOOL else dtype)


class Function(FunctionBuilder[Reg]):
    """The body of a kernel under construction. `index` is the type of its indices."""

    def __init__(self, index: DType) -> None:
        self.index = index
        self._head: list[str] = []
        self._lines: list[str] = []
        # The pure expressions that each open scope has evaluated, with the names of their results.
        self._scopes: list[dict[str, str]] = [{}]
        self._constants: dict[str, str] = {}
        self.thread = self.value(f"{index.short}(cuda.threadIdx.x)", index)
        self.block = self.value(f"{index.short}(cuda.blockIdx.x)", index)

    def body(self) -> str:
        """Return the indented statements."""
        return "".join(f"    {line}\n" for line in (*self._head, *self._lines))

    def emit(self, line: str) -> None:
        """Append a statement."""
        self._lines.append("    " * (len(self._scopes) - 1) + line)

    def value(self, expression: str, dtype: DType, *, is_pure: bool = True) -> Reg:
        """Evaluate an expression. A pure one that an open scope has evaluated is not evaluated again."""
        for scope in self._scopes:
            if expression in scope:
                return Reg(self, scope[expression], dtype)
        name = f"v{len(self._lines)}"
        self.emit(f"{name} = {expression}")
        if is_pure:
            self._scopes[-1][expression] = name
        return Reg(self, name, dtype)

    def _declared(self, prefix: str, expression: str) -> str:
        """Evaluate an expression at the top of the function, and return its name."""
        name = f"{prefix}{len(self._head)}"
        self._head.append(f"{name} = {expression}")
        return name

    def constant(self, value: Scalar, dtype: DType | None = None, lanes: int = 1) -> Reg:
        """Return a number, by default as an index."""
        dtype = dtype or self.index
        value = convert_scalar(value, dtype)
        literal = dtype.numpy.type(value).view("i2") if dtype.is_narrow else value
        expression = f"{type_name(dtype)}({literal})"
        if expression not in self._constants:
            self._constants[expression] = self._declared("c", expression)
        return Reg(self, self._constants[expression], dtype, value)

    def variable(self, initial: Reg) -> Variable:
        """Return a scalar that can be set again."""
        variable = Variable(f"s{len(self._lines)}", initial)
        variable.set(initial)
        return variable

    def pointer(self, address: str, dtype: DType) -> Memory:
        """Return the global memory at an address."""
        return Memory(self, self._declared("p", f"pointer({address}, {_stored_name(dtype)})"), dtype)

    def shared(self, count: int, dtype: DType) -> Memory:
        """Return memory that the threads of a block share."""
        # `chip` is `cuda` but for the simulator, which has its own shared memory.
        array = f"chip.shared.array({count}, {_stored_name(dtype)}, alignment=ALIGNMENT)"
        return Memory(self, self._declared("shared", array), dtype)

    def local(self, count: int, dtype: DType) -> Memory:
        """Return memory of the thread's own, which unlike registers can be indexed."""
        return Memory(self, self._declared("local", f"cuda.local.array({count}, {_stored_name(dtype)})"), dtype)

    def barrier(self) -> None:
        """Wait for every thread of the block, and then see what they wrote. All of them must come here."""
        self.emit("cuda.syncthreads()")

    @contextmanager
    def _indented(self, header: str) -> Iterator[None]:
        self.emit(header)
        self._scopes.append({})
        self.emit("pass")
        yield
        self._scopes.pop()

    def when(self, condition: Reg) -> AbstractContextManager[None]:
        """Run the enclosed code only if a condition holds."""
        return self._indented(f"if {condition}:")

    @contextmanager
    def repeat(self, condition: Callable[[], Reg]) -> Iterator[None]:
        """Run the enclosed code for as long as a condition holds."""
        holds = self.variable(condition())
        with self._indented(f"while {holds.slot}:"):
            yield
            holds.set(condition())

    def _while_below(self, index: Mutable[Reg], stop: Reg | int) -> AbstractContextManager[None]:
        return self._indented(f"while {index.slot} < {self.integer(stop)}:")
