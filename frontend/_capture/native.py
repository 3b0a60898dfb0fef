"""From a traced graph to loaded machine code."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gradkiln.codegen.cpu.backend import build_program
from gradkiln.codegen.cpu.target import host_target
from gradkiln.ir.graph import Graph
from gradkiln.passes.pipeline import run_passes
from gradkiln.runtime.executable import Executable
from gradkiln.runtime.storage import Storage


def build(graph: Graph) -> Callable[[Sequence[int]], list[Storage]]:
    """Return the function that runs `graph` on the inputs at some addresses."""
    return Executable(build_program(run_passes(graph), host_target())).run
