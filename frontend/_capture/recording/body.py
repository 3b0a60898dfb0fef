"""The trace of the body of a branch or a loop. It leaves all that is older as it was, and lists what it would change.

The node that will own the body then makes those changes, for as often as the body runs (`_capture/control/`).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVar

from gradkiln._capture.recording.checkpoints import Checkpoints
from gradkiln._capture.recording.history import history, hooks_in
from gradkiln._capture.recording.possible_views import PossibleViews
from gradkiln._capture.recording.subtrace import Subtrace
from gradkiln._core.impl import TensorImpl, ViewBase
from gradkiln._core.modes import CompileError, GradUse, RootTracer, modes, switched
from gradkiln._core.tape import TapeNode, tape_node
from gradkiln.ir.graph import Node, Value, next_serial
from gradkiln.ir.op import opaque_op
from gradkiln.ir.types import TensorType
from gradkiln.runtime.storage import CPU

_T = TypeVar("_T")
# Within the body of a loop, where the history of a carried value or of a row ends.
_PORT = opaque_op("the start of a loop's body")


class Cell(Protocol):
    """A storage, which was made within `body`."""

    value: Value
    body: Body | None
    possible_views: PossibleViews | None


class Owner(RootTracer, Protocol):
    """What a body needs of the whole trace."""

    body: Body | None
    caught: str

    @property
    def checkpoints(self) -> Checkpoints:
        """The parts that backward computes again."""

    def snapshot(self, roots: Sequence[object]) -> Callable[[], str | None]:
        """Return a function that names a Python object which has changed since now, and which `roots` could reach."""

    def describe(self, impl: TensorImpl) -> str:
        """Name a tensor for a message."""

    def is_outside(self, node: Node) -> bool:
        """Whether history ends at `node` in a tensor from outside."""


@dataclass
class GradChange:
    """How a body first uses the `.grad` of an older tensor, what it finds there, and what it leaves.

    If that is a new tensor without history, `value` has its elements.
    """

    use: GradUse
    before: Any
    after: Any = None
    value: Value | None = None


class _History(NamedTuple):
    edge: Value | None
    role: str
    version: int


class Body(Subtrace):
    """Implements `ControlBody`. `what` names it in messages."""

    root: Owner

    def __init__(self, what: str, *, is_branch: bool = False) -> None:
        assert modes.trace is not None
        super().__init__(modes.trace)
        self.what = what
        self.is_branch = is_branch
        self.outer = self.root.body
        self.is_open = False
        self._first_serial = next_serial()
        self._snapshots: list[Callable[[], str | None]] = []
        # Each older storage gets a stand-in for what it holds at the start, since two may hold one value.
        self.entries: dict[Cell, Value] = {}
        self.origins: dict[Value, Value] = {}
        self.written: dict[Cell, Value] = {}
        self.grads: dict[TensorImpl, GradChange] = {}
        # The history with which it leaves each older view base that it writes with any.
        self.histories: dict[ViewBase, Value | None] = {}
        self._old_histories: dict[ViewBase, _History] = {}
        # The older nodes that a backward pass within it has let go of, with what they had saved.
        self.released: dict[TapeNode, Any] = {}

    def run(self, function: Callable[[], _T], roots: Sequence[object]) -> _T:
        """Trace the body. The Python objects that it could change are those from outside, and what `roots` lead to."""
        root, before = self.root, (modes.grad_enabled, modes.autocast)
        recomputations = root.checkpoints.recomputations
        self._snapshots.append(root.snapshot(roots))
        try:
            root.body, self.is_open, root.checkpoints.recomputations = self, True, {}
            with switched(trace=self):
                result = function()
                self._note_final_grads()
        except Exception as error:
            problem = f"{self.what} raises {type(error).__name__} while it is traced, whether or not it would run"
            root.caught = root.caught or f"{problem}, so that error cannot be caught outside it: {error}"
            if not isinstance(error, CompileError):
                error.add_note(f"in {self.what}, which is traced whether or not it would run")
            raise
        finally:
            root.body, self.is_open, root.checkpoints.recomputations = self.outer, False, recomputations
            self._undo()
        if path := next(filter(None, (changed() for changed in self._snapshots)), None):
            self.refuse(
                f"{self.what} changes {path}, but its Python runs only while it is traced, and not as often as the "
                "data says; return the value, or write to a tensor in place"
            )
        if (modes.grad_enabled, modes.autocast) != before:
            self.refuse(f"{self.what} leaves grad mode or autocast switched; use `with`")
        return result

    def _note_final_grads(self) -> None:
        owners: dict[Cell, TensorImpl] = {}
        for impl, change in self.grads.items():
            change.after = impl.grad
            grad = getattr(impl.grad, "_impl", None)
            if grad and grad.trace and grad.storage.body is self and grad.view_base.edge is None:
                # Only its elements leave the body, so a later write would not reach the other.
                if (other := owners.setdefault(grad.storage, impl)) is not impl:
                    names = f"{self.root.describe(other)} and {self.root.describe(impl)}"
                    self.refuse(f"{self.what} gives {names} gradients that share memory; clone() them")
                change.value = grad.storage.read(grad.layout)

    def _undo(self) -> None:
        for impl, change in self.grads.items():
            impl.grad = change.before
        for view_base, old in self._old_histories.items():
            self.histories[view_base] = view_base.edge
            view_base.edge, view_base.role, view_base.version = old
        for node, saved in self.released.items():
            node.saved = saved

    # Values.

    def parameter(self, type: TensorType, like: Value) -> Value:
        """Return a value that the body is given, and that lies where another does."""
        value = Value(type)
        self.root.place(value, self.root.placement.get(like, CPU))
        return value

    def entry(self, cell: Cell) -> Value:
        """Return what an older storage holds at the start of the body."""
        if cell not in self.entries:
            origin = self.outer.load(cell) if self.outer else cell.value
            self.entries[cell] = self.parameter(origin.type, origin)
            self.origins[self.entries[cell]] = origin
        return self.entries[cell]

    def load(self, cell: Cell) -> Value:
        """Return what a storage holds at this point of the body."""
        return cell.value if cell.body is self else self.written.get(cell) or self.entry(cell)

    def refuse_escape(self) -> NoReturn:
        """Refuse the use of a tensor that was made in the body, which has ended."""
        self.refuse(f"a tensor that was made in {self.what} is used after it; return it from there")

    # History.

    def port(self, type: TensorType) -> Value:
        """Return an edge at which the history of one trip of a loop begins."""
        return TapeNode(_PORT, (), {}, (type,)).edge()

    def has_recorded(self, node: Node) -> bool:
        """Whether a node of history belongs to the body. That of a tensor from outside is made at its first use."""
        return node.serial > self._first_serial and not self.root.is_outside(node)

    def begin_backward(self, roots: Sequence[Value], wanted: Sequence[Value] | None) -> None:
        """Refuse a backward pass within a loop that would go on into the trips before, or into the rows."""
        nodes = history(roots)
        # The hooks of older nodes are the body's code too.
        if hooks := hooks_in(node for node in nodes if not self.has_recorded(node)):
            self._snapshots.append(self.root.snapshot(hooks))
        ports = [node for node in nodes if node.op is _PORT]
        body: Body | None = self
        while body and ports:
            is_within = wanted is not None and all(body.has_recorded(tape_node(edge)) for edge in wanted)
            if not is_within and any(map(body.has_recorded, ports)):
                self.refuse(
                    f"a backward pass in {body.what} reaches a carried value or a row that requires grad, and would go "
                    "on outside the trip; detach() it, or differentiate after the loop"
                )
            body = body.outer

    # Changes to older tensors.

    def use_grad(self, impl: TensorImpl, use: GradUse) -> None:
        """Note a use of a tensor's `.grad`."""
        if impl.serial < self._first_serial:
            change = self.grads.setdefault(impl, GradChange(use, impl.grad))
            if change.use is GradUse.ADD and impl.grad is change.before:
                change.use = max(change.use, use)

    def extend_history(self, view_base: ViewBase) -> None:
        """Note a write with history."""
        if view_base.serial < self._first_serial:
            if view_base.retainers:
                self.refuse(f"{self.what} cannot write to an older tensor that has called retain_grad()")
            self._old_histories.setdefault(view_base, _History(view_base.edge, view_base.role, view_base.version))

    def release(self, node: Node) -> None:
        """Note that a node of history lets go of its saved values."""
        assert isinstance(node, TapeNode)
        if node.saved and not self.has_recorded(node):
            self.released.setdefault(node, node.saved)

    def require_own(self, impl: TensorImpl, action: str) -> None:
        """Refuse an action on a tensor that is older than the body."""
        if impl.serial < self._first_serial:
            self.refuse(f"{self.what} cannot {action} {self.root.describe(impl)}, which is older; do that outside")
