"""One program at each stage of the compiler."""

from __future__ import annotations

import functools

from gradkiln._core.source_lines import source_of
from gradkiln.codegen.cpu.backend import emit_module
from gradkiln.codegen.cpu.target import emit_assembly, host_target
from gradkiln.codegen.cuda.backend import emit_steps
from gradkiln.codegen.loops.lowering import Launch, lower
from gradkiln.codegen.loops.printer import format_launches
from gradkiln.ir.graph import Graph, Location, Node
from gradkiln.ir.printer import Printer, printable
from gradkiln.ir.specialisation import specialise
from gradkiln.passes.pipeline import PASSES, run_passes

# Frozen weights would make a dump larger than the model.
_LONGEST_CONSTANT = 1 << 18


class Stages:
    """Works each stage out when it is first asked for. `graphs` are the first ones, and the passes give the rest.

    It quotes source lines only if `has_source`, since the files that stored IR names may have changed, or be any file.
    With an `arch`, the code is for CUDA.
    """

    def __init__(self, title: str, graphs: dict[str, Graph], *, has_source: bool, arch: str | None = None) -> None:
        self.title = title
        self._graphs = dict(graphs)
        self._has_source = has_source
        self._arch = arch
        passes = list(PASSES)
        last = list(graphs)[-1]
        if last in passes:
            passes = passes[passes.index(last) + 1 :]
        self.graph_stages = (*graphs, *passes)
        self.names = (*self.graph_stages, "loops", *(["ptx"] if arch else ["llvm", "asm"]))

    def graph(self, stage: str) -> Graph:
        """Return the graph after a stage."""
        if stage not in self._graphs:
            self._graphs[stage] = PASSES[stage](self.graph(self.names[self.names.index(stage) - 1]))
        return self._graphs[stage]

    def source(self, location: Location | None) -> str:
        """Return the text of a user's line, if it may be shown."""
        return source_of(location) if self._has_source else ""

    def printed(self, graph: Graph) -> tuple[str, Printer]:
        """Return the text of a graph, with each source line above its nodes, and the printer that knows its names."""
        printer = Printer(_LONGEST_CONSTANT)
        last = ""

        def remark(node: Node) -> str:
            nonlocal last
            previous, last = last, self.source(node.location) or last
            return printable(last) if last != previous else ""

        return printer.format(graph, remark=remark), printer

    @functools.cached_property
    def _planned(self) -> Graph:
        """The graph from which code is made. CUDA compiles for each tuple of sizes, and the hints stand for those."""
        first = self.graph(self.names[0])
        if self._arch and first.symbols:
            return run_passes(specialise(self.graph(self.graph_stages[-1]), first.hints()), first="simplify")
        return self.graph("memory")

    @functools.cached_property
    def _launches(self) -> list[Launch]:
        return lower(self._planned)

    @functools.cached_property
    def _llvm(self) -> str:
        return emit_module(self._launches, host_target())[0]

    @functools.cached_property
    def modules(self) -> dict[str, str]:
        """The PTX of each distinct kernel, by its name."""
        assert self._arch is not None
        return emit_steps([self._planned], self._arch)[0]

    @property
    def symbols(self) -> list[str]:
        """The name of the function that each kernel runs."""
        numbers = {kernel: n for n, kernel in enumerate(dict.fromkeys(launch.kernel for launch in self._launches))}
        return [f"k{numbers[launch.kernel]}" for launch in self._launches]

    def text(self, stage: str) -> str:
        """Return the text of any stage."""
        if stage in self.graph_stages:
            return self.printed(self.graph(stage))[0]
        if stage == "loops":
            return format_launches(self._launches)
        if stage == "ptx":
            return "".join(f"// {name}.ptx\n{module}// end\n\n" for name, module in self.modules.items())
        return self._llvm if stage == "llvm" else emit_assembly(self._llvm, host_target())
