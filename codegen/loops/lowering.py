"""Turns the kernels of a planned graph into the loop IR."""

from __future__ import annotations

import math
from typing import NamedTuple

from gradkiln.codegen.loops.kernel import (
    Access,
    Apply,
    Argsort,
    Attention,
    Check,
    Constant,
    Decoding,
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
    Table,
)
from gradkiln.ir.access import node_domain, read_layouts, write_layout
from gradkiln.ir.domain import Domain
from gradkiln.ir.graph import Buffer, Graph, Node, Value
from gradkiln.ir.layout import Layout, coalesce
from gradkiln.ir.nesting import sites_of
from gradkiln.ir.op import IRError
from gradkiln.ir.ops import OPS
from gradkiln.ir.ops.decoding import has_whole_words, named
from gradkiln.ir.sizes import Dim, possible
from gradkiln.ir.traits import Kind
from gradkiln.ir.types import BOOL, F32, I64, DType, convert_scalar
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


def _indirect(index: int, layout: Layout, axis: int) -> IndirectIndex:
    return IndirectIndex(index, layout.strides[axis], layout.shape[axis])


def _factor(node: Node, terms: Dim) -> tuple[tuple[float, ...], ...]:
    """Return the rows of a contraction's factor, if it has one."""
    numbers = node.attrs.get("factor", ())
    columns = math.isqrt(terms) if numbers else 1
    return tuple(numbers[start : start + columns] for start in range(0, len(numbers), columns))


def _domain(nodes: list[Node]) -> Domain:
    """Return the loops that serve all the nodes of a kernel."""
    domains = [node_domain(node, _layouts(node)) for node in nodes]
    for node in nodes:
        for root, layout in map(Value.source, node.inputs):
            if root.node and root.node.kernel == node.kernel and possible(root.type.numel != layout.numel):
                # A value of this kernel is broadcast only along reduction axes, so its reader shows which those are.
                domains.append(Domain.of(layout.shape, [axis for axis, step in enumerate(layout.strides) if step == 0]))
    # Reductions first, since a domain of rows merges only as the parallel axes of one that is already there.
    domains.sort(key=lambda domain: not any(domain.reduced))
    domain = domains[0]
    for other in domains[1:]:
        merged = domain.merge(other)
        assert merged is not None, "the nodes of a kernel share a domain"
        domain = merged
    return domain


