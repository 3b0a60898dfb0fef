"""The one dispatch. An op is evaluated at once or traced, and either way leaves its history on the tape."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradkiln._backend.devices import BACKENDS, HOST, backend_of, moved
from gradkiln._core.modes import AfterBackward, modes, refuse_nan_search
from gradkiln.ir.expr import Expr
from gradkiln.ir.graph import Node, Value
from gradkiln.ir.layout import Layout, dense
from gradkiln.ir.op import VJP, Op, opaque_op
from gradkiln.ir.ops import OPS
from gradkiln.ir.types import F32, DType, Scalar, TensorType, convert_scalar
from gradkiln.runtime.distributed.world import world
from gradkiln.runtime.program import Collective
from gradkiln.runtime.storage import CPU, Snapshot


class Operand(Expr):
    """Data and history, which are two things: an array or a traced value, and the edge that its gradient takes.

    Data is `fresh` if no tensor holds its memory yet. That of a narrow float is float32, and so is rounded only
    once, however many ops lie between reading tensors and making one. It `needs_cpu` if it comes from a CPU tensor that
    is no mere number, and may then meet no data on another device.
    """

    __slots__ = ("data", "edge", "fresh", "needs_cpu", "type")

    def __init__(self, data: Any, type: TensorType, edge: Value | None = None, fresh: bool = False) -> None:
        self.data = data
        self.type = type
        self.edge = edge
        self.fresh = fresh
        self.needs_cpu = False

    @property
    def device(self) -> str:
        """Where the data lies."""
        if type(self.data) is Value and modes.trace is not None:
            return modes.trace.root.placement.get(self.data, CPU)
        return backend_of(self.data).device

    def moved(self, device: str) -> Operand:
        """Return the operand on a device."""
        source = self.device
        if device == source:
            return self
        data: Any
        if (trace := modes.trace) is not None:
            # A whole graph runs on one device, so this only decides where a result ends up.
            (data,) = trace.emit(OPS["view"], [self.data], {"layout": dense(self.data.type.shape)})
            trace.root.placement[data] = device
            if device == CPU:
                del trace.root.placement[data]
        else:
            refuse_nan_search(device)
            data = moved(self.data, device)
        edge = self.edge and TapeNode(_MOVE, (self.edge,), {"source": source}, (self.type,)).edge()
        return Operand(data, self.type, edge, fresh=True)

    def full(self, value: Scalar, type: TensorType | None = None) -> Operand:
        """Return `value` repeated, by default in this operand's type."""
        number, device = repeated(value, type or self.type), self.device
        return number if device == CPU else number.moved(device)

    def unrounded(self, dtype: DType) -> Operand:
        """Convert the elements, but keep float32's precision for the arithmetic of a narrow float."""
        if dtype is self.dtype or not dtype.is_narrow:
            return self.cast(dtype)
        wide, type = self.cast(F32), TensorType(dtype, self.shape)
        return Operand(wide.data, type, wide.edge and link("cast", wide.edge, type, dtype=dtype))

    def stored(self) -> Any:
        """Return the data as a tensor holds it."""
        return converted(self.data, _widened(self.type), self.dtype) if self.dtype.is_narrow else self.data

    def emit(self, op: str, operands: Sequence[Operand], attrs: Mapping[str, Any]) -> tuple[Operand, ...]:
        """Apply an op."""
        return dispatch(OPS[op], operands, attrs, CPU if operands else self.device)


class Saved(NamedTuple):
    """What a gradient rule will read. For a result of the node itself, `edge` is its index, which avoids a cycle."""

    data: Snapshot | Value
    type: TensorType
    edge: Value | int | None

    @staticmethod
    def of(operand: Operand, edge: Value | int | None) -> Saved:
        """Keep an operand's data as it is now."""
        return Saved(operand.data if isinstance(operand.data, Value) else Snapshot(operand.data), operand.type, edge)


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
        """Return what the node's rule reads, and let go of it unless the graph is retained."""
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


_MOVE = opaque_op("move", VJP(lambda step: [step.grads[0].moved(step.attrs["source"])]))


def link(op: str, edge: Value, type: TensorType, **attrs: Any) -> Value:
    """Extend history by an op of one operand that saves nothing."""
    return TapeNode(OPS[op], (edge,), attrs, (type,)).edge()


def view_edge(edge: Value, layout: Layout) -> Value:
    """Return the edge of a view."""
    if layout == dense(edge.type.shape):
        return edge
    return link("view", edge, TensorType(edge.type.dtype, layout.shape), layout=layout)


