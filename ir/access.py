"""How a node that can be part of a kernel iterates and touches memory. Fusion, aliasing and lowering share this."""

from __future__ import annotations

from collections.abc import Sequence

from gradkiln.ir.domain import Domain
from gradkiln.ir.graph import Node
from gradkiln.ir.layout import Layout, dense, replaced
from gradkiln.ir.op import Kind
from gradkiln.ir.types import Shape


def iteration_shape(node: Node) -> Shape:
    """Return the shape whose elements the node visits."""
    if node.op.kind is Kind.ATTENTION:
        return node.inputs[0].type.shape[:-2]
    return node.types[0].shape if node.op.kind is Kind.CONTRACTION else node.inputs[-1].type.shape


def without_axis(layout: Layout, axis: int, shape: Shape) -> Layout:
    """Return the part of an access over `shape` that does not depend on `axis`, which is indexed some other way."""
    return Layout(shape, replaced(layout.strides, axis, 0), layout.offset)


def read_layouts(node: Node, operands: Sequence[Layout]) -> list[Layout | None]:
    """Return the affine part of each operand's access over the iteration shape; None for a base that is not read."""
    shape, kind = iteration_shape(node), node.op.kind
    if kind is Kind.CONTRACTION or kind is Kind.ATTENTION:
        return [layout.permuted(range(len(shape))).broadcast(shape) for layout in operands]
    if kind is Kind.GATHER:
        return [without_axis(operands[0], node.attrs["axis"], shape), operands[1]]
    return [None, *operands[1:]] if node.op.overwrites_base else list(operands)


def write_layout(node: Node) -> Layout:
    """Return the affine part of the access that stores the node's result."""
    region: Layout = node.attrs["layout"] if node.op.overwrites_base else dense(node.types[0].shape)
    return without_axis(region, node.attrs["axis"], iteration_shape(node)) if node.op.kind is Kind.SCATTER else region


def node_domain(node: Node, operands: Sequence[Layout]) -> Domain:
    """Return the domain of a kernel that holds only this node."""
    shape, kind = iteration_shape(node), node.op.kind
    if kind is Kind.REDUCTION:
        serial = node.attrs["axes"]
    else:
        serial = [node.attrs["axis"]] if kind in (Kind.SCAN, Kind.SCATTER, Kind.SORT) else []
    layouts = [layout for layout in read_layouts(node, operands) if layout]
    if node.op.overwrites_base:
        layouts.append(write_layout(node))
    if kind is Kind.ATTENTION:
        layouts += [layout.permuted(range(len(shape))) for layout in node.attrs["layouts"]]
    domain = Domain.of(shape, serial).fit(layouts)
    assert domain is not None, "layouts of one shape always fit together"
    return domain
