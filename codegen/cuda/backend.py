"""From a planned graph to a program for a CUDA device.

The graph is lowered to kernels of the loop IR. Each distinct kernel gets a schedule, which writes it as Python source,
and numba compiles that to a PTX module of its own.
"""

from __future__ import annotations

from collections.abc import Sequence

from gradkiln.codegen.cuda.context import Grid, KernelContext
from gradkiln.codegen.cuda.ptx import to_ptx
from gradkiln.codegen.cuda.schedules.elementwise import emit_check, emit_elementwise
from gradkiln.codegen.cuda.schedules.flash_attention import emit_attention
from gradkiln.codegen.cuda.schedules.gemm import emit_gemm
from gradkiln.codegen.cuda.schedules.reduction import emit_reduction
from gradkiln.codegen.cuda.schedules.sort import emit_sort
from gradkiln.codegen.loops.kernel import Argsort, Attention, Gemm, HostCollective, Kernel
from gradkiln.codegen.loops.lowering import Launch, lower
from gradkiln.codegen.loops.sizes import SizeBuilder
from gradkiln.codegen.loops.steps import Call, Steps, constants_of, steps_of
from gradkiln.ir.graph import Graph
from gradkiln.runtime.cuda.program import SIMULATOR, DeviceProgram, with_source

# Indices below this fit 32 bits, with room for a last step beyond the end.
_INT32_ELEMENTS = 1 << 30


def _schedule(ctx: KernelContext) -> Grid:
    """Choose a kernel's schedule, and have it write the body of the function."""
    kernel = ctx.kernel
    anchor = kernel.anchor
    if isinstance(anchor, HostCollective):
        raise NotImplementedError(f"{anchor.text} cannot be part of a program for a CUDA device")
    if isinstance(anchor, Gemm):
        return emit_gemm(ctx, anchor)
    if isinstance(anchor, Attention):
        return emit_attention(ctx, anchor)
    if isinstance(anchor, Argsort):
        return emit_sort(ctx, anchor)
    if kernel.check:
        return emit_check(ctx, kernel.check)
    return emit_reduction(ctx) if kernel.reduction_axes else emit_elementwise(ctx)


def emit_source(kernel: Kernel, is_large: bool) -> tuple[str, Grid]:
    """Return the Python source of a kernel, and how it is launched."""
    ctx = KernelContext(kernel, is_large)
    grid = _schedule(ctx)
    return ctx.source(), grid


def _is_large(launch: Launch) -> bool:
    """Whether a launch needs 64-bit indices."""
    values = (value for node in launch.nodes for value in (*node.inputs, *node.outputs))
    return max(max(value.type.numel, value.source()[0].type.numel) for value in values) >= _INT32_ELEMENTS


def emit_steps(graphs: Sequence[Graph], arch: str) -> tuple[dict[str, str], list[Steps]]:
    """Return the module of each distinct kernel of planned graphs by its name, and each graph's steps."""
    modules: dict[str, str] = {}
    compiled: dict[Kernel, Call] = {}
    launches = [lower(graph) for graph in graphs]
    large = {launch.kernel for own in launches for launch in own if _is_large(launch)}

    def launched(launch: Launch, _: SizeBuilder) -> Call:
        kernel = launch.kernel
        if kernel not in compiled:
            name = f"k{len(compiled)}"
            source, grid = emit_source(kernel, kernel in large)
            ptx = "" if arch == SIMULATOR else to_ptx(source, grid.threads, arch)
            modules[name] = with_source(ptx, source)
            compiled[kernel] = Call(name, grid.blocks, grid.threads)
        return compiled[kernel]

    return modules, [steps_of(graph, own, launched) for graph, own in zip(graphs, launches, strict=True)]


def build_program(graph: Graph, arch: str) -> DeviceProgram:
    """Compile a graph that has been through every pass."""
    modules, (steps,) = emit_steps([graph], arch)
    inputs = tuple((value.type.nbytes, value in graph.writes) for value in graph.inputs)
    results = tuple(value.type for value in graph.outputs)
    return DeviceProgram(modules, steps.steps, inputs, results, constants_of(graph), graph.arena_bytes())
