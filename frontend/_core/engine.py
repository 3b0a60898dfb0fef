"""Runs the backward pass on the tape, and delivers gradients to hooks and to `.grad`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gradkiln._core.grad_mode import GradMode
from gradkiln._core.impl import LEAF_OP
from gradkiln._core.modes import Finished, modes, open_body
from gradkiln._core.recorder import Operand, create
from gradkiln._core.tape import Saved, TapeNode, tape_node
from gradkiln._core.tensors import TensorBase, clone_of, grad_of, impl_of, put_grad, read, wrap, write
from gradkiln._core.viewability import note_identity
from gradkiln.ir.graph import Location, Node, Value
from gradkiln.ir.layout import same_shape, same_type
from gradkiln.ir.op import opaque_op
from gradkiln.runtime.storage import CPU, Snapshot

# Stands, within a trace, for the history that a tensor brought from outside.
OUTER_HISTORY = opaque_op("history from outside the compiled function")


def _attribute_to(node: Node) -> None:
    """Have the ops that follow count as the gradient of a node."""
    if locator := modes.locator:
        locator.rule = (node.location or Location("", 0))._replace(gradient_of=node.op.name)
        locator.backward = propagate.__code__


class Tape:
    """Recorded history, as `passes.backward` sees it."""

    def __init__(self, *, retain: bool, delivers: Callable[[Value], bool]) -> None:
        self.retain = retain
        self.delivers = delivers
        self.after: dict[Callable[[Finished], None], int] = {}
        self.renewed: set[int] = set()
        self._outer_after = modes.after_backward

    def tracks(self, value: Value) -> bool:
        """Whether an edge leads anywhere."""
        return value.node is not None

    def arrived(self, value: Value, grad: Operand) -> Operand:
        """Run the hooks, and add the gradient to the `.grad` of the tensor that asked for it."""
        node = tape_node(value)
        # Where history ends, the node belongs to the tensor, and not to the call that happened to use it first.
        is_end = node.op in (LEAF_OP, OUTER_HISTORY)
        for number, function in () if is_end else node.after(value.index):
            self.after[function] = number
        outer_hooks = modes.trace.root.outer_hooks(node) if modes.trace else ()
        for hook in (*outer_hooks, *node.hooks.get(value.index, {}).values()):
            _attribute_to(node)
            replacement = hook(argument := clone_of(grad))
            grad = read(argument if replacement is None else replacement)
            if not same_type(grad.type, value.type):
                raise RuntimeError(f"a hook turned a gradient of type {value.type} into one of type {grad.type}")
        # A retained gradient is collected by any pass that goes by.
        if not is_end or self.delivers(value):
            if node.op is OUTER_HISTORY and modes.trace:
                modes.trace.refuse(
                    "backward() reaches a tensor that was computed outside the compiled function and requires grad; "
                    "compute it inside, detach() it, or call backward() outside"
                )
            receiver = node.receivers.get(value.index)
            if receiver and (tensor := receiver()) is not None and _accumulate(tensor, grad):
                self.renewed.add(id(tensor))
        return grad

    def unpack(self, node: Node, data: Snapshot | Value) -> Any:
        """Return the data of a value that `node` saved."""
        if isinstance(data, Snapshot):
            return data.array
        assert modes.trace is not None
        return modes.trace.root.checkpoints.restore(node, data)

    def saved(self, node: Node) -> list[Operand | None]:
        """Return what the node's rule reads, and let go of it unless the graph is retained."""
        assert isinstance(node, TapeNode)
        _attribute_to(node)
        if modes.grad_enabled:
            # The history of a gradient leads to a module's weights without always passing that of its call.
            modes.after_backward = tuple(dict.fromkeys(self._outer_after + node.after(0)))

        def operand(item: Saved) -> Operand:
            edge = node.edge(item.edge) if isinstance(item.edge, int) else item.edge
            return Operand(self.unpack(node, item.data), item.type, edge)

        if not self.retain and (body := open_body()):
            body.release(node)
        return [item and operand(item) for item in node.take_saved(retain=self.retain)]


def _deliver(grad: Operand) -> None:
    """Show the search for NaNs a gradient that the user gets. A trace may come to run under a search later."""
    if isinstance(grad.data, Value):
        grad.data.is_gradient = True
    elif modes.nans and grad.device == CPU:
        modes.nans.delivered(grad.data)


