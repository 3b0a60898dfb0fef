"""Gives each temporary buffer an offset in one arena."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gradkiln.ir.arena import ALIGNMENT, Lifetimes, aligned, offsets_of, segment_lifetimes, stack
from gradkiln.ir.graph import Buffer, Builder, Graph
from gradkiln.ir.sizes import hint, is_symbolic
from gradkiln.ir.sizes.estimates import typical
from gradkiln.ir.types import MAX_BYTES, Array

# An arena this close to the most bytes that are alive at once ends the search.
_GOOD_ENOUGH = 1.03
_ATTEMPTS = 8


def _first_fit(first: Array, last: Array, sizes: Array) -> Array:
    """Give each buffer in turn the lowest offset that is free for all its life."""
    offsets = np.zeros_like(sizes)
    for index in range(1, len(sizes)):
        rivals = np.flatnonzero((first[:index] <= last[index]) & (last[:index] >= first[index]))
        rivals = rivals[offsets[rivals].argsort()]
        free_from = np.maximum.accumulate(np.append(0, offsets[rivals] + sizes[rivals]))
        gaps = offsets[rivals] - free_from[:-1]
        # The room after the last rival always fits.
        fits = np.append(gaps >= sizes[index], True)
        offsets[index] = free_from[fits.argmax()]
    return offsets


def _pack(spans: Lifetimes, nbytes: list[int]) -> dict[Buffer, int]:
    """Place the largest buffers first. While that wastes room, try again with those that stuck out in front."""
    first, last = np.array(list(spans.values())).T
    sizes = np.array(list(map(aligned, nbytes)))
    # How the number of live bytes changes at each kernel. No plan can do better than their peak.
    alive = np.zeros(last.max() + 2, np.int64)
    np.add.at(alive, np.append(first, last + 1), np.append(sizes, -sizes))
    goal = alive.cumsum().max() * _GOOD_ENOUGH
    order = np.argsort(-sizes, kind="stable")
    plans = []
    for _ in range(_ATTEMPTS):
        ends = np.empty_like(sizes)
        ends[order] = _first_fit(first[order], last[order], sizes[order]) + sizes[order]
        plans.append(ends)
        if ends.max() <= goal:
            break
        order = order[np.argsort(ends[order] <= goal, kind="stable")]
    return dict(zip(spans, (min(plans, key=np.max) - sizes).tolist(), strict=True))


def _offsets(graph: Graph, spans: Lifetimes) -> dict[Buffer, int]:
    """Return the offset, at the hints, of each temporary in one segment."""
    if not spans:
        return {}
    if not graph.symbols and not is_symbolic(tuple(buffer.nbytes for buffer in spans)):
        return _pack(spans, [buffer.nbytes for buffer in spans])
    # Waste matters most where sizes are large, so a tiny hint does not decide the order.
    packed = _pack(spans, [min(typical(buffer.nbytes) or 1, MAX_BYTES) for buffer in spans])
    # A buffer that is empty at the hints still takes room, or the offsets would not show the order.
    return offsets_of(stack(sorted(spans, key=packed.__getitem__), spans), lambda b: max(hint(b.nbytes), ALIGNMENT))


def memory(graph: Graph) -> Graph:
    """Return `graph` with offsets such that buffers that are alive together never overlap."""
    offsets = (pair for spans in segment_lifetimes(graph) for pair in _offsets(graph, spans).items())
    placed = {buffer: replace(buffer, offset=offset) for buffer, offset in offsets}
    builder = Builder(graph)
    builder.translate()
    builder.keep_plan()
    for value, symbol in builder.symbols.items():
        symbol.value.buffer = value.buffer and placed.get(value.buffer, value.buffer)
    return builder.finish()
