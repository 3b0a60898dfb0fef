"""Reverse-mode differentiation, for recorded history and for whole graphs alike.

A gradient that never arrives stays None: no tensor, no work.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from gradkiln.ir.expr import Expr
from gradkiln.ir.graph import Builder, Graph, Node, Symbol, Value
from gradkiln.ir.op import VJP, Backward, Op
from gradkiln.ir.types import F32, TensorType
from gradkiln.passes.control.bodies import with_bodies
from gradkiln.passes.control.gradients import control_rules
from gradkiln.passes.inline import inline

_E = TypeVar("_E", bound=Expr)
_Key = tuple[Node | Value, int]


class History(Protocol[_E]):
    """What differentiation needs to know beyond the nodes."""

    def tracks(self, value: Value) -> bool:
        """Whether gradients flow into `value`."""

    def arrived(self, value: Value, grad: _E) -> _E:
        """Take note of the whole gradient of `value`, and return the gradient to go on with."""

    def saved(self, node: Node) -> Sequence[_E | None]:
        """Return the operands, followed by the results, for the node's rule, which runs next."""


def _key(value: Value) -> _Key:
    return value.node or value, value.index


def _ancestors(roots: Iterable[Value], history: History[_E]) -> list[Node]:
    """Return the nodes that gradients can reach, in the order in which they were made."""
    stack = [root.node for root in roots if root.node]
    found = set(stack)
    while stack:
        for value in stack.pop().inputs:
            if value.node and value.node not in found and history.tracks(value):
                found.add(value.node)
                stack.append(value.node)
    return sorted(found, key=lambda node: node.serial)


def backpropagate(
    seeds: Sequence[tuple[Value, _E]],
    history: History[_E],
    wanted: Sequence[Value] | None = None,
    nodes: Sequence[Node] | None = None,
    rules: Mapping[Op, VJP] | None = None,
) -> list[_E | None]:
    """Send `seeds` back, and return the gradients of `wanted`. Without `wanted`, they go wherever they reach.

    If `nodes` are given, in the order in which they were made, gradients pass through no others. `rules` are for ops
    that have none of their own.
    """
    if nodes is None:
        nodes = _ancestors((value for value, _ in seeds), history)
    targets = set(map(_key, wanted or ()))
    useful: set[Node | None] = set()

    def is_needed(value: Value) -> bool:
        return history.tracks(value) and (wanted is None or value.node in useful or _key(value) in targets)

    for node in nodes:
        if wanted is None or any(map(is_needed, node.inputs)):
            useful.add(node)

    pending: dict[_Key, tuple[Value, _E]] = {}
    finished: dict[_Key, _E] = {}

    def send(value: Value, grad: _E) -> None:
        key = _key(value)
        pending[key] = value, pending[key][1] + grad if key in pending else grad

    def collect(key: _Key) -> _E | None:
        if key not in pending:
            return None
        grad = history.arrived(*pending.pop(key))
        if key in targets:
            finished[key] = grad
        return grad

    for value, grad in seeds:
        if is_needed(value):
            send(value, grad)
    for node in reversed(nodes):
        grads = [collect((node, index)) for index in range(len(node.types))]
        some = next((grad for grad in grads if grad is not None), None)
        gradient = node.op.vjp or (rules.get(node.op) if rules else None)
        if some is None or gradient is None or node not in useful:
            continue
        saved, count = history.saved(node), len(node.inputs)
        if gradient.needs_every_gradient:
            grads = [some.create("absent", t) if g is None else g for g, t in zip(grads, node.types, strict=True)]
        needed = [is_needed(value) for value in node.inputs]
        types = [value.type for value in node.inputs]
        results = gradient.rule(Backward(grads, saved[:count], saved[count:], types, needed, node.attrs))
        for value, result, need in zip(node.inputs, results, needed, strict=True):
            if need and result is not None:
                assert isinstance(result, type(some)) and result.type == value.type, f"the rule of {node.op.name}"
                send(value, result)
    for key in list(pending):
        collect(key)
    return [finished.get(_key(value)) for value in wanted or ()]


class _WideningBuilder(Builder):
    """Narrow floats are only stored, so the arithmetic of a VJP on them is done in float32."""

    def emit(self, op: Op, operands: Sequence[Symbol], attrs: Mapping[str, Any]) -> tuple[Symbol, ...]:
        narrow = next((operand.dtype for operand in operands if operand.dtype.is_narrow), None)
        if narrow is None or op.is_free or op.stores or op.is_control:
            return super().emit(op, operands, attrs)
        results = super().emit(op, [x.cast(F32) if x.dtype.is_narrow else x for x in operands], attrs)
        return tuple(result.cast(narrow) if result.dtype is F32 else result for result in results)


class _GraphHistory:
    """The history of a graph in which every value is at hand."""

    def __init__(self, builder: Builder, sources: Collection[Value]) -> None:
        self.builder = builder
        self.tracked = set(sources)
        for node in builder.old.nodes:
            if (node.op.vjp or node.op.is_control) and not self.tracked.isdisjoint(node.inputs):
                self.tracked.update(value for value in node.outputs if value.type.dtype.is_floating_point)

    def tracks(self, value: Value) -> bool:
        return value in self.tracked

    def arrived(self, value: Value, grad: Symbol) -> Symbol:
        if value.name and not grad.value.name:
            grad.value.name = f"{value.name}@GRAD"
        return grad

    def saved(self, node: Node) -> list[Symbol]:
        self.builder.graph.location = node.location
        return [self.builder.symbols[value] for value in (*node.inputs, *node.outputs)]


def _pullback(
    body: Graph, results: Sequence[Value], types: Sequence[TensorType], wanted: Sequence[Value]
) -> tuple[Graph, list[Symbol], list[Symbol]]:
    """Implements `Pullback`. A gradient that does not arrive is zero."""
    builder = _WideningBuilder(body)
    builder.translate()
    inputs = [Symbol(builder, builder.graph.add_input(type)) for type in types]
    seeds = [(value, seed.reshape(value.type.shape)) for value, seed in zip(results, inputs, strict=True)]
    grads = backpropagate(seeds, _GraphHistory(builder, wanted), wanted, rules=_CONTROL_RULES)
    pairs = zip(wanted, grads, strict=True)
    return builder.graph, inputs, [builder.symbols[value].full(0.0) if grad is None else grad for value, grad in pairs]


_CONTROL_RULES = control_rules(_pullback)


def backward(graph: Graph) -> Graph:
    """Append the backward graph of a whole forward graph.

    Each output that depends on a floating-point input adds an input for its gradient, and each such input that a
    gradient reaches adds an output. One that reaches a `while_loop` raises `IRError`.
    """
    graph = with_bodies(inline)(graph)
    builder = _WideningBuilder(graph)
    builder.translate()
    sources = [value for value in graph.inputs if value.type.dtype.is_floating_point]
    history = _GraphHistory(builder, sources)
    seeds = [
        (value, Symbol(builder, builder.graph.add_input(value.type, f"output{position}@GRAD")))
        for position, value in enumerate(graph.outputs)
        if history.tracks(value)
    ]
    grads = backpropagate(seeds, history, sources, rules=_CONTROL_RULES)
    result = builder.finish()
    result.outputs += [grad.value for grad in grads if grad is not None]
    return result
