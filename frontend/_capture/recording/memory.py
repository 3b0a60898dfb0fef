"""Functionalization: storages while tracing. A write makes a new SSA value, which every view then reads.

Each outside tensor is seen through a window: the addresses that it spans. Windows that overlap stay apart until one
is written, so reading overlapping slices does not tie a trace to their offsets.
"""

from __future__ import annotations

import array
import math
import operator
from typing import cast

import numpy as np

from gradkiln._capture.recording.body import Body, Cell
from gradkiln._capture.recording.possible_views import PossibleViews
from gradkiln._core.decoded import Decoded
from gradkiln._core.modes import RootTracer, Tracer, modes
from gradkiln.ir.graph import Graph, Location, Value
from gradkiln.ir.layout import Layout, dense, is_permutation, is_reshape, memory_order
from gradkiln.ir.ops import OPS
from gradkiln.ir.sizes import hint
from gradkiln.ir.types import DType, Shape, TensorType
from gradkiln.runtime.storage import CPU, Storage


def _innermost(trace: RootTracer) -> Tracer:
    """Return where ops go. A finished trace may still be asked for its tensors' elements."""
    return modes.trace if modes.trace is not None and modes.trace.root is trace else trace


def _read(trace: RootTracer, value: Value, layout: Layout) -> Value:
    if layout == dense(value.type.shape):
        return value
    return _innermost(trace).emit(OPS["view"], [value], {"layout": layout})[0]


def _written(trace: RootTracer, old: Value, layout: Layout, data: Value) -> Value:
    if is_reshape(layout, old.type.numel):
        return data
    return _innermost(trace).emit(OPS["update"], [old, data], {"layout": layout})[0]


def _body_of(trace: RootTracer) -> Body | None:
    return cast("Body | None", trace.body)


def load(trace: RootTracer, cell: Cell) -> Value:
    """Return what a storage holds at this point of the trace."""
    return body.load(cell) if (body := _body_of(trace)) else cell.value


def store(trace: RootTracer, cell: Cell, layout: Layout, data: Value) -> None:
    """Replace the elements of `layout` in a storage, from this point of the trace on."""
    value = _written(trace, load(trace, cell), layout, data)
    if (body := _body_of(trace)) and cell.body is not body:
        body.written[cell] = value
    else:
        cell.value = value


class TracedStorage:
    """The memory of a tensor that the trace made, perhaps within the `body` of a branch or a loop."""

    decoded: Decoded | None = None

    def __init__(self, trace: RootTracer, value: Value) -> None:
        self.trace = trace
        self.body = _body_of(trace)
        self._value = value
        self.dtype = value.type.dtype
        self.device = trace.placement.get(value, CPU)
        self.writable = True
        self.possible_views: PossibleViews | None = None

    @property
    def value(self) -> Value:
        """What it holds, apart from the writes of later bodies that are open."""
        if self.body and not self.body.is_open:
            self.body.refuse_escape()
        return self._value

    @value.setter
    def value(self, value: Value) -> None:
        self._value = value

    def read(self, layout: Layout) -> Value:
        """Return the present elements of `layout`."""
        if self.possible_views:
            self.possible_views.note_read(self)
        return _read(self.trace, load(self.trace, self), layout)

    def write(self, layout: Layout, data: Value) -> None:
        """Replace the elements of `layout`."""
        if not self.writable:
            self.trace.refuse("a write cannot reach a NumPy array from in here; call from_numpy() outside")
        if self.possible_views:
            self.possible_views.note_write(self)
        self.trace.note_write(data)
        store(self.trace, self, layout, data)


class Window:
    """A span of the caller's memory. Once merged, it is the part of `parent` that starts `offset` elements in."""

    decoded: Decoded | None = None
    body: Body | None = None

    def __init__(
        self, memory: OuterMemory, dtype: DType, start: int, shape: Shape, device: str, writable: bool = True
    ) -> None:
        self.device = device
        self.memory = memory
        self.dtype = dtype
        self.start = start
        self.shape = shape
        self.writable = writable
        self.nbytes = math.prod(shape) * dtype.itemsize
        self.has_bytes = 0 not in shape
        # In the traced call.
        self.end = start + hint(self.nbytes)
        self.parent: Window | None = None
        self.offset = 0
        self.is_written = False
        self.written_at: dict[Location | None, None] = {}
        self.initial: Value | None = None
        self.final: Value | None = None
        self.possible_views: PossibleViews | None = None

    def root(self) -> tuple[Window, int]:
        """Return the window that holds this one's contents, and where they start in it."""
        window, offset = self, 0
        while window.parent:
            window, offset = window.parent, offset + window.offset
        return window, offset

    @property
    def value(self) -> Value:
        """What a root holds, apart from the writes of bodies that are open. Only now does the graph get an input."""
        self.initial = self.initial or self.memory.graph.add_input(TensorType(self.dtype, self.shape))
        self.memory.trace.place(self.initial, self.device)
        return self.final or self.initial

    @value.setter
    def value(self, value: Value) -> None:
        self.final = value

    def read(self, layout: Layout) -> Value:
        """Return the present elements of `layout`."""
        root, offset = self.root()
        return _read(self.memory.trace, load(self.memory.trace, root), layout.shifted(offset))

    def write(self, layout: Layout, data: Value) -> None:
        """Replace the elements of `layout`."""
        if not self.writable:
            raise ValueError("assignment destination is read-only")
        if self.root()[0].final is None:
            self.memory.merge(self.root()[0])
        root, offset = self.root()
        store(self.memory.trace, root, layout.shifted(offset), data)
        self.is_written = True
        for window in self.memory.with_possible_views:
            if window.possible_views and window.root()[0] is root:
                window.possible_views.note_write(window)
        root.written_at[self.memory.trace.note_write(data)] = None


