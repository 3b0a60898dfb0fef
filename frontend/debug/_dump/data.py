"""A stage as plain data, for JSON and for the viewer. docs/cli.md describes it."""

from __future__ import annotations

from typing import Any

from gradkiln.debug._dump.stages import Stages
from gradkiln.ir.arena import lifetimes
from gradkiln.ir.graph import Buffer, Node, Value
from gradkiln.ir.printer import format_attribute
from gradkiln.ir.sizes import hint, is_symbolic
from gradkiln.passes.inline import inline


def _is_shown(key: str, value: Any) -> bool:
    """Leave out the type, which the outputs show, and the elements of a large constant."""
    return key != "type" and getattr(value, "size", 0) <= 16


def stage_data(stages: Stages, stage: str) -> dict[str, Any]:
    """Return the values, nodes and buffers of a graph, or the text of generated code."""
    if stage not in stages.graph_stages:
        return {"stage": stage, "text": stages.text(stage)}
    # A drawing has no place for a graph within a node.
    graph = inline(stages.graph(stage))
    printer = stages.printed(graph)[1]
    names, spans = printer.names, lifetimes(graph)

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
            "kernels": spans.get(buffer),
        }

    def described(node: Node) -> dict[str, Any]:
        location = node.location
        return {
            "op": node.op.name,
            "inputs": [names[value] for value in node.inputs],
            "outputs": list(map(defined, node.outputs)),
            "attributes": {key: format_attribute(value) for key, value in node.attrs.items() if _is_shown(key, value)},
            "kernel": node.kernel,
            "location": {**location._asdict(), "source": stages.source(location)} if location else None,
        }

    return {
        "stage": stage,
        "symbols": [{"name": s.name, "min": s.lowest, "max": s.highest, "hint": s.hint} for s in graph.symbols],
        "inputs": list(map(defined, graph.inputs)),
        "nodes": list(map(described, graph.nodes)),
        "writes": {names[target]: names[value] for target, value in graph.writes.items()},
        "outputs": [names[value] for value in graph.outputs],
        "buffers": [placed(buffer, name) for buffer, name in printer.buffers.items()],
    }
