"""Puts straight code in the place of a branch that is decided, and of a loop of no trip or one."""

from __future__ import annotations

from collections.abc import Sequence

from gradkiln.ir.graph import Builder, Graph, Symbol
from gradkiln.ir.ops import OPS
from gradkiln.ir.types import TensorType
from gradkiln.passes.control.bodies import Control


def _run_once(builder: Builder, control: Control, body: Graph, rows: Sequence[Symbol]) -> list[Symbol]:
    """Emit a body's nodes. Return the final carried values, and then the outputs."""
    symbols = dict(zip(body.inputs, (*control.carried, *rows, *control.captured), strict=True))
    for node in body.nodes:
        builder.graph.location = node.location
        results = builder.emit(node.op, [symbols[value] for value in node.inputs], node.attrs)
        symbols.update(zip(node.outputs, results, strict=True))
    carried = body.inputs[: len(control.carried)]
    finals = [symbols[body.writes.get(value, value)].reshape(value.type.shape) for value in carried]
    leading = (1,) if control.is_loop else ()
    return [*finals, *(symbols[v].reshape(leading + s) for v, s in zip(body.outputs, control.shapes, strict=True))]


def straightened(builder: Builder, control: Control) -> Sequence[Symbol] | None:
    """Return the results of a node, if it is known which of its bodies runs, and that it runs at most once."""
    if control.predicate:
        node = control.predicate[0].value.node
        if not (node and node.op.is_fill):
            return None
        return _run_once(builder, control, control.bodies["then" if node.attrs.get("value") else "otherwise"], ())
    length, body = control.attrs.get("length"), control.bodies["body"]
    if length == 0:
        types = (TensorType(v.type.dtype, (0, *s)) for v, s in zip(body.outputs, control.shapes, strict=True))
        return [*control.carried, *(builder.emit(OPS["empty"], (), {"type": type})[0] for type in types)]
    if length == 1:
        return _run_once(builder, control, body, [x.reshape(x.shape[1:]) for x in control.sliced])
    return None
