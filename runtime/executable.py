"""Runs a program as one native call."""

from __future__ import annotations

import struct
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradkiln.ir.ops.indexing import failure
from gradkiln.ir.types import Array, TensorType
from gradkiln.runtime.loader import load_object
from gradkiln.runtime.pool import current_pool
from gradkiln.runtime.program import SCRATCH_BYTES, Program
from gradkiln.runtime.storage import Storage, address_of, aligned_bytes

# A step's last result is usually still held when the next is made, so two buffers alternate.
_RECYCLED = 2


def _references(block: tuple[Array, int]) -> int:
    # Views of a result refer to the array that owns the bytes, not to the result.
    return sys.getrefcount(block[0]) + sys.getrefcount(block[0].base)


def _allocate(type: TensorType) -> tuple[Array, int]:
    array = aligned_bytes(type.nbytes).view(type.dtype.numpy)
    return array, address_of(array)


class _Results:
    """Memory for one result of a program, used again once nothing refers to it."""

    def __init__(self, type: TensorType) -> None:
        self.type = type
        self.blocks: list[tuple[Array, int]] = []
        self.unreferenced = 0

    def take(self) -> Storage:
        for block in self.blocks:
            if _references(block) == self.unreferenced:
                break
        else:
            block = _allocate(self.type)
            self.unreferenced = _references(block)
            self.blocks = [block, *self.blocks[: _RECYCLED - 1]]
        return Storage(block[0], self.type.dtype, block[1])


class _Workspace:
    """What one running call needs for itself: scratch memory, the arena, and sources of results."""

    def __init__(self, program: Program) -> None:
        self.memory = aligned_bytes(SCRATCH_BYTES + program.arena_bytes)
        self.scratch = address_of(self.memory)
        self.fixed_bases = [*map(address_of, program.constants), self.scratch + SCRATCH_BYTES]
        self.results = [_Results(type) for type in program.results]


class Executable:
    """A loaded program. Several threads may run it at once."""

    def __init__(self, program: Program) -> None:
        self.program = program
        symbols = dict.fromkeys(step.symbol for step in program.steps)
        self._library = load_object(program.code, symbols) if symbols else None
        self._references = np.array([n for step in program.steps for pair in step.references for n in pair], np.int64)
        rows, position = [], address_of(self._references)
        for step in program.steps:
            assert self._library is not None
            rows.append((self._library[step.symbol], position, step.tasks, step.parts))
            position += 16 * len(step.references)
        self._steps = np.array(rows, np.int64)
        self._steps_address = address_of(self._steps)
        self._pack = struct.Struct(f"{len(program.inputs) + len(program.results) + len(program.constants) + 1}Q").pack
        self._idle: list[_Workspace] = []

    def _load_pool(self) -> Any:
        return load_object(self.program.pool_code, ("gradkiln_run", "gradkiln_start", "gradkiln_stop"))

    def run(self, inputs: Sequence[int]) -> list[Storage]:
        """Run on the inputs at these addresses, which must not overlap if written, and return the results."""
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = _Workspace(self.program)
        try:
            results = [source.take() for source in workspace.results]
            bases = self._pack(*inputs, *[result.address for result in results], *workspace.fixed_bases)
            pool, steps = current_pool(self._load_pool), self.program.steps
            failed = pool.run(pool.address, self._steps_address, len(steps), bases, workspace.scratch)
            if failed:
                check = steps[failed - 1].failure
                assert check is not None
                value = int(workspace.memory[:8].view(np.int64)[0])
                raise failure(check.error, check.message, value, f" (at {check.location})" if check.location else "")
        finally:
            self._idle.append(workspace)
        return results
