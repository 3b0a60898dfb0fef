"""Turns traced bodies into the graphs of one node, adds that node, and has it make the bodies' writes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from gradkiln._capture.recording.body import Body
from gradkiln._capture.recording.memory import load, store
from gradkiln._capture.recording.settling import copy_of, settle
from gradkiln._capture.recording.trace import Trace
from gradkiln._core.impl import TensorImpl
from gradkiln._core.modes import modes
from gradkiln._core.tensors import impl_of, new_tensor
from gradkiln._tensor import Tensor
from gradkiln.ir.graph import Graph, Value
from gradkiln.ir.layout import dense
from gradkiln.ir.ops import OPS
from gradkiln.ir.sizes import refined, symbols_of
from gradkiln.runtime.storage import CPU


def running_trace() -> Trace:
    """Return the trace of the whole call."""
    assert modes.trace is not None and isinstance(modes.trace.root, Trace)
    return modes.trace.root


class Traced(NamedTuple):
    """What enters or leaves a body: a value of the graph, and the edge that its gradient takes."""

    value: Value
    edge: Value | None = None

    @staticmethod
    def of(tensor: Tensor) -> Traced:
        """Return a tensor's present elements and history."""
        return Traced(running_trace().read(tensor), impl_of(tensor).edge() if modes.grad_enabled else None)

    def tensor(self) -> Tensor:
        """Return a new tensor that holds it."""
        trace = running_trace()
        impl = TensorImpl.new_base(trace.storage(self.value), dense(self.value.type.shape), trace)
        if self.edge:
            impl.view_base.begin(self.edge)
        return new_tensor(impl)


class Carried(NamedTuple):
    """A value of a loop: before it, at the start of a trip, and at the end of one."""

    initial: Value
    parameter: Value
    final: Value


class Sliced(NamedTuple):
    """A value from before a scan, and one row of it."""

    whole: Value
    parameter: Value


def _uses(body: Body, results: Iterable[Value]) -> list[Value]:
    """Return the values that a body uses and does not make."""
    made = {value for node in body.graph.nodes for value in node.outputs}
    used = (*(value for node in body.graph.nodes for value in node.inputs), *results, *body.written.values())
    return [value for value in dict.fromkeys(used) if value not in made]


def add_node(
    op: str,
    bodies: Mapping[str, tuple[Body, Sequence[Value]]],
    carried: Sequence[Carried],
    sliced: Sequence[Sliced],
    last: Sequence[Value],
    attrs: dict[str, Any],
) -> tuple[Sequence[Value], Sequence[Value]]:
    """Add a node that owns some bodies, each with its outputs. Return the final carried values, and its other results.

    The storages that any body writes are carried too, and all else that they use is captured. `last` are the operands
    that no body takes.
    """
    trace = running_trace()
    cells = list(dict.fromkeys(cell for body, _ in bodies.values() for cell in body.written))
    given = [*(item.initial for item in carried), *(load(trace, cell) for cell in cells), *(x.whole for x in sliced)]
    captured: dict[Value, Value] = {}
    # For each body, its first inputs, and the value from before it that each of its other uses stands for.
    plans = []
    for body, outputs in bodies.values():
        own_sizes = symbols_of(tuple(value.type for value in outputs)) & set(trace.sizes.scope.data.free(body))
        if own_sizes:
            trace.refuse(f"a result of {body.what} has a size that comes from data there; reduce it, or pad it")
        entries = [body.entry(cell) for cell in cells]
        first = [*(item.parameter for item in carried), *entries, *(item.parameter for item in sliced)]
        uses, own = _uses(body, (*outputs, *(item.final for item in carried))), set(first)
        origins = {value: body.origins.get(value, value) for value in uses if value not in own}
        captured.update((origin, origin) for origin in origins.values())
        plans.append((first, origins))

    for (name, (body, outputs)), (first, origins) in zip(bodies.items(), plans, strict=True):
        inputs = [*first, *captured]
        twins = {value: Value(value.type) for value in inputs}
        twins.update((value, twins[origin]) for value, origin in origins.items())
        writes = {item.parameter: item.final for item in carried}
        writes.update((body.entries[cell], value) for cell, value in body.written.items())
        changed = {target: value for target, value in writes.items() if value is not target}
        attrs[name] = copy_of(Graph(inputs, body.graph.nodes, list(outputs), changed), twins)
        if trace.sizes.scope.has_symbols:
            settle(attrs[name], refined)

    assert modes.trace is not None
    count = len(carried) + len(cells)
    results = modes.trace.emit(OPS[op], [*given, *captured, *last], {"carried": count, **attrs})
    _, outputs = next(iter(bodies.values()))
    for result, like in zip(results, (*given[:count], *outputs), strict=True):
        trace.place(result, trace.placement.get(like, CPU))
    for cell, value in zip(cells, results[len(carried) :], strict=False):
        trace.note_write(value)
        store(trace, cell, dense(value.type.shape), value)
    for node in {node: None for body, _ in bodies.values() for node in body.released}:
        if trace.body:
            trace.body.release(node)
        node.saved = None
    return results[: len(carried)], results[count:]
