"""Writes a kernel as Python source, in which every statement is one operation on scalars of stated types.

numba widens integers and NumPy does not, so each result is cast. The names that the source uses, apart from `cuda`, are
defined once for the compiler in `ptx.py`, and once for the simulator in `runtime/cuda/simulator.py`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gradkiln.codegen.loops.registers import Register
from gradkiln.ir.types import BOOL, I64, U8, DType, Scalar, convert_scalar

_OPERATORS = {
    **{"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", "shl": "<<", "ashr": ">>"},
    **{"fadd": "+", "fsub": "-", "fcmp oeq": "==", "fcmp olt": "<", "fcmp ole": "<=", "icmp eq": "=="},
    **{"icmp slt": "<", "icmp ult": "<", "icmp sle": "<=", "icmp ule": "<="},
}
# A second operand that changes nothing. Index arithmetic is full of these.
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "udiv": 1}


def type_name(dtype: DType) -> str:
    """Return the name of a register's type. A narrow float is held as its bits."""
    return "i16" if dtype.is_narrow else "boolean" if dtype is BOOL else dtype.short


def power_of_two(at_least: float) -> int:
    """Return the least power of two that is not below a number."""
    return 1 << (max(math.ceil(at_least), 1) - 1).bit_length()


class Word(Register):
    """A scalar that never changes. `known` is its value, if it is a constant."""

    __slots__ = ("dtype", "fn", "known", "ref")
    fn: Function
    lanes = 1

    def __init__(self, fn: Function, ref: str, dtype: DType, known: Scalar | None = None) -> None:
        self.fn, self.ref, self.dtype, self.known = fn, ref, dtype, known

    def __str__(self) -> str:
        return self.ref

    def binary(self, instruction: str, other: Word | Scalar, dtype: DType | None = None) -> Word:
        """Apply an instruction of two operands."""
        b, result = self.like(other), dtype or self.dtype
        if instruction in _NEUTRAL and b.known == _NEUTRAL[instruction]:
            return self
        if instruction in ("add", "mul") and self.known is not None and b.known is None:
            return b.binary(instruction, self)
        if (instruction, b.known) in (("mul", 0), ("urem", 1)) or (instruction == "mul" and self.known == 0):
            return self.like(0)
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

    def intrinsic(self, name: str, *others: Word | Scalar) -> Word:
        """Call a function of floats of one type."""
        operands = ", ".join(map(str, (self, *map(self.like, others))))
        return self.fn.value(f"{name}_{self.dtype.short}({operands})", self.dtype)

    def convert(self, instruction: str, dtype: DType) -> Word:
        """Apply a conversion."""
        source = f"u16({self})" if self.dtype.is_narrow else self.ref
        if instruction == "bitcast" and self.dtype.is_floating_point != dtype.is_floating_point:
            return self.fn.value(f"bitcast({source}, {type_name(dtype)})", dtype)
        return self.fn.value(f"{type_name(dtype)}({source})", dtype)

    def select(self, a: Word | Scalar, b: Word | Scalar) -> Word:
        """Choose `a` if this is true, and otherwise `b`. At most one may be a number."""
        model = next(x for x in (a, b) if isinstance(x, Word))
        if self.known is not None:
            return model.like(a if self.known else b)
        return self.fn.value(f"select({self}, {model.like(a)}, {model.like(b)})", model.dtype)

    def negated(self) -> Word:
        """Flip the sign of a float."""
        return self.fn.value(f"-{self}", self.dtype)


class Variable(NamedTuple):
    """A scalar that can be set again."""

    slot: str
    like: Word

    def get(self) -> Word:
        """Return the present value."""
        return self.like.fn.value(self.slot, self.like.dtype, is_pure=False)

    def set(self, value: Word | Scalar) -> None:
        """Replace the value."""
        self.like.fn.emit(f"{self.slot} = {self.like.like(value)}")

    def add_product(self, a: Word, b: Word) -> None:
        """Add a product, with one rounding. One statement, since numba's time goes with their number."""
        dtype, slot = a.dtype, self.slot
        total = (
            f"fmuladd_{dtype.short}({a}, {b}, {slot})"
            if dtype.is_floating_point
            else f"{dtype.short}(add(i64({slot}), i64({a} * {b})))"
        )
        a.fn.emit(f"{slot} = {total}")


