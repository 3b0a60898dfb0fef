"""Puts kernels in an order that keeps lifetimes short and lets writes happen in place."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping

import networkx as nx

from gradkiln.ir.access import iteration_shape
from gradkiln.ir.graph import Value
from gradkiln.ir.sizes import hint
from gradkiln.ir.traits import Fusion
from gradkiln.passes.fuse.items import Edge, Item, Whole


def _weight(item: Item) -> tuple[bool, int, int]:
    """Rank the items of a kernel by how much of its work they are."""
    return item.node.op.fusion is Fusion.GEMM, hint(math.prod(iteration_shape(item.node))), item.position


def _base(edge: Edge) -> Edge | None:
    """Return the operand of which the value that is read is a changed version."""
    item = edge.source
    return item.operands[edge.result] if isinstance(item, Item) and edge.result < len(item.node.bases) else None


def _overwritten(kernels: list[list[Item]], writes: Mapping[Value, Edge]) -> list[tuple[Whole, Item]]:
    """Pair each value whose memory is wanted for a write with the first item that would change it."""
    items = (item for kernel in kernels for item in kernel)
    pairs = [(base.whole, item) for item in items for base in item.operands[: len(item.node.bases)]]
    for target, first in writes.items():
        while (base := _base(first)) and isinstance(base.source, Item):
            first = base
        if isinstance(first.source, Item):
            pairs.append(((target, 0), first.source))
    return [(old, item) for old, item in pairs if isinstance(old[0], Item) or not old[0].traits.is_undefined]


def _widening(kernels: list[list[Item]], graph: nx.DiGraph) -> set[int]:
    """Return the kernels that only decode narrow inputs and constants. Their results are large, and can wait."""

    def reads_narrow_data(item: Item) -> bool:
        return any(isinstance(x.source, Value) and x.type.dtype.is_compact for x in item.operands)

    found: set[int] = set()
    for index in nx.topological_sort(graph):
        is_plain = all(item.node.op.fusion is Fusion.LOOP_NEST and not item.is_result for item in kernels[index])
        earlier = set(graph.predecessors(index))
        if is_plain and (earlier or any(map(reads_narrow_data, kernels[index]))) and earlier <= found:
            found.add(index)
    return found


def order(kernels: list[list[Item]], writes: Mapping[Value, Edge]) -> list[list[Item]]:
    """Return the kernels in running order: checks as early as can be, the rest where their main work was written."""
    number = {item: index for index, kernel in enumerate(kernels) for item in kernel}
    readers: dict[Whole, list[int]] = defaultdict(list)
    graph = nx.DiGraph()
    graph.add_nodes_from(range(len(kernels)))
    for item, index in number.items():
        for operand in item.operands:
            readers[operand.whole].append(index)
            if isinstance(operand.source, Item) and number[operand.source] != index:
                graph.add_edge(number[operand.source], index)
    effects = sorted((item for item in number if item.node.has_effect), key=lambda item: item.position)
    nx.add_path(graph, [number[effect] for effect in effects])
    if definitions := {symbol: number[effect] for effect in effects if (symbol := effect.node.defined_symbol)}:
        for item, index in number.items():
            graph.add_edges_from((definitions[s], index) for s in item.mentioned_symbols() if s in definitions)
    checks = [effect for effect in effects if effect.node.may_stop]

    # Readers of an old value should run before its writer. Where that makes a cycle, `alias` keeps a copy.
    wishes = [(reader, number[item]) for value, item in _overwritten(kernels, writes) for reader in readers[value]]
    wishes = [edge for edge in dict.fromkeys(wishes) if not graph.has_edge(*edge)]
    graph.add_edges_from(wishes)
    cycle = {index: label for label, part in enumerate(nx.strongly_connected_components(graph)) for index in part}
    graph.remove_edges_from([(a, b) for a, b in wishes if cycle[a] == cycle[b]])

    # A kernel is due where its main item stood, or earlier if a kernel that needs it is. Checks come first.
    written = [max(kernel, key=_weight).position for kernel in kernels]
    last, widening = max(written, default=0), _widening(kernels, graph)
    due = [last if index in widening else position for index, position in enumerate(written)]
    for rank, check in enumerate(checks):
        due[number[check]] = rank - len(checks)
    for index in reversed(list(nx.topological_sort(graph))):
        due[index] = min([due[index], *(due[later] for later in graph.successors(index))])
    return [kernels[i] for i in nx.lexicographical_topological_sort(graph, key=lambda i: (due[i], written[i]))]
