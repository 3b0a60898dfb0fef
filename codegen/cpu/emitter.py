"""Writes LLVM text: functions, structured control flow, and typed vectors with operators."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import numpy as np

from gradkiln.codegen.cpu.target import Target
from gradkiln.codegen.loops.builder import FunctionBuilder, Mutable
from gradkiln.codegen.loops.registers import Register
from gradkiln.ir.sizes import Dim, SymInt, provable
from gradkiln.ir.types import BOOL, F32, F64, I32, I64, DType, Scalar, convert_scalar

# A narrow float is held as its bits, since not every target can convert it.
_FLOAT_NAMES = {F32: "float", F64: "double"}


def _bits(dtype: DType) -> int:
    return 1 if dtype is BOOL else 8 * dtype.itemsize


def type_name(dtype: DType, lanes: int = 1) -> str:
    """Return the LLVM type of a register."""
    element = _FLOAT_NAMES.get(dtype) or f"i{_bits(dtype)}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _literal(value: Scalar, dtype: DType) -> str:
    value = convert_scalar(value, dtype)
    if dtype.is_narrow:
        return str(np.array(value, dtype.numpy).view(np.int16))
    if dtype.is_floating_point:
        return "0x" + struct.pack(">d", value).hex()
    return str(value).lower()


def _type_of(argument: str) -> str:
    """Return the type in a text such as `float %v1` or `<8 x float> %v2`."""
    if argument.startswith("<"):
        return argument[: argument.index(">") + 1]
    return argument.partition(" ")[0]


class Module:
    """The functions of one object file."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.functions: list[Function] = []
        self.declarations: dict[str, None] = {}
        self._helpers: dict[Hashable, Function] = {}

    def helper(self, name: str, params: Sequence[str], write: Callable[..., None], *config: Hashable) -> Function:
        """Return an internal function, which `write(function, *config)` fills on first use.

        Kernels that ask for the same `name` and `config` share one function. `config` may hold symbolic sizes, and
        `Function.call` passes those that the helper uses.
        """
        key = (name, *config)
        if key not in self._helpers:
            function = self._helpers[key] = Function(self, "internal void", f"{name}{len(self._helpers)}", params)
            write(function, *config)
            function.emit("ret void")
        return self._helpers[key]

    def __str__(self) -> str:
        width = 8 * self.target.vector_bytes
        # Naming the processor lets one object file hold functions for several.
        settings = f'"min-legal-vector-width"="{width}" "target-cpu"="{self.target.cpu}"'
        if self.target.features:
            settings += f' "target-features"="{self.target.features}"'
        attributes = f"attributes #0 = {{ noinline nounwind {settings} }}"
        return "\n".join([*map(str, self.functions), *self.declarations, attributes, ""])


