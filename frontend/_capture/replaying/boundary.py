"""History that leaves a compiled call.

The call joins the eager tape as one node. That node's backward is itself a compiled function, which runs the engine
on the tape that the trace left, and so is specialised on which gradients arrive and which are needed.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gradkiln._backend.compiling import device_for
from gradkiln._backend.devices import storage_of
from gradkiln._capture.guarding.source import sequence
from gradkiln._capture.recording.checkpoints import Recipe, Recomputation, ancestry, is_free, recipe_for
from gradkiln._capture.recording.history import history
from gradkiln._capture.replaying.replay import Replay
from gradkiln._core.engine import Tape, propagate
from gradkiln._core.impl import LEAF_OP, TensorImpl
from gradkiln._core.modes import AfterBackward, CompileError, modes
from gradkiln._core.recorder import Operand, Saved, TapeNode, released_error
from gradkiln._core.tensors import clone_of, impl_of, new_tensor, read
from gradkiln._ops.history import retain_grad
from gradkiln._tensor import Tensor
from gradkiln.ir.graph import Node, Value
from gradkiln.ir.layout import dense
from gradkiln.ir.op import VJP, Backward, opaque_op
from gradkiln.runtime.storage import Snapshot


class _Call:
    """What one call keeps for backward. `released` has a bit for each inner node that has let go of its values."""

    __slots__ = ("boundary", "callbacks", "released", "residuals", "retain")

    def __init__(self, boundary: Boundary, residuals: Sequence[Snapshot | None], callbacks: tuple[Any, ...]) -> None:
        self.boundary = boundary
        self.residuals = residuals
        self.callbacks = callbacks
        self.released = 0
        self.retain = False

    def backward(self, step: Backward) -> list[Operand | None]:
        if modes.grad_enabled:
            raise CompileError("create_graph=True cannot reach into a compiled call; differentiate inside the function")
        boundary = self.boundary
        residuals = tuple(
            snapshot
            and new_tensor(TensorImpl.new_base(storage_of(snapshot.array, type.dtype), dense(type.shape), None))
            for snapshot, type in zip(self.residuals, (value.type for value in boundary.residuals), strict=True)
        )
        seeds = tuple(grad and clone_of(grad) for grad in step.grads)
        arguments = tuple(step.needed), self.released, residuals, self.callbacks
        grads, used = boundary.differentiate(seeds, *arguments)
        if not self.retain:
            self.released |= used
            kept = zip(self.residuals, boundary.users, strict=True)
            self.residuals = [residual if users & ~self.released else None for residual, users in kept]
        return [None if grad is None else read(grad) for grad in grads]


class _CallNode(TapeNode):
    """A call on the eager tape. It lets go of its values piece by piece, as the inner nodes would."""

    __slots__ = ("inner_after",)
    inner_after: Sequence[AfterBackward]

    def after(self, index: int) -> AfterBackward:
        return super().after(index) + self.inner_after[index]

    def take_saved(self, *, retain: bool) -> Sequence[Saved | None]:
        self.attrs["call"].retain = retain
        return super().take_saved(retain=retain)


_CALL = opaque_op("CompiledBackward", VJP(lambda step: step.attrs["call"].backward(step)))


class _InnerTape(Tape):
    """The tape of a finished trace, whose saved values now come from residuals."""

    def __init__(self, boundary: Boundary, residuals: Sequence[Any], released: int) -> None:
        super().__init__(retain=True, delivers=lambda value: False)
        self.boundary = boundary
        self.residuals = residuals
        self.released = released
        self.used = 0
        self.recomputed: dict[Node | None, Recomputation] = {}
        self.grads: dict[Node | None, Operand] = {}

    def arrived(self, value: Value, grad: Operand) -> Operand:
        if value.node not in self.boundary.sources:
            return super().arrived(value, grad)
        # History goes on outside from here, and so do the hooks.
        self.grads[value.node] = grad
        return grad

    def saved(self, node: Node) -> list[Operand | None]:
        bit = self.boundary.bits.get(node, 0)
        if bit & self.released:
            raise released_error()
        self.used |= bit
        return super().saved(node)

    def unpack(self, node: Node, data: Snapshot | Value) -> Any:
        assert isinstance(data, Value)
        boundary = self.boundary
        call = boundary.checkpoints[node]
        if call not in self.recomputed:
            self.recomputed[call] = Recomputation(boundary.recipes.get(call), self._residual, boundary.residuals)
        return self.recomputed[call].get(data)

    def _residual(self, value: Value) -> Any:
        impl = impl_of(self.residuals[self.boundary.residuals[value]])
        return impl.storage.read(impl.layout)


class _Callbacks(NamedTuple):
    """The user's objects that a gradient meets at one node. Each call has its own, as it would eagerly."""

    hooks: dict[int, tuple[Callable[..., Any], ...]]
    receivers: dict[int, Tensor]
    custom: Any

    def install(self, node: TapeNode) -> None:
        node.hooks = {index: dict(enumerate(hooks)) for index, hooks in self.hooks.items()}
        node.receivers = {index: weakref.ref(tensor) for index, tensor in self.receivers.items()}
        if "callbacks" in node.attrs:
            node.attrs = {**node.attrs, "callbacks": self.custom}


