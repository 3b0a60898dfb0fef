"""Decides who runs each op of a graph, gradkiln or PyTorch, and when.

A graph runs in *stages*. In each, one compiled part runs first, and then PyTorch's own ops. An op gets the earliest
stage that its operands and the order of effects allow, which makes the fewest parts:

    a = x.sin()     stage 0, in the part
    b = lacking(a)  stage 0, in PyTorch
    c = x.cos()     stage 0, in the part
    d = b + c.T     stage 1, in the part

Views, constants and arithmetic on sizes *float*: they have no stage, and are repeated wherever they are used. So only
`c` leaves the first part, and a view among the graph's outputs is PyTorch's own view.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from gradkiln._pytorch.dynamo import nodes
from gradkiln._pytorch.dynamo.nodes import base_of, fake, is_tensor
from gradkiln._pytorch.reading.plain import SYMBOLIC

aten = torch.ops.aten
# The stage of the inputs, and of PyTorch's ops that need no part.
_BEFORE_ALL = -1


class Source(NamedTuple):
    """Where a symbol gets its value: it is the result of `node`, or else what a `method` of that result returns."""

    node: fx.Node
    method: str = ""
    args: tuple[int, ...] = ()


def _is_query(node: fx.Node) -> bool:
    """Whether the node asks about a tensor's sizes or strides."""
    is_builtin = nodes.is_op(node) and node.target.namespace in ("aten", "prim")
    return is_builtin and nodes.is_number(node) and not nodes.has_tag(node, torch.Tag.data_dependent_output)


def _returned(node: fx.Node) -> fx.Node | None:
    """A write returns its target, and some ops have None among their results."""
    if node.target is operator.getitem and isinstance(results := fake(node.args[0]), list | tuple):
        return None if results[node.args[1]] is None else node
    return node.args[0] if nodes.is_write(node) else node


