"""Turns the launches of a planned graph into the steps of a program, for any back end."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gradkiln.codegen.loops.lowering import Launch, collective_of
from gradkiln.codegen.loops.sizes import SizeBuilder, lay_out_arena
from gradkiln.ir.graph import Buffer, Graph, Node
from gradkiln.ir.ops.indexing import with_limit
from gradkiln.ir.printer import printable
from gradkiln.ir.sizes import Dim, is_symbolic
from gradkiln.ir.types import Array, TensorType
from gradkiln.runtime.artifact.manifest import Entry, Manifest, Port
from gradkiln.runtime.program import Collective, Failure, Step
from gradkiln.runtime.size_program import Operation, Size, SizeProgram


def _failure(nodes: Sequence[Node], sizes: SizeBuilder) -> Failure | None:
    for node in nodes:
        if node.op.may_fail:
            message, limit = printable(node.attrs["message"]), node.attrs.get("limit", 0)
            if not is_symbolic(limit):
                message, limit = with_limit(message, limit), 0
            return Failure(node.attrs["error"], message, str(node.location or ""), sizes.size(limit))
    return None


def _constants(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op.is_constant]


def constants_of(graph: Graph) -> tuple[Array, ...]:
    """Return the constants, in the order in which the steps number them."""
    return tuple(node.attrs["value"] for node in _constants(graph))


class Call(NamedTuple):
    """What a back end makes of a launch: a step's `symbol`, `tasks` and `parts`, and the kernel's size arguments.

    `work` grows as the step's time does. Only a graph with symbols needs it.
    """

    symbol: str
    tasks: Size
    parts: Size
    arguments: Sequence[Size] = ()
    work: Size = 0


class Steps(NamedTuple):
    """The steps of one graph for one target, with the size program to which every `Size` here refers.

    That includes the shapes in the types. All but `steps`, `sizes` and `work` is the same for every target.
    """

    steps: tuple[Step, ...]
    sizes: SizeProgram
    inputs: tuple[TensorType, ...]
    results: tuple[TensorType, ...]
    arena_bytes: Size
    work: Size
    collectives: tuple[tuple[int, Collective], ...]


def steps_of(graph: Graph, launches: Sequence[Launch], launched: Callable[[Launch, SizeBuilder], Call]) -> Steps:
    """Return a step for each launch, which makes the call that `launched` gives it."""
    sizes = SizeBuilder(graph)
    inputs, results = (tuple(sizes.type(value.type) for value in values) for values in (graph.inputs, graph.outputs))
    if graph.symbols:
        for value in (*graph.inputs, *(value for node in graph.nodes for value in node.outputs)):
            if value.buffer:
                sizes.check_buffer(value.buffer)
    offsets, arena_bytes = lay_out_arena(graph, sizes)
    collectives = []
    for number, (node, *_) in enumerate(launch.nodes for launch in launches):
        if node.op.is_collective:
            collectives.append((number, collective_of(node)._replace(operand=sizes.type(node.inputs[0].type))))
    # A step numbers the memory that it addresses: the inputs, the results, the constants, and last the arena.
    outside = [*graph.inputs, *(v.source()[0] for v in graph.outputs), *(n.outputs[0] for n in _constants(graph))]
    bases = {value.buffer: number for number, value in enumerate(outside)}

    def reference(buffer: Buffer, offset: Dim) -> tuple[int, Size]:
        if buffer.offset is None:
            return bases[buffer], sizes.size(offset)
        return len(outside), sizes.apply(Operation.ADD, offsets[buffer], sizes.size(offset))

    steps, calls = [], [launched(launch, sizes) for launch in launches]
    for launch, call in zip(launches, calls, strict=True):
        references = (*(reference(*a) for a in launch.arguments), *((0, size) for size in call.arguments))
        steps.append(Step(call.symbol, references, call.tasks, call.parts, _failure(launch.nodes, sizes)))
    repeats = Counter(call.work for call in calls)
    work = sizes.reduce(Operation.ADD, (sizes.apply(Operation.MULTIPLY, *pair) for pair in repeats.items()))
    return Steps(tuple(steps), sizes.finish(), inputs, results, arena_bytes, work, tuple(collectives))


def _with_sizes(port: Port, type: TensorType) -> Port:
    return replace(port, axes=tuple(replace(axis, size=type.shape[axis.number]) for axis in port.axes))


def _with_own_steps(entry: Entry, steps: Mapping[str, Steps]) -> Entry:
    common = next(iter(steps.values()))
    symbolic = steps if entry.symbols else {}
    return replace(
        entry,
        inputs=tuple(
            _with_sizes(port, common.inputs[entry.binding_of(number) or 0]) if port.axes else port
            for number, port in enumerate(entry.inputs)
        ),
        outputs=tuple(map(_with_sizes, entry.outputs, common.results)),
        arena_bytes=common.arena_bytes,
        steps={target: own.steps for target, own in steps.items()},
        sizes={target: own.sizes for target, own in symbolic.items()},
        work={target: own.work for target, own in symbolic.items()},
    )


def with_steps(manifest: Manifest, steps: Mapping[str, Sequence[Steps]]) -> Manifest:
    """Return a manifest whose entries have these steps, for each target."""
    entries = (
        _with_own_steps(entry, {target: each[number] for target, each in steps.items()})
        for number, entry in enumerate(manifest.entries)
    )
    return replace(manifest, entries=tuple(entries))
