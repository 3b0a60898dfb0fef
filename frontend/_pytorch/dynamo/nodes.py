"""Questions about the nodes of an FX graph of ATen ops."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols, statically_known_true

from gradkiln._pytorch.reading.plain import SYMBOLIC


def fake(node: fx.Node) -> Any:
    """Return what stands for the node's result: a fake tensor, a number, or a sequence of those."""
    return node.meta.get("val")


def is_tensor(node: Any) -> bool:
    """Whether this is a node whose result is one tensor."""
    return isinstance(node, fx.Node) and isinstance(fake(node), torch.Tensor)


def is_complex(node: fx.Node) -> bool:
    """Whether the node's result is a complex tensor."""
    return is_tensor(node) and fake(node).is_complex()


def is_number(node: fx.Node) -> bool:
    """Whether the node's result is a number, symbolic or not."""
    return isinstance(fake(node), (*SYMBOLIC, int, float))


def is_op(node: fx.Node) -> bool:
    """Whether the node calls an op that has a schema."""
    return isinstance(node.target, torch._ops.OpOverload)


def has_tag(node: fx.Node, tag: Any) -> bool:
    """Whether the node calls an op with this `torch.Tag`."""
    return is_op(node) and tag in node.target.tags


def is_random(node: fx.Node) -> bool:
    """Whether the op may draw random numbers."""
    return has_tag(node, torch.Tag.nondeterministic_seeded)


def is_write(node: fx.Node) -> bool:
    """Whether the op changes an argument."""
    return is_op(node) and node.target._schema.is_mutable


def maker_of(node: fx.Node) -> fx.Node:
    """Return the call that gives a result, which is the node itself unless it picks one result of several."""
    while node.target is operator.getitem:
        node = node.args[0]
    return node


def is_view(node: fx.Node) -> bool:
    """Whether the result shares the memory of the first argument."""
    maker = maker_of(node)
    # PyTorch's derivatives take the conjugate even of a plain number.
    return is_op(maker) and maker.target.is_view and isinstance(maker.args[0], fx.Node)


def base_of(node: fx.Node) -> fx.Node:
    """Return the node that has made the memory of a result."""
    while is_view(node):
        node = node.args[0]
    return node


def written_in(graph: fx.Graph) -> set[fx.Node]:
    """Return the nodes to whose memory the graph writes."""
    return {base_of(node.args[0]) for node in graph.nodes if is_write(node) and is_tensor(node.args[0])}


def is_dense(tensor: Any) -> bool:
    """Whether a fake tensor provably has no gaps and no repeats. Asking makes no guard."""
    if tensor.layout is not torch.strided:
        return False
    axes = [axis for axis in zip(tensor.shape, tensor.stride(), strict=True) if not statically_known_true(axis[0] == 1)]
    extent = 1
    while axes:
        place = next((n for n, (_, stride) in enumerate(axes) if statically_known_true(stride == extent)), None)
        if place is None:
            return False
        extent = extent * axes.pop(place)[0]
    return True


def symbols_in(node: fx.Node) -> set[Any]:
    """Return the symbols on which a number depends, or the sizes, strides and offsets of a node's tensors."""
    results = fake(node) if isinstance(fake(node), list | tuple) else [fake(node)]
    symbolic = [x for x in results if isinstance(x, SYMBOLIC) or getattr(x, "_has_symbolic_sizes_strides", False)]
    return set(free_symbols(symbolic)) if symbolic else set()
