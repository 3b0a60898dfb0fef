"""One program at each stage of the compiler."""

from __future__ import annotations

import functools

from gradkiln.codegen.cpu.backend import emit_module
from gradkiln.codegen.cpu.target import emit_assembly, host_target
from gradkiln.codegen.loops.lowering import Launch, lower
from gradkiln.codegen.loops.printer import format_launches
from gradkiln.debug._sources import source_of
from gradkiln.ir.graph import Graph, Location, Node
from gradkiln.ir.printer import Printer, printable
from gradkiln.passes.pipeline import PASSES

CODE_STAGES = "loops", "llvm", "asm"
# Frozen weights would make a dump larger than the model.
_LONGEST_CONSTANT = 1 << 18


class Stages:
    """Works each stage out when it is first asked for. `graphs` are the first ones, and the passes give the rest.

    Only `has_source` lets it read the files that locations name, which for stored IR may have changed or be anything.
    """

    def __init__(self, title: str, graphs: dict[str, Graph], *, has_source: bool) -> None:
        self.title, self._graphs, self._has_source = title, dict(graphs), has_source
        passes, last = list(PASSES), list(graphs)[-1]
        self.graph_stages = (*graphs, *passes[passes.index(last) + 1 if last in passes else 0 :])
        self.names = (*self.graph_stages, *CODE_STAGES)

    def graph(self, stage: str) -> Graph:
        """Return the graph after a stage."""
        if stage not in self._graphs:
            self._graphs[stage] = PASSES[stage](self.graph(self.names[self.names.index(stage) - 1]))
        return self._graphs[stage]

    def source(self, location: Location | None) -> str:
        """Return the text of a user's line, if it may be shown."""
        return source_of(location) if self._has_source else ""

    def printed(self, stage: str) -> tuple[str, Printer]:
        """Return the text of a graph, with each source line above its nodes, and the printer that knows its names."""
        printer, last = Printer(_LONGEST_CONSTANT), ""

        def remark(node: Node) -> str:
            nonlocal last
            previous, last = last, self.source(node.location) or last
            return printable(last) if last != previous else ""

        return printer.format(self.graph(stage), remark=remark), printer

    @functools.cached_property
    def _launches(self) -> list[Launch]:
        return lower(self.graph("memory"))

    @functools.cached_property
    def _module(self) -> tuple[str, list[str]]:
        source, functions = emit_module(self._launches, host_target())
        return source, [functions[launch.kernel][0] for launch in self._launches]

    @property
    def symbols(self) -> list[str]:
        """The name of the function that each kernel runs."""
        return self._module[1]

    def text(self, stage: str) -> str:
        """Return the text of any stage."""
        if stage in self.graph_stages:
            return self.printed(stage)[0]
        if stage == "loops":
            return format_launches(self._launches)
        return self._module[0] if stage == "llvm" else emit_assembly(self._module[0], host_target())
