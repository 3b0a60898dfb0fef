"""The one dispatch. An op is evaluated at once or traced, and either way leaves its history on the tape."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from gradkiln._backend.devices import BACKENDS, HOST, backend_of, moved
from gradkiln._core.modes import modes, refuse_nan_search
from gradkiln._core.tape import Saved, TapeNode, link
from gradkiln.ir.expr import Expr
from gradkiln.ir.graph import Value
from gradkiln.ir.layout import dense
from gradkiln.ir.op import VJP, Op, opaque_op
from gradkiln.ir.ops import OPS
from gradkiln.ir.sizes import is_symbolic
from gradkiln.ir.types import F32, DType, Scalar, TensorType, convert_scalar
from gradkiln.runtime.distributed.world import world
from gradkiln.runtime.program import Collective
from gradkiln.runtime.storage import CPU, Snapshot


class Operand(Expr):
    """What ops compute on: `data`, which is an array or a traced value, and the `edge` that its gradient takes.

    - It is `fresh` if no tensor holds its memory yet, so that one may take it without a copy.
    - The data of a narrow float is float32. It is rounded only when a tensor is made of it.
    - It `needs_cpu` if it comes from a CPU tensor that has dimensions. As in PyTorch, only one without any may meet
      data on another device.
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

    def detached(self) -> Operand:
        """Return the same data without history."""
        return Operand(self.data, self.type)

    def moved(self, device: str) -> Operand:
        """Return the operand on a device."""
        source = self.device
        if device == source:
            return self
        data: Any
        if (trace := modes.trace) is not None:
            # A whole graph runs on one device, so this only decides where a result ends up.
            (data,) = trace.emit(OPS["view"], [self.data], {"layout": dense(self.data.type.shape)})
            trace.root.place(data, device)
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

    def saved(self, edge: Value | int | None) -> Saved:
        """Keep the data as it is now, for a VJP."""
        return Saved(self.data if isinstance(self.data, Value) else Snapshot(self.data), self.type, edge)


_MOVE = opaque_op("move", VJP(lambda step: [step.grads[0].moved(step.attrs["source"])]))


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


def apply_to_stored(op: str, operands: Sequence[Operand], **attrs: Any) -> Operand:
    """Apply an op to operands whose data really has their types, narrow or not, and leave no history."""
    (result,) = _apply(OPS[op], [x.data for x in operands], [x.type for x in operands], attrs)
    result.fresh = True
    return result


def _widened(type: TensorType) -> TensorType:
    return TensorType(F32, type.shape) if type.dtype.is_narrow else type


def _cast_widened(operand: Operand, dtype: DType) -> Operand:
    """Cast from or to a narrow float. The result is rounded to `dtype`, and then widened again if that is narrow."""
    data, type = operand.data, _widened(operand.type)
    for step in (F32, dtype, F32) if dtype.is_narrow else (dtype,):
        data = converted(data, type, step)
        type = TensorType(step, type.shape)
    # In a trace, a copy would hide a sum of weight gradients from the passes. It stays after a widening cast, so that a
    # product of such results is an ordinary one of float32.
    is_computed = isinstance(data, Value) and data.node is not None and data.node.op is not OPS["cast"]
    if data is operand.data and not is_computed:
        # No op was needed, and yet a result must not share its operand's memory.
        data = _apply(OPS["copy"], [data], [type], {"why": ""})[0].data
    return Operand(data, TensorType(dtype, type.shape))


def _apply_widened(
    narrow: DType, op: Op, operands: Sequence[Operand], attrs: Mapping[str, Any], device: str
) -> Sequence[Operand]:
    """Apply an op in float32, and give its float results the type `narrow`."""
    if op is OPS["cast"]:
        return [_cast_widened(operands[0], attrs["dtype"])]
    if not operands:
        attrs = {key: v.astype(np.float32) if isinstance(v, np.ndarray) else v for key, v in attrs.items()}
        attrs["type"] = _widened(attrs["type"])
    results = _apply(op, [x.data for x in operands], [_widened(x.type) for x in operands], attrs, device)
    return [Operand(r.data, TensorType(narrow, r.shape)) if r.dtype is F32 else r for r in results]


