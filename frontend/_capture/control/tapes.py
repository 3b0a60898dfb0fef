"""The history of a body, which counts as one node on the tape around it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from gradkiln._capture.control.closing import running_trace
from gradkiln._capture.recording.body import Body
from gradkiln._capture.recording.checkpoints import is_free
from gradkiln._capture.recording.residuals import Residuals
from gradkiln._core.engine import Tape
from gradkiln._core.impl import ViewBase
from gradkiln._core.modes import modes, switched
from gradkiln._core.recorder import Operand
from gradkiln._core.tape import Saved, TapeNode, tape_node
from gradkiln.ir.graph import Node, Value
from gradkiln.ir.op import Backward, Op
from gradkiln.ir.ops import OPS
from gradkiln.ir.sizes import is_symbolic, size_of, symbols_of
from gradkiln.ir.types import I64, TensorType
from gradkiln.passes.backward import backpropagate
from gradkiln.runtime.storage import Snapshot

# Two edges with the same key lead to the same place.
Key = tuple[Node | None, int]


def key_of(edge: Value) -> Key:
    """Return where an edge leads."""
    return edge.node, edge.index


def _walk(edges: Iterable[Value | None], is_within: Callable[[Node], bool]) -> tuple[list[TapeNode], dict[Key, Value]]:
    """Return the nodes within a body that gradients from some edges pass, and all the edges that they take."""
    waiting, nodes, taken = list(edges), dict[TapeNode, None](), dict[Key, Value]()
    for edge in waiting:
        if edge and edge.node:
            taken.setdefault(key_of(edge), edge)
            if edge.node not in nodes and is_within(edge.node):
                nodes[tape_node(edge)] = None
                waiting += edge.node.inputs
    return sorted(nodes, key=lambda node: node.serial), taken


class _Replaying(Tape):
    """Runs the hooks within a body, and gets its saved values from `restore`."""

    def __init__(self, nodes: Collection[Node], restore: Callable[[Node, Value], Value]) -> None:
        super().__init__(retain=True, delivers=lambda value: False)
        self._nodes = nodes
        self._restore = restore

    def arrived(self, value: Value, grad: Operand) -> Operand:
        return super().arrived(value, grad) if value.node in self._nodes else grad

    def unpack(self, node: Node, data: Snapshot | Value) -> Any:
        assert isinstance(data, Value)
        return self._restore(node, data)


class BodyTape:
    """The `nodes` behind the `results` of a body, and the `exits`: the edges by which gradients leave it.

    The `residuals` are what its backward pass reads of the forward pass. It computes again what takes no work and, in a
    loop, what is not `varying`. What has a size from the body's own data cannot leave it, so it is computed again too,
    and the `sizes` themselves are among the residuals.
    """

    def __init__(self, body: Body, results: Sequence[Value | None], varying: Collection[Value] | None = None) -> None:
        self.results = results
        self.nodes, taken = _walk(results, body.has_recorded)
        self._within = set(self.nodes)
        self.exits = {key: edge for key, edge in taken.items() if edge.node not in self._within}
        symbols = body.root.sizes.scope.data.free(body) if self.nodes else []
        made = [value for node in body.graph.nodes for value in node.outputs]
        repeated = {value for value in made if is_free(value) or (varying is not None and value not in varying)}
        repeated.update(value for value in made if symbols and not symbols_of(value.type).isdisjoint(symbols))
        if symbols and any(n.op is OPS["call"] and n.attrs["body"].all_symbols() for n in body.graph.nodes):
            body.refuse(f"a checkpoint in {body.what} cannot make a size from data; select before the checkpoint")
        self.sizes = {
            body.emit(OPS["full_symbolic"], (), {"type": TensorType(I64, ()), "value": size})[0]: size
            for size in map(size_of, symbols)
        }
        self._residuals = Residuals(self.nodes, body.root.checkpoints, repeated.__contains__)
        self.residuals = [*self._residuals.users, *self.sizes]

    def reached_from(self, positions: Iterable[int]) -> Collection[Key]:
        """Return the edges that the gradients of some results take."""
        return _walk((self.results[position] for position in positions), self._within.__contains__)[1]

    def differentiate(
        self, grads: Sequence[Value | None], wanted: Sequence[Value], residuals: Mapping[Value, Value]
    ) -> list[Value | None]:
        """Record the backward pass from the gradients of the results, and return those of the `wanted` edges."""
        assert modes.trace is not None
        for value, size in self.sizes.items():
            if is_symbolic(size):
                modes.trace.emit(OPS["define_size"], [residuals[value]], {"symbol": size})
        pairs = zip(self.results, grads, strict=True)
        seeds = [(edge, Operand(grad, edge.type)) for edge, grad in pairs if edge and grad]
        tape, locator = _Replaying(self._within, self._residuals.restorer(residuals.__getitem__)), modes.locator
        assert locator is not None
        rule = locator.rule
        try:
            return [grad.data if grad else None for grad in backpropagate(seeds, tape, wanted, self.nodes)]
        finally:
            locator.rule = rule


def add_history(
    op: Op,
    tapes: Sequence[BodyTape],
    inputs: Sequence[Value],
    types: Sequence[TensorType],
    saved: Sequence[Value],
    plan: Any,
) -> TapeNode:
    """Put the node on the tape that stands for some bodies. Its VJP gets the `plan`, and the `saved` values."""
    inner = (pair for tape in tapes for node in tape.nodes for pair in node.after(0))
    with switched(after_backward=tuple(dict.fromkeys((*modes.after_backward, *inner)))):
        node = TapeNode(op, inputs, {"tapes": tapes, "plan": plan}, types)
    if saved:
        node.saved = [*[None] * (len(inputs) + len(types)), *(Saved(value, value.type, None) for value in saved)]
    return node


def begin_vjp(step: Backward, name: str) -> tuple[list[Value | None], list[Value]]:
    """Return the gradients that have come to such a node, and the values that it saved."""
    if modes.grad_enabled:
        running_trace().refuse(
            f"create_graph=True cannot pass through a compiled {name}(); differentiate within its body, or write it "
            "with where() or a Python loop"
        )
    return [grad and grad.data for grad in step.grads], [saved.data for saved in step.results[len(step.grads) :]]


def resume(view_base: ViewBase, edge: Value) -> None:
    """Give a view base the history of a write that a body makes."""
    if body := running_trace().body:
        body.extend_history(view_base)
    view_base.resume(edge)