class Boundary:
    """The history behind the edges that leave one trace. Making it adds what backward will need to the replay."""

    def __init__(self, replay: Replay, compile: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        self.outputs = [edge for _, edge in replay.edges.values()]
        self.types = tuple(edge.type for edge in self.outputs)
        nodes = history(self.outputs)
        inner = {(edge.node, edge.index) for node in nodes if node.saved is not None for edge in node.inputs}
        self.interior = frozenset(i for i, edge in enumerate(self.outputs) if (edge.node, edge.index) in inner)
        self.bits: dict[Node, int] = {node: 1 << index for index, node in enumerate(n for n in nodes if n.saved)}
        self.sources: dict[Node | None, Value] = {}
        # The `call` within which each node that saves values was recorded, if any, and how to compute those again.
        self.checkpoints = {node: replay.trace.checkpoints.around(node) for node in self.bits}
        self.recipes: dict[Node | None, Recipe] = {}
        self.residuals: dict[Value, int] = {}
        # For each residual, the bits of the nodes that read it.
        self.users: list[int] = []
        self.calling: list[TapeNode] = []
        self.differentiate = compile(self._differentiate)
        edges = self._find_sources(replay, nodes)
        nodes = [node for node in nodes if node not in self.sources]
        callbacks = self._find_callbacks(replay, nodes)
        after = self._find_after(replay, nodes)
        arguments = edges, self._find_residuals(replay, nodes), callbacks, after
        replay.building.append(f"joint = {replay.source.call(self.join, *map(sequence, arguments))}")

    def _find_sources(self, replay: Replay, nodes: list[TapeNode]) -> list[str]:
        """Return expressions for the real edges in which the inner history ends."""
        edges = []
        for node in nodes:
            owner = replay.trace.owner(node)
            if id(owner) in replay.trace.shadows or id(owner) in replay.made:
                self.sources[node] = node.edge()
                name = replay.express(owner)
                edge = f"{name}._impl.leaf_edge({name})" if node.op is LEAF_OP else f"{name}._impl.edge()"
                edges.append(replay.assign(replay.building if id(owner) in replay.made else replay.preparing, edge))
        return edges

    def _find_after(self, replay: Replay, nodes: list[TapeNode]) -> list[str]:
        """Return for each output an expression for what a `backward()` through it ends with."""
        behind: dict[Node | None, AfterBackward] = {}
        for node in sorted(nodes, key=lambda node: node.serial):
            earlier = (pair for edge in node.inputs for pair in behind.get(edge.node, ()))
            behind[node] = tuple(dict.fromkeys((*node.after(0), *earlier)))
        return [sequence(list(map(replay.express, behind.get(edge.node, ())))) for edge in self.outputs]

    def _choose_residuals(self, nodes: list[TapeNode]) -> None:
        """Find the values from which all that were saved can be had again, and which nodes need each."""
        saved = {node: [item.data for item in node.saved if item] for node in nodes if node.saved}
        within: dict[Node, list[Any]] = {}
        for node, values in saved.items():
            if call := self.checkpoints[node]:
                within.setdefault(call, []).extend(values)
        self.recipes.update({call: recipe_for(call, values) for call, values in within.items()})
        for node, values in saved.items():
            recipe = self.recipes.get(self.checkpoints[node])
            if recipe and any(value in recipe.results for value in values):
                values = [*recipe.operands, *(value for value in values if value not in recipe.results)]
            seen: set[Value] = set()
            for root in values:
                assert isinstance(root, Value)
                for value in ancestry(root, seen):
                    seen.add(value)
                    if not is_free(value):
                        self._keep(value, node)

    def _keep(self, value: Value, user: TapeNode) -> None:
        if value not in self.residuals:
            self.residuals[value] = len(self.users)
            self.users.append(0)
        self.users[self.residuals[value]] |= self.bits[user]

    def _find_residuals(self, replay: Replay, nodes: list[TapeNode]) -> list[str]:
        """Return an expression for a snapshot of each residual."""
        self._choose_residuals(nodes)
        unwritten = {s.window.initial: s.window for s in replay.trace.shadows.values() if not s.window.root()[0].final}
        placement = replay.trace.placement
        results = {value: f"results[{index}]" for index, value in enumerate(replay.outputs)}

        def array(value: Value) -> str:
            if window := unwritten.get(value):
                return "{}.read({})".format(*replay.memory(window, dense(window.shape)))
            if value not in results and placement:
                # Only the backward program will read it.
                placement[value] = device_for(placement)
            return f"{results.get(value) or replay.output(value)}.array"

        return [replay.source.call(Snapshot, array(value)) for value in self.residuals]

    def _find_callbacks(self, replay: Replay, nodes: list[TapeNode]) -> list[str]:
        """Return an expression for the `_Callbacks` of each node that has any."""
        outermost = {(edge.node, edge.index) for i, edge in enumerate(self.outputs) if i not in self.interior}
        escapes, expressions = {*replay.guards.variables, *replay.made}, []
        for node in nodes:
            receivers = {index: t for index, reference in node.receivers.items() if id(t := reference()) in escapes}
            for index in [index for index in receivers if (node, index) in outermost]:
                replay.effects.append(replay.source.call(retain_grad, replay.express(receivers.pop(index))))
            hooks = {index: tuple(hooks.values()) for index, hooks in node.hooks.items() if hooks}
            custom = node.attrs.get("callbacks") if node.saved is not None else None
            if hooks or receivers or custom:
                self.calling.append(node)
                expressions.append(replay.express_without_history((hooks, receivers, custom)))
            _Callbacks({}, {}, None).install(node)
        return expressions

    def join(
        self,
        sources: Sequence[Value],
        residuals: Sequence[Snapshot],
        callbacks: tuple[Any, ...],
        after: Sequence[AfterBackward],
    ) -> TapeNode:
        """Return the node of one call."""
        node = _CallNode(_CALL, sources, {"call": _Call(self, residuals, callbacks)}, self.types)
        node.interior, node.inner_after = self.interior, after
        return node

    def _differentiate(
        self,
        seeds: Sequence[Tensor | None],
        needed: Sequence[bool],
        released: int,
        residuals: Sequence[Tensor | None],
        callbacks: Sequence[Any],
    ) -> tuple[tuple[Tensor | None, ...], int]:
        """Return the gradient of each source, and the nodes used."""
        tape = _InnerTape(self, residuals, released)
        wanted = [edge for edge, need in zip(self.sources.values(), needed, strict=True) if need]
        arriving = [(edge, read(seed)) for edge, seed in zip(self.outputs, seeds, strict=True) if seed is not None]
        try:
            for node, own in zip(self.calling, callbacks, strict=True):
                _Callbacks(*own).install(node)
            propagate(arriving, tape, None if all(needed) else wanted, False)
        finally:
            for node in self.calling:
                _Callbacks({}, {}, None).install(node)
        return tuple(clone_of(tape.grads[node]) if node in tape.grads else None for node in self.sources), tape.used
