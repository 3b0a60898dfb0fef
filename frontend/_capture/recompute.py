"""Getting a saved value back by repeating the nodes that made it, instead of keeping it."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator

from gradkiln._core.modes import modes
from gradkiln.ir.graph import Node, Value


def is_repeated(value: Value, region: Container[int]) -> bool:
    """Whether a value takes no work, or was made among the serial numbers of a checkpoint's `region`."""
    node = value.node
    return node is not None and (node.op.is_free or (node.serial in region and not node.op.is_effect))


def ancestry(value: Value, region: Container[int], known: Container[Value]) -> Iterator[Value]:
    """Yield what is not `known` of the values behind `value`, operands first, back to those that are not repeated.

    The caller must add each to `known` before it asks for the next.
    """
    stack = [value]
    while stack:
        top = stack[-1]
        operands = top.node.inputs if top.node and top not in known and is_repeated(top, region) else ()
        if missing := [operand for operand in operands if operand not in known]:
            stack += missing
        elif stack.pop() not in known:
            yield top


class Recomputation:
    """The values of one region that have been repeated in the running trace. `fetch` gives those that were kept."""

    def __init__(self, region: range, fetch: Callable[[Value], Value], kept: Container[Value] = ()) -> None:
        # Freezing later turns inputs into constants, and yet their values at the time of the call are what counts.
        self._kept = kept
        self._region = region
        self._fetch = fetch
        self._known: dict[Value, Value] = {}

    def _repeat(self, node: Node) -> None:
        assert modes.trace is not None
        results = modes.trace.emit(node.op, [self._known[operand] for operand in node.inputs], node.attrs)
        self._known.update(zip(node.outputs, results, strict=True))

    def get(self, value: Value) -> Value:
        """Return a value of the running trace that equals `value`."""
        for needed in ancestry(value, self._region, self._known):
            if (
                needed.node
                and is_repeated(needed, self._region)
                and not (needed.traits.is_constant and needed in self._kept)
            ):
                self._repeat(needed.node)
            else:
                self._known[needed] = self._fetch(needed)
        return self._known[value]
