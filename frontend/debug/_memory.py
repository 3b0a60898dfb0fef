"""Interprets a planned graph through its buffers, which shows a faulty plan where the plain interpreter would not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from gradkiln.debug._kernels import stored
from gradkiln.ir.arena import offsets_of, segment_stackings
from gradkiln.ir.graph import Buffer, Graph, Node, Role, Value
from gradkiln.ir.interpreter import Interpreter
from gradkiln.ir.sizes import Bindings, value_at
from gradkiln.ir.types import Array
from gradkiln.runtime.artifact.container import bytes_of
from gradkiln.runtime.storage import aligned_bytes


def zeroed(nbytes: int) -> Array:
    """Return new bytes that start a cache line."""
    memory = aligned_bytes(nbytes)
    memory[:] = 0
    return memory


class Memory:
    """The buffers of one run of a graph or a body. `locate` gives the bytes of a value's buffer."""

    def __init__(self, locate: Callable[[Value], Array], bindings: Bindings) -> None:
        self._locate = locate
        self.bindings = bindings

    def array(self, value: Value) -> Array:
        """Return the memory of a value that has a buffer."""
        return self._locate(value).view(value.type.dtype.numpy).reshape(value_at(value.type.shape, self.bindings))

    def snapshot(self, nodes: Sequence[Node]) -> Memory:
        """Return memory in which the operands of a kernel stay as they are now, whatever that kernel stores."""
        roots = (value.source()[0] for node in nodes for value in (*node.inputs, *node.outputs))
        copies = {b: self._locate(value).copy() for b, value in {root.buffer: root for root in roots}.items() if b}
        return Memory(lambda value: copies[cast(Buffer, value.buffer)], dict(self.bindings))

    def evaluate(self, nodes: Sequence[Node], interpreter: Interpreter) -> list[Array]:
        """Return what a kernel should store in each of its `stored` values, given the memory as it is."""
        known: dict[Value, Array] = {}

        def operand(value: Value, user: Node) -> Array:
            if value in known:
                return known[value]
            if value.traits.is_undefined and user.op.overwrites_base and user.outputs[0].buffer:
                return self.array(user.outputs[0]).reshape(value_at(value.type.shape, self.bindings))
            if value.buffer or not value.node:
                return self.array(value)
            return interpreter.evaluate(value.node, [operand(inner, user) for inner in value.node.inputs])[0]

        for node in nodes:
            operands = [operand(value, node) for value in node.inputs]
            known.update(zip(node.outputs, interpreter.evaluate(node, operands), strict=True))
        return [known[value].copy() for value in stored(nodes)]


class _Buffers:
    """Provides each buffer of one run of a graph when it is first used, and so when its size is known."""

    def __init__(self, graph: Graph, inputs: Sequence[Array], bindings: Bindings) -> None:
        self._graph, self._bindings = graph, bindings
        self._provided = {value.buffer: bytes_of(array) for value, array in zip(graph.inputs, inputs, strict=True)}

    def _nbytes(self, buffer: Buffer) -> int:
        return value_at(buffer.nbytes, self._bindings)

    def _provide_segment(self, first: Buffer) -> None:
        """The offsets in the graph are those at the hints, so with symbols only their order counts."""
        stacking = next(stacking for stacking in segment_stackings(self._graph) if first in stacking)
        offsets = offsets_of(stacking, self._nbytes) if self._bindings else {b: b.offset or 0 for b in stacking}
        segment = zeroed(max(offset + self._nbytes(buffer) for buffer, offset in offsets.items()))
        self._provided |= {buffer: segment[offset:][: self._nbytes(buffer)] for buffer, offset in offsets.items()}

    def __call__(self, value: Value) -> Array:
        buffer = value.buffer
        assert buffer is not None
        if buffer not in self._provided:
            if buffer.role is Role.CONSTANT and value.node:
                self._provided[buffer] = bytes_of(np.asarray(value.node.attrs["value"], order="C"))
            elif buffer.offset is None:
                self._provided[buffer] = zeroed(self._nbytes(buffer))
            else:
                self._provide_segment(buffer)
        return self._provided[buffer]


class PlanInterpreter(Interpreter):
    """Runs a graph that has been through `alias`, and its bodies, kernel by kernel. The inputs must be contiguous."""

    def run(self, graph: Graph, inputs: Sequence[Array]) -> list[Array]:
        """Return the outputs. The inputs are their own buffers, so a faulty plan may change any of them."""
        memory = Memory(_Buffers(graph, inputs, self.bindings), self.bindings)
        for nodes in graph.kernels():
            for value, array in zip(stored(nodes), memory.evaluate(nodes, self), strict=True):
                memory.array(value)[...] = array
        return [memory.array(value.source()[0]) for value in graph.outputs]
