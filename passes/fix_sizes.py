"""Puts numbers in the place of symbolic sizes, since arena offsets and the back ends take nothing else."""

from __future__ import annotations

from gradkiln.ir.graph import Graph
from gradkiln.ir.sizes import Bindings, is_symbolic, value_at
from gradkiln.ir.specialisation import specialise
from gradkiln.passes.alias import alias
from gradkiln.passes.fuse import fuse
from gradkiln.passes.simplify import simplify


def fix_sizes(graph: Graph, bindings: Bindings) -> Graph:
    """Return a graph from after `alias` as it is when its symbols have these values."""
    if not bindings:
        return graph
    fixed = specialise(graph, bindings)
    operands = (value for nodes in graph.kernels() for node in nodes for value in node.inputs)
    varying = {size for value in operands for size in value.type.shape if is_symbolic(size)}
    if any(value_at(size, bindings) < 2 for size in varying):
        # The back ends count on `simplify` to remove empty work, scans of one element and the like. It could do that
        # only where they are so at every size.
        return alias(fuse(simplify(fixed)))
    return fixed
