"""Runs a program as one native call.

It is cut only at its collectives, where a size from data needs memory, and where it would keep Ctrl-C waiting.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import struct
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from gradkiln.ir.sizes import SizeError
from gradkiln.ir.types import Array
from gradkiln.runtime import recycling, signals
from gradkiln.runtime.course import Course, LoadedFlow
from gradkiln.runtime.distributed.world import world
from gradkiln.runtime.flow import Action, Stop
from gradkiln.runtime.loader import load_object
from gradkiln.runtime.pool import Pool, current_pool, pool_header
from gradkiln.runtime.program import SCRATCH_BYTES, Program
from gradkiln.runtime.size_program import Size, type_at, value_of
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
        "course",
        "results",
        "sizes",
        "steps",
        "threads",
        "values",
        "work",
    )

    def __init__(self, program: Program, table: StepTable, sizes: LoadedSizes | None, flow: LoadedFlow | None) -> None:
        self._program = program
        self._sized = sized = SizedTable(sizes) if sizes else None
        self.steps = (sized or table).address
        self.values: Sequence[int] = sized.values if sized else ()
        self.course = Course(flow, self.steps, sized, _PAUSE_SECONDS) if flow else None
        self.results = [recycling.Results(type.dtype, type.numel) for type in program.results]
        # The results whose counts `fit` replaces. One whose size comes from data is empty until the course replaces it.
        self._varying = []
        for number, (source, type) in enumerate(zip(self.results, program.results, strict=True)):
            if flow and number in flow.late:
                source.count = 0
            elif min(type.shape, default=0) < 0:
                self._varying.append((source, type.shape))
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


class Executable:
    """A loaded program. Several threads may run it at once."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._collectives = dict(program.collectives)
        symbols = dict.fromkeys(step.symbol for n, step in enumerate(program.steps) if n not in self._collectives)
        self._library = load_object(program.code, symbols) if symbols else {}
        kernels = [self._library[step.symbol] if step.symbol in symbols else 0 for step in program.steps]
        self._table = StepTable(program.steps, kernels)
        self._sizes = LoadedSizes(program, self._table) if program.sizes.instructions else None
        self._flow = LoadedFlow(program, program.flow) if program.flow else None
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
            frame = _Frame(self.program, self._table, self._sizes, self._flow)
        if sizes != frame.sizes:
            frame.fit(sizes)
        return frame

    def values(self, sizes: Sequence[int]) -> Sequence[int]:
        """Return the values of the size program, for `value_of` and `type_at`, or raise `SizeError`."""
        frame = self._take_frame(sizes)
        values = memoryview(bytes(frame.values)).cast("q")
        self._idle.append(frame)
        return values

    def _exchange(self, frame: _Frame, step: int, addresses: Sequence[int]) -> None:
        """Perform the collective that a step stands for. `addresses` are the bases."""
        planned = self._collectives[step]
        collective = planned._replace(operand=type_at(planned.operand, frame.values))
        references = self.program.steps[step].references
        places = [addresses[base] + value_of(offset, frame.values) for base, offset in references]
        world.exchange(collective, array_at(places[0], collective.operand), array_at(places[-1], collective.result))

    def _run_steps(self, frame: _Frame, first: int, end: int, bases: bytes, scratch: int) -> None:
        """Run the steps from `first` up to `end`."""
        pool, stride = frame.threads or current_pool(self._load_pool), self._table.stride
        stops = [number for number in self._collectives if first <= number < end] if self._collectives else ()
        for stop in (*stops, end):
            if failed := pool.run(pool.address, frame.steps + first * stride, stop - first, bases, scratch):
                raise self._failure(frame, first + failed - 1, scratch)
            if stop < end:
                self._exchange(frame, stop, self._bases.unpack(bases))
            first = stop + 1

    def _run_harmless(self, frame: _Frame, bases: bytes, scratch: int) -> int:
        """Run the steps that write to no input, up to the last pause, and let signal handlers run at each pause.

        The first call, and one with much more work than any before, pauses after every step, and times them to choose
        the pauses of later calls. Return the step to go on from.
        """
        known = self._pauses
        is_timed = frame.work > known.work
        first, pauses = 0, []
        last_pause = time.perf_counter()
        with signals.allowed():
            for end in range(1, self.program.harmless + 1) if is_timed else known.steps:
                self._run_steps(frame, first, end, bases, scratch)
                first = end
                now = time.perf_counter()
                if now - last_pause > _PAUSE_SECONDS or end - 1 in self._collectives:
                    pauses.append(end)
                    last_pause = now
        if is_timed:
            self._pauses = _Pauses(pauses, _OUTGROWN * frame.work)
        return first

    def _follow(self, frame: _Frame, course: Course, scratch: int) -> None:
        """Follow a course to its end, and do what native code leaves to its host."""
        while stop := course.advance(frame.threads or current_pool(self._load_pool), scratch):
            command = course.command
            if stop == Stop.CHECK_FAILED:
                raise self._failure(frame, command.number, scratch)
            if stop == Stop.SIZE_FAILED:
                raise RuntimeError(str(self.program.sizes.error(course.failed_instruction, frame.values)))
            if stop == Stop.NEEDS_HOST and command.action is Action.ALLOCATE:
                try:
                    course.allocate(command.number, value_of(command.size, frame.values))
                except MemoryError as error:
                    raise self._out_of_memory(error) from None
                continue
            # This is all that a pause is for.
            with signals.allowed() if course.is_harmless else contextlib.nullcontext():
                if stop == Stop.NEEDS_HOST:
                    self._exchange(frame, command.number, course.bases.tolist())
                    course.skip()

    def run(self, inputs: Sequence[int], sizes: Sequence[int] = (), values: list[int] | None = None) -> list[Storage]:
        """Run on the inputs at these addresses, which must not overlap if written, and return the results.

        `sizes` are the values of the symbols. If the program cannot take them, nothing is allocated or written.
        `values` gets those of the size program as the call leaves them, with the sizes that came from data.
        """
        frame = self._take_frame(sizes)
        try:
            results = [source.take() for source in frame.results]
        except MemoryError as error:
            raise self._out_of_memory(error) from None
        if late := self._run(frame, inputs, [result.address for result in results], values):
            return [late.get(number, result) for number, result in enumerate(results)]
        return results

    def run_into(
        self, inputs: Sequence[int], results: Sequence[int], sizes: Sequence[int], threads: Pool | Team | None
    ) -> None:
        """Do as `run` does, but put the results at these addresses, and use these threads if any are given."""
        if self._flow and self._flow.late:
            raise NotImplementedError("a result whose size comes from data cannot be given its memory beforehand")
        frame = self._take_frame(sizes)
        frame.threads = threads
        self._run(frame, inputs, results, None)

    def _out_of_memory(self, error: MemoryError) -> MemoryError:
        return MemoryError(f"{error} (the largest tensor is made at {self.program.largest or 'an unknown line'})")

    def _run(
        self, frame: _Frame, inputs: Sequence[int], results: Sequence[int], values: list[int] | None
    ) -> dict[int, Storage] | None:
        """Give the frame back in the end. Return the results that got their memory in the course of the call."""
        try:
            arena = recycling.take_arena(frame.arena_bytes)
        except MemoryError as error:
            raise self._out_of_memory(error) from None
        scratch, course = arena.address, frame.course
        bases = self._bases.pack(*inputs, *results, *self._constants, scratch + SCRATCH_BYTES)
        try:
            if course:
                course.begin(bases)
                self._follow(frame, course, scratch)
            else:
                pauses, most_work = self._pauses
                first = self._run_harmless(frame, bases, scratch) if pauses or frame.work > most_work else 0
                self._run_steps(frame, first, len(self.program.steps), bases, scratch)
            if values is not None:
                values[:] = frame.values
        finally:
            late = course.finish() if course else None
            recycling.idle_arenas.append(arena)
            frame.threads = None
            self._idle.append(frame)
        return late

    def _failure(self, frame: _Frame, step: int, scratch: int) -> Exception:
        """A failed check has left its value at the start of the calling thread's scratch memory."""
        check = self.program.steps[step].failure
        assert check is not None
        return check.exception(ctypes.c_int64.from_address(scratch).value, frame.values)

    def stepper(self, buffers: Sequence[Array], arena: Array, sizes: Sequence[int] = ()) -> Stepper:
        """Return what runs the program in pieces. `buffers` are the inputs and the results."""
        return Stepper(self, buffers, arena, sizes)


