"""The first CUDA device. Eagerly, a view is arithmetic on layouts, and any other op is a cached program of its own."""

from __future__ import annotations

import functools
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from gradkiln._backend.interface import Backend, Runner
from gradkiln._backend.piecewise import Piecewise
from gradkiln._backend.specialising import for_each_size
from gradkiln.ir.graph import Graph, Value
from gradkiln.ir.layout import Layout, compose, dense, is_contiguous
from gradkiln.ir.op import Op
from gradkiln.ir.ops import OPS
from gradkiln.ir.types import Array, DType, TensorType, dtype_of
from gradkiln.runtime.cuda.driver import driver
from gradkiln.runtime.cuda.executable import DeviceExecutable
from gradkiln.runtime.cuda.memory import Block, uploaded
from gradkiln.runtime.cuda.program import DeviceProgram
from gradkiln.runtime.storage import CUDA, Storage, address_of

_CACHED_PROGRAMS = 4096
# What a program of one op is specialised on, for each operand.
_Signature = tuple[DType, Layout]


class CudaArray:
    """Elements that start at `address` and lie as `layout` says, in memory that `base` keeps alive."""

    __slots__ = ("address", "base", "dtype", "layout")

    def __init__(self, base: object, address: int, dtype: DType, layout: Layout) -> None:
        self.base = base
        self.dtype = dtype
        self.address = address + layout.offset * dtype.itemsize
        self.layout = Layout(layout.shape, layout.strides)

    @staticmethod
    def filling(block: Block, type: TensorType) -> CudaArray:
        """Return a block's elements in row-major order."""
        return CudaArray(block, block.address, type.dtype, dense(type.shape))

    def view(self, layout: Layout) -> CudaArray:
        """Return the elements at some positions, sharing their memory if strides can say where they are."""
        direct = layout if is_contiguous(self.layout) else compose(layout, self.layout)
        return self.copy().view(layout) if direct is None else CudaArray(self.base, self.address, self.dtype, direct)

    def copy(self) -> CudaArray:
        """Return a copy in row-major order."""
        return cuda_backend.evaluate(OPS["copy"], [self], {"why": ""})[0]


class CudaStorage(Storage):
    """A storage whose `array` is a `CudaArray`."""

    __slots__ = ()
    array: Any
    device = CUDA
    writable = True

    def __init__(self, array: CudaArray) -> None:
        super().__init__(array, array.dtype, array.address)  # type: ignore[arg-type]

    @property
    def address(self) -> int:
        """The address of the first element, on the device."""
        return self._address

    def read(self, layout: Layout) -> Any:
        """Return the elements of `layout`, sharing their memory."""
        return CudaArray(self.array.base, self._address, self.dtype, layout)

    def write(self, layout: Layout, data: Any) -> None:
        """Replace the elements of `layout`. `data` may overlap them."""
        self.before_write()
        cuda_backend.assign(self.read(layout), data)


