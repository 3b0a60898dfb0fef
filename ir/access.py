"""How a node that can be part of a kernel iterates and touches memory. Fusion, aliasing and lowering share this."""

from __future__ import annotations

from collections.abc import Sequence

from gradkiln.ir.domain import Domain
from gradkiln.ir.graph import Node
from gradkiln.ir.layout import Layout
from gradkiln.ir.types import Shape


def iteration_shape(node: Node) -> Shape:
    """Return the shape whose elements the node visits."""
    return node.op.iteration.shape([value.type.shape for value in node.inputs], node.attrs)


def read_layouts(node: Node, operands: Sequence[Layout]) -> list[Layout | None]:
    """Return the affine part of each operand's access over the iteration shape; None for a base that is not read."""
    return node.op.iteration.reads(iteration_shape(node), operands, node.attrs)


def write_layout(node: Node) -> Layout:
    """Return the affine part of the access that stores the node's result."""
    return node.op.iteration.write(iteration_shape(node), node.types[0].shape, node.attrs)


def node_domain(node: Node, operands: Sequence[Layout]) -> Domain:
    """Return the domain of a kernel that holds only this node."""
    iteration, shape = node.op.iteration, iteration_shape(node)
    layouts = [layout for layout in iteration.reads(shape, operands, node.attrs) if layout]
    for result in node.types:
        layouts += iteration.strided_writes(shape, result.shape, node.attrs)
    domain = Domain.of(shape, iteration.reduction_axes(node.attrs)).fit(layouts)
    assert domain is not None, "layouts of one shape always fit together"
    return domain


def flops(node: Node) -> int:
    """Count the node's floating-point operations."""
    return node.op.flops(*(value.type for value in node.inputs), **node.attrs)