class Stepper:
    """One call of a program, in pieces. Its kernels are those of the outermost graph, where a whole loop is one."""

    def __init__(self, executable: Executable, buffers: Sequence[Array], arena: Array, sizes: Sequence[int]) -> None:
        self._executable, self._frame = executable, executable._take_frame(sizes)
        self._bases = executable._bases.pack(*map(address_of, buffers), *executable._constants, address_of(arena))
        self._memory = aligned_bytes(SCRATCH_BYTES), *buffers, arena
        self._scratch = address_of(self._memory[0])
        if self._frame.course:
            self._frame.course.begin(self._bases)

    def _follow(self, course: Course, first: int, end: int) -> None:
        course.confine(first, end)
        self._executable._follow(self._frame, course, self._scratch)

    def __call__(self, first: int, count: int) -> None:
        """Run so many kernels."""
        executable, frame = self._executable, self._frame
        if frame.course:
            self._follow(frame.course, *(executable.program.starts[kernel] for kernel in (first, first + count)))
        else:
            executable._run_steps(frame, first, first + count, self._bases, self._scratch)

    def command(self, number: int) -> int:
        """Do one command of a flow, and return the number of the next."""
        course = self._frame.course
        assert course is not None
        self._follow(course, number, number + 1)
        return course.next

    def timed(self) -> Array:
        """Follow a flow anew from its start, and return the nanoseconds that each command took in all."""
        course = self._frame.course
        assert course is not None
        course.finish()
        course.begin(self._bases)
        with course.timed() as times:
            self._follow(course, 0, len(times))
        return times

    def value(self, size: Size) -> int:
        """Return the number that a size stands for at present."""
        return value_of(size, self._frame.values)

    def address(self, base: int, offset: Size) -> int:
        """Return the address that a reference stands for at present."""
        course = self._frame.course
        return int((course.bases if course else self._executable._bases.unpack(self._bases))[base]) + self.value(offset)
