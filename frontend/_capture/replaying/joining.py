"""Writes the statement that joins a call to the eager tape, with all that its backward will need (`boundary.py`)."""

from __future__ import annotations

from gradkiln._backend.compiling import device_for
from gradkiln._capture.guarding.script import tuple_of
from gradkiln._capture.recording.history import history, with_bodies
from gradkiln._capture.replaying.boundary import NO_CALLBACKS, Boundary, Compile
from gradkiln._capture.replaying.rebuilding import Rebuilder
from gradkiln._core.impl import LEAF_OP
from gradkiln._core.modes import AfterBackward
from gradkiln._core.tape import TapeNode
from gradkiln._ops.history import retain_grad
from gradkiln.ir.graph import Node
from gradkiln.ir.layout import dense
from gradkiln.ir.sizes import size_of
from gradkiln.runtime.storage import Snapshot


def _sources(body: Rebuilder, nodes: list[TapeNode]) -> dict[TapeNode, str]:
    """Return the nodes in which the trace's history ends, each with the variable of the real edge that continues it."""
    edges = {}
    for node in nodes:
        owner = body.trace.owner(node)
        if id(owner) in body.trace.shadows or id(owner) in body.made:
            name = body.express(owner)
            edge = f"{name}._impl.leaf_edge({name})" if node.op is LEAF_OP else f"{name}._impl.edge()"
            edges[node] = body.assign(body.building if id(owner) in body.made else body.preparing, edge)
    return edges


def _callbacks(body: Rebuilder, boundary: Boundary, nodes: list[TapeNode]) -> list[str]:
    """Take the user's objects off the trace's tape. Return an expression for the `Callbacks` of each node with any."""
    outermost = {(edge.node, edge.index) for i, edge in enumerate(boundary.outputs) if i not in boundary.interior}
    outliving = {*body.guards.sources, *body.made}
    expressions = []
    for node in nodes:
        receivers = {}
        for index, reference in node.receivers.items():
            tensor = reference()
            if id(tensor) not in outliving:
                continue
            if (node, index) in outermost:
                body.effects.append(body.script.call(retain_grad, body.express(tensor)))
            else:
                receivers[index] = tensor
        hooks = {index: tuple(hooks.values()) for index, hooks in node.hooks.items() if hooks}
        custom = node.attrs.get("callbacks") if node.saved is not None else None
        if hooks or receivers or custom:
            boundary.calling.append(node)
            expressions.append(body.express_without_history((hooks, receivers, custom)))
        NO_CALLBACKS.install(node)
    return expressions


def _after_backward(body: Rebuilder, boundary: Boundary, nodes: list[TapeNode]) -> list[str]:
    """Return for each output an expression for what a `backward()` through it ends with."""
    behind: dict[Node | None, AfterBackward] = {}
    for node in sorted(nodes, key=lambda node: node.serial):
        earlier = (pair for edge in node.inputs for pair in behind.get(edge.node, ()))
        behind[node] = tuple(dict.fromkeys((*node.after(0), *earlier)))
    return [tuple_of(map(body.express, behind.get(edge.node, ()))) for edge in boundary.outputs]


def _residuals(body: Rebuilder, boundary: Boundary) -> list[str]:
    """Return an expression for a snapshot of each residual. Those that are not yet results of the program become so."""
    windows = (shadow.window for shadow in body.trace.shadows.values())
    unwritten = {window.initial: window for window in windows if not window.root()[0].final}
    results = {value: f"results[{index}]" for index, value in enumerate(body.outputs)}
    placement = body.trace.placement
    arrays = []
    for value in boundary.residuals:
        if window := unwritten.get(value):
            storage, layout = body.memory(window, dense(window.shape))
            arrays.append(f"{storage}.read({layout})")
        elif value in results:
            arrays.append(f"{results[value]}.array")
        else:
            if placement:
                # Only the backward program will read it.
                placement[value] = device_for(placement)
            arrays.append(f"{body.output(value)}.array")
    return [body.script.call(Snapshot, array) for array in arrays]


def join_tape(body: Rebuilder, compile: Compile) -> None:
    """Make `joint` the node behind all the edges that the body refers to. `compile` is for its backward."""
    outputs = [edge for _, edge in body.edges.values()]
    nodes = history(outputs)
    sources = _sources(body, nodes)
    boundary = Boundary(outputs, list(sources), body.trace.checkpoints, body.trace.sizes.scope, compile)
    inner = [node for node in nodes if node not in sources]
    callbacks = _callbacks(body, boundary, with_bodies(inner))
    after = _after_backward(body, boundary, inner)
    residuals = _residuals(body, boundary)
    arguments = map(tuple_of, (sources.values(), residuals, callbacks, after))
    shapes = tuple(value.type.shape for value in boundary.residuals)
    scope = body.trace.sizes.scope
    sizes = map(body.sized, (tuple(map(size_of, (*scope.symbols, *scope.data.free()))), boundary.types, shapes))
    body.building.append(f"joint = {body.script.call(boundary.join, *arguments, *sizes)}")
