"""From a planned graph to a program for a CUDA device."""

from __future__ import annotations

from collections.abc import Sequence

from gradkiln.codegen.cuda.point import Frame, Grid
from gradkiln.codegen.cuda.ptx import to_ptx
from gradkiln.codegen.cuda.schedules.flash_attention import emit_attention
from gradkiln.codegen.cuda.schedules.gemm import emit_product
from gradkiln.codegen.cuda.schedules.loop_nest import emit_nest
from gradkiln.codegen.cuda.schedules.sort import emit_sort
from gradkiln.codegen.loops.kernel import Argsort, Attention, Gemm, HostCollective, Kernel
from gradkiln.codegen.loops.lowering import Launch, lower
from gradkiln.codegen.loops.steps import constants_of, steps_of
from gradkiln.ir.graph import Graph
from gradkiln.runtime.cuda.program import SIMULATOR, DeviceProgram, with_source
from gradkiln.runtime.program import Step

# Indices below this fit 32 bits, with room for a last step beyond the end.
_SMALL = 1 << 30


def emit_source(kernel: Kernel, is_large: bool) -> tuple[str, Grid]:
    """Return the Python source of a kernel, and how it is launched."""
    frame, (number, leader) = Frame(kernel, is_large), kernel.leader
    match leader:
        case Gemm():
            grid = emit_product(frame, number, leader)
        case Attention():
            grid = emit_attention(frame, leader)
        case Argsort():
            grid = emit_sort(frame, leader)
        case HostCollective():
            raise NotImplementedError(f"{leader.text} cannot be part of a program for a CUDA device")
        case _:
            grid = emit_nest(frame)
    return frame.source(), grid


def _is_large(launch: Launch) -> bool:
    values = (value for node in launch.nodes for value in (*node.inputs, *node.outputs))
    return max(max(value.type.numel, value.source()[0].type.numel) for value in values) >= _SMALL


def emit_steps(graphs: Sequence[Graph], arch: str) -> tuple[dict[str, str], list[tuple[Step, ...]]]:
    """Return the module of each distinct kernel of planned graphs by its name, and each graph's steps."""
    modules, known = dict[str, str](), dict[Kernel, tuple[str, int, int]]()
    launches = [lower(graph) for graph in graphs]
    large = {launch.kernel for own in launches for launch in own if _is_large(launch)}

    def launched(launch: Launch) -> tuple[str, int, int]:
        if (key := launch.kernel) not in known:
            source, grid = emit_source(key, key in large)
            known[key] = (name := f"k{len(known)}"), *grid
            modules[name] = with_source("" if arch == SIMULATOR else to_ptx(source, grid.threads, arch), source)
        return known[key]

    return modules, [steps_of(graph, own, launched) for graph, own in zip(graphs, launches, strict=True)]


def build_program(graph: Graph, arch: str) -> DeviceProgram:
    """Compile a graph that has been through every pass."""
    modules, (steps,) = emit_steps([graph], arch)
    inputs = tuple((value.type.nbytes, value in graph.writes) for value in graph.inputs)
    results = tuple(value.type for value in graph.outputs)
    return DeviceProgram(modules, steps, inputs, results, constants_of(graph), graph.arena_bytes())
