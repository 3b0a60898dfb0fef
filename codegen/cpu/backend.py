"""From a planned graph to a `Program` for one target."""

from __future__ import annotations

from collections.abc import Sequence

from gradkiln.codegen.cpu.emitter import Module
from gradkiln.codegen.cpu.point import Frame, Work
from gradkiln.codegen.cpu.pool import pool_object
from gradkiln.codegen.cpu.schedules.flash_attention import emit_attention
from gradkiln.codegen.cpu.schedules.gemm import emit_product
from gradkiln.codegen.cpu.schedules.loop_nest import emit_nest
from gradkiln.codegen.cpu.schedules.sort import emit_sort
from gradkiln.codegen.cpu.schedules.transpose import emit_transposing
from gradkiln.codegen.cpu.target import Target, emit_object
from gradkiln.codegen.loops.kernel import Argsort, Attention, Gemm, HostCollective, Kernel
from gradkiln.codegen.loops.lowering import Launch, collective_of, lower
from gradkiln.codegen.loops.steps import constants_of, steps_of
from gradkiln.ir.graph import Graph
from gradkiln.runtime.program import Program, Step

# Handing a part to another thread, and its data to another core, pays from about this many cycles.
_CYCLES_PER_PART = 4000

_Functions = dict[Kernel, tuple[str, Work]]


def _emit_kernel(module: Module, name: str, kernel: Kernel) -> Work:
    number, leader = kernel.leader
    if isinstance(leader, HostCollective):
        return Work(0, 0)
    frame = Frame(module, name, kernel)
    match leader:
        case Gemm():
            work = emit_product(frame, number, leader)
        case Attention():
            work = emit_attention(frame, leader)
        case Argsort():
            work = emit_sort(frame, leader)
        case _:
            work = emit_transposing(frame) or emit_nest(frame)
    frame.fn.emit("ret i32 0")
    return work


def emit_module(launches: Sequence[Launch], target: Target, prefix: str = "k") -> tuple[str, _Functions]:
    """Return LLVM text with one function for each distinct kernel, and each kernel's name and work."""
    module, functions = Module(target), _Functions()
    for launch in launches:
        if launch.kernel not in functions:
            name = f"{prefix}{len(functions)}"
            functions[launch.kernel] = name, _emit_kernel(module, name, launch.kernel)
    return str(module), functions


def emit_steps(graphs: Sequence[Graph], target: Target, prefix: str = "k") -> tuple[str, list[tuple[Step, ...]]]:
    """Return LLVM text with the kernels of graphs that have been through every pass, and each graph's steps."""
    launches = [lower(graph) for graph in graphs]
    source, functions = emit_module([launch for own in launches for launch in own], target, prefix)

    def launched(launch: Launch) -> tuple[str, int, int]:
        name, work = functions[launch.kernel]
        return name, work.tasks, max(1, min(work.tasks, int(work.cycles / _CYCLES_PER_PART)))

    return source, [steps_of(graph, own, launched) for graph, own in zip(graphs, launches, strict=True)]


def _harmless(graph: Graph) -> int:
    inputs, kernels = {value.buffer for value in graph.writes}, graph.kernels()
    writes = [any(value.buffer in inputs for node in nodes for value in node.outputs) for nodes in kernels]
    return writes.index(True) if any(writes) else len(kernels)


def build_program(graph: Graph, target: Target) -> Program:
    """Compile a graph that has been through every pass."""
    source, (steps,) = emit_steps([graph], target)
    stored = [value for node in graph.nodes for value in node.outputs if value.buffer and value.location]
    return Program(
        code=emit_object(source, target),
        pool_code=pool_object(target),
        steps=steps,
        inputs=len(graph.inputs),
        results=tuple(value.type for value in graph.outputs),
        constants=constants_of(graph),
        arena_bytes=graph.arena_bytes(),
        largest=str(max(stored, key=lambda value: value.type.nbytes).location) if stored else "",
        harmless=_harmless(graph),
        collectives=tuple(
            (number, collective_of(node)) for number, (node, *_) in enumerate(graph.kernels()) if node.op.is_collective
        ),
    )
