"""One program at each stage of the compiler."""

from __future__ import annotations

import functools

from gradkiln._backend.cpu import CpuBackend
from gradkiln._backend.interface import Runner
from gradkiln._backend.piecewise import Piecewise
from gradkiln._core.source_lines import source_of
from gradkiln.codegen.cpu.backend import emit_module
from gradkiln.codegen.cpu.target import emit_assembly, host_target
from gradkiln.codegen.cuda.backend import emit_steps
from gradkiln.codegen.loops.lowering import Launch, lower
from gradkiln.codegen.loops.printer import format_launches
from gradkiln.ir.graph import Graph, Location, Node
from gradkiln.ir.nesting import sites_of
from gradkiln.ir.printer import Printer, printable
from gradkiln.ir.specialisation import specialise
from gradkiln.passes.pipeline import PASSES, run_passes

# Frozen weights would make a dump larger than the model.
_LONGEST_CONSTANT = 1 << 18


class _Pieces(CpuBackend):
    """Only plans what it is asked to compile, at the hints."""

    def __init__(self) -> None:
        self.planned: list[Graph] = []

    def compile(self, graph: Graph) -> Runner:
        if (planned := run_passes(specialise(graph, graph.hints()))).kernels():
            self.planned.append(planned)
        return lambda addresses, sizes=(), on_host=(): []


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
    def _planned(self) -> dict[str, Graph]:
        """The graphs from which code is made, each by what follows the labels of its kernels.

        CUDA compiles for each tuple of sizes, and the hints stand for those. It compiles a flow in straight pieces.
        """
        first = self.graph(self.names[0])
        if self._arch and self.graph("simplify").has_flow:
            Piecewise(self.graph("simplify"), pieces := _Pieces())
            return {f" of piece {number}": graph for number, graph in enumerate(pieces.planned)}
        if self._arch and first.symbols:
            return {"": run_passes(specialise(self.graph(self.graph_stages[-1]), first.hints()), first="simplify")}
        return {"": self.graph("memory")}

    @functools.cached_property
    def _launches(self) -> dict[str, Launch]:
        return {
            site.label + suffix: launch
            for suffix, graph in self._planned.items()
            for site, launch in zip(sites_of(graph), lower(graph), strict=True)
        }

    @functools.cached_property
    def _llvm(self) -> str:
        return emit_module(list(self._launches.values()), host_target())[0]

    @functools.cached_property
    def modules(self) -> dict[str, str]:
        """The PTX of each distinct kernel, by its name."""
        assert self._arch is not None
        return emit_steps(list(self._planned.values()), self._arch)[0]

    @property
    def symbols(self) -> dict[str, str]:
        """The name of the function that each kernel runs, by its label."""
        kernels = {label: launch.kernel for label, launch in self._launches.items()}
        numbers = {kernel: number for number, kernel in enumerate(dict.fromkeys(kernels.values()))}
        return {label: f"k{numbers[kernel]}" for label, kernel in kernels.items()}

    def text(self, stage: str) -> str:
        """Return the text of any stage."""
        if stage in self.graph_stages:
            return self.printed(self.graph(stage))[0]
        if stage == "loops":
            return format_launches(self._launches)
        if stage == "ptx":
            return "".join(f"// {name}.ptx\n{module}// end\n\n" for name, module in self.modules.items())
        return self._llvm if stage == "llvm" else emit_assembly(self._llvm, host_target())