class Stages:
    """The stages of one graph, in which PyTorch is to run the calls that are `lacking`."""

    def __init__(self, graph: fx.Graph, lacking: Container[fx.Node]) -> None:
        self._lacking = lacking
        (output,) = graph.find_nodes(op="output")
        self.results = list(fx.map_arg(output.args[0], _returned))
        inputs = graph.find_nodes(op="placeholder")
        # The stage of each node that does not float, in the graph's order.
        self.of: dict[fx.Node, int] = dict.fromkeys(inputs, _BEFORE_ALL)
        self.in_pytorch: set[fx.Node] = set(inputs)
        self.sources: dict[Any, Source] = {}
        # The bases of the views that PyTorch makes, and that so may enter a part beside their base.
        self._viewed: set[fx.Node] = set()
        self._anchors_of_floating: dict[fx.Node, set[fx.Node]] = {}
        # A symbol that is an input needs no call to get it.
        for node in sorted(inputs, key=is_tensor):
            self._note_sources(node)
        self._schedule([node for node in graph.nodes if node.op not in ("placeholder", "output")])
        self._keep_sole_views()

    def is_compiled(self, node: fx.Node) -> bool:
        """Whether the node belongs to a part."""
        return node in self.of and node not in self.in_pytorch

    def is_formula(self, node: fx.Node) -> bool:
        """Whether the node gets a size that symbols give, so that it does not need its operand."""
        # A nested region returns the sizes that it saves for its backward pass.
        is_returned = node.target is operator.getitem and nodes.is_number(node)
        if not (is_returned or _is_query(node)) or node.args[0] in self.in_pytorch:
            return False
        return nodes.symbols_in(node) <= self.sources.keys()

    def used_outside(self) -> set[fx.Node]:
        """Return the nodes whose results are needed by PyTorch, by another stage or by the caller."""
        found = {need for x in self.results if isinstance(x, fx.Node) for need in self._anchors(x)}
        for node, stage in self.of.items():
            found.update(need for need in self._needs(node) if node in self.in_pytorch or self.of[need] != stage)
        return found

    def _anchors(self, node: fx.Node) -> Iterable[fx.Node]:
        """Return a node that has a stage, or those on which one that floats depends."""
        if node in self.of:
            return (node,)
        if self.is_formula(node):
            return [self.sources[symbol].node for symbol in nodes.symbols_in(node)]
        if node not in self._anchors_of_floating:
            self._anchors_of_floating[node] = self._needs(node)
        return self._anchors_of_floating[node]

    def _needs(self, node: fx.Node) -> set[fx.Node]:
        """Return the nodes with a stage that must run before this one."""
        return {anchor for operand in node.all_input_nodes for anchor in self._anchors(operand)}

    def _first_part_with(self, node: fx.Node) -> int:
        """Return the first stage whose part can read the node's result."""
        return self.of[node] + 1 if node in self.in_pytorch else self.of[node]

    def _note_sources(self, node: fx.Node) -> None:
        """Note the symbols whose values can be had from a result of PyTorch's."""
        result = fake(node)
        found = [(result, Source(node))]
        if is_tensor(node) and result.layout is torch.strided and result._has_symbolic_sizes_strides:
            found += [(size, Source(node, "size", (axis,))) for axis, size in enumerate(result.shape)]
            found += [(stride, Source(node, "stride", (axis,))) for axis, stride in enumerate(result.stride())]
            found.append((result.storage_offset(), Source(node, "storage_offset")))
        for number, source in found:
            if isinstance(number, SYMBOLIC) and number.node.expr.is_Symbol:
                self.sources.setdefault(number.node.expr, source)

    def _floats(self, node: fx.Node) -> bool:
        if node.target is operator.getitem:
            return node.args[0] not in self.of or self.is_formula(node)
        is_arithmetic = _is_query(node) or (nodes.is_number(node) and not nodes.is_op(node))
        return node.op == "get_attr" or is_arithmetic or nodes.is_view(node)

    def _needs_pytorch(self, node: fx.Node) -> bool:
        if node.target is operator.getitem:
            return node.args[0] in self.in_pytorch
        if node in self._lacking:
            return True
        if node.target is aten.as_strided.default:
            # It may reach any of the storage, of which a part sees only its input's own span.
            return base_of(node) in self.in_pytorch
        is_check_of_numbers = nodes.is_op(node) and fake(node) is None and not any(map(is_tensor, node.args))
        return is_check_of_numbers

    def _may_write(self, target: Any) -> bool:
        """Whether a part may write in place, which it does to all of a span in which no other input may lie."""
        is_input = is_tensor(target) and target.op == "placeholder"
        return is_input and nodes.is_dense(fake(target)) and target not in self._viewed

    def _schedule(self, calls: Iterable[fx.Node]) -> None:
        """Give stages to the calls, in order. A write stays after all that precedes it, and before all that follows."""
        # The first stages whose parts come after the last write, and after every node so far.
        after_write = after_all = 0
        # The last stage that has a part, and the stage of the last of PyTorch's ops that has an effect.
        last_part, last_effect = 0, _BEFORE_ALL
        has_written = has_left_any = False
        for node in calls:
            in_pytorch, is_write = self._needs_pytorch(node), nodes.is_write(node)
            if not in_pytorch and self._floats(node):
                continue
            needs = self._needs(node)
            if has_left_any and not in_pytorch:
                # Its sizes may come from data that PyTorch has read.
                symbols = nodes.symbols_in(node)
                in_pytorch = not symbols <= self.sources.keys()
                needs.update(self.sources[symbol].node for symbol in symbols & self.sources.keys())
            stage = max([after_all if is_write else after_write, *map(self._first_part_with, needs)])
            # A write is not worth a part of its own.
            if is_write and (stage > last_part or not self._may_write(node.args[0])):
                in_pytorch = True
            if node.target is operator.getitem:
                stage = self.of[node.args[0]]
            elif in_pytorch:
                earlier = self.of if is_write or has_written else needs
                stage = max((self.of[other] for other in earlier), default=_BEFORE_ALL)
                if node.is_impure() or nodes.is_random(node):
                    stage = last_effect = max(stage, last_effect)
            self.of[node] = stage
            if in_pytorch:
                has_left_any = True
                self.in_pytorch.add(node)
                self._note_sources(node)
                self._viewed.add(base_of(node))
            else:
                last_part = max(last_part, stage)
            after_all = max(after_all, self._first_part_with(node))
            if is_write:
                after_write, has_written = after_all, True

    def _keep_sole_views(self) -> None:
        """Have a part make an output that is a view, if that is dense and nothing else could show its base."""
        outputs = list(dict.fromkeys(filter(is_tensor, self.results)))
        shown = Counter(map(base_of, outputs))
        for node in outputs:
            base, result = base_of(node), fake(node)
            if node in self.of or not self.is_compiled(base) or shown[base] > 1 or nodes.is_write(base):
                continue
            is_ready = all(self._first_part_with(need) <= self.of[base] for need in self._needs(node))
            is_plain = nodes.is_dense(result) and not result.is_conj()
            if is_ready and is_plain and statically_known_true(result.storage_offset() == 0):
                self.of[node] = self.of[base]
        self._anchors_of_floating.clear()
