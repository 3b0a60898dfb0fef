"""Groups the nodes of a simplified graph into kernels, and puts the kernels in running order."""

from __future__ import annotations

from collections.abc import Sequence

from gradkiln.ir.graph import Builder, Graph, Symbol, Value
from gradkiln.ir.layout import Layout
from gradkiln.passes.fuse.grouping import group
from gradkiln.passes.fuse.items import Edge, Item, to_items
from gradkiln.passes.fuse.ordering import order


def fuse(graph: Graph) -> Graph:
    """Return `graph` with each working node in a kernel, and a `copy` wherever a value must lie in memory."""
    items, results = to_items(graph)
    kernels = order(group(items, graph.writes), dict(zip(graph.writes, results[len(graph.outputs) :], strict=True)))

    builder = Builder(graph)
    computed: dict[Item, Sequence[Symbol]] = {}
    views: dict[tuple[Value, Layout], Symbol] = {}

    def resolve(operand: Edge) -> Symbol:
        root = operand.source
        if isinstance(root, Item):
            symbol = computed[root][operand.result]
        else:
            if root.node and root not in builder.symbols:
                builder.bind([root], builder.emit(root.node.op, (), root.node.attrs))
            symbol = builder.symbols[root]
        if (symbol.value, operand.layout) not in views:
            views[symbol.value, operand.layout] = symbol.view(operand.layout)
        return views[symbol.value, operand.layout]

    for number, kernel in enumerate(kernels):
        for item in kernel:
            builder.graph.location = item.node.location
            symbols = builder.emit(item.node.op, [resolve(operand) for operand in item.operands], item.node.attrs)
            builder.graph.nodes[-1].kernel = number
            computed[item] = symbols
            for symbol, old in zip(symbols, item.node.outputs, strict=True):
                symbol.value.name = old.name
    finals = [resolve(result).value for result in results]
    fused = builder.graph
    fused.outputs = finals[: len(graph.outputs)]
    fused.writes = dict(
        zip((builder.symbols[v].value for v in graph.writes), finals[len(graph.outputs) :], strict=True)
    )
    return fused


def fuse_body(body: Graph) -> Graph:
    """Fuse, with a copy of each output that is also an input or another result. Those that `alias` adds cannot fuse."""
    builder = Builder(body)
    builder.translate()
    graph = builder.finish()
    taken = {*graph.inputs, *(value.source()[0] for value in graph.writes.values())}
    for position, value in enumerate(graph.outputs):
        root = value.source()[0]
        if root in taken and not value.type.is_empty:
            graph.location = value.location
            graph.outputs[position] = Symbol(builder, value).apply("copy", why="each output has its own memory").value
        taken.add(root)
    return fuse(graph)