def _apply(
    op: Op, inputs: Sequence[Any], types: Sequence[TensorType], attrs: Mapping[str, Any], device: str = CPU
) -> Sequence[Operand]:
    """Record or evaluate an op. It runs on `device`, unless an input lies elsewhere than on the host."""
    if (trace := modes.trace) is not None:
        values = trace.emit(op, inputs, attrs)
        if device != CPU:
            trace.root.placement.update(dict.fromkeys(values, device))
        return [Operand(value, value.type) for value in values]
    results = op.result_types(types, attrs)
    backend = BACKENDS[device]
    for data in inputs:
        if type(data) is not HOST.data_type and backend is HOST:
            backend = backend_of(data)
    if op.is_collective:
        target = np.empty(results[0].shape, results[0].dtype.numpy)
        world.exchange(Collective(op.name, attrs, types[0]), np.asarray(inputs[0], order="C"), target)
        return [Operand(target, results[0])]
    if modes.nans:
        refuse_nan_search(backend.device)
        return list(map(Operand, modes.nans.evaluate(op, inputs, attrs), results))
    return list(map(Operand, backend.evaluate(op, inputs, attrs), results))


def converted(data: Any, type: TensorType, dtype: DType) -> Any:
    """Cast data that really has `type`, and leave no history."""
    return data if dtype is type.dtype else _apply(OPS["cast"], [data], [type], {"dtype": dtype})[0].data


def _widened(type: TensorType) -> TensorType:
    return TensorType(F32, type.shape) if type.dtype.is_narrow else type


def _apply_widened(
    narrow: DType, op: Op, operands: Sequence[Operand], attrs: Mapping[str, Any], device: str
) -> Sequence[Operand]:
    inputs, types = [operand.data for operand in operands], [_widened(operand.type) for operand in operands]
    if op is OPS["cast"]:
        data, (type,), dtype = inputs[0], types, attrs["dtype"]
        for step in (F32, dtype, F32) if dtype.is_narrow else (dtype,):
            data, type = converted(data, type, step), TensorType(step, type.shape)
        # Widening takes no op, and yet a result must not share its operand's memory.
        data = _apply(OPS["copy"], [data], [type], {"why": ""})[0].data if data is inputs[0] else data
        return [Operand(data, TensorType(dtype, type.shape))]
    if not operands:
        attrs = {key: v.astype(np.float32) if isinstance(v, np.ndarray) else v for key, v in attrs.items()}
        attrs["type"] = _widened(attrs["type"])
    results = _apply(op, inputs, types, attrs, device)
    return [Operand(r.data, TensorType(narrow, r.shape)) if r.dtype is F32 else r for r in results]


def dispatch(op: Op, operands: Sequence[Operand], attrs: Mapping[str, Any], device: str = CPU) -> tuple[Operand, ...]:
    """Apply `op`, and record its history if an operand has any. `device` places an op without operands."""
    # Eager mode spends much of its time here, and one plain loop is quicker than several comprehensions.
    inputs, given, needed, narrow, needs_cpu = [], [], [], None, False
    for operand in operands:
        needs_cpu = needs_cpu or operand.needs_cpu
        inputs.append(operand.data)
        given.append(operand.type)
        needed.append(operand.edge is not None)
        if narrow is None and operand.type.dtype.is_narrow:
            narrow = operand.type.dtype
    if needs_cpu and len(operands) > 1 and any(operand.device != CPU for operand in operands):
        places = ", ".join(f"{x.type} on {x.device}" for x in operands)
        raise RuntimeError(f"expected all tensors to be on the same device, but {op.name} got {places}; use to()")
    made = attrs.get("dtype", F32) if operands else attrs["type"].dtype
    if narrow or made.is_narrow:
        results = tuple(_apply_widened(narrow or made, op, operands, attrs, device))
    else:
        results = tuple(_apply(op, inputs, given, attrs, device))
    fresh = operands[0].fresh if op.is_view else not op.is_free
    for result in results:
        result.fresh, result.needs_cpu = fresh, needs_cpu

    if True in needed and op.vjp and modes.grad_enabled and results[0].dtype.is_floating_point:
        types = [result.type for result in results]
        node = TapeNode(op, [operand.edge or Value(operand.type) for operand in operands], attrs, types)
        if positions := op.vjp.saves(needed):
            sources = [
                *((operand, operand.edge) for operand in operands),
                *zip(results, range(len(results)), strict=True),
            ]
            node.saved = [Saved.of(*source) if i in positions else None for i, source in enumerate(sources)]
        for index, result in enumerate(results):
            result.edge = node.edge(index)
    return results


def create(op: str, type: TensorType, **attrs: Any) -> Operand:
    """Apply an op that has no operands."""
    return dispatch(OPS[op], (), {"type": type, **attrs})[0]


def repeated(value: Scalar, type: TensorType) -> Operand:
    """Return a number repeated, as arithmetic converts it: floats round, and integers wrap."""
    if modes.trace and type.dtype.is_floating_point and (number := modes.trace.root.scalars.input_for(value)):
        return Operand(Operand(number, number.type).cast(_widened(type).dtype).broadcast(type.shape).data, type)
    value = convert_scalar(value, _widened(type).dtype)
    if modes.trace is None and value:
        return Operand(_filling(value, type), type)
    return create("full", type, value=value)


@functools.lru_cache(1024)
def _filling(value: Scalar, type: TensorType) -> Any:
    """Return one element, repeated. It is no zero, whose sign the cache would confuse."""
    return create("full", type, value=value).data
