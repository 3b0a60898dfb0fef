"""Questions about the history that tensors have on the tape."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gradkiln._core.tape import TapeNode, tape_node
from gradkiln._tensor import Tensor
from gradkiln.ir.graph import Value


def hooks_of(tensor: Tensor) -> tuple[Callable[..., Any], ...]:
    """Return the gradient hooks of a real tensor."""
    impl = tensor._impl
    edge = (impl.leaf.edge() if impl.leaf else None) if impl.is_leaf else impl.edge()
    return tuple(tape_node(edge).hooks.get(edge.index, {}).values()) if edge else ()


def history(roots: Iterable[Value]) -> list[TapeNode]:
    """Return the nodes that gradients from `roots` reach before they meet one that has let go of its values."""
    nodes = list(dict.fromkeys(map(tape_node, roots)))
    found = set(nodes)
    for node in nodes:
        for edge in node.inputs if node.saved is not None else ():
            if edge.node and edge.node not in found:
                found.add(tape_node(edge))
                nodes.append(tape_node(edge))
    return nodes


def with_bodies(nodes: Iterable[TapeNode]) -> list[TapeNode]:
    """Return some nodes, and all those within the branches and loops among them."""
    found = list(nodes)
    for node in found:
        for tape in node.attrs.get("tapes", ()) if node.saved is not None else ():
            found += tape.nodes
    return found


def hooks_in(nodes: Iterable[TapeNode]) -> list[object]:
    """Return the hooks that a backward pass through some nodes may call."""
    return [hook for node in with_bodies(nodes) for hooks in node.hooks.values() for hook in hooks.values()]


def depends_on(tensor: Tensor, others: Sequence[Tensor]) -> bool:
    """Whether the history of a real tensor leads to one of `others`."""
    ends = {(edge.node, edge.index) for other in others if (edge := other._impl.edge())}
    start = tensor._impl.edge()
    if not ends or start is None:
        return False
    edges = [start, *(edge for node in history([start]) for edge in node.inputs)]
    return any((edge.node, edge.index) in ends for edge in edges)
