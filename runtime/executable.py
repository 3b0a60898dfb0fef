"""Runs a program as one native call. It is cut only at its collectives, and where it would keep Ctrl-C waiting."""

from __future__ import annotations

import math
import struct
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradkiln.ir.sizes import SizeError
from gradkiln.ir.types import Array
from gradkiln.runtime import recycling, signals
from gradkiln.runtime.distributed.world import world
from gradkiln.runtime.loader import load_object
from gradkiln.runtime.pool import Pool, current_pool, pool_header
from gradkiln.runtime.program import SCRATCH_BYTES, Program
from gradkiln.runtime.size_program import type_at, value_of
from gradkiln.runtime.step_table import LoadedSizes, SizedTable, StepTable
from gradkiln.runtime.storage import Storage, address_of, aligned_bytes, array_at
from gradkiln.runtime.team import Team

# A long program returns to Python about this often, in seconds, so that Ctrl-C is answered.
_PAUSE_SECONDS = 0.1
# The pauses are chosen anew by a call with so many times the work of the one that chose them.
_OUTGROWN = 2


class _Pauses(NamedTuple):
    """The steps before which a call may be interrupted. They serve calls with at most so much `work`."""

    steps: Sequence[int]
    work: int


class _Frame:
    """What a running call has to itself: its steps and numbers at its `sizes`, and the sources of its results."""

    __slots__ = (
        "_program",
        "_sized",
        "_varying",
        "arena_bytes",
        "results",
        "sizes",
        "steps",
        "threads",
        "values",
        "work",
    )

    def __init__(self, program: Program, table: StepTable, sizes: LoadedSizes | None) -> None:
        self._program = program
        self._sized = sized = SizedTable(sizes) if sizes else None
        self.steps = (sized or table).address
        self.values: Sequence[int] = sized.values if sized else ()
        self.results = [recycling.Results(type.dtype, type.numel) for type in program.results]
        # The results whose counts `fit` replaces.
        shapes = (type.shape for type in program.results)
        self._varying = [pair for pair in zip(self.results, shapes, strict=True) if min(pair[1], default=0) < 0]
        self.sizes: tuple[int, ...] | None = None
        self.arena_bytes = self.work = 0
        # None stands for the process's pool.
        self.threads: Pool | Team | None = None

    def fit(self, sizes: Sequence[int]) -> None:
        """Get ready for a call at these sizes, or raise `SizeError`."""
        program, values = self._program, self.values
        self.sizes = None
        if self._sized:
            self._sized.fit(sizes)
        elif sizes:
            raise SizeError(f"the program has no symbols, but got the sizes {list(sizes)}")
        for source, shape in self._varying:
            source.count = math.prod([values[~size] if size < 0 else size for size in shape])
        self.arena_bytes, self.work = value_of(program.arena_bytes, values), value_of(program.work, values)
        self.sizes = tuple(sizes)


def _failed_value(scratch: Array) -> int:
    """Return the value that a failed check has left in the calling thread's scratch memory."""
    return int(scratch[:8].view(np.int64)[0])


