"""Runs a program as one native call. It is cut only at its collectives, and where it would keep Ctrl-C waiting."""

from __future__ import annotations

import struct
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradkiln.ir.types import Array, TensorType
from gradkiln.runtime import signals
from gradkiln.runtime.distributed.world import world
from gradkiln.runtime.loader import load_object
from gradkiln.runtime.pool import current_pool, pool_header
from gradkiln.runtime.program import SCRATCH_BYTES, Program, Step
from gradkiln.runtime.storage import Storage, address_of, aligned_bytes, array_at

# A step's last result is usually still held when the next is made, so two buffers alternate.
_RECYCLED = 2
# A long program returns to Python about this often, in seconds, so that Ctrl-C is answered.
_PAUSE_SECONDS = 0.1


def _allocate(type: TensorType) -> tuple[Array, int]:
    array = aligned_bytes(type.nbytes)
    return array, address_of(array)


class _Block:
    """Memory for a result. It is free once the array is gone that was last lent out."""

    __slots__ = ("address", "buffer", "lent")

    def __init__(self, type: TensorType) -> None:
        memory, self.address = _allocate(type)
        # NumPy lets a view refer past its parent to an array beneath that, but not to any other kind of buffer.
        self.buffer = memory.view(np.uint8).data
        self.lent: Callable[[], Array | None] = lambda: None


class _Results:
    """Memory for one result of a program, used again once nothing refers to it."""

    def __init__(self, type: TensorType) -> None:
        self.type = type
        self.blocks: list[_Block] = []

    def take(self) -> Storage:
        for block in self.blocks:
            if block.lent() is None:
                break
        else:
            block = _Block(self.type)
            self.blocks = [block, *self.blocks[: _RECYCLED - 1]]
        array: Array = np.frombuffer(block.buffer, self.type.dtype.numpy)
        block.lent = weakref.ref(array)
        return Storage(array, self.type.dtype, block.address)


class _Arena:
    """Scratch memory followed by the temporaries of one running call. All programs share the idle ones."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.memory = aligned_bytes(SCRATCH_BYTES + nbytes)
        self.address = address_of(self.memory)


_idle_arenas: list[_Arena] = []


def _take_arena(nbytes: int) -> _Arena:
    try:
        arena = _idle_arenas.pop()
    except IndexError:
        return _Arena(nbytes)
    return arena if arena.nbytes >= nbytes else _Arena(nbytes)


class _StepTable:
    """Steps as the array of `struct step` that the pool runs. `kernels` has the address of each one's function."""

    def __init__(self, steps: Sequence[Step], kernels: Sequence[int]) -> None:
        structs = pool_header().structs
        pairs = [pair for step in steps for pair in step.references]
        self._references = np.zeros(len(pairs), structs["reference"])
        self._references["base"] = [base for base, _ in pairs]
        self._references["offset"] = [offset for _, offset in pairs]
        counts = np.array([len(step.references) for step in steps], np.uint64)
        self._steps = np.zeros(len(steps), structs["step"])
        self._steps["kernel"] = kernels
        self._steps["references"] = (
            address_of(self._references) + (counts.cumsum() - counts) * self._references.itemsize
        )
        self._steps["tasks"] = [step.tasks for step in steps]
        self._steps["parts"] = [step.parts for step in steps]
        self.address, self.stride = address_of(self._steps), self._steps.itemsize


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
        self._table = _StepTable(program.steps, kernels)
        self._bases = struct.Struct(f"{program.inputs + len(program.results) + len(program.constants) + 1}Q")
        self._constants = [address_of(constant) for constant in program.constants]
        # Each running call has its own sources of results.
        self._idle: list[list[_Results]] = []
        # The steps before which a call may be interrupted, once its first has been timed.
        self._pauses: list[int] | None = None

    def _load_pool(self) -> Any:
        return load_object(self.program.pool_code, pool_header().functions)

    def _exchange(self, step: int, bases: bytes) -> None:
        """Perform the collective that a step stands for."""
        collective, addresses = self._collectives[step], self._bases.unpack(bases)
        places = [addresses[base] + offset for base, offset in self.program.steps[step].references]
        world.exchange(collective, array_at(places[0], collective.operand), array_at(places[-1], collective.result))

    def _run_steps(self, first: int, end: int, bases: bytes, scratch: int) -> int:
        """Run the steps from `first` up to `end`. Return 0, or 1 + the number of the step whose check failed."""
        pool, table = current_pool(self._load_pool), self._table
        for stop in (*(number for number in self._collectives if first <= number < end), end):
            if failed := pool.run(pool.address, table.address + first * table.stride, stop - first, bases, scratch):
                return first + int(failed)
            if stop < end:
                self._exchange(stop, bases)
            first = stop + 1
        return 0

    def _run_harmless(self, bases: bytes, scratch: int) -> tuple[int, int]:
        """Run the steps that write to no input, up to the last pause, and let signal handlers run at each pause.

        The first call pauses after every step, and times them to choose the pauses of later calls. Return the step
        to go on from, and what `_run_steps` returns.
        """
        ends = range(1, self.program.harmless + 1) if self._pauses is None else self._pauses
        first, pauses = 0, []
        last_pause = time.perf_counter()
        with signals.allowed():
            for end in ends:
                if failed := self._run_steps(first, end, bases, scratch):
                    return end, failed
                first = end
                now = time.perf_counter()
                if now - last_pause > _PAUSE_SECONDS or end - 1 in self._collectives:
                    pauses.append(end)
                    last_pause = now
        if self._pauses is None:
            self._pauses = pauses
        return first, 0

    def run(self, inputs: Sequence[int]) -> list[Storage]:
        """Run on the inputs at these addresses, which must not overlap if written, and return the results."""
        program = self.program
        try:
            sources = self._idle.pop()
        except IndexError:
            sources = [_Results(type) for type in program.results]
        try:
            results = [source.take() for source in sources]
            arena = _take_arena(program.arena_bytes)
        except MemoryError as error:
            raise MemoryError(
                f"{error} (the largest tensor is made at {program.largest or 'an unknown line'})"
            ) from None
        addresses = [result.address for result in results]
        bases = self._bases.pack(*inputs, *addresses, *self._constants, arena.address + SCRATCH_BYTES)
        first, failed = (0, 0) if self._pauses == [] else self._run_harmless(bases, arena.address)
        failed = failed or self._run_steps(first, len(program.steps), bases, arena.address)
        value = _failed_value(arena.memory) if failed else 0
        _idle_arenas.append(arena)
        self._idle.append(sources)
        if failed:
            raise self._failure(failed - 1, value)
        return results

    def _failure(self, step: int, value: int) -> Exception:
        check = self.program.steps[step].failure
        assert check is not None
        return check.exception(value)

    def stepper(self, buffers: Sequence[Array], arena: Array) -> Callable[[int, int], None]:
        """Return `run(first, count)`, which runs some of the steps. `buffers` are the inputs and the results."""
        bases = self._bases.pack(*map(address_of, buffers), *self._constants, address_of(arena))
        scratch = aligned_bytes(SCRATCH_BYTES)
        address = address_of(scratch)

        def run(first: int, count: int) -> None:
            if failed := self._run_steps(first, first + count, bases, address):
                raise self._failure(failed - 1, _failed_value(scratch))

        return run
