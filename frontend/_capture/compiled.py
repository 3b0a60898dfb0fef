"""A trace's native code, with what the debugging tools need to look at it later."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gradkiln._backend.compiling import compile_graph, device_for
from gradkiln._core.frames import user_location
from gradkiln._core.modes import modes, refuse_nan_search
from gradkiln.ir.graph import Graph, Location, Value

# Each is shown the name, the graph before `backward()`, the whole graph and the device of what is about to be compiled.
graph_listeners: list[Callable[[str, Graph, Graph, str], None]] = []


def announce(name: str, forward: Graph, graph: Graph, device: str) -> None:
    """Show a graph to the listeners."""
    for listener in graph_listeners:
        listener(name, forward, graph, device)


class CompiledGraph:
    """A graph and its loaded program. It keeps none of the traced call's tensors or objects alive.

    `written_at` has the user's lines that write each input.
    """

    def __init__(self, graph: Graph, placement: dict[Value, str], written_at: dict[Value, list[Location]]) -> None:
        self.graph = graph
        self.device = device_for(placement)
        self.native = compile_graph(graph, placement)
        self.called_at = user_location()
        self.written_at = written_at

    def run(self, addresses: Sequence[int], sizes: Sequence[int]) -> Any:
        """Run the program, under the search for NaNs if there is one."""
        if modes.nans is None:
            return self.native(addresses, sizes)
        refuse_nan_search(self.device)
        return modes.nans.run(self, addresses, sizes)