class Executable:
    """A loaded program. Several threads may run it at once."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._collectives = dict(program.collectives)
        symbols = dict.fromkeys(step.symbol for n, step in enumerate(program.steps) if n not in self._collectives)
        self._library = load_object(program.code, symbols) if symbols else {}
        kernels = [self._library[step.symbol] if step.symbol in symbols else 0 for step in program.steps]
        self._table = StepTable(program.steps, kernels)
        self._sizes = LoadedSizes(program, self._table) if program.sizes.symbols else None
        self._bases = struct.Struct(f"{program.inputs + len(program.results) + len(program.constants) + 1}Q")
        self._constants = [address_of(constant) for constant in program.constants]
        self._idle: list[_Frame] = []
        self._pauses = _Pauses((), work=-1)

    def _load_pool(self) -> Any:
        return load_object(self.program.pool_code, pool_header().functions)

    def _take_frame(self, sizes: Sequence[int]) -> _Frame:
        """Return a frame for these sizes that no other call uses, or raise `SizeError`."""
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = _Frame(self.program, self._table, self._sizes)
        if sizes != frame.sizes:
            frame.fit(sizes)
        return frame

    def values(self, sizes: Sequence[int]) -> Sequence[int]:
        """Return the values of the size program, for `value_of` and `type_at`, or raise `SizeError`."""
        frame = self._take_frame(sizes)
        values = memoryview(bytes(frame.values)).cast("q")
        self._idle.append(frame)
        return values

    def _exchange(self, frame: _Frame, step: int, bases: bytes) -> None:
        """Perform the collective that a step stands for."""
        planned, addresses = self._collectives[step], self._bases.unpack(bases)
        collective = planned._replace(operand=type_at(planned.operand, frame.values))
        references = self.program.steps[step].references
        places = [addresses[base] + value_of(offset, frame.values) for base, offset in references]
        world.exchange(collective, array_at(places[0], collective.operand), array_at(places[-1], collective.result))

    def _run_steps(self, frame: _Frame, first: int, end: int, bases: bytes, scratch: int) -> int:
        """Run the steps from `first` up to `end`. Return 0, or 1 + the number of the step whose check failed."""
        pool, stride = frame.threads or current_pool(self._load_pool), self._table.stride
        stops = [number for number in self._collectives if first <= number < end] if self._collectives else ()
        for stop in (*stops, end):
            if failed := pool.run(pool.address, frame.steps + first * stride, stop - first, bases, scratch):
                return first + int(failed)
            if stop < end:
                self._exchange(frame, stop, bases)
            first = stop + 1
        return 0

    def _run_harmless(self, frame: _Frame, bases: bytes, scratch: int) -> tuple[int, int]:
        """Run the steps that write to no input, up to the last pause, and let signal handlers run at each pause.

        The first call, and one with much more work than any before, pauses after every step, and times them to choose
        the pauses of later calls. Return the step to go on from, and what `_run_steps` returns.
        """
        known = self._pauses
        is_timed = frame.work > known.work
        first, pauses = 0, []
        last_pause = time.perf_counter()
        with signals.allowed():
            for end in range(1, self.program.harmless + 1) if is_timed else known.steps:
                if failed := self._run_steps(frame, first, end, bases, scratch):
                    return end, failed
                first = end
                now = time.perf_counter()
                if now - last_pause > _PAUSE_SECONDS or end - 1 in self._collectives:
                    pauses.append(end)
                    last_pause = now
        if is_timed:
            self._pauses = _Pauses(pauses, _OUTGROWN * frame.work)
        return first, 0

    def run(self, inputs: Sequence[int], sizes: Sequence[int] = ()) -> list[Storage]:
        """Run on the inputs at these addresses, which must not overlap if written, and return the results.

        `sizes` are the values of the symbols. If the program cannot take them, nothing is allocated or written.
        """
        frame = self._take_frame(sizes)
        try:
            results = [source.take() for source in frame.results]
        except MemoryError as error:
            raise self._out_of_memory(error) from None
        self._run(frame, inputs, [result.address for result in results], sizes)
        return results

    def run_into(
        self, inputs: Sequence[int], results: Sequence[int], sizes: Sequence[int], threads: Pool | Team | None
    ) -> None:
        """Do as `run` does, but put the results at these addresses, and use these threads if any are given."""
        frame = self._take_frame(sizes)
        frame.threads = threads
        self._run(frame, inputs, results, sizes)

    def _out_of_memory(self, error: MemoryError) -> MemoryError:
        return MemoryError(f"{error} (the largest tensor is made at {self.program.largest or 'an unknown line'})")

    def _run(self, frame: _Frame, inputs: Sequence[int], results: Sequence[int], sizes: Sequence[int]) -> None:
        try:
            arena = recycling.take_arena(frame.arena_bytes)
        except MemoryError as error:
            raise self._out_of_memory(error) from None
        bases = self._bases.pack(*inputs, *results, *self._constants, arena.address + SCRATCH_BYTES)
        pauses, most_work = self._pauses
        first, failed = self._run_harmless(frame, bases, arena.address) if pauses or frame.work > most_work else (0, 0)
        failed = failed or self._run_steps(frame, first, len(self.program.steps), bases, arena.address)
        value = _failed_value(arena.memory) if failed else 0
        recycling.idle_arenas.append(arena)
        frame.threads = None
        self._idle.append(frame)
        if failed:
            raise self._failure(failed - 1, value, sizes)

    def _failure(self, step: int, value: int, sizes: Sequence[int]) -> Exception:
        check = self.program.steps[step].failure
        assert check is not None
        return check.exception(value, self.values(sizes) if sizes else ())

    def stepper(self, buffers: Sequence[Array], arena: Array, sizes: Sequence[int] = ()) -> Callable[[int, int], None]:
        """Return `run(first, count)`, which runs some of the steps. `buffers` are the inputs and the results."""
        bases = self._bases.pack(*map(address_of, buffers), *self._constants, address_of(arena))
        frame, scratch = self._take_frame(sizes), aligned_bytes(SCRATCH_BYTES)
        address = address_of(scratch)

        def run(first: int, count: int) -> None:
            if failed := self._run_steps(frame, first, first + count, bases, address):
                raise self._failure(failed - 1, _failed_value(scratch), sizes)

        # `bases` has only their addresses.
        vars(run)["memory"] = *buffers, arena
        return run
