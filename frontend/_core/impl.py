"""The inside of a tensor: a view of a storage, and a place in the view base whose history it shares."""

from __future__ import annotations

import functools
import weakref
from typing import Any, NamedTuple

from gradkiln._core.modes import CompileError, RootTracer, open_body
from gradkiln._core.tape import TapeNode, view_edge
from gradkiln.ir.graph import Value, next_serial
from gradkiln.ir.layout import Layout, dense, inverse_order, is_reshape, memory_order
from gradkiln.ir.op import opaque_op
from gradkiln.ir.ops import OPS
from gradkiln.ir.types import TensorType

# The role of a view base. A leaf, and views cut off from their base by `no_grad`, refuse writes that need history.
PLAIN, LEAF, DERIVED, CUT_OFF = "plain", "leaf", "derived", "cut off"
# The `.grad` of a shadow that the trace has neither read nor set.
UNREAD: Any = object()
LEAF_OP = opaque_op("leaf")
# A signature, an address, and the storage in which that lies.
Binding = tuple[tuple[Any, ...], int, Any]


class Undecided(NamedTuple):
    """In a trace, a `.grad` that is one object or another, or None, depending on data. It may only be replaced."""

    problem: str


def compact(layout: Layout) -> Layout:
    """Return the layout without gaps or repeats whose axes lie in memory as those of `layout` do."""
    if layout == dense(layout.shape):
        return layout
    order = memory_order(layout)
    return dense(layout.permuted(order).shape).permuted(inverse_order(order))


