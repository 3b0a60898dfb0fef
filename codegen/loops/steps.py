"""Turns the launches of a planned graph into the steps of a program, for any back end."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gradkiln.codegen.loops.flattening import Flattened, constant_nodes
from gradkiln.codegen.loops.lowering import Launch, collective_of
from gradkiln.codegen.loops.sizes import SizeBuilder
from gradkiln.ir.graph import Graph, Node
from gradkiln.ir.ops.indexing import with_limit
from gradkiln.ir.printer import printable
from gradkiln.ir.sizes import is_symbolic
from gradkiln.ir.types import Array, TensorType
from gradkiln.runtime.artifact.manifest import Entry, Manifest, Port
from gradkiln.runtime.flow import Flow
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


def constants_of(graph: Graph) -> tuple[Array, ...]:
    """Return the constants, in the order in which the steps number them."""
    return tuple(node.attrs["value"] for node in constant_nodes(graph))


class Call(NamedTuple):
    """What a back end makes of a launch: a step's `symbol`, `tasks` and `parts`, and the kernel's size arguments.

    `work` grows as the step's time does. Only a graph with symbols or a flow needs it.
    """

    symbol: str
    tasks: Size
    parts: Size
    arguments: Sequence[Size] = ()
    work: Size = 0


class Steps(NamedTuple):
    """The steps of one graph for one target, with the size program to which every `Size` here refers.

    That includes the shapes in the types. All but `steps`, `sizes`, `work` and `flow` is the same for every target.
    """

    steps: tuple[Step, ...]
    sizes: SizeProgram
    inputs: tuple[TensorType, ...]
    results: tuple[TensorType, ...]
    arena_bytes: Size
    work: Size
    collectives: tuple[tuple[int, Collective], ...]
    flow: Flow | None
    starts: tuple[int, ...]


def _for_every_target(graph: Graph) -> tuple[Steps, SizeBuilder, Flattened]:
    """Return all but the steps and what goes with them."""
    sizes = SizeBuilder(graph)
    inputs, results = (tuple(sizes.type(value.type) for value in values) for values in (graph.inputs, graph.outputs))
    flat = Flattened(graph, sizes)
    collectives = tuple(
        (number, collective_of(node)._replace(operand=scope.sizes.type(node.inputs[0].type)))
        for number, ((node, *_), scope) in enumerate(flat.kernels)
        if node.op.is_collective
    )
    flow, starts = (Flow(), tuple(flat.starts)) if graph.has_flow else (None, ())
    return Steps((), sizes.finish(), inputs, results, flat.arena_bytes, 0, collectives, flow, starts), sizes, flat


def flattened(graph: Graph) -> Flattened:
    """Return where a graph's buffers lie, in sizes that are numbered as in the size program of its steps."""
    return _for_every_target(graph)[2]


def without_steps(graph: Graph) -> Steps:
    """Return what an artifact has for a target whose code is made only when it is loaded."""
    return _for_every_target(graph)[0]


def steps_of(graph: Graph, launches: Sequence[Launch], launched: Callable[[Launch, SizeBuilder], Call]) -> Steps:
    """Return a step for each launch, which makes the call that `launched` gives it."""
    common, sizes, flat = _for_every_target(graph)
    scopes = [scope for _, scope in flat.kernels]
    steps, calls = [], [launched(launch, scope.sizes) for launch, scope in zip(launches, scopes, strict=True)]
    for launch, call, scope in zip(launches, calls, scopes, strict=True):
        references = (*(scope.place(*a) for a in launch.arguments), *((0, size) for size in call.arguments))
        steps.append(Step(call.symbol, references, call.tasks, call.parts, _failure(launch.nodes, scope.sizes)))
    if common.flow:
        flow = flat.flow(steps, [call.work for call in calls])
        return common._replace(steps=tuple(steps), sizes=sizes.finish(), flow=flow)
    repeats = Counter(call.work for call in calls)
    work = sizes.reduce(Operation.ADD, (sizes.apply(Operation.MULTIPLY, *pair) for pair in repeats.items()))
    return common._replace(steps=tuple(steps), sizes=sizes.finish(), work=work)


def _with_sizes(port: Port, type: TensorType) -> Port:
    return replace(port, axes=tuple(replace(axis, size=type.shape[axis.number]) for axis in port.axes))


def _with_own_steps(entry: Entry, steps: Mapping[str, Steps]) -> Entry:
    common = next(iter(steps.values()))
    symbolic = steps if common.sizes.instructions else {}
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
        flows={target: own.flow for target, own in steps.items() if own.flow},
    )


def with_steps(manifest: Manifest, steps: Mapping[str, Sequence[Steps]]) -> Manifest:
    """Return a manifest whose entries have these steps, for each target."""
    entries = (
        _with_own_steps(entry, {target: each[number] for target, each in steps.items()})
        for number, entry in enumerate(manifest.entries)
    )
    return replace(manifest, entries=tuple(entries))