class Memory(NamedTuple):
    """Elements in global, shared or local memory."""

    fn: Function
    ref: str
    dtype: DType

    def load(self, index: Word | int) -> Word:
        """Read an element."""
        return self.fn.value(f"{self.ref}[{index}]{' != 0' * (self.dtype is BOOL)}", self.dtype, is_pure=False)

    def store(self, index: Word | int, value: Word) -> None:
        """Write an element."""
        self.fn.emit(f"{self.ref}[{index}] = {f'u8({value})' if self.dtype is BOOL else value}")


def _stored_name(dtype: DType) -> str:
    return type_name(U8 if dtype is BOOL else dtype)


class Function:
    """The body of a kernel under construction. `index` is the type of its indices."""

    def __init__(self, index: DType) -> None:
        self.index = index
        self._head: list[str] = []
        self._lines: list[str] = []
        # The pure expressions that each open block has evaluated.
        self._scopes: list[dict[str, str]] = [{}]
        self._constants: dict[str, str] = {}
        self.thread, self.block = (
            self.value(f"{index.short}(cuda.{name}.x)", index) for name in ("threadIdx", "blockIdx")
        )

    def body(self) -> str:
        """Return the indented statements."""
        return "".join(f"    {line}\n" for line in (*self._head, *self._lines))

    def emit(self, line: str) -> None:
        """Append a statement."""
        self._lines.append("    " * (len(self._scopes) - 1) + line)

    def value(self, expression: str, dtype: DType, *, is_pure: bool = True) -> Word:
        """Evaluate an expression, unless it is pure and has been."""
        name = next((scope[expression] for scope in self._scopes if expression in scope), None)
        if name is None:
            self.emit(f"{(name := f'v{len(self._lines)}')} = {expression}")
            self._scopes[-1].update({expression: name} if is_pure else {})
        return Word(self, name, dtype)

    def _declared(self, prefix: str, expression: str) -> str:
        self._head.append(f"{(name := f'{prefix}{len(self._head)}')} = {expression}")
        return name

    def constant(self, value: Scalar, dtype: DType | None = None, lanes: int = 1) -> Word:
        """Return a number, by default as an index."""
        dtype = dtype or self.index
        value = convert_scalar(value, dtype)
        literal = dtype.numpy.type(value).view("i2") if dtype.is_narrow else value
        if (expression := f"{type_name(dtype)}({literal})") not in self._constants:
            self._constants[expression] = self._declared("c", expression)
        return Word(self, self._constants[expression], dtype, value)

    def integer(self, value: Word | int) -> Word:
        """Return an index as a register."""
        return value if isinstance(value, Word) else self.constant(value)

    def variable(self, initial: Word) -> Variable:
        """Return a scalar that can be set again."""
        (variable := Variable(f"s{len(self._lines)}", initial)).set(initial)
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
    def _block(self, header: str) -> Iterator[None]:
        self.emit(header)
        self._scopes.append({})
        self.emit("pass")
        yield
        self._scopes.pop()

    @contextmanager
    def when(self, condition: Word) -> Iterator[None]:
        """Run the enclosed code only if a condition holds."""
        with self._block(f"if {condition}:"):
            yield

    @contextmanager
    def repeat(self, condition: Callable[[], Word]) -> Iterator[None]:
        """Run the enclosed code for as long as a condition holds."""
        holds = self.variable(condition())
        with self._block(f"while {holds.slot}:"):
            yield
            holds.set(condition())

    @contextmanager
    def loop(self, start: Word | int, stop: Word | int, step: int = 1) -> Iterator[Word]:
        """Run the enclosed code for each index of a range."""
        if isinstance(start, int) and isinstance(stop, int) and len(range(start, stop, step)) == 1:
            yield self.constant(start)
            return
        index = self.variable(self.integer(start))
        with self._block(f"while {index.slot} < {self.integer(stop)}:"):
            yield (current := index.get())
            index.set(current + step)
