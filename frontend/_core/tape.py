"""The tape: the nodes of history that ops leave for backward, in eager mode and in a trace alike.

An edge is a `Value` that names one result of such a node. It says where a gradient goes, and holds no data.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from gradkiln._core.modes import AfterBackward, modes
from gradkiln.ir.graph import Node, Value
from gradkiln.ir.layout import Layout, dense
from gradkiln.ir.op import Op
from gradkiln.ir.ops import OPS
from gradkiln.ir.types import TensorType
from gradkiln.runtime.storage import Snapshot


class Saved(NamedTuple):
    """What a VJP will read. For a result of the node itself, `edge` is its index, which avoids a reference cycle."""

    data: Snapshot | Value
    type: TensorType
    edge: Value | int | None


class TapeNode(Node):
    """A step of history. Its inputs are edges; one without a node takes no gradient.

    `saved` lists operands, results, and then anything else; it is None once backward has let go of it.
    `receivers` are the tensors whose `.grad` collects the gradient of a result, and `interior` the results of a
    compiled call whose gradient partly flows inside that call.
    """

    __slots__ = ("_after", "hooks", "interior", "receivers", "saved")

    def __init__(self, op: Op, inputs: Sequence[Value], attrs: Mapping[str, Any], types: Sequence[TensorType]) -> None:
        locator = modes.locator
        super().__init__(op, tuple(inputs), attrs, tuple(types), locator.locate() if locator else None)
        self.saved: Sequence[Saved | None] | None = ()
        self.hooks: dict[int, dict[object, Callable[..., Any]]] = {}
        self.receivers: dict[int, weakref.ref[Any]] = {}
        self.interior: frozenset[int] = frozenset()
        self._after = modes.after_backward

    def after(self, index: int) -> AfterBackward:
        """Return what a `backward()` through one of the results ends with."""
        return self._after

    def edge(self, index: int = 0) -> Value:
        """Return an edge that leads to one of the results."""
        return Value(self.types[index], self, index)

    def take_saved(self, *, retain: bool) -> Sequence[Saved | None]:
        """Return what the node's VJP reads, and let go of it unless the graph is retained."""
        saved = self.saved
        if saved is None:
            raise released_error()
        if saved and not retain:
            self.saved = None
        return saved or [None] * (len(self.inputs) + len(self.types))

    def __repr__(self) -> str:
        return f"<{self.op.name}>"


def released_error() -> RuntimeError:
    """Return the error for a backward pass that needs what an earlier one let go of."""
    return RuntimeError(
        "trying to backward through the graph a second time, after its saved values were freed; "
        "pass retain_graph=True to the first backward()"
    )


def tape_node(edge: Value) -> TapeNode:
    """Return the node that an edge leads to."""
    assert isinstance(edge.node, TapeNode)
    return edge.node


def link(op: str, edge: Value, type: TensorType, **attrs: Any) -> Value:
    """Extend history by an op of one operand that saves nothing."""
    return TapeNode(OPS[op], (edge,), attrs, (type,)).edge()


def view_edge(edge: Value, layout: Layout) -> Value:
    """Return the edge of a view."""
    if layout == dense(edge.type.shape):
        return edge
    return link("view", edge, TensorType(edge.type.dtype, layout.shape), layout=layout)