class OuterMemory:
    """The windows of one trace. No root that is written overlaps another root."""

    def __init__(self, trace: RootTracer, graph: Graph) -> None:
        self.trace = trace
        self.graph = graph
        # Every window, and its start and end side by side. A model has thousands, so NumPy compares them.
        self._windows: list[Window] = []
        self._spans = array.array("q")
        self.with_possible_views: list[Window] = []
        # What a body has found to need merging. That waits until no body is open.
        self._unmerged: list[Window] = []

    def _add(self, window: Window) -> Window:
        self._windows.append(window)
        self._spans.extend((window.start, window.end))
        return window

    def _overlapping(self, window: Window) -> list[Window]:
        """Return the roots that share an address with `window`."""
        starts, ends = np.frombuffer(self._spans, np.int64).reshape(-1, 2).T
        shared = np.maximum(starts, window.start) < np.minimum(ends, window.end)
        return [root for index in np.flatnonzero(shared) if not (root := self._windows[index]).parent]

    def addresses(self) -> dict[Value, int]:
        """Return where each input of the graph lay in the traced call."""
        return {window.initial: window.start for window in self._windows if window.initial and not window.parent}

    def lines_that_write(self) -> dict[Value, list[Location]]:
        """Return, for each input of the graph that is written, the lines that do it."""
        roots = (window for window in self._windows if window.final and not window.parent)
        return {root.initial: list(filter(None, root.written_at)) for root in roots if root.initial}

    def line_that_writes(self, start: int, end: int) -> Location | None:
        """Return a line that writes to a tensor which lies partly between two addresses of the host, if one does."""
        roots = (root for root in self._windows if root.final and not root.parent and root.device == CPU)
        lines = (line for root in roots if max(root.start, start) < min(root.end, end) for line in root.written_at)
        return next(filter(None, lines), None)

    def window(self, storage: Storage, address: int, layout: Layout) -> Window:
        """Return a window for the tensor at `address`, whose `layout` starts there."""
        span = layout.span()[1]
        shape = layout.permuted(memory_order(layout)).shape if is_permutation(layout, span) else (span,)
        window = self._add(Window(self, storage.dtype, address, shape, storage.device, storage.writable))
        if any(root.final or root.written_at for root in self._overlapping(window)):
            self.merge(window)
        return window

    def merge(self, window: Window) -> None:
        """Make one root of a root and all that overlap it, directly or not."""
        group = [window]
        for member in group:
            group += [root for root in self._overlapping(member) if root not in group]
        if len(group) == 1:
            return
        if self.trace.body:
            self._unmerged.append(window)
            return
        dtype, start = window.dtype, min(member.start for member in group)
        if any(member.dtype is not dtype or (member.start - start) % dtype.itemsize for member in group):
            self.trace.refuse("a tensor is written that shares memory with one of another dtype; clone() one of them")
        # How they overlap is fixed, and so are their sizes.
        end = max(member.start + operator.index(member.nbytes) for member in group)
        parent = self._add(Window(self, dtype, start, ((end - start) // dtype.itemsize,), window.device))
        initial = parent.value
        for member in group:
            member.parent, member.offset = parent, (member.start - start) // dtype.itemsize
            region = dense(member.shape).shifted(member.offset)
            if member.initial:
                self.graph.define(member.initial, OPS["view"], [initial], {"layout": region})
            if member.final:
                region = dense(member.final.type.shape).shifted(member.offset)
                parent.final = _written(self.trace, parent.value, region, member.final)

    def catch_up(self) -> bool:
        """Make the merges that had to wait, if they can be made now. Return whether bodies must be traced again."""
        if self.trace.body or not self._unmerged:
            return False
        while self._unmerged:
            self.merge(self._unmerged.pop().root()[0])
        return True
