"""Eager data on the CUDA device. Views are arithmetic on layouts, and any other op is a cached program of its own."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradkiln._core.modes import modes
from gradkiln.ir.graph import Graph, Value
from gradkiln.ir.layout import Layout, compose, dense, is_contiguous
from gradkiln.ir.op import Op
from gradkiln.ir.ops import OPS
from gradkiln.ir.types import Array, DType, TensorType, dtype_of
from gradkiln.runtime.cuda.driver import driver
from gradkiln.runtime.cuda.memory import Block, uploaded
from gradkiln.runtime.storage import Storage, address_of

_PROGRAMS = 4096
_Form = tuple[DType, Layout]


def refuse_nan_search() -> None:
    """Raise rather than let `find_nans` miss what happens on the device."""
    if modes.nans:
        raise NotImplementedError("find_nans watches only the CPU; move the model there, or use gradkiln.isnan")


class DeviceArray:
    """Elements that start at `address` and lie as `layout` says, in memory that `base` keeps alive."""

    __slots__ = ("address", "base", "dtype", "layout")

    def __init__(self, base: object, address: int, dtype: DType, layout: Layout) -> None:
        self.base, self.dtype = base, dtype
        self.address, self.layout = address + layout.offset * dtype.itemsize, Layout(layout.shape, layout.strides)

    @staticmethod
    def filling(block: Block, type: TensorType) -> DeviceArray:
        """Return a block's elements in row-major order."""
        return DeviceArray(block, block.address, type.dtype, dense(type.shape))

    def view(self, layout: Layout) -> DeviceArray:
        """Return the elements at some positions, sharing their memory if strides can say where they are."""
        direct = layout if is_contiguous(self.layout) else compose(layout, self.layout)
        return self.copy().view(layout) if direct is None else DeviceArray(self.base, self.address, self.dtype, direct)

    def copy(self) -> DeviceArray:
        """Return a copy in row-major order."""
        return evaluate_on_device(OPS["copy"], [self], {"why": ""})[0]

    def contiguous(self) -> DeviceArray:
        """Return the elements in row-major order."""
        return self if is_contiguous(self.layout) else self.copy()

    def to_host(self) -> Array:
        """Wait for the device, and return a copy."""
        source, array = self.contiguous(), np.empty(self.layout.shape, self.dtype.numpy)
        driver().download(address_of(array), source.address, array.nbytes)
        return array

    def overlaps(self, other: DeviceArray) -> bool:
        """Whether the spans of two arrays share an address."""
        (a, b), (c, d) = ([x.address + n * x.dtype.itemsize for n in x.layout.span()] for x in (self, other))
        return a < d and c < b

    def assign(self, data: DeviceArray) -> None:
        """Replace the elements. `data` may overlap them."""
        source = data.copy() if self.overlaps(data) else data
        _program(None, (), (_form(self), _form(source))).run([_start(self), _start(source)])


def _form(data: DeviceArray | Array) -> _Form:
    if isinstance(data, DeviceArray):
        return data.dtype, data.layout
    return dtype_of(data.dtype), Layout(data.shape, tuple(stride // data.itemsize for stride in data.strides))


def _start(data: DeviceArray | Array) -> int:
    dtype, layout = _form(data)
    return (data.address if isinstance(data, DeviceArray) else address_of(data)) + layout.span()[0] * dtype.itemsize


@functools.lru_cache(_PROGRAMS)
def _program(op: Op | None, attrs: tuple[tuple[str, Any, str], ...], forms: tuple[_Form, ...]) -> Any:
    """Return the program of an op on strided operands or, without an op, that writes the second to the first."""
    graph, operands, placed = Graph(), list[Value](), list[Layout]()
    for dtype, layout in forms:
        start, end = layout.span()
        placed.append(layout.shifted(-start))
        operands += graph.add(
            OPS["view"], [graph.add_input(TensorType(dtype, (end - start,)))], {"layout": placed[-1]}
        ).outputs
    if op is None:
        target = graph.inputs[0]
        (graph.writes[target],) = graph.add(OPS["update"], [target, operands[1]], {"layout": placed[0]}).outputs
    else:
        graph.outputs = list(graph.add(op, operands, {key: value for key, value, _ in attrs}).outputs)
    # Imported here so that `import gradkiln` loads no pass and no code generator.
    return importlib.import_module("gradkiln._capture.native").build_for_device(graph)


def to_device(array: Array) -> DeviceArray:
    """Return a copy of an array. Elements that are repeated stay so."""
    refuse_nan_search()
    distinct = array[(..., *(slice(None if stride else 1) for stride in array.strides))]
    whole = DeviceArray.filling(uploaded(distinct), TensorType(dtype_of(array.dtype), distinct.shape))
    return whole.view(whole.layout.broadcast(array.shape))


def evaluate_on_device(op: Op, operands: Sequence[Any], attrs: Mapping[str, Any]) -> list[DeviceArray]:
    """Apply an op. Operands on the host, such as numbers, go with the call."""
    refuse_nan_search()
    if op.is_view:
        return [operands[0].view(attrs["layout"])]
    if op.is_free and op is not OPS["iota"]:
        return [to_device(op.evaluate(**attrs))]
    # Equality would confuse 0.0 with -0.0.
    settings = tuple((key, value, repr(value) if isinstance(value, float) else "") for key, value in attrs.items())
    executable = _program(op, settings, tuple(map(_form, operands)))
    on_host = [number for number, operand in enumerate(operands) if not isinstance(operand, DeviceArray)]
    blocks = executable.run(list(map(_start, operands)), on_host)
    return list(map(DeviceArray.filling, blocks, executable.program.results))


class DeviceStorage(Storage):
    """A storage whose `array` is a `DeviceArray`."""

    __slots__ = ()
    array: Any
    on_device = writable = True

    def __init__(self, array: DeviceArray) -> None:
        super().__init__(array, array.dtype, array.address)  # type: ignore[arg-type]

    @property
    def address(self) -> int:
        """The address of the first element, on the device."""
        return self._address

    def read(self, layout: Layout) -> Any:
        """Return the elements of `layout`, sharing their memory."""
        return DeviceArray(self.array.base, self._address, self.dtype, layout)

    def write(self, layout: Layout, data: Any) -> None:
        """Replace the elements of `layout`. `data` may overlap them."""
        self.before_write()
        self.read(layout).assign(data)


def storage_of(data: Any, dtype: DType) -> Storage:
    """Return the storage that is contiguous data, wherever that lies."""
    return DeviceStorage(data) if type(data) is DeviceArray else Storage(data, dtype)


def on_host(data: Any) -> Array:
    """Return an array itself, or a copy of data on the device."""
    array: Array = data.to_host() if type(data) is DeviceArray else data
    return array
