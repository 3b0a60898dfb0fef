"""From a planned graph to a `Program` for one target."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from importlib import resources

from msgspec.structs import replace

from gradkiln.codegen.cpu.attention import emit_attention
from gradkiln.codegen.cpu.emitter import Module
from gradkiln.codegen.cpu.nest import emit_nest
from gradkiln.codegen.cpu.point import Frame, Work
from gradkiln.codegen.cpu.product import emit_product
from gradkiln.codegen.cpu.sort import emit_sort
from gradkiln.codegen.cpu.target import Target, emit_object, named_target
from gradkiln.codegen.cpu.transposing import emit_transposing
from gradkiln.codegen.loops.kernel import Attend, Kernel, Order, Product
from gradkiln.codegen.loops.lowering import Launch, lower
from gradkiln.ir.graph import Buffer, Graph, Node
from gradkiln.ir.op import Kind
from gradkiln.runtime.artifact.manifest import Manifest
from gradkiln.runtime.program import Failure, Program, Step

# Handing a part to another thread, and its data to another core, pays from about this many cycles.
_CYCLES_PER_PART = 4000

_Functions = dict[Kernel, tuple[str, Work]]
_PAUSE = {
    "x86_64": "declare void @llvm.x86.sse2.pause()\n"
    "define internal void @pause() {\n call void @llvm.x86.sse2.pause()\n ret void\n}\n",
    "aarch64": "declare void @llvm.aarch64.isb(i32)\n"
    "define internal void @pause() {\n call void @llvm.aarch64.isb(i32 15)\n ret void\n}\n",
}


def pool_source(target: Target) -> str:
    """Return the thread pool as LLVM text."""
    source = resources.files(__package__).joinpath("pool.ll").read_text(encoding="utf-8")
    return source + _PAUSE["x86_64" if target.triple.startswith("x86_64") else "aarch64"]


@functools.cache
def pool_object(target: Target) -> bytes:
    """Return the thread pool as an object file."""
    return emit_object(pool_source(target), target)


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


def emit_module(launches: Sequence[Launch], target: Target, prefix: str = "k") -> tuple[str, _Functions]:
    """Return LLVM text with one function for each distinct kernel, and each kernel's name and work."""
    module, functions = Module(target), _Functions()
    for launch in launches:
        if launch.kernel not in functions:
            name = f"{prefix}{len(functions)}"
            functions[launch.kernel] = name, _emit_kernel(module, name, launch.kernel)
    return str(module), functions


def _failure(nodes: Sequence[Node]) -> Failure | None:
    for node in nodes:
        if node.op.kind is Kind.CHECK:
            return Failure(node.attrs["error"], node.attrs["message"], str(node.location or ""))
    return None


def _constants(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op.kind is Kind.CONSTANT]


def _steps(graph: Graph, launches: Sequence[Launch], functions: _Functions) -> tuple[Step, ...]:
    outside = [*graph.inputs, *(v.source()[0] for v in graph.outputs), *(n.outputs[0] for n in _constants(graph))]
    bases = {value.buffer: number for number, value in enumerate(outside)}

    def reference(buffer: Buffer, offset: int) -> tuple[int, int]:
        return (bases[buffer], offset) if buffer.offset is None else (len(outside), buffer.offset + offset)

    steps = []
    for kernel, arguments, nodes in launches:
        name, work = functions[kernel]
        parts = max(1, min(work.tasks, int(work.cycles / _CYCLES_PER_PART)))
        steps.append(Step(name, tuple(reference(*a) for a in arguments), work.tasks, parts, _failure(nodes)))
    return tuple(steps)


def _emit_steps(graphs: Sequence[Graph], target: Target, prefix: str = "k") -> tuple[str, list[tuple[Step, ...]]]:
    """Return LLVM text with the kernels of graphs that have been through every pass, and each graph's steps."""
    launches = [lower(graph) for graph in graphs]
    source, functions = emit_module([launch for own in launches for launch in own], target, prefix)
    return source, [_steps(graph, own, functions) for graph, own in zip(graphs, launches, strict=True)]


def emit_entries(manifest: Manifest, graphs: Sequence[Graph]) -> tuple[Manifest, list[str]]:
    """Return the manifest with the steps of each entry's planned graph, and the kernels of each of its targets."""
    made = {name: _emit_steps(graphs, named_target(name), f"t{n}k") for n, name in enumerate(manifest.targets)}
    entries = tuple(
        replace(entry, arena_bytes=graph.arena_bytes(), steps={name: steps[n] for name, (_, steps) in made.items()})
        for n, (entry, graph) in enumerate(zip(manifest.entries, graphs, strict=True))
    )
    return replace(manifest, entries=entries), [source for source, _ in made.values()]


def build_program(graph: Graph, target: Target) -> Program:
    """Compile a graph that has been through every pass."""
    source, (steps,) = _emit_steps([graph], target)
    stored = [value for node in graph.nodes for value in node.outputs if value.buffer and value.location]
    return Program(
        code=emit_object(source, target),
        pool_code=pool_object(target),
        steps=steps,
        inputs=len(graph.inputs),
        results=tuple(value.type for value in graph.outputs),
        constants=tuple(node.attrs["value"] for node in _constants(graph)),
        arena_bytes=graph.arena_bytes(),
        largest=str(max(stored, key=lambda value: value.type.nbytes).location) if stored else "",
    )
