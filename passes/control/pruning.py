"""Dead code elimination that sees into branches and loops, whose results and operands may each be dead alone."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from gradkiln.ir.graph import Builder, Graph, Node, Symbol, Value
from gradkiln.passes.control.bodies import Control, count_passed, has_control

_T = TypeVar("_T")


class _Kept(NamedTuple):
    """The positions of what a node keeps: of the operands that are still written, of others, and of the outputs."""

    written: list[int]
    read: list[int]
    outputs: list[int]
    bodies: dict[str, Graph]


def _at(items: Sequence[_T], positions: Sequence[int]) -> list[_T]:
    return [items[position] for position in positions]


def _is_written(body: Graph, position: int) -> bool:
    target = body.inputs[position]
    return body.writes.get(target, target) is not target and not target.type.is_empty


def _cut(body: Graph, written: Sequence[int], outputs: Sequence[int]) -> Graph:
    writes = {body.inputs[p]: body.writes[body.inputs[p]] for p in written if _is_written(body, p)}
    return prune(Graph(body.inputs, body.nodes, _at(body.outputs, outputs), writes))


def _read_inputs(body: Graph) -> list[int]:
    used = {*body.results(), *(value for node in body.nodes for value in node.inputs)}
    return [position for position, value in enumerate(body.inputs) if value in used]


def _kept(node: Node, used: Container[Value]) -> _Kept:
    """A loop also needs each value that an earlier trip writes for a later one, so the search is repeated."""
    carried, bodies = node.attrs["carried"], node.subgraphs
    is_loop = len(node.inputs) == count_passed(node)
    changed = {p for p in range(carried) if any(_is_written(body, p) for body in bodies.values())}
    outputs = [value.index - carried for value in node.outputs[carried:] if value in used]
    passed = {p for p in range(carried) if node.outputs[p] in used}
    written = passed & changed | ({0} if node.op.may_hang else set())
    while True:
        cut = {name: _cut(body, sorted(written), outputs) for name, body in bodies.items()}
        read = passed.union(*map(_read_inputs, cut.values()))
        if not is_loop or read & changed <= written:
            return _Kept(sorted(written), sorted(read - written), outputs, cut)
        written |= read & changed


def _emit_kept(builder: Builder, node: Node, kept: _Kept) -> None:
    """Emit a node with less in it. An operand that is no longer written is captured, and is its own final value."""
    carried, rows = node.attrs["carried"], node.attrs.get("sliced", 0)
    sliced = [p for p in kept.read if carried <= p < carried + rows]
    captured = [p for p in kept.read if p not in sliced]
    order, predicate = [*kept.written, *sliced, *captured], range(count_passed(node), len(node.inputs))

    def operands(positions: Sequence[int]) -> list[Symbol]:
        return [builder.symbols[node.inputs[position]] for position in positions]

    bodies = {name: replace(body, inputs=_at(body.inputs, order)) for name, body in kept.bodies.items()}
    parts = operands(kept.written), operands(sliced), operands(captured), operands(predicate)
    shapes = _at(node.attrs.get("shapes", ()), kept.outputs)
    results = Control(node.op, *parts, bodies, shapes, node.attrs).emit(builder)
    builder.bind(_at(node.outputs, [*kept.written, *(carried + p for p in kept.outputs)]), results)
    unchanged = [p for p in captured if p < carried]
    builder.bind(_at(node.outputs, unchanged), operands(unchanged))


def prune(graph: Graph) -> Graph:
    """Return `graph` without what no result or effect depends on."""
    if not has_control(graph):
        return graph.without_dead_code()
    used, live = set(graph.results()), dict[Node, _Kept | None]()
    for node in reversed(graph.nodes):
        if used.isdisjoint(node.outputs) and not node.has_effect:
            continue
        kept = live[node] = _kept(node, used) if node.op.is_control else None
        if kept:
            used.update(_at(node.inputs, [*kept.written, *kept.read]), node.inputs[count_passed(node) :])
        else:
            used.update(node.inputs)
    builder = Builder(graph)
    for node, kept in reversed(live.items()):
        builder.graph.location = node.location
        if kept:
            _emit_kept(builder, node, kept)
        else:
            builder.bind(node.outputs, builder.emit(node.op, [builder.symbols[v] for v in node.inputs], node.attrs))
    return builder.finish().without_dead_code()