class Function(FunctionBuilder["Vec"]):
    """A function under construction. Its parameters are `%a0`, `%a1` and so on.

    A symbolic size can be an operand wherever an index can. The function then receives its value from its caller, and
    `sizes` has the register of each, in the order of their first use.
    """

    def __init__(self, module: Module, returns: str, name: str, params: Sequence[str]) -> None:
        self.module = module
        self.name = name
        self.sizes: dict[Dim, Vec] = {}
        self._returns = returns
        self._params = [f"{param} %a{number}" for number, param in enumerate(params)]
        self._entry: list[str] = []
        self._lines: list[str] = []
        module.functions.append(self)

    def __str__(self) -> str:
        header = f"define {self._returns} @{self.name}({', '.join(self._params)}) #0 {{"
        return "\n".join([header, *self._entry, *self._lines, "}", ""])

    def _receive_size(self, register: Vec) -> None:
        """Define the register of a new size, for the whole function: as one more parameter."""
        self._params.append(str(register))

    def _size(self, size: Dim) -> Vec:
        if size not in self.sizes:
            register = Vec(self, f"%n{len(self.sizes)}", I64)
            self._receive_size(register)
            self.sizes[size] = register
        return self.sizes[size]

    def emit(self, line: str) -> None:
        """Append an instruction that has no result."""
        self._lines.append("  " + line)

    def assign(self, instruction: str) -> str:
        """Append an instruction and return the name of its result."""
        name = f"%v{len(self._lines)}"
        self._lines.append(f"  {name} = {instruction}")
        return name

    def value(self, instruction: str, dtype: DType, lanes: int = 1) -> Vec:
        """Append an instruction and return its result."""
        return Vec(self, self.assign(instruction), dtype, lanes)

    def constant(self, value: Scalar, dtype: DType = I64, lanes: int = 1) -> Vec:
        """Return one number, or one symbolic size, in every lane."""
        if isinstance(value, SymInt):
            assert dtype is I64, "a symbolic size may need 64 bits"
            return self._size(value).splat(lanes)
        text = _literal(value, dtype)
        return Vec(self, text if lanes == 1 else f"splat ({type_name(dtype)} {text})", dtype, lanes)

    def vector(self, values: Sequence[Scalar], dtype: DType) -> Vec:
        """Return a constant with a number for each lane."""
        if len(values) == 1:
            return self.constant(values[0], dtype)
        element = type_name(dtype)
        elements = ", ".join(f"{element} {_literal(value, dtype)}" for value in values)
        return Vec(self, f"<{elements}>", dtype, len(values), tuple(values))

    def first_lanes(self, count: Vec | Dim, lanes: int) -> Vec:
        """Return a mask that is true in the first `count` lanes. A count that is not a number must fit in 32 bits."""
        if isinstance(count, int):
            return self.vector([lane < count for lane in range(lanes)], BOOL)
        return self.vector(range(lanes), I32) < self.integer(count).convert("trunc", I32)

    def lane_offsets(self, stride: Dim, lanes: int) -> Vec:
        """Return the number of each lane times `stride`."""
        if isinstance(stride, SymInt):
            return self.vector(range(lanes), I64) * stride
        return self.vector([lane * stride for lane in range(lanes)], I64)

    def external(self, name: str, returns: str, arguments: Sequence[str]) -> str:
        """Declare an intrinsic or a libm function, and return the text of a call with typed `arguments`."""
        types = ", ".join(map(_type_of, arguments))
        self.module.declarations[f"declare {returns} @{name}({types})"] = None
        return f"call {returns} @{name}({', '.join(arguments)})"

    def call(self, helper: Function, *arguments: object) -> None:
        """Call a helper of this module with registers and pointers, and after them the sizes that it uses."""
        passed = [*arguments, *map(self._size, helper.sizes)]
        self.emit(f"call void @{helper.name}({', '.join(map(str, passed))})")

    def variable(self, initial: Vec) -> Variable:
        """Return a mutable register."""
        slot = f"%s{len(self._entry)}"
        self._entry.append(f"  {slot} = alloca {initial.type}")
        variable = Variable(slot, initial)
        variable.set(initial)
        return variable

    def opaque(self, value: Vec) -> Vec:
        """Return the same value, of which LLVM can assume nothing."""
        return value.derive(f"load volatile {value.type}, ptr {self.variable(value).slot}")

    @contextmanager
    def when(self, condition: Vec) -> Iterator[None]:
        """Run the enclosed code only if a scalar condition holds."""
        name = f"if{len(self._lines)}"
        self._lines += [f"  br {condition}, label %{name}, label %{name}.end", f"{name}:"]
        yield
        self._lines += [f"  br label %{name}.end", f"{name}.end:"]

    def when_at_most(self, size: Dim, limit: Dim) -> AbstractContextManager[None]:
        """Run the enclosed code only if `size <= limit`, with no test if that is provable."""
        return nullcontext() if provable(size <= limit) else self.when(self.integer(size) <= limit)

    @contextmanager
    def repeat(self, condition: Callable[[], Vec]) -> Iterator[None]:
        """Run the enclosed code for as long as a scalar condition holds."""
        name = f"loop{len(self._lines)}"
        self._lines += [f"  br {condition()}, label %{name}, label %{name}.end", f"{name}:"]
        yield
        again = condition()
        self._lines += [f"  br {again}, label %{name}, label %{name}.end", f"{name}.end:"]

    def _while_below(self, index: Mutable[Vec], stop: Vec | int) -> AbstractContextManager[None]:
        return self.repeat(lambda: index.get() < stop)

    def leave(self, status: int | None = None) -> None:
        """Return early: from a kernel with a status, or from a helper."""
        self.emit("ret void" if status is None else f"ret i32 {status}")
        # Whatever is emitted next needs a block, though nothing reaches it.
        self._lines.append(f"dead{len(self._lines)}:")


class Variable(NamedTuple):
    """A register that can be set again: a stack slot, which LLVM promotes. It has the type and lanes of `like`."""

    slot: str
    like: Vec

    def get(self) -> Vec:
        """Return the current value."""
        return self.like.derive(f"load {self.like.type}, ptr {self.slot}")

    def set(self, value: Vec) -> None:
        """Replace the value."""
        self.like.fn.emit(f"store {value.splat(self.like.lanes)}, ptr {self.slot}")


