"""Serves a graph with symbols on a back end that takes only numbers, by compiling it for each tuple of sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Sequence

from gradkiln._backend.interface import Runner
from gradkiln.ir.graph import Graph
from gradkiln.ir.sizes import SizeError, value_at
from gradkiln.ir.specialisation import bindings_of, format_bindings, specialise
from gradkiln.ir.types import MAX_BYTES, TOO_LARGE
from gradkiln.runtime.storage import Storage

_CACHED_PROGRAMS = 64


def for_each_size(graph: Graph, compile_static: Callable[[Graph], Runner]) -> Runner:
    """Return a runner that compiles at each new tuple of sizes, and keeps the programs that were used last."""

    # A view may repeat its elements, and takes no memory.
    made = (type for node in graph.walk() if not node.op.is_free for type in node.types)
    lengths = {type.nbytes for type in {*made, *(value.type for value in (*graph.inputs, *graph.outputs))}}

    @functools.lru_cache(_CACHED_PROGRAMS)
    def program(sizes: tuple[int, ...]) -> Runner:
        bindings = bindings_of(graph, sizes)
        if any(value_at(size, bindings) > MAX_BYTES for size in lengths):
            raise SizeError(f"{TOO_LARGE}, with {format_bindings(bindings)}")
        return compile_static(specialise(graph, bindings))

    def run(addresses: Sequence[int], sizes: Sequence[int] = (), on_host: Container[int] = ()) -> list[Storage]:
        return program(tuple(sizes))(addresses, (), on_host)

    return run
