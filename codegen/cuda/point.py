"""A kernel's parameters, and its values at one point of its domain."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gradkiln.codegen.cuda.emitter import Function, Word
from gradkiln.codegen.loops import scalar
from gradkiln.codegen.loops.kernel import Access, Apply, Constant, Iota, Kernel, Load, Store
from gradkiln.ir.types import BOOL, I32, I64, DType
from gradkiln.runtime.cuda.program import BASE_SHIFT


class Grid(NamedTuple):
    """How many blocks a launch has, and how many threads each."""

    blocks: int
    threads: int


def apply(op: str, operands: Sequence[Word], dtype: DType) -> Word:
    """Apply an elementwise op, with NVIDIA's maths functions."""
    return scalar.apply(op, operands, dtype, lambda name, x, *others: x.intrinsic(name, *others))


class Frame:
    """The function of one kernel. Indices have 32 bits unless it `is_large`."""

    def __init__(self, kernel: Kernel, is_large: bool) -> None:
        self.kernel, self.fn = kernel, Function(I64 if is_large else I32)
        self.table = self.fn.pointer("table", I64)
        self.params = [
            self.fn.pointer(f"{self.table.ref}[r{n} >> {BASE_SHIFT}] + (r{n} & {(1 << BASE_SHIFT) - 1})", dtype)
            for n, dtype in enumerate(kernel.params)
        ]

    def source(self) -> str:
        """Return the function. Each parameter arrives as a reference: a place in the table, and an offset from that."""
        references = "".join(f", r{number}" for number in range(len(self.params)))
        return f"def kernel(table, step{references}):\n{self.fn.body()}"

    def axes(self, *, serial: bool) -> dict[int, int]:
        """Return the sizes of the serial axes, or of the others."""
        sizes, kinds = self.kernel.domain
        return {axis: size for axis, size in enumerate(sizes) if kinds[axis] == serial}

    def coalescing(self, axes: Mapping[int, int]) -> dict[int, int]:
        """Order axes so that neighbouring threads, which differ along the last, touch neighbouring memory."""
        return dict(sorted(axes.items(), key=lambda item: -self.spread(item[0])))

    def spread(self, axis: int) -> float:
        """Estimate how much memory a step along an axis brings into play. A store counts twice."""
        loads = [value.access for value in self.kernel.values if isinstance(value, Load)]
        accesses = [*loads, *(store.access for store in self.kernel.stores for _ in range(2))]
        strides = [abs(access.strides[axis]) for access in accesses]
        return sum(math.log2(1 + stride) for stride in strides) / max(sum(map(bool, strides)), 1)


def unravel(number: Word, axes: Mapping[int, int]) -> dict[int, Word]:
    """Return the indices of the point that has a number in row-major order."""
    indices = {}
    for place, (axis, size) in reversed(list(enumerate(axes.items()))):
        number, indices[axis] = divmod(number, size) if place else (number, number)
    return indices


def dot(fn: Function, indices: Mapping[int, Word], strides: Sequence[int]) -> Word:
    """Return how far strides take some indices."""
    return sum((index * strides[axis] for axis, index in sorted(indices.items())), fn.constant(0))


class Point:
    """Some indices, and the values that are `known` there."""

    def __init__(self, frame: Frame, indices: Mapping[int, Word], known: Mapping[int, Word] | None = None) -> None:
        self.frame, self.fn = frame, frame.fn
        self.indices, self.known = dict(indices), dict(known or {})

    def at(self, indices: Mapping[int, Word]) -> Point:
        """Return the point with further indices, for use in an inner block."""
        return Point(self.frame, {**self.indices, **indices}, self.known)

    def looked_up(self, access: Access) -> Word:
        """Return the clamped index of an access that has one."""
        assert access.lookup is not None
        return scalar.cast(self.value(access.lookup.index).at_least(0).at_most(access.lookup.size - 1), self.fn.index)

    def offset(self, access: Access) -> Word:
        """Return the element that an access reaches here."""
        offset = dot(self.fn, self.indices, access.strides)
        return offset + self.looked_up(access) * access.lookup.stride if access.lookup else offset

    def value(self, number: int) -> Word:
        """Return a value, computing it first if need be."""
        if number not in self.known:
            value, fn = self.frame.kernel.values[number], self.fn
            if isinstance(value, Constant):
                result = fn.constant(value.number, value.dtype)
            elif isinstance(value, Iota):
                result = scalar.cast(dot(fn, self.indices, value.strides), I64) + value.offset
            elif isinstance(value, Load):
                result = self.frame.params[value.access.param].load(self.offset(value.access))
            else:
                assert isinstance(value, Apply), "a schedule provides the others"
                result = apply(value.op, list(map(self.value, value.args)), value.dtype)
            self.known[number] = result
        return self.known[number]

    def store(self, stores: Iterable[Store]) -> None:
        """Make the stores of this point, after all its loads."""
        for store, offset, value in [(s, self.offset(s.access), self.value(s.value)) for s in stores]:
            memory = self.frame.params[store.access.param]
            if store.accumulate:
                value = apply("or" if value.dtype is BOOL else "add", [memory.load(offset), value], value.dtype)
            memory.store(offset, value)
