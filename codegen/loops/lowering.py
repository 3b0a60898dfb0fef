"""Turns the kernels of a planned graph into the loop IR."""

from __future__ import annotations

from typing import NamedTuple

from gradkiln.codegen.loops.kernel import (
    Access,
    Apply,
    Argsort,
    Attention,
    Check,
    Constant,
    Gemm,
    HostCollective,
    IndirectIndex,
    Instruction,
    Iota,
    Kernel,
    Load,
    Matrix,
    Reduction,
    Store,
)
from gradkiln.ir.access import node_domain, read_layouts, write_layout
from gradkiln.ir.domain import Domain
from gradkiln.ir.graph import Buffer, Graph, Node, Value
from gradkiln.ir.layout import Layout
from gradkiln.ir.traits import Kind
from gradkiln.ir.types import I64, DType, convert_scalar
from gradkiln.runtime.program import Collective


class Launch(NamedTuple):
    """A kernel, the buffer and byte offset of each of its parameters, and the nodes that it computes."""

    kernel: Kernel
    arguments: list[tuple[Buffer, int]]
    nodes: list[Node]


def collective_of(node: Node) -> Collective:
    """Return what the host does for a collective node."""
    return Collective(node.op.name, node.attrs, node.inputs[0].type)


def _layouts(node: Node) -> list[Layout]:
    return [value.source()[1] for value in node.inputs]


def _domain(nodes: list[Node]) -> Domain:
    domains = [node_domain(node, _layouts(node)) for node in nodes]
    for node in nodes:
        for root, layout in map(Value.source, node.inputs):
            if root.node and root.node.kernel == node.kernel and root.type.numel < layout.numel:
                # A value of this kernel that is spread over rows shows where the rows are.
                domains.append(Domain.of(layout.shape, [axis for axis, step in enumerate(layout.strides) if not step]))
    # The largest first, so that values of one a row find their rows there.
    domains.sort(key=lambda domain: (-domain.numel, not any(domain.reduced)))
    domain = domains[0]
    for other in domains[1:]:
        merged = domain.merge(other)
        assert merged is not None, "the nodes of a kernel share a domain"
        domain = merged
    return domain


class _Lowering:
    def __init__(self, nodes: list[Node]) -> None:
        self.domain = _domain(nodes)
        self.params: dict[tuple[Buffer, int], DType] = {}
        self.values: dict[Instruction, int] = {}
        self.computed: dict[Value, int] = {}
        self.stores: list[Store] = []
        self.check: Check | None = None

    def add(self, instruction: Instruction) -> int:
        return self.values.setdefault(instruction, len(self.values))

    def access(self, value: Value, layout: Layout, lookup: IndirectIndex | None = None) -> Access:
        assert value.buffer is not None, "a value that crosses kernels has a buffer"
        dtype = value.type.dtype
        key = value.buffer, layout.offset * dtype.itemsize
        self.params[key] = dtype
        return Access(list(self.params).index(key), self.domain.strides(layout), lookup)

    def read(self, operand: Value) -> int:
        root, layout = operand.source()
        dtype = root.type.dtype
        if root in self.computed:
            return self.computed[root]
        if root.node and root.node.op.is_fill:
            return self.add(Constant(dtype, repr(convert_scalar(root.node.attrs.get("value", 0), dtype))))
        if root.traits.is_generated:
            return self.add(Iota(I64, self.domain.strides(layout), layout.offset))
        return self.add(Load(dtype, self.access(root, layout)))

    def addressed(self, node: Node, operand: int, lookup: IndirectIndex | None = None) -> Access:
        layout = read_layouts(node, _layouts(node))[operand]
        assert layout is not None
        return self.access(node.inputs[operand].source()[0], layout, lookup)

    def lookup(self, node: Node, layout: Layout, index: int) -> IndirectIndex:
        axis = node.attrs["axis"]
        return IndirectIndex(index, layout.strides[axis], layout.shape[axis])

    def compute(self, node: Node, args: list[int]) -> int:
        op, dtype, layouts = node.op, node.types[0].dtype, _layouts(node)
        if op.overwrites_base or op.cost == 0:
            return args[-1]
        if op.kind is Kind.ELEMENTWISE:
            return self.add(Apply(dtype, op.name, tuple(args)))
        if op.kind is Kind.GATHER:
            return self.add(Load(dtype, self.addressed(node, 0, self.lookup(node, layouts[0], args[0]))))
        if op.kind is Kind.SORT:
            return self.add(Argsort(dtype, self.addressed(node, 0), node.attrs["descending"]))
        if op.kind is Kind.CONTRACTION:
            rank = len(node.types[0].shape)
            terms = [layout.permuted(range(rank, len(layout.shape))) for layout in layouts]
            depth = Domain.of(terms[0].shape).fit(terms)
            assert depth is not None
            steps = depth.strides(terms[0]), depth.strides(terms[1])
            return self.add(Gemm(dtype, self.addressed(node, 0), self.addressed(node, 1), depth.sizes, *steps))
        return self.add(Reduction(dtype, op.name, args[0], is_scan=op.kind is Kind.SCAN))

    def matrix(self, value: Value, layout: Layout) -> Matrix:
        heads = layout.permuted(range(len(layout.shape) - 2))
        return Matrix(self.access(value, heads), layout.shape[-2:], layout.strides[-2:])

    def attend(self, node: Node) -> None:
        operands = tuple(self.matrix(*value.source()) for value in node.inputs)
        results = tuple(self.matrix(node.outputs[0], layout) for layout in node.attrs["layouts"])
        self.add(
            Attention(node.types[0].dtype, node.op.name, operands, results, node.attrs["scale"], node.attrs["causal"])
        )

    def lower(self, node: Node) -> None:
        if node.op.kind is Kind.ATTENTION:
            self.attend(node)
            return
        if node.op.kind is Kind.COLLECTIVE:
            for value in (node.inputs[0].source()[0], *node.outputs):
                assert value.buffer is not None
                self.params[value.buffer, 0] = value.type.dtype
            self.add(HostCollective(node.types[0].dtype, str(collective_of(node))))
            return
        args = [self.read(operand) for operand in node.inputs[node.op.addressed :]]
        if node.op.kind is Kind.CHECK:
            self.check = Check(*args)
            return
        (result,) = node.outputs
        self.computed[result] = self.compute(node, args)
        if result.buffer is not None:
            lookup = self.lookup(node, node.attrs["layout"], args[0]) if node.op.kind is Kind.SCATTER else None
            access = self.access(result, write_layout(node), lookup)
            self.stores.append(Store(access, self.computed[result], node.attrs.get("accumulate", False)))


def lower(graph: Graph) -> list[Launch]:
    """Return the launches of a graph that has been through `memory`, in order."""
    launches = []
    for nodes in graph.kernels():
        work = _Lowering(nodes)
        for node in nodes:
            work.lower(node)
        kernel = Kernel(work.domain, tuple(work.params.values()), tuple(work.values), tuple(work.stores), work.check)
        launches.append(Launch(kernel, list(work.params), nodes))
    return launches
