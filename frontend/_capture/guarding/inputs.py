"""Ties the inputs of a traced graph to the caller's memory: their addresses, their overlap and their names."""

from __future__ import annotations

import bisect
import itertools
import struct
from collections.abc import Container, Sequence

import numpy as np

from gradkiln._backend.devices import on_host
from gradkiln._capture.guarding.guards import Guards
from gradkiln._capture.guarding.source import sequence
from gradkiln._capture.guarding.watched import WatchedTrace
from gradkiln._capture.recording.memory import Window
from gradkiln._capture.recording.trace import Shadow
from gradkiln._core.modules import ModuleBase, named_tensors
from gradkiln._tensor import Tensor
from gradkiln.ir.graph import Value
from gradkiln.ir.layout import dense
from gradkiln.ir.ops import OPS
from gradkiln.runtime.storage import address_of


class Overlaps:
    """Tells whether the spans that a program writes are apart from each other and from those that it reads."""

    def __init__(self, written_sizes: Sequence[int], read_sizes: Sequence[int]) -> None:
        self._written_sizes = written_sizes
        self._read_sizes = read_sizes
        # State seldom moves, so the last answer is kept. Calls that write take turns, so there is no race.
        self._written: tuple[int, ...] = ()
        self._read: tuple[int, ...] = ()
        self._edges: list[int] = []

    def __call__(self, written: tuple[int, ...], read: tuple[int, ...]) -> bool:
        """Check the spans at these addresses."""
        if written != self._written:
            spans = sorted(zip(written, self._written_sizes, strict=True))
            edges = [edge for start, size in spans for edge in (start, start + size)]
            if any(a > b for a, b in itertools.pairwise(edges)):
                return False
            self._written, self._edges, self._read = written, edges, (0,) * len(read)
        if read != self._read:
            for start, known, size in zip(read, self._read, self._read_sizes, strict=True):
                if start != known:
                    place = bisect.bisect_right(self._edges, start)
                    if place % 2 or place != bisect.bisect_left(self._edges, start + size):
                        return False
            self._read = read
        return True


def _freeze(guards: Guards, shadow: Shadow) -> None:
    """Make state a constant that shares its memory, for as long as nothing writes to that."""
    source, window, real, bound = guards.source, shadow.window, shadow.tensor._impl, guards.bound[shadow]
    assert window.initial is not None
    array = on_host(real.storage.read(dense(window.shape).shifted(real.layout.offset)))
    guards.trace.graph.define(window.initial, OPS["constant"], (), {"type": window.initial.type, "value": array})
    storage = source.constant(real.storage)
    same = f"{bound.impl}.storage is {storage} and {bound.address} == {window.start}"
    reason = f"the frozen {guards.trace.path(shadow.tensor)} was written or replaced"
    source.require(f"{same} and {storage}.version == {real.storage.version}", reason)


def _numbers(guards: Guards) -> dict[Value, str]:
    """Have each call store the open numbers that tensors use, and return their addresses."""
    source, inputs = guards.source, guards.trace.scalars.inputs
    if not inputs:
        return {}
    memory, values = np.zeros(len(inputs)), [guards.variables[number] for number in inputs]
    store = source.call(struct.Struct(f"{len(values)}d").pack_into, source.constant(memory), "0", *values)
    source.attempt(store, "a setting of an optimizer no longer fits a float")
    return {value: str(address_of(memory) + 8 * place) for place, value in enumerate(inputs.values())}


def bind_inputs(guards: Guards, frozen: Container[Shadow]) -> list[str]:
    """Add the guards on addresses. Return an expression for the address of each input."""
    source, trace, addresses = guards.source, guards.trace, dict[Window, str]()
    for shadow, bound in guards.bound.items():
        root, offset = shadow.window.root()
        start = f"{bound.address} - {offset * root.dtype.itemsize}" if offset else bound.address
        if addresses.setdefault(root, start) != start:
            source.require(
                f"{start} == {addresses[root]}", f"{trace.path(shadow.tensor)} overlaps others in another way"
            )
        if shadow in frozen:
            _freeze(guards, shadow)
    used = [root for root in addresses if root.initial and root.nbytes]
    written, read = [root for root in used if root.final], [root for root in used if not root.final]
    if written and len(used) > 1:
        apart = Overlaps([root.nbytes for root in written], [root.nbytes for root in read])
        starts = (sequence([addresses[root] for root in roots]) for roots in (written, read))
        source.require(source.call(apart.__call__, *starts), "a tensor that is written now shares memory with another")
    expressions = {root.initial: address for root, address in addresses.items()} | _numbers(guards)
    return [expressions[value] for value in trace.graph.inputs]


def name_values(trace: WatchedTrace) -> None:
    """Call tensors by the names that they were given, or their paths in a module, or else where they were found."""
    names: dict[int, str] = {}
    for ref in trace.state.refs.values():
        if isinstance(ref.obj, ModuleBase):
            for name, tensor in named_tensors(ref.obj):
                names.setdefault(id(tensor), name)

    def name_of(tensor: Tensor) -> str | None:
        ref = trace.state.refs.get(id(tensor))
        name = vars(tensor).get("name") or names.get(id(tensor)) or (ref and ref.path)
        return str(name) if name else None

    for shadow in trace.shadows.values():
        if shadow.reads_grad and shadow.tensor._impl.grad is not None:
            names[id(shadow.tensor._impl.grad)] = f"{name_of(shadow.tensor)}@GRAD"
    for shadow in trace.shadows.values():
        if shadow.window.initial:
            shadow.window.initial.name = name_of(shadow.tensor)
    for tensor, value in trace.gradients:
        if value.node and (owner := name_of(tensor)):
            value.name = f"{owner}@GRAD"
