"""History that leaves a compiled call.

The call joins the eager tape as one node. That node's backward is itself a compiled function, which runs the engine
on the tape that the trace left, and so is specialised on which gradients arrive and which are needed.
`joining.py` writes the statement that makes the node in each call.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from gradkiln._backend.devices import storage_of
from gradkiln._capture.recording.checkpoints import Checkpoints
from gradkiln._capture.recording.history import history
from gradkiln._capture.recording.residuals import Residuals
from gradkiln._core.engine import Tape, propagate
from gradkiln._core.impl import TensorImpl
from gradkiln._core.modes import AfterBackward, CompileError, modes
from gradkiln._core.recorder import Operand
from gradkiln._core.tape import Saved, TapeNode, released_error
from gradkiln._core.tensors import as_dim, clone_of, impl_of, new_tensor, read
from gradkiln._tensor import Tensor
from gradkiln.ir.graph import Node, Value
from gradkiln.ir.layout import dense
from gradkiln.ir.op import VJP, Backward, opaque_op
from gradkiln.ir.sizes import SizeScope
from gradkiln.ir.types import Shape, TensorType
from gradkiln.runtime import claims
from gradkiln.runtime.storage import Snapshot

# Makes a compiled function, given the options `freeze` and `dynamic`.
Compile = Callable[[Callable[..., Any], bool, bool | None], Callable[..., Any]]


def _as_tensor(snapshot: Snapshot | None, value: Value, shape: Shape) -> Tensor | None:
    """Return a tensor over the data that a call has kept for a value, unless it has let go of that."""
    if snapshot is None:
        return None
    return new_tensor(TensorImpl.new_base(storage_of(snapshot.array, value.type.dtype), dense(shape), None))


class _Call:
    """What one call keeps for backward. `released` has a bit for each inner node that has let go of its values.

    `sizes` are the values that the call gave its trace's symbols, and `shapes` those of the residuals.
    """

    __slots__ = ("boundary", "callbacks", "released", "residuals", "retain", "shapes", "sizes")

    def __init__(
        self,
        boundary: Boundary,
        residuals: Sequence[Snapshot | None],
        callbacks: tuple[Any, ...],
        sizes: Sequence[int],
        shapes: Sequence[Shape],
    ) -> None:
        self.sizes = sizes
        self.shapes = shapes
        self.boundary = boundary
        self.residuals = residuals
        self.callbacks = callbacks
        self.released = 0
        self.retain = False

    def backward(self, step: Backward) -> list[Operand | None]:
        if modes.grad_enabled:
            raise CompileError("create_graph=True cannot reach into a compiled call; differentiate inside the function")
        boundary = self.boundary
        residuals = tuple(map(_as_tensor, self.residuals, boundary.residuals, self.shapes))
        seeds = tuple(None if grad is None else clone_of(grad) for grad in step.grads)
        progress = tuple(step.needed), self.released
        grads, used = boundary.differentiate(seeds, progress, residuals, self.callbacks, *self.sizes)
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
        self._restore = boundary.kept.restorer(self._residual)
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
        return self._restore(node, data)

    def _residual(self, value: Value) -> Any:
        impl = impl_of(self.residuals[self.boundary.residuals[value]])
        return impl.storage.read(impl.layout)


class Callbacks(NamedTuple):
    """The user's objects that a gradient meets at one node. Each call has its own, as it would eagerly."""

    hooks: dict[int, tuple[Callable[..., Any], ...]]
    receivers: dict[int, Tensor]
    custom: Any

    def install(self, node: TapeNode) -> None:
        """Put them on a node of the trace's tape, in the place of any others."""
        node.hooks = {index: dict(enumerate(hooks)) for index, hooks in self.hooks.items()}
        node.receivers = {index: weakref.ref(tensor) for index, tensor in self.receivers.items()}
        if "callbacks" in node.attrs:
            node.attrs = {**node.attrs, "callbacks": self.custom}


NO_CALLBACKS = Callbacks({}, {}, None)


