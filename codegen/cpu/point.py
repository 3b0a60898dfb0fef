"""Evaluates a kernel's values at a vector of points. Every schedule is loops around this."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gradkiln.codegen.cpu import maths
from gradkiln.codegen.cpu.emitter import Function, Module, Vec
from gradkiln.codegen.cpu.pointer import Pointer
from gradkiln.codegen.loops.kernel import (
    Access,
    Apply,
    Constant,
    Iota,
    Kernel,
    Load,
    Store,
    arguments,
    varying_axes,
)
from gradkiln.ir.ops import OPS
from gradkiln.ir.types import BOOL, I64, U8


class Work(NamedTuple):
    """How a kernel divides: into independent tasks, which together take about so many cycles."""

    tasks: int
    cycles: float


class Frame:
    """A kernel's function, which is a `kernel_function` of `runtime/pool.h`."""

    def __init__(self, module: Module, name: str, kernel: Kernel) -> None:
        fn = self.fn = Function(module, "i32", name, ("ptr", "ptr", "i64", "i64", "ptr"))
        self.kernel = kernel
        self.target = module.target
        self.varying = varying_axes(kernel)
        self.first_task, self.end_task = Vec(fn, "%a2", I64), Vec(fn, "%a3", I64)
        self.scratch = Pointer(fn, "%a4", U8)
        bases, references = Pointer(fn, "%a0", I64), Pointer(fn, "%a1", I64)
        self.params = []
        for index, dtype in enumerate(kernel.params):
            address = (bases + (references + 2 * index).load()).load() + (references + (2 * index + 1)).load()
            self.params.append(Pointer(fn, fn.assign(f"inttoptr {address} to ptr"), dtype))

    def instructions(self) -> int:
        """Estimate the vector instructions for one vector of points."""
        work = sum(OPS[value.op].cost if isinstance(value, Apply) else 1 for value in self.kernel.values)
        return work + len(self.kernel.stores)

    def unravel(self, number: Vec, sizes: Mapping[int, int]) -> dict[int, Vec]:
        """Return the indices of the point with that number, where the last of `sizes` runs fastest."""
        indices = {}
        for axis in reversed(list(sizes)[1:]):
            number, indices[axis] = divmod(number, sizes[axis])
        return dict.fromkeys(list(sizes)[:1], number) | indices


class _Place(NamedTuple):
    """The elements of an access at a point. `spacing` is their stride, or the offset of each."""

    start: Pointer
    lanes: int
    mask: Vec | None
    spacing: Vec | int

    def load(self) -> Vec:
        if isinstance(self.spacing, Vec):
            return self.start.load(self.lanes, self.mask, self.spacing)
        return self.start.load_every(self.spacing, self.lanes, self.mask)

    def store(self, value: Vec) -> None:
        if isinstance(self.spacing, Vec):
            self.start.store(value.splat(self.lanes), self.mask, self.spacing)
        else:
            self.start.store_every(self.spacing, value.splat(self.lanes), self.mask)


@dataclass
class Point:
    """Indices for some axes. Along `axis`, once it has an index, the point spans `lanes` elements under `mask`."""

    frame: Frame
    axis: int | None
    lanes: int
    indices: dict[int, Vec] = field(default_factory=dict)
    mask: Vec | None = None
    known: dict[int, Vec] = field(default_factory=dict)

    def at(self, indices: Mapping[int, Vec]) -> Point:
        """Return a point for an inner scope, which sees the values known here."""
        return replace(self, indices={**self.indices, **indices}, known=dict(self.known))

    def along_lanes(self, start: Vec | int, stop: Vec | int, body: Callable[[Point], None]) -> None:
        """Run `body` over a range of the vector axis that starts on a whole vector and ends on one or with the axis."""
        assert self.axis is not None
        fn, size = self.frame.fn, self.frame.kernel.domain.sizes[self.axis]
        tail = size % self.lanes
        if size > tail:
            whole = min(stop, size - tail) if isinstance(stop, int) else stop.at_most(size - tail)
            with fn.loop(start, whole, self.lanes) as index:
                body(self.at({self.axis: index}))
        if tail:
            with fn.when(fn.integer(stop).eq(size)):
                mask = fn.vector([lane < tail for lane in range(self.lanes)], BOOL)
                body(replace(self.at({self.axis: fn.constant(size - tail)}), mask=mask))

    def offset(self, strides: Sequence[int]) -> Vec:
        """Return the dot product of the first lane's indices and `strides`."""
        terms = [index * strides[axis] for axis, index in self.indices.items() if strides[axis]]
        return sum(terms[1:], terms[0]) if terms else self.frame.fn.constant(0)

    def address(self, access: Access) -> Pointer:
        """Return the first lane's address, apart from any lookup."""
        return self.frame.params[access.param] + self.offset(access.strides)

    def _steps(self, strides: Sequence[int]) -> Vec | None:
        stride = 0 if self.axis is None else strides[self.axis]
        return self.frame.fn.vector([lane * stride for lane in range(self.lanes)], I64) if stride else None

    def _locate(self, access: Access) -> _Place:
        pointer, stride = self.address(access), 0 if self.axis is None or self.lanes == 1 else access.strides[self.axis]
        if lookup := access.lookup:
            moved = self.value(lookup.index).at_least(0).at_most(lookup.size - 1) * lookup.stride
            if moved.lanes > 1:
                steps = self._steps(access.strides)
                return _Place(pointer, self.lanes, self.mask, moved + steps if steps else moved)
            pointer += moved
        return _Place(pointer, self.lanes, self.mask, stride) if stride else _Place(pointer, 1, None, 1)

    def value(self, number: int) -> Vec:
        """Return a value here. Folds, products and orders must have been put into `known` by the schedule."""
        if number not in self.known:
            instruction, fn = self.frame.kernel.values[number], self.frame.fn
            if isinstance(instruction, Constant):
                result = fn.constant(instruction.number, instruction.dtype)
            elif isinstance(instruction, Iota):
                result, steps = self.offset(instruction.strides) + instruction.offset, self._steps(instruction.strides)
                result = result + steps if steps else result
            elif isinstance(instruction, Load):
                result = self._locate(instruction.access).load()
            else:
                assert isinstance(instruction, Apply), f"{instruction} is not known here"
                result = maths.apply(instruction.op, list(map(self.value, instruction.args)), instruction.dtype)
            self.known[number] = result
        return self.known[number]

    def hoist(self, roots: Iterable[int]) -> None:
        """Evaluate here whatever `roots` need that the loops still to be opened do not change."""
        stack, seen = list(roots), set()
        while stack:
            number = stack.pop()
            if number not in seen and number not in self.known:
                seen.add(number)
                if self.frame.varying[number] <= self.indices.keys():
                    self.value(number)
                else:
                    stack += arguments(self.frame.kernel.values[number])

    def store(self, stores: Sequence[Store]) -> None:
        """Evaluate all of `stores`, and only then write them, since a result may take an operand's place."""
        pending = [(store, self.value(store.value), self._locate(store.access)) for store in stores]
        for store, value, place in pending:
            if store.accumulate:
                value = place.load() | value if value.dtype is BOOL else place.load() + value
            place.store(value)
