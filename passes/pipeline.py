"""The passes that follow tracing, in order, under their public stage names."""

from __future__ import annotations

from collections.abc import Callable

from gradkiln.ir.graph import Graph
from gradkiln.passes.alias import alias, alias_body
from gradkiln.passes.control.bodies import with_bodies
from gradkiln.passes.fuse import fuse, fuse_body
from gradkiln.passes.inline import inline
from gradkiln.passes.memory import memory
from gradkiln.passes.recognise import recognise
from gradkiln.passes.simplify import simplify
from gradkiln.passes.zero_init import zero_init

PASSES: dict[str, Callable[[Graph], Graph]] = {
    # No later pass has to look into a `call`.
    "zero-init": with_bodies(lambda graph: zero_init(inline(graph))),
    "recognise": with_bodies(recognise),
    "simplify": simplify,
    "fuse": with_bodies(fuse, fuse_body),
    "alias": with_bodies(alias, alias_body),
    "memory": with_bodies(memory),
}


def run_passes(graph: Graph, last: str = "memory", first: str = "zero-init") -> Graph:
    """Return `graph` as it stands after the stages from `first` to `last`."""
    names = list(PASSES)
    for name in names[names.index(first) : names.index(last) + 1]:
        graph = PASSES[name](graph)
    return graph
