"""The functions that guards call, for tests that are more than one expression."""

from __future__ import annotations

import bisect
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from gradkiln._capture.guarding.watching.holders import item
from gradkiln._capture.guarding.watching.objects import is_same
from gradkiln._core.modes import switched
from gradkiln.runtime import claims
from gradkiln.runtime.footprints import Footprint, Places, identity


def items_at(container: Any, keys: Sequence[Any]) -> Iterator[Any]:
    """Yield what a container has under some keys."""
    return (item(container, key) for key in keys)


def same_elements(iterable: Iterable[object], expected: Sequence[object]) -> bool:
    """Whether iterating gives the very objects that are expected, or equal constants."""
    found = tuple(iterable)
    if len(found) != len(expected):
        return False
    return all(map(operator.is_, found, expected)) or all(map(is_same, found, expected))


def recall(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], switches: dict[str, Any]) -> Any:
    """Call a cached function as the trace did."""
    with switched(**switches):
        return function(*args, **kwargs)


class Spans:
    """Checks the spans of memory that a program writes against each other, and against those that it only reads."""

    def __init__(self) -> None:
        # State seldom moves, so the last answer is kept. Calls that write take turns, so there is no race.
        self._written: tuple[int, ...] = ()
        self._written_sizes: tuple[int, ...] = ()
        self._read: tuple[int, ...] = ()
        self._read_sizes: tuple[int, ...] = ()
        # The start and the end of each written span, in ascending order.
        self._edges: list[int] = []

    def are_apart(
        self, written: tuple[int, ...], written_sizes: tuple[int, ...], read: tuple[int, ...], sizes: tuple[int, ...]
    ) -> bool:
        """Whether, at these addresses and with these sizes in bytes, no span that is written overlaps any other."""
        if written != self._written or (
            written_sizes is not self._written_sizes and written_sizes != self._written_sizes
        ):
            spans = sorted(zip(written, written_sizes, strict=True))
            edges = [edge for start, size in spans if size for edge in (start, start + size)]
            if any(a > b for a, b in itertools.pairwise(edges)):
                return False
            self._written, self._written_sizes, self._edges = written, written_sizes, edges
            self._read = self._read_sizes = (0,) * len(read)
        if read != self._read or (sizes is not self._read_sizes and sizes != self._read_sizes):
            for start, size, known, known_size in zip(read, sizes, self._read, self._read_sizes, strict=True):
                if size and (start != known or size > known_size) and self._meets_written(start, size):
                    return False
            self._read, self._read_sizes = read, sizes
        return True

    def _meets_written(self, start: int, size: int) -> bool:
        place = bisect.bisect_right(self._edges, start)
        starts_within = place % 2 == 1
        return starts_within or place != bisect.bisect_left(self._edges, start + size)


class Touched:
    """What a call reads and writes: in the objects that are `fixed`, and in each of those that are `varying`."""

    def __init__(self) -> None:
        self.fixed = Footprint()
        self.varying: list[tuple[Places, Places | None]] = []

    def admit(self, objs: Sequence[object]) -> bool:
        """Whether a call in which these are the varying objects shares nothing with another thread's trace."""
        footprint = self.fixed.copy()
        for obj, (reads, writes) in zip(objs, self.varying, strict=True):
            footprint.include(identity(obj), reads, writes)
        return claims.admit(footprint)