@functools.lru_cache(maxsize=1024)
def _shared(signature: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return one tuple for all that are equal, so that a guard mostly compares only addresses."""
    return signature


class ViewBase:
    """The history that a base tensor and all its views share. `edge` is that of its elements, in the order of `layout`.

    `origin` is the base's own edge until the first write with history, and `version` is 0 until then, and new after
    each. `retainers` are the tensors among them that called `retain_grad`. `serial` tells when it was made.
    """

    __slots__ = ("edge", "layout", "origin", "retainers", "role", "serial", "version")

    def __init__(self, layout: Layout, role: str = PLAIN) -> None:
        self.layout = layout
        self.role = role
        self.edge: Value | None = None
        self.origin: Value | None = None
        self.version = 0
        self.serial = next_serial()
        self.retainers: tuple[weakref.ref[Any], ...] = ()

    def begin(self, edge: Value, role: str = DERIVED) -> None:
        """Give the base its first history."""
        self.origin, self.role = edge, role
        in_order = self.layout == dense(self.layout.shape)
        self.edge = edge if in_order else view_edge(edge, dense(self.layout.shape).permuted(memory_order(self.layout)))

    def resume(self, edge: Value) -> None:
        """Take over the history of a base that was written."""
        self.edge, self.role, self.version = edge, DERIVED, next_serial()

    def write(self, place: Layout, value: Value, *, from_old: bool) -> None:
        """Record that `value` replaces the elements at `place`, and whether it was computed from them."""
        type = TensorType(value.type.dtype, self.layout.permuted(memory_order(self.layout)).shape)
        if from_old and value.node and is_reshape(place, type.numel):
            self.edge = view_edge(value, dense(type.shape))
        else:
            self.edge = TapeNode(OPS["update"], (self.edge or Value(type), value), {"layout": place}, (type,)).edge()
        self.role, self.version = DERIVED, next_serial()


class TensorImpl:
    """`layout` places the tensor in its storage, and `place` in its view base. `trace` is the trace that made it.

    `name` is the tensor's name until the user sets one. `dynamic_axes` is unset until `mark_dynamic` sets it.
    In a trace, `serial` tells when it was made.
    """

    __slots__ = (
        "_edge",
        "_edge_version",
        "binding",
        "dynamic_axes",
        "grad",
        "is_view",
        "layout",
        "leaf",
        "name",
        "place",
        "serial",
        "storage",
        "trace",
        "view_base",
    )
    dynamic_axes: dict[int, tuple[int, int]]

    def __init__(
        self, storage: Any, layout: Layout, view_base: ViewBase, place: Layout, is_view: bool, trace: RootTracer | None
    ) -> None:
        self.storage = storage
        self.layout = layout
        self.view_base = view_base
        self.place = place
        self.is_view = is_view
        self.trace = trace
        self.serial = next_serial() if trace else 0
        self.grad: Any = None
        self.name: str | None = None
        self.leaf: TapeNode | None = None
        self.binding: Binding | None = None
        self._edge: Value | None = None
        self._edge_version = -1

    @staticmethod
    def new_base(storage: Any, layout: Layout, trace: RootTracer | None, role: str = PLAIN) -> TensorImpl:
        """Return the inside of a tensor that is no view of another."""
        place = compact(layout)
        return TensorImpl(storage, layout, ViewBase(place, role), place, False, trace)

    @property
    def type(self) -> TensorType:
        """The element type and shape."""
        return TensorType(self.storage.dtype, self.layout.shape)

    @property
    def is_leaf(self) -> bool:
        """Whether no recorded op made this tensor."""
        return self.view_base.edge is None or (self.view_base.role == LEAF and not self.is_view)

    def edge(self) -> Value | None:
        """Return where this tensor's gradient goes. After a write to any view, that is through the new base."""
        view_base = self.view_base
        if view_base.edge is None:
            return None
        if not self.is_view and not view_base.version:
            return view_base.origin
        if self._edge_version != view_base.version:
            self.set_edge(view_edge(view_base.edge, self.place))
        return self._edge

    def set_edge(self, edge: Value) -> None:
        """Use `edge` until the base is next written."""
        self._edge, self._edge_version = edge, self.view_base.version

    def require_own(self, action: str) -> None:
        """Refuse, within a traced branch or loop, an action that could not depend on whether that runs."""
        if body := open_body():
            body.require_own(self, action)

    def restart(self, tensor: object, requires_grad: bool) -> None:
        """Become a base of its own, as a leaf or without history."""
        self.require_own("change the data, the shape or requires_grad of")
        self.place = compact(self.layout)
        self.view_base, self.is_view, self.binding, self._edge_version = ViewBase(self.place), False, None, -1
        if requires_grad:
            self.view_base.begin(self.leaf_edge(tensor), LEAF)

    def move(self, layout: Layout, place: Layout) -> None:
        """Become another view of the same base."""
        self.require_own("change the shape of")
        self.layout, self.place, self.is_view, self.binding, self._edge_version = layout, place, True, None, -1

    def leaf_edge(self, tensor: object) -> Value:
        """Return the edge that ends in the tensor's `.grad`. It outlasts freezing, and so do its hooks."""
        old = self.leaf
        if old is not None and old.types[0] == self.type:
            return old.edge()
        self.leaf = TapeNode(LEAF_OP, (), {}, (self.type,))
        self.leaf.receivers[0] = weakref.ref(tensor)
        self.leaf.hooks = old.hooks if old else {}
        return self.leaf.edge()

    def bind(self) -> Binding:
        """Return what a compiled program assumes about this tensor's memory, its address, and its storage."""
        if self.trace is not None:
            raise escaped_error()
        storage, layout = self.storage, self.layout
        shape, strides, offset = layout
        # The stride of a unit axis addresses nothing, and changes as a sequence is cropped from a growing one.
        strides = tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
        rounding = storage.decoded.group if storage.decoded else 0
        signature = storage.dtype, shape, strides, self.is_view, storage.writable, storage.device, rounding
        binding = _shared(signature), storage.address + offset * storage.dtype.itemsize, storage
        # Another thread may have set `.data` meanwhile.
        if self.storage is storage and self.layout is layout:
            self.binding = binding
        return binding


def escaped_error() -> CompileError:
    """Return the error for a traced tensor that is used after its trace."""
    return CompileError(
        "this tensor was made while tracing a compiled function and has no data: it left through a place that "
        "gradkiln does not follow. Return it, or bind it to an attribute or an entry of a list or dict"
    )
