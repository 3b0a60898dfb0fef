"""The state of the current thread: whether history is recorded, and whether calls are traced."""

from __future__ import annotations

import enum
import threading
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVar

from gradkiln._core.frames import Locator
from gradkiln.ir.graph import Graph, Location, Node, Value
from gradkiln.ir.op import Op
from gradkiln.ir.sizes import Dim, SizeScope
from gradkiln.ir.types import BF16, Array, DType, Shape
from gradkiln.runtime.storage import CPU

_T = TypeVar("_T")


class Finished(NamedTuple):
    """A `backward()`, by the `id` of tensors: its `inputs` if it had any, and those to which it gave a new `.grad`."""

    inputs: set[int] | None
    renewed: set[int]


class Autocast(NamedTuple):
    """Whether products on the CPU cast their operands, and to what."""

    enabled: bool = False
    dtype: DType = BF16

    def __repr__(self) -> str:
        return f"{'on' if self.enabled else 'off'} ({self.dtype.name})"


# What a `backward()` ends with: functions, each with a number that orders them.
AfterBackward = tuple[tuple[int, Callable[[Finished], None]], ...]


class CompileError(RuntimeError):
    """`gradkiln.compile` cannot capture what the function does. The message says what to write instead."""


class Scalars(Protocol):
    """The symbolic scalars of a trace: Python numbers that it takes as run-time inputs."""

    def setting(self, group: dict[str, Any], key: str, value: Any) -> Any:
        """Return what stands for an entry of an optimizer's group."""

    def pin(self, value: Any) -> Any:
        """Return a plain value, on which the trace then depends."""

    def for_user(self, sizes: Shape) -> Shape:
        """Return sizes as users get them: a symbolic one behaves as an `int` does, and guards what is learnt of it."""

    def size_of(self, number: Any) -> Dim | None:
        """Return the size that a symbolic scalar or a `SymInt` is, or None for any other number."""

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Return the result of a pure function: symbolic if it is a number, and otherwise guarded."""

    def input_for(self, number: Any, dtype: DType) -> Value | None:
        """Return the input that each call fills with a symbolic scalar, or None if it needs none."""


class Sizes(Protocol):
    """The symbolic sizes of a trace."""

    scope: SizeScope

    @property
    def decides_views(self) -> bool:
        """Whether an op that copies at some sizes and not at others asks which at once."""

    def expect(self, tensor: object, shape: Shape) -> None:
        """Give a contiguous tensor that the trace has yet to use a shape in symbols that exist."""


class DataSizing(Protocol):
    """The sizes of a trace that come from data."""

    def size_from(self, count: Value, label: str, guess: int, at_most: Dim) -> Dim:
        """Return the size that an `i64[]` holds, which must be from 0 to `at_most`."""

    def joined(self, a: Dim, b: Dim, make: Callable[[], Dim]) -> Dim:
        """Return the size to which two broadcast. `make` gives it, unless the same sizes have met before."""


class Checkpointing(Protocol):
    """The parts of a trace that backward computes again."""

    def recording(self) -> AbstractContextManager[None]:
        """Return a context, within which all that is traced makes up one checkpoint."""

    def restore(self, node: Node, value: Value) -> Value:
        """Return, for a VJP, a value that a node of history saved."""


class GradUse(enum.IntEnum):
    """How much code depends on what a `.grad` was. To add to it cannot tell None from zeros."""

    SET = 0
    ADD = 1
    LOOK = 2


class ControlBody(Protocol):
    """The body of a branch or a loop, while it is traced. It is told of each change to a tensor, beforehand."""

    def use_grad(self, impl: Any, use: GradUse) -> None:
        """Note a use of a tensor's `.grad`."""

    def extend_history(self, view_base: Any) -> None:
        """Note a write with history."""

    def release(self, node: Node) -> None:
        """Note that a node of history lets go of its saved values."""

    def require_own(self, impl: Any, action: str) -> None:
        """Refuse an action on a tensor that is older than the body."""


class Tracer(Protocol):
    """A graph that is being recorded. Traces form a stack: ops go to the innermost."""

    graph: Graph

    @property
    def root(self) -> RootTracer:
        """The outermost trace, to which all tensors belong."""

    def emit(self, op: Op, operands: Sequence[Value], attrs: Mapping[str, Any]) -> Sequence[Value]:
        """Record an op."""

    def refuse(self, problem: str) -> NoReturn:
        """Raise `CompileError` at the user's line."""


