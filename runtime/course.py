"""A program's commands in the form that native code follows, and one call's way through them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradkiln.ir.types import Array
from gradkiln.runtime import recycling
from gradkiln.runtime.flow import Command, Flow, flow_header
from gradkiln.runtime.loader import load_object
from gradkiln.runtime.pool import Pool
from gradkiln.runtime.program import Program
from gradkiln.runtime.step_table import SizedTable
from gradkiln.runtime.storage import Storage, address_of
from gradkiln.runtime.team import Team

_FOLLOW = "gradkiln_follow", "gradkiln_follow_in_team"
# The members of `struct course` that are written most, as positions among its words.
_NEXT, _FIRST, _END = range(3)


@functools.lru_cache(maxsize=4)
def _followers(pool_code: bytes) -> tuple[Any, ...]:
    """Return the two functions that follow commands."""
    library = load_object(pool_code, _FOLLOW)
    return tuple(library.function(name, flow_header().functions[name]) for name in _FOLLOW)


class LoadedFlow:
    """The commands of a program as an array of `struct command`, and the functions that follow them."""

    def __init__(self, program: Program, flow: Flow) -> None:
        self.program, self.flow = program, flow
        self.follow, self.follow_in_team = _followers(program.pool_code)
        self.commands = np.array(list(flow.commands), flow_header().structs["command"])
        # The numbers of the results that get their memory in the course of a call.
        self.late = {base - program.inputs for base in flow.allocated()} & set(range(len(program.results)))


class Course:
    """A `struct course` for one call at a time, on the steps at an address. It pauses after `patience` seconds."""

    def __init__(self, loaded: LoadedFlow, steps: int, sized: SizedTable | None, patience: float) -> None:
        program, flow = loaded.program, loaded.flow
        self._loaded = loaded
        self._arena = program.inputs + len(program.results) + len(program.constants)
        self.bases = np.zeros(self._arena + 1 + flow.bases, np.uint64)
        self._counters = np.zeros(len(flow.commands), np.int64)
        self._struct = np.zeros(1, flow_header().structs["course"])
        members = {
            "harmless": flow.harmless,
            "patience": int(1e9 * patience),
            "commands": address_of(loaded.commands),
            "counters": address_of(self._counters),
            "bases": address_of(self.bases),
            "steps": steps,
        }
        if sized:
            members |= zip(("sizes", "values", "own_steps", "references"), sized.arguments, strict=True)
        for name, value in members.items():
            self._struct[name] = value
        self._address = address_of(self._struct)
        self._words: Any = self._struct.view(np.uint64).data
        self._given: Any = self.bases[: self._arena + 1].view(np.uint8).data
        self._sources = {number: recycling.Results(program.results[number].dtype, 0) for number in loaded.late}
        self._segments: dict[int, recycling.Segment] = {}
        self._segment_bases = [base for base in flow.allocated() if base > self._arena]
        # The late results that have elements, by their numbers.
        self.results: dict[int, Storage] = {}

    def begin(self, bases: bytes) -> None:
        """Get ready to follow all the commands, on the bases up to the arena."""
        self._given[:] = bases
        self._counters.fill(0)
        for base in self._segment_bases:
            # An empty segment is never allocated.
            self.bases[base] = self.bases[self._arena]
        self.confine(0, len(self._counters))

    def confine(self, first: int, end: int) -> None:
        """Go on from the command `first`, and be done on leaving those from there up to `end`."""
        words = self._words
        words[_NEXT] = words[_FIRST] = first
        words[_END] = end

    @contextlib.contextmanager
    def timed(self) -> Iterator[Array]:
        """Give an array to which native code adds the nanoseconds that each command takes."""
        times = np.zeros_like(self._counters)
        self._struct["times"] = address_of(times)
        try:
            yield times
        finally:
            self._struct["times"] = 0

    def advance(self, threads: Pool | Team, scratch: int) -> int:
        """Follow commands until native code must stop, and return the `Stop`."""
        if isinstance(threads, Team):
            return int(self._loaded.follow_in_team(self._address, threads.address, scratch))
        return int(self._loaded.follow(self._address, threads.run, threads.address, scratch))

    @property
    def next(self) -> int:
        """The number of the command to go on from."""
        return int(self._words[_NEXT])

    @property
    def command(self) -> Command:
        """The command to go on from."""
        return self._loaded.flow.commands[self.next]

    @property
    def is_harmless(self) -> bool:
        """Whether nothing has been written to an input so far."""
        return self.next < self._loaded.flow.harmless

    @property
    def failed_instruction(self) -> int:
        """The number of the size program's instruction that has failed."""
        return int(self._struct["failed"][0])

    def skip(self) -> None:
        """Pass over a command that the host has done."""
        self._words[_NEXT] += 1

    def allocate(self, base: int, nbytes: int) -> None:
        """Provide the memory that the present command asks for."""
        number = base - self._loaded.program.inputs
        if source := self._sources.get(number):
            source.count = nbytes // source.dtype.itemsize
            self.results[number] = source.take()
            self.bases[base] = self.results[number].address
        else:
            segment = self._segments[base] = recycling.take_segment(nbytes, self._segments.get(base))
            self.bases[base], nbytes = segment.address, segment.nbytes
        self._counters[self.next] = nbytes

    def finish(self) -> dict[int, Storage]:
        """Give the segments back, so that the next call takes the same ones, and hand the late results over."""
        if self._segments:
            recycling.idle_segments.extend(reversed(self._segments.values()))
            self._segments.clear()
        results, self.results = self.results, {}
        return results