def _put_on_tape(
    op: Op, operands: Sequence[Operand], attrs: Mapping[str, Any], results: Sequence[Operand], saves: Collection[int]
) -> None:
    """Give the results their history. `saves` are positions among the operands followed by the results."""
    edges = [operand.edge or Value(operand.type) for operand in operands]
    node = TapeNode(op, edges, attrs, [result.type for result in results])
    if saves:
        saved = [x.saved(x.edge) if place in saves else None for place, x in enumerate(operands)]
        saved += [x.saved(index) if len(operands) + index in saves else None for index, x in enumerate(results)]
        node.saved = saved
    for index, result in enumerate(results):
        result.edge = node.edge(index)


def dispatch(op: Op, operands: Sequence[Operand], attrs: Mapping[str, Any], device: str = CPU) -> tuple[Operand, ...]:
    """Apply `op`, and record its history if an operand has any. `device` places an op without operands."""
    inputs, types, needs_grad = [], [], []
    narrow = None
    needs_cpu = False
    # Eager mode spends much of its time here, and one plain loop is quicker than several comprehensions.
    for operand in operands:
        needs_cpu = needs_cpu or operand.needs_cpu
        inputs.append(operand.data)
        types.append(operand.type)
        needs_grad.append(operand.edge is not None)
        if narrow is None and operand.type.dtype.is_narrow:
            narrow = operand.type.dtype
    if needs_cpu and len(operands) > 1 and any(operand.device != CPU for operand in operands):
        places = ", ".join(f"{x.type} on {x.device}" for x in operands)
        raise RuntimeError(f"expected all tensors to be on the same device, but {op.name} got {places}; use to()")

    # A cast, or an op without operands, may make a narrow float out of none.
    made = attrs.get("dtype", F32) if operands else attrs["type"].dtype
    if narrow or made.is_narrow:
        results = tuple(_apply_widened(narrow or made, op, operands, attrs, device))
    else:
        results = tuple(_apply(op, inputs, types, attrs, device))
    fresh = operands[0].fresh if op.is_view else not op.is_free
    for result in results:
        result.fresh, result.needs_cpu = fresh, needs_cpu

    if True in needs_grad and op.vjp and modes.grad_enabled and results[0].dtype.is_floating_point:
        _put_on_tape(op, operands, attrs, results, op.vjp.saves(needs_grad))
    return results


def with_history(result: Operand, op: Op, *operands: Operand) -> Operand:
    """Give a result that was computed without history the gradient of `op`, in place of its formula's own."""
    needs_grad = [operand.edge is not None for operand in operands]
    if True in needs_grad and op.vjp and modes.grad_enabled:
        _put_on_tape(op, operands, {}, [result], op.vjp.saves(needs_grad))
    return result


def create(op: str, type: TensorType, **attrs: Any) -> Operand:
    """Apply an op that has no operands."""
    return dispatch(OPS[op], (), {"type": type, **attrs})[0]


def repeated(value: Scalar, type: TensorType) -> Operand:
    """Return a number repeated, as arithmetic converts it: floats round, and integers wrap."""
    if modes.trace:
        scalars = modes.trace.root.scalars
        if number := scalars.input_for(value, type.dtype):
            return Operand(Operand(number, number.type).cast(_widened(type).dtype).broadcast(type.shape).data, type)
        size = scalars.size_of(value)
        if size is not None and is_symbolic(size):
            return create("full_symbolic", type, value=size)
        value = scalars.pin(value) if size is None else size
    value = convert_scalar(value, _widened(type).dtype)
    if modes.trace is None and value:
        return Operand(_filling(value, type), type)
    return create("full", type, value=value)


@functools.lru_cache(1024)
def _filling(value: Scalar, type: TensorType) -> Any:
    """Return one element, repeated. Zeros are not cached, since 0.0 and -0.0 are equal keys."""
    return create("full", type, value=value).data
