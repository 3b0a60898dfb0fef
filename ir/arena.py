"""How the temporaries of a planned graph lie on each other, from which their offsets follow at any sizes.

Each temporary starts where the highest of those beneath it ends. That is sound whatever their order, which decides only
how much room is wasted. A planned graph has the offsets at its hints, and they give the order.

Temporaries whose sizes come from data lie in further segments, each of which is allocated when its sizes are known.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from gradkiln.ir.graph import Buffer, Graph, Role

# A cache line, so that vector accesses do not straddle lines and threads do not share them.
ALIGNMENT = 64
Lifetimes: TypeAlias = Mapping[Buffer, tuple[int, int]]
# The temporaries from the bottom up, each with those that it lies on.
Stacking: TypeAlias = Mapping[Buffer, Sequence[Buffer]]


def aligned(nbytes: int) -> int:
    """Return the room that so many bytes take in the arena."""
    return nbytes + -nbytes % ALIGNMENT


def lifetimes(graph: Graph) -> Lifetimes:
    """Return the first and the last kernel that uses each temporary."""
    spans: dict[Buffer, tuple[int, int]] = {}
    for index, nodes in enumerate(graph.kernels()):
        for value in (value for node in nodes for value in (*node.inputs, *node.outputs)):
            buffer = value.source()[0].buffer
            if buffer and buffer.role is Role.TEMPORARY:
                spans[buffer] = spans.get(buffer, (index,))[0], index
    return spans


def stack(order: Iterable[Buffer], spans: Lifetimes) -> Stacking:
    """Put the buffers on each other in this order. There are at most three times as many contacts as buffers."""
    # The skyline: `tops[i]` is the highest buffer so far, from the kernel `starts[i]` up to the next start.
    starts = [0]
    tops: list[Buffer | None] = [None]
    beneath: dict[Buffer, list[Buffer]] = {}
    for buffer in order:
        first, last = spans[buffer]
        low, high = bisect.bisect_right(starts, first) - 1, bisect.bisect_right(starts, last)
        seen = dict.fromkeys(top for top in tops[low:high] if top)
        implied = {lower for top in seen for lower in beneath[top]}
        beneath[buffer] = [top for top in seen if top not in implied]
        if starts[high : high + 1] != [last + 1]:
            starts.insert(high, last + 1)
            tops.insert(high, tops[high - 1])
        low += starts[low] < first
        starts[low:high], tops[low:high] = [first], [buffer]
    return beneath


def stacking_of(graph: Graph) -> Stacking:
    """Return how the temporaries of a planned graph lie on each other in one arena, once all sizes are known."""
    spans, segments = lifetimes(graph), graph.segments()
    return stack(sorted(spans, key=lambda buffer: (segments[buffer], buffer.offset or 0)), spans)


def segment_lifetimes(graph: Graph) -> list[Lifetimes]:
    """Return the lifetimes in each segment: one for the call's own symbols, and one after each definition."""
    segments = graph.segments()
    spans: list[dict[Buffer, tuple[int, int]]] = [{} for _ in range(len(graph.defined_symbols()) + 1)]
    for buffer, span in lifetimes(graph).items():
        spans[segments[buffer]][buffer] = span
    return list(spans)


def segment_stackings(graph: Graph) -> list[Stacking]:
    """Return how the temporaries lie on each other in each segment, where offsets start again from 0."""
    return [stack(sorted(spans, key=lambda buffer: buffer.offset or 0), spans) for spans in segment_lifetimes(graph)]


def offsets_of(stacking: Stacking, nbytes: Callable[[Buffer], int]) -> dict[Buffer, int]:
    """Return the offset of each temporary, if they have these sizes."""
    offsets: dict[Buffer, int] = {}
    ends: dict[Buffer, int] = {}
    for buffer, beneath in stacking.items():
        offsets[buffer] = max((ends[lower] for lower in beneath), default=0)
        ends[buffer] = offsets[buffer] + aligned(nbytes(buffer))
    return offsets


def bytes_with_bodies(graph: Graph) -> int:
    """Return the room that all temporaries take at the hints. Those of a body lie above its owner's."""
    within = [bytes_with_bodies(body) for node in graph.nodes for body in node.subgraphs.values()]
    return aligned(graph.arena_bytes()) + max(within) if within else graph.arena_bytes()
