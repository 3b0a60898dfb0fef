"""The commands of a program with branches, loops or sizes from data, as plain data.

`codegen/cpu/flow.c` follows them.
"""

from __future__ import annotations

import enum
import functools
from typing import NamedTuple

from gradkiln.runtime.header import Header, read_header
from gradkiln.runtime.size_program import Size


@functools.cache
def flow_header() -> Header:
    """Return `flow.h`, which defines the memory of commands and the functions that follow them."""
    return read_header("flow.h")


class Action(enum.IntEnum):
    """What a command does. Its *address* is `offset` bytes from its `base`."""

    # Run the step `number`, whose time grows with `size`.
    RUN = 0
    # Have the host perform the collective that the step `number` stands for.
    EXCHANGE = 1
    # Go to the command `number`: always, or if the bool at the address is false.
    JUMP = 2
    BRANCH = 3
    # Begin the next of `size` trips, from the first row or from the last. If none is left, go to the command `number`.
    TRIP = 4
    TRIP_BACKWARD = 5
    # Point the base `number` at this trip's row. The rows start at the address, and each has `size` bytes.
    ROW = 6
    # Evaluate the stage of the size program that begins with the instruction `number`, for the int64 at the address.
    READ = 7
    # Write `size` steps anew from the values of the size program, beginning with the step `number`.
    FIT = 8
    # Have the host point the base `number` at `size` bytes, unless it has provided as many in this call.
    ALLOCATE = 9


class Stop(enum.IntEnum):
    """Why native code has returned to its host."""

    DONE = 0
    PAUSED = 1
    NEEDS_HOST = 2
    CHECK_FAILED = 3
    SIZE_FAILED = 4


class Command(NamedTuple):
    """An action, which says what the rest means."""

    action: Action
    number: int
    base: int = 0
    offset: Size = 0
    size: Size = 0


class Flow(NamedTuple):
    """The commands, and how many `bases` they add after the arena: the rows of scans, and segments.

    A segment holds the temporaries whose sizes follow from one size in the data. The first `harmless` commands write
    to no input, and no later one jumps back to them.
    """

    commands: tuple[Command, ...] = ()
    bases: int = 0
    harmless: int = 0

    def allocated(self) -> set[int]:
        """Return the bases that get their memory in the course of a call. They are segments and results."""
        return {command.number for command in self.commands if command.action is Action.ALLOCATE}