def _signature(data: CudaArray | Array) -> _Signature:
    if isinstance(data, CudaArray):
        return data.dtype, data.layout
    return dtype_of(data.dtype), Layout(data.shape, tuple(stride // data.itemsize for stride in data.strides))


def _span(data: CudaArray | Array) -> tuple[int, int]:
    """Return the lowest address of the elements, and the one after the highest."""
    dtype, layout = _signature(data)
    address = data.address if isinstance(data, CudaArray) else address_of(data)
    start, end = layout.span()
    return address + start * dtype.itemsize, address + end * dtype.itemsize


@functools.lru_cache(_CACHED_PROGRAMS)
def _program(op: Op | None, attrs: tuple[tuple[str, Any, str], ...], signatures: tuple[_Signature, ...]) -> Runner:
    """Return the program of an op on strided operands or, without an op, that writes the second to the first."""
    graph = Graph()
    operands: list[Value] = []
    layouts: list[Layout] = []
    for dtype, layout in signatures:
        start, end = layout.span()
        memory = graph.add_input(TensorType(dtype, (end - start,)))
        layouts.append(layout.shifted(-start))
        operands += graph.add(OPS["view"], [memory], {"layout": layouts[-1]}).outputs
    if op is None:
        target = graph.inputs[0]
        (graph.writes[target],) = graph.add(OPS["update"], [target, operands[1]], {"layout": layouts[0]}).outputs
    else:
        graph.outputs = list(graph.add(op, operands, {key: value for key, value, _ in attrs}).outputs)
    return cuda_backend.compile(graph)


def _run(op: Op | None, attrs: Mapping[str, Any], operands: Sequence[CudaArray | Array]) -> list[Any]:
    # Equality would confuse 0.0 with -0.0.
    settings = tuple((key, value, repr(value) if isinstance(value, float) else "") for key, value in attrs.items())
    run = _program(op, settings, tuple(map(_signature, operands)))
    on_host = [number for number, operand in enumerate(operands) if not isinstance(operand, CudaArray)]
    return [storage.array for storage in run([_span(operand)[0] for operand in operands], (), on_host)]


class CudaBackend(Backend):
    """Generates PTX with numba, which is imported on first use, and launches it through the driver."""

    device = CUDA
    data_type = CudaArray

    def build(self, planned: Graph) -> DeviceProgram:
        """Generate code for this very device."""
        from gradkiln.codegen.cuda.backend import build_program

        return build_program(planned, driver().arch)

    def load(self, program: DeviceProgram) -> Runner:
        """Load the program's kernels, and upload its constants."""
        executable, types = DeviceExecutable(program), program.results

        def run(addresses: Sequence[int], sizes: Sequence[int] = (), on_host: Container[int] = ()) -> list[Storage]:
            arrays = map(CudaArray.filling, executable.run(addresses, on_host), types)
            return [CudaStorage(array) for array in arrays]

        return run

    def compile(self, graph: Graph) -> Runner:
        """Compile a graph with symbols anew for each tuple of sizes, and one with a flow in pieces."""
        if graph.has_flow:
            from gradkiln.passes.control.straightening import unroll_scans
            from gradkiln.passes.pipeline import run_passes

            graph = unroll_scans(run_passes(graph, "simplify"))
        if graph.has_flow:
            return Piecewise(graph, self)
        return for_each_size(graph, super().compile) if graph.symbols else super().compile(graph)

    def evaluate(self, op: Op, operands: Sequence[Any], attrs: Mapping[str, Any]) -> list[CudaArray]:
        """Apply an op. Operands on the host go with the call."""
        if op.is_view:
            return [operands[0].view(attrs["layout"])]
        if op.is_free and op is not OPS["iota"]:
            return [self.from_host(op.evaluate(**attrs))]
        return _run(op, attrs, operands)

    def storage(self, data: CudaArray, dtype: DType) -> Storage:
        """Return a storage over an array's memory."""
        return CudaStorage(data)

    def address(self, data: CudaArray) -> int:
        """Return the address of the first element."""
        return data.address

    def overlaps(self, a: CudaArray, b: CudaArray) -> bool:
        """Whether the spans of two arrays share an address."""
        (a_start, a_end), (b_start, b_end) = _span(a), _span(b)
        return a_start < b_end and b_start < a_end

    def contiguous(self, data: CudaArray) -> CudaArray:
        """Return the elements in row-major order."""
        return data if is_contiguous(data.layout) else data.copy()

    def assign(self, target: CudaArray, data: CudaArray | Array) -> None:
        """Replace the elements of `target`."""
        if isinstance(data, CudaArray):
            _run(None, {}, [target, data.copy() if self.overlaps(target, data) else data])
        elif is_contiguous(target.layout):
            # This needs no kernel, and so no compiler where an artifact is loaded.
            array = np.asarray(data, order="C")
            driver().upload(target.address, address_of(array), array.nbytes)
        else:
            self.assign(target, self.from_host(data))

    def from_host(self, array: Array) -> CudaArray:
        """Return a copy of an array. Elements that are repeated stay so."""
        distinct = array[(..., *(slice(None if stride else 1) for stride in array.strides))]
        whole = CudaArray.filling(uploaded(distinct), TensorType(dtype_of(array.dtype), distinct.shape))
        return whole.view(whole.layout.broadcast(array.shape))

    def to_host(self, data: CudaArray) -> Array:
        """Wait for the device, and return a copy."""
        source = self.contiguous(data)
        array = np.empty(data.layout.shape, data.dtype.numpy)
        driver().download(address_of(array), source.address, array.nbytes)
        return array


cuda_backend = CudaBackend()
