"""From a traced graph to loaded machine code."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Container, Sequence

from gradkiln._core.device_data import DeviceArray, DeviceStorage, refuse_nan_search
from gradkiln.codegen.cpu.backend import build_program
from gradkiln.codegen.cpu.target import host_target
from gradkiln.ir.graph import Graph, Value
from gradkiln.passes.pipeline import run_passes
from gradkiln.runtime.cuda.driver import driver
from gradkiln.runtime.cuda.executable import DeviceExecutable
from gradkiln.runtime.executable import Executable
from gradkiln.runtime.storage import Storage


def build(graph: Graph) -> Callable[[Sequence[int]], list[Storage]]:
    """Return the function that runs `graph` on the CPU, on the inputs at some addresses."""
    return Executable(build_program(run_passes(graph), host_target())).run


def build_for_device(graph: Graph) -> DeviceExecutable:
    """Compile a graph for the CUDA device, and load it."""
    backend = importlib.import_module("gradkiln.codegen.cuda.backend")
    return DeviceExecutable(backend.build_program(run_passes(graph), driver().arch))


def build_placed(graph: Graph, on_device: Container[Value]) -> Callable[[Sequence[int]], list[Storage]]:
    """Return the function that runs all of `graph` on the device, and copies the inputs and outputs of the host."""
    executable, stay = build_for_device(graph), [value in on_device for value in graph.outputs]
    on_host = frozenset(number for number, value in enumerate(graph.inputs) if value not in on_device)

    def run(addresses: Sequence[int]) -> list[Storage]:
        refuse_nan_search()
        arrays = map(DeviceArray.filling, executable.run(addresses, on_host), executable.program.results)
        return [
            DeviceStorage(x) if stays else Storage(x.to_host(), x.dtype) for x, stays in zip(arrays, stay, strict=True)
        ]

    return run
