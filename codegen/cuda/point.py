"""Evaluates a kernel's values at one point of its domain, in one thread. Every schedule is loops around this."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from gradkiln.codegen.cuda.context import KernelContext
from gradkiln.codegen.cuda.emitter import Function, Reg
from gradkiln.codegen.loops import scalar
from gradkiln.codegen.loops.kernel import Access, Apply, Constant, IndirectIndex, Instruction, Iota, Load, Store
from gradkiln.ir.types import I64, DType


def apply(op: str, operands: Sequence[Reg], dtype: DType) -> Reg:
    """Apply an elementwise op, with NVIDIA's maths functions."""
    return scalar.apply(op, operands, dtype, lambda name, x, *others: x.intrinsic(name, *others))


def dot(fn: Function, indices: Mapping[int, Reg], strides: Sequence[int]) -> Reg:
    """Return the sum of each axis's index times its stride."""
    return sum((indices[axis] * strides[axis] for axis in sorted(indices)), fn.constant(0))


class Point:
    """A place within a loop nest: the `indices` of some axes, and the values already `known` there."""

    def __init__(self, ctx: KernelContext, indices: Mapping[int, Reg], known: Mapping[int, Reg] | None = None) -> None:
        self.ctx = ctx
        self.indices = dict(indices)
        self.known = dict(known or {})

    def at(self, indices: Mapping[int, Reg]) -> Point:
        """Return a point for an inner loop, which sees the values known here."""
        return Point(self.ctx, {**self.indices, **indices}, self.known)

    def clamped(self, indirect: IndirectIndex) -> Reg:
        """Return an indirect index, within its bounds."""
        index = self.value(indirect.index).at_least(0).at_most(indirect.size - 1)
        return scalar.cast(index, self.ctx.fn.index)

    def offset(self, access: Access) -> Reg:
        """Return the element that an access reaches here."""
        offset = dot(self.ctx.fn, self.indices, access.strides)
        if access.indirect:
            offset += self.clamped(access.indirect) * access.indirect.stride
        return offset

    def value(self, number: int) -> Reg:
        """Return a value, computing it first if need be. The schedule must put reductions and GEMMs into `known`."""
        if number not in self.known:
            self.known[number] = self._evaluate(self.ctx.kernel.values[number])
        return self.known[number]

    def _evaluate(self, value: Instruction) -> Reg:
        if isinstance(value, Constant):
            return self.ctx.fn.constant(value.number, value.dtype)
        if isinstance(value, Iota):
            return scalar.cast(dot(self.ctx.fn, self.indices, value.strides), I64) + value.offset
        if isinstance(value, Load):
            return self.ctx.params[value.access.param].load(self.offset(value.access))
        assert isinstance(value, Apply), f"{value} is not known here"
        return apply(value.op, [self.value(arg) for arg in value.args], value.dtype)

    def store(self, stores: Iterable[Store]) -> None:
        """Evaluate all of `stores`, and only then write them, since a result may take an operand's place."""
        pending = [(store, self.offset(store.access), self.value(store.value)) for store in stores]
        for store, offset, value in pending:
            memory = self.ctx.params[store.access.param]
            if store.combine:
                value = apply(store.combine, [memory.load(offset), value], value.dtype)
            memory.store(offset, value)
