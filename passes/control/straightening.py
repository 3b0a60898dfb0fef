"""Puts straight code in the place of a branch that is decided, and of a scan whose trips are counted."""

from __future__ import annotations

from collections.abc import Sequence

from gradkiln.ir.graph import Builder, Graph, Symbol
from gradkiln.ir.layout import dense
from gradkiln.ir.ops import OPS
from gradkiln.ir.types import TensorType
from gradkiln.passes.control.bodies import Control, rewrite_controls

# A larger body has work enough to hide the host's share of a trip. More trips take too long to compile.
_SMALL_BODY, _MOST_TRIPS = 128, 1024


def _run_once(builder: Builder, body: Graph, operands: Sequence[Symbol], carried: int) -> list[Symbol]:
    """Emit a body's nodes. Return the final carried values, and then the outputs."""
    symbols = dict(zip(body.inputs, operands, strict=True))
    for node in body.nodes:
        builder.graph.location = node.location
        results = builder.emit(node.op, [symbols[value] for value in node.inputs], node.attrs)
        symbols.update(zip(node.outputs, results, strict=True))
    finals = [symbols[body.writes.get(value, value)].reshape(value.type.shape) for value in body.inputs[:carried]]
    return [*finals, *(symbols[value] for value in body.outputs)]


def _run_trips(builder: Builder, control: Control, length: int) -> list[Symbol]:
    """Emit a scan's body for each trip. Return the results of the scan."""
    body, carry, count = control.bodies["body"], control.carried, len(control.carried)
    types = (TensorType(v.type.dtype, (length, *s)) for v, s in zip(body.outputs, control.shapes, strict=True))
    stacks = [builder.emit(OPS["empty"], (), {"type": type})[0] for type in types]
    for trip in range(length)[:: -1 if control.attrs["reverse"] else 1]:
        rows = [x.narrow(0, trip, 1).reshape(x.shape[1:]) for x in control.sliced]
        results = _run_once(builder, body, [*carry, *rows, *control.captured], count)
        carry = results[:count]
        for number, (stack, row) in enumerate(zip(stacks, results[count:], strict=True)):
            layout = dense(stack.shape).sliced(0, trip, 1)
            row = row.reshape(layout.shape)
            stacks[number] = row if length == 1 else stack.apply("update", row, layout=layout)
    return [*carry, *stacks]


def straightened(builder: Builder, control: Control) -> Sequence[Symbol] | None:
    """Return the results of a node, if it is known which of its bodies runs, and that it runs at most once."""
    if control.predicate:
        node, count = control.predicate[0].value.node, len(control.carried)
        if not (node and node.op.is_fill):
            return None
        body = control.bodies["then" if node.attrs.get("value") else "otherwise"]
        results = _run_once(builder, body, [*control.carried, *control.captured], count)
        return [*results[:count], *map(Symbol.reshape, results[count:], control.shapes)]
    length = control.attrs.get("length")
    return _run_trips(builder, control, length) if length in (0, 1) else None


def _is_worth_unrolling(control: Control) -> bool:
    length = control.attrs.get("length")
    if type(length) is not int or length > _MOST_TRIPS:
        return False
    body = control.bodies["body"]
    return not body.has_flow and sum(not node.op.is_free for node in body.nodes) <= _SMALL_BODY


def unroll_scans(graph: Graph) -> Graph:
    """Unroll the small scans of fixed length in a simplified graph, for a device on which the host starts each trip."""

    def rule(builder: Builder, control: Control) -> Sequence[Symbol]:
        if _is_worth_unrolling(control):
            return _run_trips(builder, control, control.attrs["length"])
        return control.with_bodies(unroll_scans, graph).emit(builder)

    return rewrite_controls(graph, rule)
