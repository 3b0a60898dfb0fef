"""Turns a sum of shallow products, such as the weight gradient of an unrolled loop, into one deep GEMM."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from gradkiln.ir.graph import Graph, Node, Symbol, Value
from gradkiln.ir.layout import dense, inverse_order, memory_order
from gradkiln.ir.ops import OPS
from gradkiln.ir.sizes.estimates import typical
from gradkiln.ir.types import TensorType
from gradkiln.passes.simplify.products import deep_product

_ADD, _CONTRACT = OPS["add"], OPS["contract"]
_FEWEST_PRODUCTS = 3


def _is_shallow(product: Node) -> bool:
    """Whether copying the operands costs less than storing the result and adding it."""
    return sum(typical(value.type.numel) for value in product.inputs) <= 2 * typical(product.types[0].numel)


@dataclass
class _Stack:
    """The operands of `count` products, of which `filled` have been copied in, with their axes in `orders`."""

    count: int
    orders: list[list[int]]
    filled: int = 0
    operands: dict[int, Symbol] = field(default_factory=dict)


class Stacks:
    """Each product of such a sum copies its operands onto two stacks, and becomes 0. The last multiplies the stacks."""

    def __init__(self, graph: Graph, uses: Mapping[Value, int]) -> None:
        # For each term of a sum, the last `add` of that sum.
        total: dict[Value, Node] = {}
        alike = defaultdict(list)
        for node in reversed(graph.nodes):
            if node.op is _ADD:
                total.update({v: total.get(node.outputs[0], node) for v in node.inputs if uses[v] == 1})
            elif node.op is _CONTRACT and node.outputs[0] in total and _is_shallow(node):
                alike[total[node.outputs[0]], node.attrs["depth"], *(v.type for v in node.inputs)].append(node)
        self._stacks: dict[Node, _Stack] = {}
        for nodes in alike.values():
            if len(nodes) >= _FEWEST_PRODUCTS:
                # The first and the last step of a loop are often unlike the others.
                orders = [memory_order(value.source()[1]) for value in nodes[1].inputs]
                self._stacks.update(dict.fromkeys(nodes, _Stack(len(nodes), orders)))

    def contract(self, node: Node, *operands: Symbol) -> Symbol | None:
        """Return what stands for the contraction `node`, if it is part of such a sum."""
        stack, (type,) = self._stacks.get(node), node.types
        if stack is None:
            return None
        stacked = []
        for side, (x, order) in enumerate(zip(operands, stack.orders, strict=True)):
            part = x.permute(order)
            whole = stack.operands.get(side) or x.create("empty", TensorType(x.dtype, (stack.count, *part.shape)))
            place = dense(part.shape).shifted(stack.filled * math.prod(part.shape))
            stack.operands[side] = whole.apply("update", part, layout=place)
            axes = [axis + 1 for axis in inverse_order(order)]
            stacked.append(stack.operands[side].permute((*axes[: len(type.shape)], 0, *axes[len(type.shape) :])))
        stack.filled += 1
        if stack.filled < stack.count:
            assert _ADD.identity is not None
            return operands[0].full(_ADD.identity(type.dtype), type)
        return deep_product(stacked[0], stacked[1], node.attrs["depth"] + 1)
