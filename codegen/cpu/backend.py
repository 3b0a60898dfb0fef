"""From a planned graph to a `Program` for one target."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from importlib import resources

from gradkiln.codegen.cpu.attention import emit_attention
from gradkiln.codegen.cpu.emitter import Module
from gradkiln.codegen.cpu.nest import emit_nest
from gradkiln.codegen.cpu.point import Frame, Work
from gradkiln.codegen.cpu.product import emit_product
from gradkiln.codegen.cpu.sort import emit_sort
from gradkiln.codegen.cpu.target import Target, emit_object
from gradkiln.codegen.cpu.transposing import emit_transposing
from gradkiln.codegen.loops.kernel import Attend, Kernel, Order, Product
from gradkiln.codegen.loops.lowering import Launch, lower
from gradkiln.ir.graph import Buffer, Graph, Node
from gradkiln.ir.op import Kind
from gradkiln.runtime.program import Failure, Program, Step

# Handing a part to another thread, and its data to another core, pays from about this many cycles.
_CYCLES_PER_PART = 4000

_PAUSE = {
    "x86_64": "declare void @llvm.x86.sse2.pause()\n"
    "define internal void @pause() {\n call void @llvm.x86.sse2.pause()\n ret void\n}\n",
    "aarch64": "declare void @llvm.aarch64.isb(i32)\n"
    "define internal void @pause() {\n call void @llvm.aarch64.isb(i32 15)\n ret void\n}\n",
}


@functools.cache
def _pool_object(target: Target) -> bytes:
    source = resources.files(__package__).joinpath("pool.ll").read_text(encoding="utf-8")
    return emit_object(source + _PAUSE["x86_64" if target.triple.startswith("x86_64") else "aarch64"], target)


def _emit_kernel(module: Module, name: str, kernel: Kernel) -> Work:
    frame = Frame(module, name, kernel)
    for number, value in enumerate(kernel.values):
        if isinstance(value, Product):
            work = emit_product(frame, number, value)
            break
        if isinstance(value, Attend):
            work = emit_attention(frame, value)
            break
        if isinstance(value, Order):
            work = emit_sort(frame, value)
            break
    else:
        work = emit_transposing(frame) or emit_nest(frame)
    frame.fn.emit("ret i32 0")
    return work


def emit_module(launches: Sequence[Launch], target: Target) -> tuple[str, dict[Kernel, tuple[str, Work]]]:
    """Return LLVM text with one function for each distinct kernel, and each kernel's name and work."""
    module, functions = Module(target), dict[Kernel, tuple[str, Work]]()
    for launch in launches:
        if launch.kernel not in functions:
            name = f"k{len(functions)}"
            functions[launch.kernel] = name, _emit_kernel(module, name, launch.kernel)
    return str(module), functions


def _failure(nodes: Sequence[Node]) -> Failure | None:
    for node in nodes:
        if node.op.kind is Kind.CHECK:
            return Failure(node.attrs["error"], node.attrs["message"], str(node.location or ""))
    return None


def build_program(graph: Graph, target: Target) -> Program:
    """Compile a graph that has been through every pass."""
    launches = lower(graph)
    source, functions = emit_module(launches, target)
    constants = [node for node in graph.nodes if node.op.kind is Kind.CONSTANT]
    outside = [*graph.inputs, *(value.source()[0] for value in graph.outputs), *(n.outputs[0] for n in constants)]
    bases = {value.buffer: number for number, value in enumerate(outside)}

    def reference(buffer: Buffer, offset: int) -> tuple[int, int]:
        return (bases[buffer], offset) if buffer.offset is None else (len(outside), buffer.offset + offset)

    steps = []
    for kernel, arguments, nodes in launches:
        name, work = functions[kernel]
        parts = max(1, min(work.tasks, int(work.cycles / _CYCLES_PER_PART)))
        steps.append(Step(name, tuple(reference(*a) for a in arguments), work.tasks, parts, _failure(nodes)))
    ends = (b.offset + b.nbytes for launch in launches for b, _ in launch.arguments if b.offset is not None)
    stored = [value for node in graph.nodes for value in node.outputs if value.buffer and value.location]
    return Program(
        code=emit_object(source, target),
        pool_code=_pool_object(target),
        steps=tuple(steps),
        inputs=tuple(value.type for value in graph.inputs),
        results=tuple(value.type for value in graph.outputs),
        constants=tuple(node.attrs["value"] for node in constants),
        arena_bytes=max(ends, default=0),
        largest=str(max(stored, key=lambda value: value.type.nbytes).location) if stored else "",
    )