class Boundary:
    """The history behind the edges that leave one trace, and what each call must keep so that backward can run."""

    def __init__(
        self,
        outputs: Sequence[Value],
        sources: Sequence[TapeNode],
        checkpoints: Checkpoints,
        scope: SizeScope,
        compile: Compile,
    ) -> None:
        """`sources` are the nodes at which the history of the `outputs` goes on outside the trace."""
        self.outputs = outputs
        self._scope = scope
        self.types = tuple(edge.type for edge in outputs)
        self.sources: dict[Node | None, Value] = {node: node.edge() for node in sources}
        nodes = history(outputs)
        inner = {(edge.node, edge.index) for node in nodes if node.saved is not None for edge in node.inputs}
        # The outputs that lie on the way to others.
        self.interior = frozenset(i for i, edge in enumerate(outputs) if (edge.node, edge.index) in inner)
        # Sets of the nodes that save values are bit masks.
        self.bits: dict[Node, int] = {node: 1 << index for index, node in enumerate(n for n in nodes if n.saved)}
        self.kept = Residuals([node for node in nodes if node not in self.sources], checkpoints)
        # The number of each value that a call keeps, and for each the bits of the nodes that read it.
        self.residuals = {value: number for number, value in enumerate(self.kept.users)}
        self.users = [sum(self.bits[node] for node in users) for users in self.kept.users.values()]
        # The nodes that have `Callbacks`, in the order in which each call gives its own.
        self.calling: list[TapeNode] = []
        # What a static call's hooks and custom functions keep is static too, until it changes.
        self.differentiate = compile(self._differentiate, False, True if scope.symbols or scope.data.free() else None)

    def join(
        self,
        sources: Sequence[Value],
        residuals: Sequence[Snapshot],
        callbacks: tuple[Any, ...],
        after: Sequence[AfterBackward],
        sizes: Sequence[int],
        types: Sequence[TensorType],
        shapes: Sequence[Shape],
    ) -> TapeNode:
        """Return the node of one call, whose outputs have these `types` and whose residuals have these `shapes`."""
        node = _CallNode(_CALL, sources, {"call": _Call(self, residuals, callbacks, sizes, shapes)}, types)
        node.interior, node.inner_after = self.interior, after
        return node

    def _continue_sizes(self, sizes: Sequence[int], tensors: Iterable[tuple[Tensor | None, Value]]) -> None:
        """Have the running trace read the tape's sizes as its own, and give each tensor the shape of its value."""
        assert modes.trace is not None
        own = modes.trace.root.sizes
        own.scope.adopt(self._scope, [as_dim(size) for size in sizes])
        for tensor, value in tensors:
            if tensor is not None:
                own.expect(tensor, value.type.shape)

    def _differentiate(
        self,
        seeds: Sequence[Tensor | None],
        progress: tuple[Sequence[bool], int],
        residuals: Sequence[Tensor | None],
        callbacks: Sequence[Any],
        *sizes: int,
    ) -> tuple[tuple[Tensor | None, ...], int]:
        """Return each source's gradient, and the nodes used. `progress` is what is needed, and what is released."""
        needed, released = progress
        self._continue_sizes(sizes, zip((*seeds, *residuals), (*self.outputs, *self.residuals), strict=True))
        tape = _InnerTape(self, residuals, operator.index(released))
        wanted = [edge for edge, need in zip(self.sources.values(), needed, strict=True) if need]
        arriving = [(edge, read(seed)) for edge, seed in zip(self.outputs, seeds, strict=True) if seed is not None]
        if self.calling:
            # All traces of this backward share the tape, and only the writer may change what others can see.
            claims.become_writer()
        try:
            for node, own in zip(self.calling, callbacks, strict=True):
                Callbacks(*own).install(node)
            propagate(arriving, tape, None if all(needed) else wanted, False)
        finally:
            for node in self.calling:
                NO_CALLBACKS.install(node)
        return tuple(clone_of(tape.grads[node]) if node in tape.grads else None for node in self.sources), tape.used
