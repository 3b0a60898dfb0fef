"""Loop peeling: cuts a loop into a body of a convenient length and a remainder, which each become a kernel.

Ops fuse only where one reads the whole result of the other. So a cut through a GEMM or a reduction alone would put in
memory what had stayed in registers: the GEMM's result before its epilogue, or the terms of the reduction. The cut
therefore goes through a whole region, which is the op together with the elementwise ops that would share its kernel:

    relu(a @ b + c)  ->  concat(relu(a @ b[:, :n] + c[:n]), relu(a @ b[:, n:] + c[n:]))
    sum(a * b)       ->  sum(a[:n] * b[:n]) + sum(a[n:] * b[n:])

Only the last value of a region, its exit, is read from outside, so no work is repeated.
"""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from gradkiln.ir.access import iteration_shape
from gradkiln.ir.graph import Graph, Node, Symbol, Value
from gradkiln.ir.layout import dense, is_reshape, replaced
from gradkiln.ir.sizes import Dim
from gradkiln.ir.sizes.estimates import typical
from gradkiln.ir.types import Shape
from gradkiln.passes.simplify import split_k
from gradkiln.passes.simplify.rewriter import Rewriter


class _Loop(NamedTuple):
    """The loop that is cut. Its size and its row-major stride find it in any reshape of a value."""

    size: Dim
    stride: Dim

    @staticmethod
    def of(node: Node) -> _Loop:
        """Return the one reduction axis of a reduction, or the columns of a GEMM."""
        shape = iteration_shape(node)
        axis = max(node.attrs["axes"], key=lambda a: typical(shape[a])) if node.op.is_reduction else -1
        return _Loop(shape[axis], dense(shape).strides[axis])

    def axis_in(self, shape: Shape) -> int | None:
        axes = list(zip(shape, dense(shape).strides, strict=True))
        return axes.index(self) if self in axes else None


class _Region(NamedTuple):
    """Nodes that are cut together, each after those that it reads, and how many turns of their loop are peeled off."""

    nodes: list[Node]
    loop: _Loop
    remainder: Dim


def _whole_source(value: Value) -> Value | None:
    """Return the value of which this one is at most a reshape, and with whose op its reader could therefore fuse."""
    root, layout = value.source()
    return root if is_reshape(layout, root.type.numel) else None


def _can_be_cut(node: Node, loop: _Loop) -> bool:
    return node.op.is_elementwise and node.op.is_permutable and loop.axis_in(node.types[0].shape) is not None


class _Regions:
    """Finds the region around each node that is to be cut."""

    def __init__(self, graph: Graph, remainders: Mapping[Node, Dim]) -> None:
        self.nodes = graph.nodes
        self.remainders = remainders
        self.positions = {node: position for position, node in enumerate(graph.nodes)}
        self.readers: dict[Value, list[Node]] = defaultdict(list)
        # Values that the caller gets, or that something reads in part or in another order.
        self.stored = {value.source()[0] for value in graph.results()}
        for node in graph.nodes:
            if not node.op.is_free:
                for value in node.inputs:
                    root = value.source()[0]
                    self.readers[root].append(node)
                    if _whole_source(value) is None:
                        self.stored.add(root)

    def end_of_epilogue(self, gemm: Node, loop: _Loop) -> Node:
        """Follow a GEMM's result through elementwise ops. Return the last node that every path from it goes through."""
        end = node = gemm
        waiting: list[int] = []
        while node.outputs[0] not in self.stored:
            for reader in self.readers[node.outputs[0]]:
                if self.positions[reader] not in waiting:
                    heapq.heappush(waiting, self.positions[reader])
            node = self.nodes[heapq.heappop(waiting)]
            if not _can_be_cut(node, loop):
                break
            if not waiting:
                end = node
        return end

    def private_producers(self, end: Node, loop: _Loop) -> list[Node]:
        """Return `end` and the nodes that can be cut with it and serve nothing else, producers first."""
        nodes, reads = [end], Counter[Value]()
        for node in nodes:
            # A GEMM reads its operands from memory.
            for value in node.inputs[node.op.addressed :]:
                root = value.source()[0]
                reads[root] += 1
                if not root.node or root in self.stored or reads[root] < len(self.readers[root]):
                    continue
                is_peeled_gemm = root.node in self.remainders and not root.traits.is_reduction
                if _can_be_cut(root.node, loop) or (is_peeled_gemm and _Loop.of(root.node) == loop):
                    nodes.append(root.node)
        return nodes[::-1]

    def around(self, node: Node) -> _Region | None:
        """Return the region of a GEMM or a reduction, unless cutting it would cost a fusion."""
        loop = _Loop.of(node)
        if not node.op.is_reduction:
            return _Region(self.private_producers(self.end_of_epilogue(node, loop), loop), loop, self.remainders[node])
        nodes = self.private_producers(node, loop)
        # Terms that others read too might have been recomputed here, or have shared this pass over memory.
        sources = (_whole_source(value) for member in nodes for value in member.inputs)
        if any(root and root.traits.streams_result and root.node not in nodes for root in sources):
            return None
        return _Region(nodes, loop, self.remainders[node])


def _emit_part(rewriter: Rewriter, region: _Region, start: Dim, length: Dim) -> Symbol:
    """Emit the region for a range of its loop, and return that part of its exit."""
    parts: dict[Value, Symbol] = {}

    def part_of(value: Value) -> Symbol:
        axis = region.loop.axis_in(value.type.shape)
        assert axis is not None
        root = value.source()[0]
        if root in parts:
            return parts[root].reshape(replaced(value.type.shape, axis, length))
        return rewriter.symbols[value].narrow(axis, start, length)

    for node in region.nodes:
        rewriter.graph.location = node.location
        if node.op.is_elementwise:
            (result,) = rewriter.emit(node.op, [part_of(value) for value in node.inputs], node.attrs)
        elif node.op.is_reduction:
            result = split_k.reduce(part_of(node.inputs[0]), node.op.name, node.attrs["axes"])
        else:
            a, b = (rewriter.symbols[value] for value in node.inputs)
            result = a.contract(b.narrow(len(node.types[0].shape) - 1, start, length), node.attrs["depth"])
        parts[node.outputs[0]] = result
    return result


def peel(graph: Graph, remainders: Mapping[Node, Dim]) -> Graph:
    """Peel so many last columns off each of some GEMMs, and so many last terms off each of some reductions."""
    if not remainders:
        return graph
    finder = _Regions(graph, remainders)
    regions = {region.nodes[-1]: region for region in map(finder.around, remainders) if region}
    if not regions:
        return graph
    rewriter = Rewriter(graph)

    def rule(node: Node, operands: list[Symbol]) -> list[Symbol] | None:
        region = regions.get(node)
        if region is None:
            return None
        length = region.loop.size - region.remainder
        body = _emit_part(rewriter, region, 0, length)
        rest = _emit_part(rewriter, region, length, region.remainder)
        if node.op.is_reduction:
            return [body.zip(node.op.combine, rest)]
        return [body.apply("concat", rest, axis=region.loop.axis_in(node.types[0].shape))]

    # The nodes within a region are copied whole too, and are then dead.
    rewriter.translate(rule)
    return rewriter.finish()
