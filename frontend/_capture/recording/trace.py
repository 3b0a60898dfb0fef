"""One run of a function in which ops are recorded instead of evaluated."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from gradkiln._capture.recording.body import Body
from gradkiln._capture.recording.checkpoints import Checkpoints
from gradkiln._capture.recording.data_sizes import DataSizes
from gradkiln._capture.recording.dynamism import Dynamism
from gradkiln._capture.recording.history import depends_on, history, hooks_of
from gradkiln._capture.recording.memory import OuterMemory, TracedStorage, Window
from gradkiln._capture.recording.possible_views import PossibleViews
from gradkiln._capture.recording.scalars import SymbolicScalars
from gradkiln._capture.recording.settling import settle
from gradkiln._capture.recording.sizes import SymbolicSizes
from gradkiln._capture.recording.subtrace import drop_unused_results
from gradkiln._core.engine import OUTER_HISTORY
from gradkiln._core.frames import Locator, user_location
from gradkiln._core.impl import LEAF, LEAF_OP, UNREAD, TensorImpl, Undecided, ViewBase, escaped_error
from gradkiln._core.modes import CompileError, modes, switched
from gradkiln._core.tape import TapeNode, tape_node
from gradkiln._tensor import Tensor
from gradkiln.ir.graph import Graph, Location, Node, Value
from gradkiln.ir.layout import Layout
from gradkiln.ir.op import Op
from gradkiln.ir.sizes import SymInt, refined
from gradkiln.runtime import signals
from gradkiln.runtime.storage import CPU

# More than a training step of a hundred transformer layers.
MAX_OPS = 100_000


@dataclass(eq=False)
class Shadow:
    """What stands in for a tensor from outside, with what it started from and which of its extras were read."""

    tensor: Tensor
    impl: TensorImpl
    window: Window
    layout: Layout
    view_base: ViewBase
    # Whether it began with symbols in its layout, which may since have been fixed.
    is_symbolic: bool
    reads_grad: bool = False
    # Whether it could tell a `.grad` of None from one of zeros, which adding to it cannot.
    looks_at_grad: bool = False
    hooks: tuple[Callable[..., Any], ...] | None = None

    @property
    def has_moved(self) -> bool:
        """Whether the trace gave the tensor another shape, other strides or another offset."""
        return self.impl.layout is not self.layout and self.impl.layout != self.layout

    @property
    def has_new_grad(self) -> bool:
        """Whether the trace has left the tensor another `.grad` than it found."""
        grad = self.impl.grad
        return not (grad is UNREAD or (self.reads_grad and grad is self.tensor._impl.grad))


class Trace:
    """The graph of one call, and the tensors from outside that the call touched. Implements `RootTracer`.

    It changes no real tensor, but knows nothing of the Python that runs between ops. The methods in the first group
    are where a subclass can follow that too.
    """

    def __init__(self, dynamism: Dynamism | None = None) -> None:
        self.graph = Graph()
        self.memory = OuterMemory(self, self.graph)
        self.locator = Locator(self.module_path, Trace.run.__code__)
        self.sizes = SymbolicSizes(dynamism, self.locator.locate)
        self.scalars = SymbolicScalars(self.graph, self.sizes, self.locator.locate, self.setting_path)
        self.data_sizes = DataSizes(self.sizes.scope)
        self.sizes.scope.data.refuse = self.refuse
        self.placement: dict[Value, str] = {}
        self.checkpoints = Checkpoints(self.placement, self._is_parameter)
        self.body: Body | None = None
        # Set if a body has raised an error, which the call must then not outlive.
        self.caught = ""
        # An error that ends the trace, even if the function catches it.
        self.fatal: CompileError | None = None
        # By the `id` of their tensors.
        self.shadows: dict[int, Shadow] = {}
        self._by_impl: dict[int, Shadow] = {}
        self._outer_history: dict[Node, Tensor] = {}
        # Tensors from outside, and others that their history must not lead to.
        self.unrelated: list[tuple[Tensor, tuple[Tensor, ...]]] = []
        self.gradients: list[tuple[Tensor, Value]] = []
        # The nodes from before the first backward pass, if there was one.
        self.forward: set[Node] | None = None
        # Each with its answer, and what it means if that changes.
        self.questions: list[tuple[Callable[[int], Any], Any, str]] = []
        # How many ops have been recorded, here and in subtraces.
        self.ops = 0
        self.final_grad_mode = modes.grad_enabled

    # The Python around the ops.

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Make the call that is traced."""
        with signals.allowed(lambda: switched(trace=None, locator=None)):
            return function(*args, **kwargs)

    def after_call(self) -> None:
        """Clean up, whether or not the call has raised."""

    def refuse(self, problem: str) -> NoReturn:
        """Raise `CompileError` at the user's line."""
        location = user_location()
        raise CompileError(f"{location}: {problem}" if location else problem)

    def path(self, tensor: Tensor) -> str:
        """Describe where a tensor from outside was found."""
        return f"a tensor {tensor._impl.type}"

    def is_argument(self, tensor: Tensor) -> bool:
        """Whether a tensor from outside came with the call, and is no part of the state."""
        return True

    def module_path(self, module: object) -> str:
        """Name a module that is called, and that no other contains."""
        return type(module).__name__

    def setting_path(self, group: dict[str, Any], key: str, value: Any) -> str | None:
        """Describe where each call finds an optimizer's setting, or return None to fix it at `value`."""
        return None

    def note_tensor(self, tensor: Tensor) -> None:
        """Note a tensor from outside, as the call first uses it."""

    def depend_on_identity(self, tensor: Tensor) -> None:
        """Note that no other tensor could stand in for this one."""

    def note_grad(self, tensor: Tensor) -> None:
        """Note that the call reads the `.grad` of a tensor from outside."""

    def note_hook(self, tensor: Tensor, hook: Callable[..., Any]) -> None:
        """Note that the call runs a hook that a tensor from outside already had."""

    def snapshot(self, roots: Sequence[object]) -> Callable[[], str | None]:
        """Return a function that names a Python object which has changed since now, and which `roots` could reach."""
        return lambda: None

    def install(self, mapping: MutableMapping[Any, Any], key: Any, make: Callable[[], Any]) -> None:
        """Create a parameter's missing optimizer state as if it had existed before the call."""
        if key not in mapping and not key._impl.trace:
            with switched(trace=None):
                mapping[key] = make()

    # The graph.

    @property
    def root(self) -> Trace:
        """The trace of the whole call, which is this one."""
        return self

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Trace a call, and return its result, whose tensors hold values of the graph."""
        with signals.deferred():
            try:
                # What surrounds this call may not surround the next, so `after_backward` applies to it as a whole.
                traced = switched(trace=self, locator=self.locator, after_backward=(), grad_enabled=modes.grad_enabled)
                regions = modes.outer_autocasts
                with traced, switched(autocast=modes.autocast, outer_autocasts=regions), self.sizes.scope:
                    result = self.call(function, args, kwargs)
                    if modes.outer_autocasts != regions:
                        self.refuse("an autocast region reaches beyond the compiled function; use `with`")
                    self._refuse_what_bodies_left()
                    self.final_grad_mode = modes.grad_enabled
            finally:
                self.after_call()
                if self.fatal:
                    raise self.fatal
                # Also if the call has failed, since the other view's lack of history may be why.
                self._refuse_shared_history()
        return result

    def _refuse_what_bodies_left(self) -> None:
        if self.caught:
            self.refuse(self.caught)
        for shadow in self.shadows.values():
            if type(shadow.impl.grad) is Undecided:
                self.refuse(shadow.impl.grad.problem)

    def finish(self, outputs: Sequence[Value]) -> Graph:
        """Give the graph its outputs, and its writes to tensors from outside."""
        self.graph.outputs = list(outputs)
        roots = (shadow.window.root()[0] for shadow in self.shadows.values())
        self.graph.writes = {
            root.initial: root.final for root in roots if root.initial and root.final and root.has_bytes
        }
        drop_unused_results(self.graph)
        with self.sizes.scope:
            self.data_sizes.insert_checks(self.graph)
        self.settle()
        self.sizes.scope.close()
        return self.graph

    def settle(self) -> None:
        """Rewrite the graph in the symbols as they now are."""
        if self.sizes.scope.has_symbols:
            with self.sizes.scope:
                settle(self.graph, refined)
            self.graph.symbols = self.sizes.scope.symbols

    def emit(self, op: Op, operands: Sequence[Value], attrs: Mapping[str, Any]) -> Sequence[Value]:
        """Record an op."""
        return self.emit_into(self.graph, op, operands, attrs)

    def emit_into(self, graph: Graph, op: Op, operands: Sequence[Value], attrs: Mapping[str, Any]) -> Sequence[Value]:
        """Record an op in the graph of this trace or of a subtrace. Its results lie where any operand does."""
        self.ops += 1
        if self.ops > MAX_OPS:
            self.refuse(
                f"the call has over {MAX_OPS:,} ops; write a long loop as gradkiln.scan(), or compile the body of it"
            )
        graph.location = self.locator.locate()
        if "message" in attrs and self.locator.source_op:
            attrs = {**attrs, "message": f"{self.locator.source_op}: {attrs['message']}"}
        if self.sizes.scope.has_symbols:
            attrs = {name: self.scalars.settled(value) for name, value in attrs.items()}
            for operand in operands:
                operand.type = refined(operand.type)
        results = graph.add(op, operands, attrs).outputs
        for operand in operands if self.placement else ():
            if operand in self.placement:
                self.placement.update(dict.fromkeys(results, self.placement[operand]))
        return results

    def place(self, value: Value, device: str) -> None:
        """Say where a value lies."""
        if device == CPU:
            self.placement.pop(value, None)
        else:
            self.placement[value] = device

    def ask(self, question: Callable[[int], Any], reason: str) -> Any:
        """Return an answer that each call asks for again, once all its other checks hold."""
        answer = question(len(self.questions))
        self.questions.append((question, answer, reason))
        return answer

    # Tensors.

    def storage(self, value: Value) -> TracedStorage:
        """Return a new storage that holds `value`."""
        value.is_stored = True
        return TracedStorage(self, value)

    def note_write(self, value: Value) -> Location | None:
        """Note that a tensor takes `value`, and return the line that writes it."""
        value.is_stored = True
        return self.locator.locate()

    def note_possible_view(
        self, source: TracedStorage | Window, copy: TracedStorage, question: Callable[[], bool]
    ) -> None:
        """Note that eager mode would not have made `copy` if the question says so."""
        if source.possible_views is None:
            source.possible_views = PossibleViews(self._give_up_copy)
            source.possible_views.members.append(source)
            if isinstance(source, Window):
                source.possible_views.note_outliving(source)
                self.memory.with_possible_views.append(source)
        copy.possible_views = source.possible_views
        copy.possible_views.members.append(copy)
        copy.possible_views.questions.append(question)

    def _give_up_copy(self) -> NoReturn:
        self.sizes.decide_views_next_time()
        self.refuse(
            "an earlier reshape() or contiguous() shares memory at these sizes and copies at others, and the function "
            "can tell; write clone() there, or use an example whose sizes are above 1"
        )

    def inside(self, tensor: Tensor) -> TensorImpl:
        """Return the inside that any tensor has within this trace. For one from outside, that is its shadow's."""
        real = tensor._impl
        if real.trace is self:
            return real
        if real.trace is not None:
            raise escaped_error()
        if id(tensor) not in self.shadows:
            self._add_shadow(tensor)
        return self.shadows[id(tensor)].impl

    def read(self, tensor: Tensor) -> Value:
        """Return the elements that a tensor has now."""
        impl = self.inside(tensor)
        value: Value = impl.storage.read(impl.layout)
        return value

    def _add_shadow(self, tensor: Tensor) -> None:
        self.note_tensor(tensor)
        real = tensor._impl
        is_argument, is_parameter = self.is_argument(tensor), getattr(type(tensor), "_is_parameter", False)
        layout = self.sizes.layout_of(tensor, self.path(tensor), is_argument=is_argument, is_parameter=is_parameter)
        window = self.memory.window(real.storage, real.bind()[1], layout)
        # The program is handed only the decoded numbers.
        window.decoded = real.storage.decoded and real.storage.decoded._replace(unrounded=None)
        impl = TensorImpl.new_base(window, layout, self, real.view_base.role)
        impl.grad, impl.is_view = UNREAD, real.is_view
        # It is older than any body.
        impl.serial = impl.view_base.serial = -1
        if real.view_base.edge is not None and real.is_leaf:
            impl.view_base.begin(impl.leaf_edge(tensor), LEAF)
        elif real.view_base.edge is not None:
            node = TapeNode(OUTER_HISTORY, (), {}, (impl.type,))
            self._outer_history[node] = tensor
            impl.view_base.begin(node.edge(), real.view_base.role)
            impl.set_edge(node.edge())
        is_symbolic = SymInt in map(type, (*layout.shape, *layout.strides))
        shadow = Shadow(tensor, impl, window, layout, impl.view_base, is_symbolic)
        self.shadows[id(tensor)] = self._by_impl[id(impl)] = shadow

    def _is_parameter(self, value: Value) -> bool:
        shadows = self.shadows.values()
        return any(shadow.window.initial is value and shadow.view_base.role == LEAF for shadow in shadows)

    def describe(self, impl: TensorImpl) -> str:
        """Name a tensor for a message."""
        shadow = self._by_impl.get(id(impl))
        return self.path(shadow.tensor) if shadow else f"a tensor {impl.type}"

    def has_written(self) -> bool:
        """Whether the call has written to a tensor from outside."""
        return any(shadow.window.is_written for shadow in self.shadows.values())

    # Gradients.

    def read_grad(self, impl: TensorImpl, *, to_add: bool) -> Any:
        """Return the `.grad` that a shadow's tensor had when the call began, perhaps only `to_add` to it."""
        shadow = self._by_impl[id(impl)]
        shadow.reads_grad, shadow.looks_at_grad = True, not to_add
        self.note_grad(shadow.tensor)
        return shadow.tensor._impl.grad

    def note_gradient(self, tensor: Tensor, value: Value) -> None:
        """Note whose gradient a value is."""
        self.gradients.append((tensor, value))

    def owner(self, node: Node) -> Any:
        """Return the tensor in which history ends at `node`, if it does."""
        assert isinstance(node, TapeNode)
        # A leaf that stayed inside an earlier call has no receiver.
        return node.receivers[0]() if node.op is LEAF_OP and node.receivers else self._outer_history.get(node)

    def is_outside(self, node: Node) -> bool:
        """Whether history ends at `node` in a tensor from outside."""
        return id(self.owner(node)) in self.shadows

    def outer_hooks(self, node: Node) -> Sequence[Callable[..., Any]]:
        """Return the hooks that were registered before the call on the tensor that a node stands for."""
        shadow = self.shadows.get(id(self.owner(node)))
        if shadow is None:
            return ()
        if shadow.hooks is None:
            shadow.hooks = hooks_of(shadow.tensor)
            for hook in shadow.hooks:
                self.note_hook(shadow.tensor, hook)
        return shadow.hooks

    def begin_backward(self, roots: Sequence[Value], wanted: Sequence[Value] | None) -> None:
        """Note that gradients are about to flow, and refuse where part of one could flow outside."""
        if self.forward is None:
            self.forward = set(self.graph.nodes)
        if self.body:
            self.body.begin_backward(roots, wanted)
        owners = [self.owner(tape_node(edge)) for edge in wanted or ()]
        outside = [owner for owner in owners if id(owner) in self.shadows]
        if not outside:
            return
        for tensor in [self._outer_history[node] for node in history(roots) if node in self._outer_history]:
            others = tuple(other for other in outside if other is not tensor)
            if depends_on(tensor, others):
                self.refuse(
                    f"a gradient would flow through {self.path(tensor)}, which was computed outside the compiled "
                    "function; compute it inside, or detach() it"
                )
            self.unrelated.append((tensor, others))

    def _refuse_shared_history(self) -> None:
        views = Counter(shadow.tensor._impl.view_base for shadow in self.shadows.values())
        for shadow in self.shadows.values():
            if shadow.view_base.version and views[shadow.tensor._impl.view_base] > 1:
                path = self.path(shadow.tensor)
                self.refuse(f"{path} is written with history while another view of it is used; take that view inside")