class RootTracer(Tracer, Protocol):
    """The trace of a whole call. Tensors, and their insides, are opaque at this level."""

    locator: Locator
    # The device of each value that does not lie on the host.
    placement: dict[Value, str]

    @property
    def body(self) -> ControlBody | None:
        """The innermost branch or loop that is being traced."""

    @property
    def scalars(self) -> Scalars:
        """The numbers that stay run-time inputs."""

    @property
    def sizes(self) -> Sizes:
        """The sizes that stay symbolic."""

    @property
    def data_sizes(self) -> DataSizing:
        """The sizes that come from data."""

    @property
    def checkpoints(self) -> Checkpointing:
        """The parts that backward computes again."""

    def emit_into(self, graph: Graph, op: Op, operands: Sequence[Value], attrs: Mapping[str, Any]) -> Sequence[Value]:
        """Record an op in the graph of this trace or of a subtrace."""

    def place(self, value: Value, device: str) -> None:
        """Say where a value lies."""

    def note_write(self, value: Value) -> Location | None:
        """Note that a tensor takes `value`, and return the line that writes it."""

    def storage(self, value: Value) -> Any:
        """Return a new storage that holds `value`."""

    def note_possible_view(self, source: Any, copy: Any, question: Callable[[], bool]) -> None:
        """Note that eager mode would not have made the storage `copy` if the question says so."""

    def inside(self, tensor: Any) -> Any:
        """Return the inside that any tensor has within the trace. For one from outside, that is a stand-in."""

    def read_grad(self, impl: Any, *, to_add: bool) -> Any:
        """Return the `.grad` that a tensor from outside had when the call began, perhaps only `to_add` to it."""

    def begin_backward(self, roots: Sequence[Value], wanted: Sequence[Value] | None) -> None:
        """Note that gradients are about to flow from the edges `roots`."""

    def outer_hooks(self, node: Node) -> Sequence[Callable[..., Any]]:
        """Return the hooks that were registered before the call on the tensor that a node stands for."""

    def note_gradient(self, tensor: Any, value: Value) -> None:
        """Note whose gradient a value is, so that dumps can name it."""

    def depend_on_identity(self, tensor: Any) -> None:
        """Note that no other tensor could stand in for this one."""

    def has_written(self) -> bool:
        """Whether the call has written to a tensor from outside."""

    def ask(self, question: Callable[[int], _T], reason: str) -> _T:
        """Return an answer that each call asks for again, once all its other checks hold. Questions are numbered."""

    def install(self, mapping: MutableMapping[Any, Any], key: Any, make: Callable[[], Any]) -> None:
        """Create missing state as if it had existed before the call, unless the call could tell."""


class NanWatch(Protocol):
    """What `find_nans` is shown of the work that this thread does."""

    # Whether a NaN is an error in any tensor, and not only in a gradient.
    forward: bool

    def evaluate(self, op: Op, operands: Sequence[Array], attrs: Mapping[str, Any]) -> Sequence[Array]:
        """Evaluate an op, and note what it makes."""

    def stored(self, data: Array, memory: Array) -> None:
        """Note that the result of ops has become the elements of a tensor, which lie in `memory`."""

    def delivered(self, gradient: Array) -> None:
        """Note that a backward pass hands these elements to the user."""

    def run(self, compiled: Any, addresses: Sequence[int], sizes: Sequence[int]) -> Any:
        """Run a compiled program."""


class _Modes(threading.local):
    grad_enabled: bool = True
    # While this is set, nothing switches history on.
    inference: bool = False
    autocast: Autocast = Autocast()
    # What it was outside each region that is open.
    outer_autocasts: tuple[Autocast, ...] = ()
    # The top of the stack of traces. None is eager mode, which may also interrupt a trace for a while.
    trace: Tracer | None = None
    # Whether a trace takes each `scan` trip by trip.
    unrolls_scans: bool = False
    # Where new tensors lie.
    device: str = CPU
    locator: Locator | None = None
    # What follows a `backward()` through the history that is now recorded.
    after_backward: AfterBackward = ()
    # What `gradkiln.debug` has switched on.
    eager: bool = False
    nans: NanWatch | None = None


modes = _Modes()


class switched:
    """A context in which some of this thread's modes have other values.

    It is no generator, whose end Ctrl-C could put off until much later.
    """

    __slots__ = ("_changes", "_outer")

    def __init__(self, **changes: Any) -> None:
        self._changes = changes

    def __enter__(self) -> None:
        self._outer = {name: getattr(modes, name) for name in self._changes}
        vars(modes).update(self._changes)

    def __exit__(self, *exception: object) -> None:
        vars(modes).update(self._outer)


def open_body() -> ControlBody | None:
    """Return the innermost branch or loop that this thread is tracing."""
    return None if modes.trace is None else modes.trace.root.body


def refuse_nan_search(device: str) -> None:
    """Raise rather than let `find_nans` miss what happens on another device."""
    if modes.nans and device != CPU:
        raise NotImplementedError("find_nans watches only the CPU; move the model there, or use gradkiln.isnan")