class _Lowering:
    """Builds one kernel. An `int` that stands for a value is its position among the instructions."""

    def __init__(self, nodes: list[Node]) -> None:
        self.domain = _domain(nodes)
        self.params: dict[tuple[Buffer, int], DType] = {}
        self.values: dict[Instruction, int] = {}
        self.computed: dict[Value, int] = {}
        self.stores: list[Store] = []
        self.check: Check | None = None

    def add(self, instruction: Instruction) -> int:
        """Append an instruction, unless an equal one is there."""
        return self.values.setdefault(instruction, len(self.values))

    def access(self, value: Value, layout: Layout, lookup: IndirectIndex | None = None) -> Access:
        """Return the access to positions of a value. Each distinct start in memory becomes a parameter."""
        assert value.buffer is not None, "a value that crosses kernels has a buffer"
        dtype = value.type.dtype
        key = value.buffer, layout.offset * dtype.itemsize
        self.params[key] = dtype
        return Access(list(self.params).index(key), self.domain.strides(layout), lookup)

    def size(self, size: Dim, dtype: DType) -> int:
        """Return a symbolic size as a value: an iota that stands still. A narrow float comes only from float32."""
        value = self.add(Iota(I64, (0,) * len(self.domain.sizes), size))
        if dtype.is_narrow:
            value = self.add(Apply(F32, "cast", (value,)))
        return value if dtype is I64 else self.add(Apply(dtype, "cast", (value,)))

    def read(self, operand: Value) -> int:
        """Return an operand's element at the current point: from this kernel, generated, or loaded."""
        root, layout = operand.source()
        dtype = root.type.dtype
        if root in self.computed:
            return self.computed[root]
        if root.node and root.node.op.is_fill:
            return self.add(Constant(dtype, repr(convert_scalar(root.node.attrs.get("value", 0), dtype))))
        if root.node and root.node.op is OPS["full_symbolic"]:
            return self.size(root.node.attrs["value"], dtype)
        if root.traits.is_generated:
            return self.add(Iota(I64, self.domain.strides(layout), layout.offset))
        return self.add(Load(dtype, self.access(root, layout)))

    def addressed(self, node: Node, operand: int, lookup: IndirectIndex | None = None) -> Access:
        """Return the access to an operand that the node needs in memory."""
        layout = read_layouts(node, _layouts(node))[operand]
        assert layout is not None
        return self.access(node.inputs[operand].source()[0], layout, lookup)

    def gemm(self, node: Node) -> Gemm:
        rank = len(node.types[0].shape)
        left, right = (layout.permuted(range(rank, len(layout.shape))) for layout in _layouts(node))
        depth = Domain.of(left.shape).fit([left, right])
        assert depth is not None
        steps = depth.strides(left), depth.strides(right)
        operands = self.addressed(node, 0), self.addressed(node, 1)
        return Gemm(node.types[0].dtype, *operands, depth.sizes, *steps, _factor(node, left.numel))

    def decoding_gemm(self, node: Node) -> Gemm:
        rank, (a, b, *_) = len(node.types[0].shape), _layouts(node)
        if not all(has_whole_words(a, b)):
            raise IRError("a decoding_contract needs contiguous terms, as `simplify` leaves them")
        words, terms = a.shape[-2:]
        (b_step,) = coalesce(b.permuted([len(b.shape) - 3, len(b.shape) - 2])).strides or b.shape[-1:]
        steps = (*a.strides[rank:-3], words * terms, terms), (*b.strides[rank:-3], words * b_step, b_step)
        parts = named([Table(self.addressed(node, n), x.strides[rank:]) for n, x in enumerate(_layouts(node))])
        a_tables = tuple(filter(None, (parts.a_scales, parts.a_sums)))
        decoding = Decoding(node.attrs["bits"], node.attrs["zero"], parts.scales, parts.zeros, a_tables)
        return Gemm(F32, parts.a.access, parts.b.access, a.shape[rank:-1], *steps, decoding=decoding)

    def matrix(self, value: Value, layout: Layout) -> Matrix:
        heads = layout.permuted(range(len(layout.shape) - 2))
        return Matrix(self.access(value, heads), layout.shape[-2:], layout.strides[-2:])

    def attention(self, node: Node) -> Attention:
        operands = tuple(self.matrix(*value.source()) for value in node.inputs)
        results = tuple(self.matrix(node.outputs[0], layout) for layout in node.attrs["layouts"])
        return Attention(
            node.types[0].dtype, node.op.name, operands, results, node.attrs["scale"], node.attrs["causal"]
        )

    def collective(self, node: Node) -> HostCollective:
        for value in (node.inputs[0].source()[0], *node.outputs):
            assert value.buffer is not None
            self.params[value.buffer, 0] = value.type.dtype
        return HostCollective(node.types[0].dtype, str(collective_of(node)))

    def define(self, node: Node, value: int, lookup: IndirectIndex | None = None, combine: str = "") -> None:
        """Let a value of the kernel be the node's result, and store it if that has a buffer."""
        (result,) = node.outputs
        self.computed[result] = value
        if result.buffer is not None:
            access = self.access(result, write_layout(node), lookup)
            self.stores.append(Store(access, value, combine))

    def lower(self, node: Node) -> None:
        """Add what the node computes, by the rule of its kind."""
        op = node.op
        args = [self.read(operand) for operand in node.inputs[op.addressed :]]
        if op is OPS["copy"]:
            self.define(node, args[0])
            return
        match op.kind:
            case Kind.ELEMENTWISE:
                self.define(node, self.add(Apply(node.types[0].dtype, op.name, tuple(args))))
            case Kind.REDUCTION:
                self.define(node, self.add(Reduction(node.types[0].dtype, op.name, args[0], is_scan=False)))
            case Kind.SCAN:
                self.define(node, self.add(Reduction(node.types[0].dtype, op.name, args[0], is_scan=True)))
            case Kind.SORT:
                keys = self.addressed(node, 0)
                self.define(node, self.add(Argsort(node.types[0].dtype, keys, node.attrs["descending"])))
            case Kind.CONTRACTION if op is OPS["decoding_contract"]:
                self.define(node, self.add(self.decoding_gemm(node)))
            case Kind.CONTRACTION:
                self.define(node, self.add(self.gemm(node)))
            case Kind.GATHER:
                source = self.addressed(node, 0, _indirect(args[0], _layouts(node)[0], node.attrs["axis"]))
                self.define(node, self.add(Load(node.types[0].dtype, source)))
            case Kind.UPDATE:
                self.define(node, args[0])
            case Kind.SCATTER:
                index, value = args
                addition = "or" if node.types[0].dtype is BOOL else "add"
                combine = addition if node.attrs.get("accumulate") else op.combine
                self.define(node, value, _indirect(index, node.attrs["layout"], node.attrs["axis"]), combine)
            case Kind.CHECK:
                self.check = Check(*args)
            # These two store their own results.
            case Kind.ATTENTION:
                self.add(self.attention(node))
            case Kind.COLLECTIVE:
                self.add(self.collective(node))
            case _:
                raise IRError(f"no kernel can hold a {op.name}")


def _launch(nodes: list[Node]) -> Launch:
    work = _Lowering(nodes)
    for node in nodes:
        work.lower(node)
    kernel = Kernel(work.domain, tuple(work.params.values()), tuple(work.values), tuple(work.stores), work.check)
    return Launch(kernel, list(work.params), nodes)


def lower(graph: Graph) -> list[Launch]:
    """Return the launches of a graph that has been through `memory`, in order.

    A branch or a loop has those of its bodies, and the definition of a size has none.
    """
    return [_launch(site.nodes) for site in sites_of(graph)]
