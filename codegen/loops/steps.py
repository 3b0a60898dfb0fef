"""Turns the launches of a planned graph into the steps of a program, for any back end."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from gradkiln.codegen.loops.lowering import Launch
from gradkiln.ir.graph import Buffer, Graph, Node
from gradkiln.ir.types import Array
from gradkiln.runtime.artifact.manifest import Manifest
from gradkiln.runtime.program import Failure, Step


def _failure(nodes: Sequence[Node]) -> Failure | None:
    for node in nodes:
        if node.op.may_fail:
            return Failure(node.attrs["error"], node.attrs["message"], str(node.location or ""))
    return None


def _constants(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op.is_constant]


def constants_of(graph: Graph) -> tuple[Array, ...]:
    """Return the constants, in the order in which the steps number them."""
    return tuple(node.attrs["value"] for node in _constants(graph))


def steps_of(
    graph: Graph, launches: Sequence[Launch], launched: Callable[[Launch], tuple[str, int, int]]
) -> tuple[Step, ...]:
    """Return a step for each launch, with the symbol, tasks and parts that `launched` gives it."""
    # A step numbers the memory that it addresses: the inputs, the results, the constants, and last the arena.
    outside = [*graph.inputs, *(v.source()[0] for v in graph.outputs), *(n.outputs[0] for n in _constants(graph))]
    bases = {value.buffer: number for number, value in enumerate(outside)}

    def reference(buffer: Buffer, offset: int) -> tuple[int, int]:
        if buffer.offset is None:
            return bases[buffer], offset
        return len(outside), buffer.offset + offset

    steps = []
    for launch in launches:
        symbol, tasks, parts = launched(launch)
        steps.append(Step(symbol, tuple(reference(*a) for a in launch.arguments), tasks, parts, _failure(launch.nodes)))
    return tuple(steps)


def with_steps(
    manifest: Manifest, graphs: Sequence[Graph], steps: Mapping[str, Sequence[tuple[Step, ...]]]
) -> Manifest:
    """Return a manifest whose entries have the steps of their planned graphs, for each target."""
    entries = tuple(
        replace(entry, arena_bytes=graph.arena_bytes(), steps={target: own[number] for target, own in steps.items()})
        for number, (entry, graph) in enumerate(zip(manifest.entries, graphs, strict=True))
    )
    return replace(manifest, entries=entries)
