"""A stage as plain data, for JSON and for the viewer. docs/cli.md describes it."""

from __future__ import annotations

from typing import Any

from gradkiln.debug._dump.stages import Stages
from gradkiln.ir.arena import lifetimes
from gradkiln.ir.graph import Buffer, Builder, Graph, Node, Value
from gradkiln.ir.nesting import Level, bodies_of, label_of, levels_of
from gradkiln.ir.printer import format_attribute
from gradkiln.ir.sizes import hint, is_symbolic
from gradkiln.passes.control.bodies import with_bodies
from gradkiln.passes.inline import inline


def _is_shown(key: str, value: Any) -> bool:
    """Leave out the type, which the outputs show, bodies, and the elements of a large constant."""
    return key != "type" and type(value) is not Graph and getattr(value, "size", 0) <= 16


def _drawable(graph: Graph) -> Graph:
    """Return a copy without `call` nodes. A body may have two owners, and each needs its own names for the values."""
    builder = Builder(inline(graph))
    builder.translate()
    builder.keep_plan()
    return builder.finish()


def stage_data(stages: Stages, stage: str) -> dict[str, Any]:
    """Return the values, nodes and buffers of a graph, or the text of generated code."""
    if stage not in stages.graph_stages:
        return {"stage": stage, "text": stages.text(stage)}
    graph = with_bodies(_drawable)(stages.graph(stage))
    printer = stages.printed(graph)[1]
    names = printer.names
    graphs = [graph, *(levels[-1].graph for levels in bodies_of(graph))]
    spans = {buffer: span for each in graphs for buffer, span in lifetimes(each).items()}
    segments = {buffer: segment for each in graphs for buffer, segment in each.segments().items()}

    def defined(value: Value) -> dict[str, Any]:
        return {
            "id": names[value],
            "name": value.name,
            "type": str(value.type),
            "buffer": printer.buffers[value.buffer] if value.buffer else None,
        }

    def placed(buffer: Buffer, name: str) -> dict[str, Any]:
        return {
            "id": name,
            "role": buffer.role.value,
            "bytes": hint(buffer.nbytes),
            "symbolic_bytes": str(buffer.nbytes) if is_symbolic(buffer.nbytes) else None,
            "offset": buffer.offset,
            "segment": segments.get(buffer),
            "kernels": spans.get(buffer),
        }

    def described(node: Node, levels: tuple[Level, ...]) -> dict[str, Any]:
        location = node.location
        bodies = {level.name: contents(level.graph, (*levels, level)) for level in levels_of(node)}
        return {
            "op": node.op.name,
            "inputs": [names[value] for value in node.inputs],
            "outputs": list(map(defined, node.outputs)),
            "attributes": {key: format_attribute(value) for key, value in node.attrs.items() if _is_shown(key, value)},
            "kernel": node.kernel,
            "label": None if node.kernel is None else label_of(levels, node.kernel),
            "location": {**location._asdict(), "source": stages.source(location)} if location else None,
        } | ({"bodies": bodies} if bodies else {})

    def contents(graph: Graph, levels: tuple[Level, ...]) -> dict[str, Any]:
        return {
            "inputs": list(map(defined, graph.inputs)),
            "nodes": [described(node, levels) for node in graph.nodes],
            "writes": {names[target]: names[value] for target, value in graph.writes.items()},
            "outputs": [names[value] for value in graph.outputs],
        }

    return {
        "stage": stage,
        "symbols": [
            {"name": s.name, "min": s.lowest, "max": s.highest, "hint": s.hint}
            | ({} if s in graph.symbols else {"from_data": True})
            for s in graph.all_symbols()
        ],
        **contents(graph, ()),
        "buffers": [placed(buffer, name) for buffer, name in printer.buffers.items()],
    }
