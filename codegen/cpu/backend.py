"""From a planned graph to a `Program` for one target.

The graph is lowered to kernels of the loop IR. Each distinct kernel gets a schedule, which writes its function as LLVM
text, and LLVM compiles them all into one object file.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gradkiln.codegen.cpu.context import KernelContext, Work
from gradkiln.codegen.cpu.emitter import Module
from gradkiln.codegen.cpu.pool import pool_object
from gradkiln.codegen.cpu.schedules.decoding_gemm import emit_decoding_gemm
from gradkiln.codegen.cpu.schedules.flash_attention import emit_attention
from gradkiln.codegen.cpu.schedules.gemm import emit_gemm
from gradkiln.codegen.cpu.schedules.loop_nest import emit_loop_nest
from gradkiln.codegen.cpu.schedules.separable import emit_separable, is_separable
from gradkiln.codegen.cpu.schedules.short_axis import emit_versions
from gradkiln.codegen.cpu.schedules.sort import emit_sort
from gradkiln.codegen.cpu.schedules.stencil import emit_stencil, find_stencil
from gradkiln.codegen.cpu.schedules.transpose import emit_transpose, find_transpose
from gradkiln.codegen.cpu.schedules.word_gemm import emit_word_gemm, has_words
from gradkiln.codegen.cpu.target import Target, emit_object
from gradkiln.codegen.loops.flattening import kernels_before_first_write
from gradkiln.codegen.loops.kernel import Argsort, Attention, Gemm, HostCollective, Kernel
from gradkiln.codegen.loops.lowering import Launch, lower
from gradkiln.codegen.loops.sizes import SizeBuilder
from gradkiln.codegen.loops.steps import Call, Steps, constants_of, steps_of
from gradkiln.ir.graph import Graph
from gradkiln.ir.sizes import Dim, hint
from gradkiln.runtime.program import Program
from gradkiln.runtime.size_program import Operation

# A part is the range of tasks that one thread does. Handing one to another core pays from about this many cycles.
_CYCLES_PER_PART = 4000


class KernelFunction(NamedTuple):
    """The function of a kernel, and the sizes that it takes after its pointers."""

    name: str
    work: Work
    sizes: Sequence[Dim]


def _schedule(ctx: KernelContext) -> Work:
    """Choose a kernel's schedule, and have it write the body of the function."""
    anchor = ctx.kernel.anchor
    if isinstance(anchor, Gemm) and anchor.decoding:
        return emit_decoding_gemm(ctx, anchor, anchor.decoding)
    if isinstance(anchor, Gemm) and has_words(ctx.kernel, anchor):
        return emit_word_gemm(ctx, anchor)
    if isinstance(anchor, Gemm):
        return (emit_separable if is_separable(anchor, ctx.kernel.domain.sizes) else emit_gemm)(ctx, anchor)
    if isinstance(anchor, Attention):
        return emit_attention(ctx, anchor)
    if isinstance(anchor, Argsort):
        return emit_sort(ctx, anchor)
    return emit_versions(ctx, _schedule_without_anchor)


def _schedule_without_anchor(ctx: KernelContext) -> Work:
    if transpose := find_transpose(ctx.kernel):
        return emit_transpose(ctx, transpose)
    if stencil := find_stencil(ctx):
        return emit_stencil(ctx, stencil)
    return emit_loop_nest(ctx)


def _emit_kernel(module: Module, name: str, kernel: Kernel) -> KernelFunction:
    if isinstance(kernel.anchor, HostCollective):
        return KernelFunction(name, Work(tasks=0, cycles=0), ())
    ctx = KernelContext(module, name, kernel)
    work = _schedule(ctx)
    ctx.fn.emit("ret i32 0")
    return KernelFunction(name, work, ctx.sizes)


def emit_module(
    launches: Sequence[Launch], target: Target, prefix: str = "k"
) -> tuple[str, dict[Kernel, KernelFunction]]:
    """Return LLVM text with one function for each distinct kernel, and each kernel's function."""
    module = Module(target)
    functions: dict[Kernel, KernelFunction] = {}
    for launch in launches:
        if launch.kernel not in functions:
            name = f"{prefix}{len(functions)}"
            functions[launch.kernel] = _emit_kernel(module, name, launch.kernel)
    return str(module), functions


def emit_steps(graphs: Sequence[Graph], target: Target, prefix: str = "k") -> tuple[str, list[Steps]]:
    """Return LLVM text with the kernels of graphs that have been through every pass, and each graph's steps."""
    launches = [lower(graph) for graph in graphs]
    source, functions = emit_module([launch for own in launches for launch in own], target, prefix)

    def launched(launch: Launch, sizes: SizeBuilder) -> Call:
        name, work, arguments = functions[launch.kernel]
        tasks = sizes.limited(work.tasks)
        worthwhile = sizes.apply(Operation.DIVIDE, sizes.size(work.cycles), _CYCLES_PER_PART)
        parts = sizes.apply(Operation.MAXIMUM, sizes.apply(Operation.MINIMUM, tasks, worthwhile), 1)
        return Call(name, tasks, parts, list(map(sizes.size, arguments)), worthwhile)

    return source, [steps_of(graph, own, launched) for graph, own in zip(graphs, launches, strict=True)]


def _location_of_largest_buffer(graph: Graph) -> str:
    """Return the user's line to name if memory runs out."""
    stored = [value for node in graph.walk() for value in node.outputs if value.buffer and value.location]
    return str(max(stored, key=lambda value: hint(value.type.nbytes)).location) if stored else ""


def build_program(graph: Graph, target: Target) -> Program:
    """Compile a graph that has been through every pass."""
    source, (steps,) = emit_steps([graph], target)
    return Program(
        code=emit_object(source, target),
        pool_code=pool_object(target),
        steps=steps.steps,
        inputs=len(graph.inputs),
        results=steps.results,
        constants=constants_of(graph),
        arena_bytes=steps.arena_bytes,
        largest=_location_of_largest_buffer(graph),
        harmless=kernels_before_first_write(graph),
        collectives=steps.collectives,
        sizes=steps.sizes,
        work=steps.work,
        flow=steps.flow,
        starts=steps.starts,
    )
