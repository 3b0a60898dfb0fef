"""History that leaves a compiled call.

The call joins the eager tape as one node. That node's backward is itself a compiled function, which runs the engine
on the tape that the trace left, and so is specialised on which gradients arrive and which are needed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from types import MethodType
from typing import Any, NamedTuple

from gradkiln._capture.replay import Replay
from gradkiln._capture.source import sequence
from gradkiln._capture.trace import Trace, history
from gradkiln._capture.watcher import Watcher
from gradkiln._core.engine import Tape, propagate
from gradkiln._core.impl import LEAF_OP, TensorImpl
from gradkiln._core.modes import CompileError, modes
from gradkiln._core.recorder import Operand, Saved, TapeNode, dispatch, opaque_op, released_error
from gradkiln._core.tensors import clone_of, new_tensor, read
from gradkiln._tensor import Tensor
from gradkiln.ir.graph import Node, Value
from gradkiln.ir.layout import Layout, dense
from gradkiln.ir.op import Backward, Gradient, Kind
from gradkiln.ir.types import TensorType
from gradkiln.runtime.storage import Snapshot, Storage


class _Recipe(NamedTuple):
    """How to get a saved value back: from a residual, or by repeating a node that takes no work, and then by views."""

    root: int | Node
    layouts: list[Layout]


class _Call:
    """What one call keeps for backward. `released` has a bit for each inner node that has let go of its values."""

    __slots__ = ("boundary", "captured", "released", "residuals", "retain")

    def __init__(self, boundary: Boundary, residuals: Sequence[Snapshot | None], captured: tuple[Tensor, ...]) -> None:
        self.boundary = boundary
        self.residuals = residuals
        self.captured = captured
        self.released = 0
        self.retain = False

    def backward(self, step: Backward) -> list[Operand | None]:
        if modes.grad_enabled:
            raise CompileError("create_graph=True cannot reach into a compiled call; differentiate inside the function")
        boundary = self.boundary
        residuals = tuple(
            snapshot and new_tensor(TensorImpl.base(Storage(snapshot.array, type.dtype), dense(type.shape), None))
            for snapshot, type in zip(self.residuals, boundary.residual_types, strict=True)
        )
        seeds = tuple(grad and clone_of(grad) for grad in step.grads)
        arguments = tuple(step.needed), self.released, residuals, self.captured, boundary.callbacks
        grads, used = boundary.differentiate(seeds, *arguments)
        if not self.retain:
            self.released |= used
            kept = zip(self.residuals, boundary.users, strict=True)
            self.residuals = [residual if users & ~self.released else None for residual, users in kept]
        return [None if grad is None else read(grad) for grad in grads]


class _CallNode(TapeNode):
    """A call on the eager tape. It lets go of its values piece by piece, as the inner nodes would."""

    __slots__ = ()

    def take_saved(self, *, retain: bool) -> Sequence[Saved | None]:
        self.attrs["call"].retain = retain
        return super().take_saved(retain=retain)


_CALL = opaque_op("CompiledBackward", Gradient(lambda step: step.attrs["call"].backward(step)))


class _InnerTape(Tape):
    """The tape of a finished trace, whose saved values now come from residuals."""

    def __init__(self, boundary: Boundary, residuals: Sequence[Any], released: int) -> None:
        super().__init__(retain=True, delivers=lambda value: (value.node, value.index) in boundary.retained)
        self.boundary = boundary
        self.residuals = residuals
        self.released = released
        self.used = 0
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

    def unpack(self, saved: Saved) -> Any:
        root, layouts = self.boundary.recipes[saved.data]
        value = dispatch(root.op, (), root.attrs)[0] if isinstance(root, Node) else read(self.residuals[root])
        for layout in layouts:
            value = value.view(layout)
        return value.data


def _callbacks(node: TapeNode) -> Iterator[Any]:
    """Yield the user's objects that run when a gradient reaches the node."""
    for hooks in node.hooks.values():
        yield from hooks.values()
    yield from (node.attrs[key] for key in ("function", "ctx") if key in node.attrs)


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
        self.recipes: dict[Any, _Recipe] = {}
        self.residual_types: list[TensorType] = []
        # For each residual, the bits of the nodes that read it.
        self.users: list[int] = []
        self.retained: set[tuple[Node | None, int]] = set()
        self.captured: list[Tensor] = []
        self.differentiate = compile(self._differentiate)
        edges = self._find_sources(replay, nodes)
        nodes = [node for node in nodes if node not in self.sources and node.saved is not None]
        self.callbacks = tuple(callback for node in nodes for callback in _callbacks(node))
        arguments = edges, self._find_residuals(replay, nodes), self._find_captured(replay, nodes)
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

    def _find_residuals(self, replay: Replay, nodes: list[TapeNode]) -> list[str]:
        """Return expressions for snapshots of what the inner nodes saved, looking through views."""
        numbers, snapshots = dict[Value, int](), []
        unwritten = {s.window.initial: s.window for s in replay.trace.shadows.values() if not s.window.root()[0].final}
        results = {value: f"results[{index}]" for index, value in enumerate(replay.outputs)}
        for node, saved in [(user, item) for user in nodes for item in user.saved or () if item]:
            value, layouts = saved.data, list[Layout]()
            assert isinstance(value, Value)
            while value.kind is Kind.VIEW:
                value, layout = value.source()
                layouts.insert(0, layout)
            if value.node and value.node.op.is_free:
                self.recipes[saved.data] = _Recipe(value.node, layouts)
                continue
            if value not in numbers:
                numbers[value] = len(numbers)
                self.residual_types.append(value.type)
                self.users.append(0)
                if window := unwritten.get(value):
                    array = "{}.read({})".format(*replay.memory(window, dense(window.shape)))
                else:
                    array = f"{results.get(value) or replay.output(value)}.array"
                snapshots.append(replay.source.call(Snapshot, array))
            self.users[numbers[value]] |= self.bits[node]
            self.recipes[saved.data] = _Recipe(numbers[value], layouts)
        return snapshots

    def _find_captured(self, replay: Replay, nodes: list[TapeNode]) -> list[str]:
        """Return expressions for the tensors of this call that hooks, custom Functions or `retain_grad` will use."""
        variables, found = replay.guards.variables, dict[int, Any]()
        escapes = {*variables, *replay.made}
        for node in nodes:
            for index, receiver in node.receivers.items():
                if id(tensor := receiver()) in escapes:
                    self.retained.add((node, index))
                    found[id(tensor)] = tensor
        walker = Watcher(reflects=True)
        walker.reach([(callback, "a hook or a custom Function") for callback in self.callbacks], is_state=True)
        for key, ref in walker.refs.items():
            if isinstance(ref.obj, Tensor) and (key in variables or ref.obj._impl.trace is replay.trace):
                found[key] = ref.obj
            elif key in variables and not isinstance(ref.obj, tuple | MethodType):
                # Backward will run the callbacks of this trace, which know only this trace's objects.
                replay.source.require(
                    f"{variables[key]} is {replay.source.constant(ref.obj)}", f"{ref.path} is another object"
                )
        self.captured = list(found.values())
        return [replay.express(t) if id(t) in escapes else replay.data_only(t) for t in self.captured]

    def join(self, sources: Sequence[Value], residuals: Sequence[Snapshot], captured: tuple[Tensor, ...]) -> TapeNode:
        """Return the node of one call."""
        node = _CallNode(_CALL, sources, {"call": _Call(self, residuals, captured)}, self.types)
        node.interior = self.interior
        return node

    def _differentiate(
        self,
        seeds: Sequence[Tensor | None],
        needed: Sequence[bool],
        released: int,
        residuals: Sequence[Tensor | None],
        captured: Sequence[Tensor],
        callbacks: object,
    ) -> tuple[tuple[Tensor | None, ...], int]:
        """Return the gradient of each source, and the nodes used. `callbacks` is passed so that it is watched."""
        trace = modes.trace
        assert isinstance(trace, Trace)
        trace.aliases = {id(old): new for old, new in zip(self.captured, captured, strict=True)}
        tape = _InnerTape(self, residuals, released)
        wanted = [edge for edge, need in zip(self.sources.values(), needed, strict=True) if need]
        arriving = [(edge, read(seed)) for edge, seed in zip(self.outputs, seeds, strict=True) if seed is not None]
        propagate(arriving, tape, None if all(needed) else wanted, False)
        return tuple(clone_of(tape.grads[node]) if node in tape.grads else None for node in self.sources), tape.used
