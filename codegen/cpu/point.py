"""Evaluates a kernel's values at a point of its domain, a vector at a time. Every schedule is loops around this."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gradkiln.codegen.cpu import maths
from gradkiln.codegen.cpu.context import KernelContext
from gradkiln.codegen.cpu.emitter import Vec
from gradkiln.codegen.cpu.pointer import Pointer
from gradkiln.codegen.loops.kernel import Access, Apply, Constant, Instruction, Iota, Load, Store, arguments, moves
from gradkiln.ir.sizes import Dim, is_symbolic, minimum, possible, provable


class _Elements(NamedTuple):
    """What an access touches at a point. `spacing` is the stride between lanes, or an offset for each lane.

    An indirect access chooses among so many `places`. If there are none, a load gives 0 and a store does nothing.
    """

    start: Pointer
    lanes: int
    mask: Vec | None
    spacing: Vec | Dim
    places: Dim

    def load(self) -> Vec:
        if provable(self.places > 0):
            return self._load()
        fn = self.start.fn
        loaded = fn.variable(fn.constant(0, self.start.dtype, self.lanes))
        with fn.when_at_most(1, self.places):
            loaded.set(self._load())
        return loaded.get()

    def _load(self) -> Vec:
        if isinstance(self.spacing, Vec):
            return self.start.load(self.lanes, self.mask, self.spacing)
        return self.start.load_strided(self.spacing, self.lanes, self.mask)

    def store(self, value: Vec) -> None:
        with self.start.fn.when_at_most(1, self.places):
            if isinstance(self.spacing, Vec):
                self.start.store(value.splat(self.lanes), self.mask, self.spacing)
            else:
                self.start.store_strided(self.spacing, value.splat(self.lanes), self.mask)


@dataclass
class Point:
    """A place within a loop nest: the `indices` of the loops that are open, and the values already `known` there.

    Once `vector_axis` has an index, this stands for `lanes` consecutive points along it. In a loop's tail, `mask` says
    which of them exist. A value that does not change along that axis stays a scalar.
    """

    ctx: KernelContext
    vector_axis: int | None = None
    lanes: int = 1
    indices: dict[int, Vec] = field(default_factory=dict)
    mask: Vec | None = None
    known: dict[int, Vec] = field(default_factory=dict)

    def at(self, indices: Mapping[int, Vec]) -> Point:
        """Return a point for an inner loop, which sees the values known here."""
        return replace(self, indices={**self.indices, **indices}, known=dict(self.known))

    def vector_loop(
        self, start: Vec | Dim, stop: Vec | Dim, body: Callable[[Point], None], tail_lanes: int = 0
    ) -> None:
        """Emit `body` in a loop over whole vectors along the vector axis, and again, masked, for the axis's tail.

        `start` must be a multiple of the lanes. So must `stop`, unless it is the end of the axis. A tail of symbolic
        length is taken `tail_lanes` at a time, if they are given, so that a short one leaves few lanes idle.
        """
        assert self.vector_axis is not None
        fn = self.ctx.fn
        size = self.ctx.kernel.domain.sizes[self.vector_axis]
        tail = size % self.lanes
        tail_start = size - tail
        if possible(tail_start > 0):
            end = stop.at_most(tail_start) if isinstance(stop, Vec) else minimum(stop, tail_start)
            with fn.loop(start, end, self.lanes) as index:
                body(self.at({self.vector_axis: index}))
        if is_symbolic(tail):
            lanes = tail_lanes or self.lanes
            # Only the last range of the axis ends beyond the start of its tail.
            with fn.loop(tail_start, stop, lanes) as index:
                last = replace(self.at({self.vector_axis: index}), lanes=lanes)
                last.mask = None if size % lanes == 0 else fn.first_lanes(size - index, lanes)
                body(last)
        elif tail:
            with fn.when(fn.integer(stop).eq(size)):
                last = self.at({self.vector_axis: fn.constant(tail_start)})
                last.mask = fn.first_lanes(tail, self.lanes)
                body(last)

    def offset(self, strides: Sequence[int]) -> Vec:
        """Return the dot product of the first lane's indices and `strides`."""
        terms = [index * strides[axis] for axis, index in self.indices.items() if moves(strides[axis])]
        return sum(terms[1:], terms[0]) if terms else self.ctx.fn.constant(0)

    def address(self, access: Access) -> Pointer:
        """Return the first lane's address, apart from any indirect index."""
        return self.ctx.params[access.param] + self.offset(access.strides)

    def _lane_stride(self, strides: Sequence[int]) -> int:
        return 0 if self.vector_axis is None else strides[self.vector_axis]

    def _plus_lane_offsets(self, offset: Vec, strides: Sequence[int]) -> Vec:
        stride = self._lane_stride(strides)
        return offset + self.ctx.fn.lane_offsets(stride, self.lanes) if moves(stride) else offset

    def _elements(self, access: Access) -> _Elements:
        start, places = self.address(access), 1
        if indirect := access.indirect:
            places = indirect.size
            offset = self.value(indirect.index).at_least(0).at_most(indirect.size - 1) * indirect.stride
            if offset.lanes > 1:
                return _Elements(start, self.lanes, self.mask, self._plus_lane_offsets(offset, access.strides), places)
            start += offset
        stride = self._lane_stride(access.strides)
        if self.lanes == 1 or not moves(stride):
            return _Elements(start, lanes=1, mask=None, spacing=1, places=places)
        return _Elements(start, self.lanes, self.mask, stride, places)

    def value(self, number: int) -> Vec:
        """Return a value, computing it first if need be. The schedule must put reductions and GEMMs into `known`."""
        if number not in self.known:
            self.known[number] = self._evaluate(self.ctx.kernel.values[number])
        return self.known[number]

    def _evaluate(self, value: Instruction) -> Vec:
        if isinstance(value, Constant):
            return self.ctx.fn.constant(value.number, value.dtype)
        if isinstance(value, Iota):
            return self._plus_lane_offsets(self.offset(value.strides) + value.offset, value.strides)
        if isinstance(value, Load):
            return self._elements(value.access).load()
        assert isinstance(value, Apply), f"{value} is not known here"
        return maths.apply(value.op, [self.value(arg) for arg in value.args], value.dtype)

    def hoist(self, roots: Iterable[int]) -> None:
        """Evaluate here whatever `roots` need that is invariant in the loops still to be opened."""
        stack = list(roots)
        seen = set()
        while stack:
            number = stack.pop()
            if number in seen or number in self.known:
                continue
            seen.add(number)
            if self.ctx.varying_axes[number] <= self.indices.keys():
                self.value(number)
            else:
                stack += arguments(self.ctx.kernel.values[number])

    def store(self, stores: Sequence[Store]) -> None:
        """Evaluate all of `stores`, and only then write them, since a result may take an operand's place."""
        pending = [(store, self.value(store.value), self._elements(store.access)) for store in stores]
        for store, value, elements in pending:
            if store.combine:
                value = maths.apply(store.combine, [elements.load(), value], value.dtype)
            elements.store(value)