def _accumulate(tensor: TensorBase, grad: Operand) -> bool:
    """Add to a tensor's `.grad`, and return whether that is now a new tensor."""
    impl = impl_of(tensor)
    if impl.view_base.edge is None:
        return False
    grad = grad.moved(impl.storage.device)
    _deliver(grad)
    if modes.trace:
        modes.trace.root.note_gradient(tensor, grad.data)
    old = grad_of(impl, to_add=True)
    if old is None:
        put_grad(impl, clone_of(grad, impl.layout if impl.is_leaf else None))
    elif modes.grad_enabled or not impl.is_leaf:
        put_grad(impl, wrap(read(old) + grad))
    else:
        total, shape = read(old) + grad, impl_of(old).layout.shape
        if not same_shape(total.shape, shape):
            raise RuntimeError(f"a gradient of shape {list(grad.shape)} does not fit a .grad of shape {list(shape)}")
        write(old, total)
    return impl.grad is not old


def propagate(
    seeds: Sequence[tuple[Value, Operand]], tape: Tape, wanted: Sequence[Value] | None, create_graph: bool
) -> list[Operand | None]:
    """Run backward on edges."""
    # Imported here so that `import gradkiln` loads no pass.
    from gradkiln.passes.backward import backpropagate

    trace, locator, after = modes.trace, modes.locator, modes.after_backward
    outer_rule = locator.rule if locator else None
    if trace:
        trace.root.begin_backward([edge for edge, _ in seeds], wanted)
    try:
        with GradMode(create_graph):
            grads: list[Operand | None] = backpropagate(seeds, tape, wanted)
    finally:
        modes.after_backward = after
        if locator:
            locator.rule = outer_rule
    return grads


def watched_edge(tensor: TensorBase, what: str) -> Value:
    """Return the edge of a tensor whose whole gradient is asked for."""
    note_identity(tensor)
    edge = impl_of(tensor).edge()
    if edge is None:
        raise RuntimeError(f"{what} needs a tensor that requires grad")
    if edge.index in tape_node(edge).interior:
        raise RuntimeError(
            f"{what} cannot see the whole gradient of this tensor, since the compiled function that returned it also "
            "used it for another result; do this inside the function"
        )
    return edge


def run_backward(
    outputs: Sequence[TensorBase],
    grads: Sequence[TensorBase | None],
    inputs: Sequence[TensorBase] | None,
    retain_graph: bool | None,
    create_graph: bool,
    *,
    accumulate: bool,
) -> list[Operand | None]:
    """Differentiate `outputs`, and return the gradients of `inputs`. If `accumulate`, also fill `.grad`."""
    if len(grads) != len(outputs):
        raise RuntimeError(f"got {len(outputs)} tensors and {len(grads)} gradients")
    seeds = []
    for position, (output, grad) in enumerate(zip(outputs, grads, strict=True)):
        edge = impl_of(output).edge()
        if edge is None:
            raise RuntimeError(f"element {position} of tensors does not require grad and does not have a grad_fn")
        if grad is None and edge.type.numel != 1:
            raise RuntimeError(f"grad can be implicitly created only for scalar outputs, not for {edge.type}")
        with GradMode(create_graph):
            seed = create("full", edge.type, value=1.0) if grad is None else read(clone_of(read(grad)))
            if not same_shape(seed.shape, edge.type.shape):
                raise RuntimeError(f"the gradient has shape {list(seed.shape)}, but its output {list(edge.type.shape)}")
            seeds.append((edge, seed.cast(edge.type.dtype).moved(impl_of(output).storage.device)))
    wanted = None if inputs is None else [watched_edge(tensor, "differentiating") for tensor in inputs]
    chosen = {(edge.node, edge.index) for edge in wanted or ()}
    tape = Tape(
        retain=create_graph if retain_graph is None else retain_graph,
        delivers=lambda value: accumulate and (wanted is None or (value.node, value.index) in chosen),
    )
    results = propagate(seeds, tape, wanted, create_graph)
    for result in filter(None, results):
        _deliver(result)
    for function in sorted(tape.after, key=tape.after.__getitem__) if accumulate else ():
        function(Finished(None if inputs is None else set(map(id, inputs)), tape.renewed))
    return results