class Vec(Register):
    """A register of one or more lanes. Scalars and Python numbers are broadcast to the lanes of the other operand.

    A constant that was given lane by lane keeps its `numbers`.
    """

    __slots__ = ("dtype", "fn", "lanes", "numbers", "ref", "type")
    fn: Function

    def __init__(self, fn: Function, ref: str, dtype: DType, lanes: int = 1, numbers: tuple[Scalar, ...] = ()) -> None:
        self.fn = fn
        self.ref = ref
        self.dtype = dtype
        self.lanes = lanes
        self.numbers = numbers
        self.type = type_name(dtype, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    @property
    def suffix(self) -> str:
        """How the type is spelled in the name of an intrinsic."""
        kind = "f" if self.dtype in _FLOAT_NAMES else "i"
        element = f"{kind}{_bits(self.dtype)}"
        return f"v{self.lanes}{element}" if self.lanes > 1 else element

    def derive(self, instruction: str, dtype: DType | None = None) -> Vec:
        """Append an instruction whose result has the same lanes."""
        return self.fn.value(instruction, dtype or self.dtype, self.lanes)

    def splat(self, lanes: int) -> Vec:
        """Broadcast a scalar; a vector stays as it is."""
        if self.lanes >= lanes:
            return self
        is_constant = not self.ref.startswith("%")
        if is_constant:
            return Vec(self.fn, f"splat ({self})", self.dtype, lanes)
        type = type_name(self.dtype, lanes)
        first = self.fn.assign(f"insertelement {type} poison, {self}, i32 0")
        shuffle = f"shufflevector {type} {first}, {type} poison, <{lanes} x i32> zeroinitializer"
        return self.fn.value(shuffle, self.dtype, lanes)

    def shuffle(self, other: Vec, lanes: Sequence[int]) -> Vec:
        """Pick lanes from this vector followed by `other`."""
        if len(lanes) == 1:
            return self.lane(lanes[0])
        return self.fn.value(f"shufflevector {self}, {other}, {self.fn.vector(lanes, I32)}", self.dtype, len(lanes))

    def halves(self) -> tuple[Vec, Vec]:
        """Return the lower lanes and the upper ones."""
        half = self.lanes // 2
        return self.shuffle(self, range(half)), self.shuffle(self, range(half, self.lanes))

    def lane(self, index: Vec | int) -> Vec:
        """Return one lane."""
        if self.lanes == 1:
            return self
        return self.fn.value(f"extractelement {self}, {self.fn.integer(index)}", self.dtype)

    def with_lane(self, index: Vec | int, value: Vec) -> Vec:
        """Replace one lane."""
        return value if self.lanes == 1 else self.derive(f"insertelement {self}, {value}, {self.fn.integer(index)}")

    def any(self) -> Vec:
        """Whether some lane of a mask is true."""
        if self.lanes == 1:
            return self
        return self.fn.value(self.fn.external(f"llvm.vector.reduce.or.{self.suffix}", "i1", [str(self)]), BOOL)

    def binary(self, instruction: str, other: Vec | Scalar, dtype: DType | None = None) -> Vec:
        """Append an instruction of two operands."""
        right = self.like(other).splat(self.lanes)
        left = self.splat(right.lanes)
        return left.derive(f"{instruction} {left}, {right.ref}", dtype)

    def intrinsic(self, name: str, *others: Vec | Scalar) -> Vec:
        """Call an LLVM intrinsic whose operands and result have one type."""
        operands = [self, *map(self.like, others)]
        lanes = max(operand.lanes for operand in operands)
        operands = [operand.splat(lanes) for operand in operands]
        first = operands[0]
        return first.derive(self.fn.external(f"llvm.{name}.{first.suffix}", first.type, list(map(str, operands))))

    def fma(self, factor: Vec | Scalar, term: Vec | Scalar) -> Vec:
        """Multiply and add, with one rounding where the target can."""
        return self.intrinsic("fmuladd", factor, term) if self.dtype.is_floating_point else self * factor + term

    def convert(self, instruction: str, dtype: DType) -> Vec:
        """Append a conversion."""
        return self.derive(f"{instruction} {self} to {type_name(dtype, self.lanes)}", dtype)

    def bits_as(self, dtype: DType) -> Vec:
        """Return the same register, divided into other elements."""
        if dtype is self.dtype:
            return self
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self.fn.value(f"bitcast {self} to {type_name(dtype, lanes)}", dtype, lanes)

    def select(self, a: Vec | Scalar, b: Vec | Scalar) -> Vec:
        """Choose `a` where this mask is true, and `b` elsewhere. At most one may be a number."""
        model = next(x for x in (a, b) if isinstance(x, Vec))
        x, y = model.like(a), model.like(b)
        lanes = max(self.lanes, x.lanes, y.lanes)
        return self.fn.value(f"select {self}, {x.splat(lanes)}, {y.splat(lanes)}", x.dtype, lanes)

    def negated(self) -> Vec:
        """Flip the sign of a float."""
        return self.derive(f"fneg {self}")
