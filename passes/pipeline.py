"""The passes that follow tracing, in order, under their public stage names."""

from __future__ import annotations

from collections.abc import Callable

from gradkiln.ir.graph import Graph
from gradkiln.passes.alias import alias
from gradkiln.passes.fuse import fuse
from gradkiln.passes.inline import inline
from gradkiln.passes.memory import memory
from gradkiln.passes.recognise import recognise
from gradkiln.passes.simplify import simplify
from gradkiln.passes.zero_init import zero_init

PASSES: dict[str, Callable[[Graph], Graph]] = {
    # No later pass has to look into a `call`.
    "zero-init": lambda graph: zero_init(inline(graph)),
    "recognise": recognise,
    "simplify": simplify,
    "fuse": fuse,
    "alias": alias,
    "memory": memory,
}


def run_passes(graph: Graph, last: str = "memory", first: str = "zero-init") -> Graph:
    """Return `graph` as it stands after the stages from `first` to `last`."""
    names = list(PASSES)
    for name in names[names.index(first) : names.index(last) + 1]:
        graph = PASSES[name](graph)
    return graph
