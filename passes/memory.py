"""Gives each temporary buffer an offset in one arena."""

from __future__ import annotations

import bisect
from collections import defaultdict
from dataclasses import replace

from gradkiln.ir.graph import Buffer, Builder, Graph, Role

# A cache line, so that vector accesses do not straddle lines and threads do not share them.
ALIGNMENT = 64


class _Arena:
    """Best-fit allocation with coalescing. Memory that was just freed is reused while it is still in the cache."""

    def __init__(self) -> None:
        self.top = 0
        self.gaps: list[tuple[int, int]] = []

    def allocate(self, size: int) -> int:
        fitting = [(end - start, index) for index, (start, end) in enumerate(self.gaps) if end - start >= size]
        if not fitting:
            self.top += size
            return self.top - size
        index = min(fitting)[1]
        start, end = self.gaps[index]
        self.gaps[index : index + 1] = [(start + size, end)] if start + size < end else []
        return start

    def free(self, start: int, size: int) -> None:
        end = start + size
        index = bisect.bisect(self.gaps, (start, end))
        if index < len(self.gaps) and self.gaps[index][0] == end:
            end = self.gaps.pop(index)[1]
        if index and self.gaps[index - 1][1] == start:
            index -= 1
            start = self.gaps.pop(index)[0]
        if end == self.top:
            self.top = start
        else:
            self.gaps.insert(index, (start, end))


def _padded(buffer: Buffer) -> int:
    return -(-buffer.nbytes // ALIGNMENT) * ALIGNMENT


def _offsets(graph: Graph) -> dict[Buffer, int]:
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    kernels = graph.kernels()
    for index, nodes in enumerate(kernels):
        for node in nodes:
            for value in (*node.inputs, *node.outputs):
                buffer = value.source()[0].buffer
                if buffer and buffer.role is Role.TEMPORARY:
                    first.setdefault(buffer, index)
                    last[buffer] = index
    born, dying = defaultdict(list), defaultdict(list)
    for buffer in sorted(first, key=lambda buffer: -buffer.nbytes):
        born[first[buffer]].append(buffer)
        dying[last[buffer]].append(buffer)
    arena, offsets = _Arena(), {}
    for index in range(len(kernels)):
        for buffer in born[index]:
            offsets[buffer] = arena.allocate(_padded(buffer))
        for buffer in dying[index]:
            arena.free(offsets[buffer], _padded(buffer))
    return offsets


def memory(graph: Graph) -> Graph:
    """Return `graph` with offsets such that buffers that are alive together never overlap."""
    placed = {buffer: replace(buffer, offset=offset) for buffer, offset in _offsets(graph).items()}
    builder = Builder(graph)
    builder.translate()
    for old, new in zip(graph.nodes, builder.graph.nodes, strict=True):
        new.kernel = old.kernel
    for value, symbol in builder.symbols.items():
        symbol.value.buffer = value.buffer and placed.get(value.buffer, value.buffer)
    return builder.finish()
