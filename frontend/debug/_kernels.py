"""A planned graph kernel by kernel: what each does, and memory in which to run them one at a time."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradkiln.codegen.cpu.backend import build_program
from gradkiln.codegen.cpu.target import host_target
from gradkiln.ir.access import flops, iteration_shape
from gradkiln.ir.arena import bytes_with_bodies
from gradkiln.ir.graph import Buffer, Graph, Location, Node, Role, Value
from gradkiln.ir.interpreter import Evaluator, evaluate_at, evaluate_node
from gradkiln.ir.specialisation import specialise
from gradkiln.ir.types import Array
from gradkiln.runtime.artifact.container import bytes_of
from gradkiln.runtime.executable import Executable, Stepper
from gradkiln.runtime.storage import aligned_bytes


def stored(nodes: Sequence[Node]) -> list[Value]:
    """Return the values that a kernel puts in memory."""
    return [value for node in nodes for value in node.outputs if value.buffer]


def _traffic(nodes: Sequence[Node]) -> int:
    """Return the bytes that a kernel must move, if it reads or writes each element only once."""
    reads: dict[Value, int] = {}
    written = 0
    for node in nodes:
        moved = node.inputs[-1].type.numel
        for place, (root, layout) in enumerate(map(Value.source, node.inputs)):
            is_outer = root.buffer and not (root.node and root.node.kernel == node.kernel)
            if is_outer and not (place == 0 and node.op.overwrites_base):
                count = moved if node.op.reads_at_indices and place == 0 else layout.without_repeats().numel
                reads[root] = max(reads.get(root, 0), min(count, root.type.numel) * root.type.dtype.itemsize)
        for value in stored([node]):
            written += (moved if node.op.overwrites_base else value.type.numel) * value.type.dtype.itemsize
    return sum(reads.values()) + written


class Summary(NamedTuple):
    """What a kernel does. Its `locations` are sorted by work, the most first."""

    number: int
    ops: str
    flops: int
    nbytes: int
    locations: tuple[Location, ...]

    @staticmethod
    def of(number: int, nodes: Sequence[Node]) -> Summary:
        """Describe the nodes of one kernel."""
        ranked = sorted(nodes, key=flops, reverse=True)
        names = list(dict.fromkeys(node.op.name for node in (ranked[0], *nodes)))
        if len(names) > 4:
            names = [*names[:4], "..."]
        ops = f"{' '.join(names)} {list(iteration_shape(ranked[0]))}"
        locations = tuple(dict.fromkeys(node.location for node in ranked if node.location))
        return Summary(number, ops, sum(map(flops, nodes)), _traffic(nodes), locations)


def refuse_sizes_from_data(graph: Graph, tool: str) -> None:
    """Raise unless the hints are the sizes of a call, as `Memory` takes them to be."""
    for node in graph.walk():
        if node.op.defines_size:
            raise NotImplementedError(f"{tool} cannot follow the size that comes from data at {node.location}")


class Memory:
    """The buffers of a graph that has been through `alias`, with copies of the inputs in them.

    `graph` is that graph at its hints, which are the sizes of the inputs. Native code is made from the symbolic one.
    """

    def __init__(self, planned: Graph, inputs: Sequence[Array]) -> None:
        self._planned = planned
        self.graph = graph = specialise(planned, planned.hints()) if planned.symbols else planned
        self._arena = aligned_bytes(bytes_with_bodies(graph))
        self._arena[:] = 0
        self._buffers: dict[Buffer, Array] = {}
        for value, array in zip(graph.inputs, inputs, strict=True):
            self.array(value)[...] = array

    def array(self, value: Value) -> Array:
        """Return the memory of a value that has a buffer."""
        buffer = value.buffer
        assert buffer is not None
        if buffer not in self._buffers:
            if buffer.role is Role.CONSTANT and value.node:
                self._buffers[buffer] = bytes_of(np.asarray(value.node.attrs["value"], order="C"))
            elif buffer.offset is None:
                self._buffers[buffer] = aligned_bytes(buffer.nbytes)
                self._buffers[buffer][:] = 0
            else:
                self._buffers[buffer] = self._arena[buffer.offset :][: buffer.nbytes]
        return self._buffers[buffer].view(value.type.dtype.numpy).reshape(value.type.shape)

    def snapshot(self, nodes: Sequence[Node]) -> Memory:
        """Return memory in which the operands of a kernel stay as they are now, whatever that kernel stores."""
        twin = copy.copy(self)
        values = [value.source()[0] for node in nodes for value in (*node.inputs, *node.outputs)]
        twin._buffers = {value.buffer: bytes_of(self.array(value)).copy() for value in values if value.buffer}
        return twin

    def results(self) -> list[Array]:
        """Return the outputs, and then the inputs that are written."""
        return [self.array(value.source()[0]) for value in (*self.graph.outputs, *self.graph.writes)]

    def evaluate(self, nodes: Sequence[Node], apply: Evaluator = evaluate_node) -> list[Array]:
        """Return what a kernel should store in each of its `stored` values, given the memory as it is."""
        known: dict[Value, Array] = {}

        def operand(value: Value, user: Node) -> Array:
            if value in known:
                return known[value]
            if value.traits.is_undefined and user.op.overwrites_base and user.outputs[0].buffer:
                return self.array(user.outputs[0]).reshape(value.type.shape)
            if value.buffer or not value.node:
                return self.array(value)
            return apply(value.node, [operand(inner, user) for inner in value.node.inputs])[0]

        for node in nodes:
            operands = [operand(value, node) for value in node.inputs]
            known.update(zip(node.outputs, evaluate_at(node, operands, {}, apply), strict=True))
        return [known[value].copy() for value in stored(nodes)]

    def interpret(self) -> list[Array]:
        """Run the graph through its buffers, which shows a faulty plan where the plain interpreter would not."""
        for nodes in self.graph.kernels():
            for value, array in zip(stored(nodes), self.evaluate(nodes), strict=True):
                self.array(value)[...] = array
        return self.results()

    def native(self) -> Stepper:
        """Compile a fully planned graph, and return what runs its kernels in this memory."""
        buffers = [self.array(value.source()[0]) for value in (*self.graph.inputs, *self.graph.outputs)]
        sizes = [symbol.hint for symbol in self._planned.symbols]
        return Executable(build_program(self._planned, host_target())).stepper(buffers, self._arena, sizes)
