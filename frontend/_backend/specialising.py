"""Serves a graph with symbols on a back end that takes only numbers, by compiling it for each tuple of sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Sequence

from gradkiln._backend.interface import Runner
from gradkiln.ir.graph import Graph
from gradkiln.ir.specialisation import bindings_of, specialise
from gradkiln.runtime.storage import Storage

_CACHED_PROGRAMS = 64


def for_each_size(graph: Graph, compile_static: Callable[[Graph], Runner]) -> Runner:
    """Return a runner that compiles at each new tuple of sizes, and keeps the programs that were used last."""

    @functools.lru_cache(_CACHED_PROGRAMS)
    def program(sizes: tuple[int, ...]) -> Runner:
        return compile_static(specialise(graph, bindings_of(graph, sizes)))

    def run(addresses: Sequence[int], sizes: Sequence[int] = (), on_host: Container[int] = ()) -> list[Storage]:
        return program(tuple(sizes))(addresses, (), on_host)

    return run
