"""From a traced graph to loaded machine code, or to its text at a stage on the way."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gradkiln.codegen.cpu.backend import build_program, emit_module
from gradkiln.codegen.cpu.target import emit_assembly, host_target
from gradkiln.codegen.loops.lowering import lower
from gradkiln.codegen.loops.printer import format_launches
from gradkiln.ir.graph import Graph
from gradkiln.ir.printer import format_graph
from gradkiln.passes.pipeline import PASSES, run_passes
from gradkiln.runtime.executable import Executable
from gradkiln.runtime.storage import Storage


def build(graph: Graph) -> Callable[[Sequence[int]], list[Storage]]:
    """Return the function that runs `graph` on the inputs at some addresses."""
    return Executable(build_program(run_passes(graph), host_target())).run


def text_after(graph: Graph, stage: str) -> str:
    """Return the text of `graph` after a pass, or as "loops", "llvm" or "asm"."""
    if stage in PASSES:
        return format_graph(run_passes(graph, stage))
    launches = lower(run_passes(graph))
    if stage == "loops":
        return format_launches(launches)
    source, _ = emit_module(launches, host_target())
    return source if stage == "llvm" else emit_assembly(source, host_target())
