"""A program's steps in the form that the pool runs, and what they become at the sizes of one call."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradkiln.ir.sizes import SizeError
from gradkiln.runtime.loader import load_object
from gradkiln.runtime.pool import pool_header
from gradkiln.runtime.program import Program, Step
from gradkiln.runtime.size_program import sizes_header
from gradkiln.runtime.storage import address_of

_EVALUATE = "gradkiln_evaluate_sizes"


class StepTable:
    """Steps as the array of `struct step` that the pool runs. `kernels` has the address of each one's function."""

    def __init__(self, steps: Sequence[Step], kernels: Sequence[int]) -> None:
        structs = pool_header().structs
        pairs = [pair for step in steps for pair in step.references]
        self.references = np.zeros(len(pairs), structs["reference"])
        self.references["base"] = [base for base, _ in pairs]
        self.references["offset"] = [offset for _, offset in pairs]
        self.counts = counts = np.array([len(step.references) for step in steps], np.int64)
        self.steps = np.zeros(len(steps), structs["step"])
        self.steps["kernel"] = kernels
        self.steps["references"] = address_of(self.references) + (counts.cumsum() - counts) * self.references.itemsize
        self.steps["tasks"] = np.array([step.tasks for step in steps], np.int64)
        self.steps["parts"] = np.array([step.parts for step in steps], np.int64)
        self.address, self.stride = address_of(self.steps), self.steps.itemsize


@functools.lru_cache(maxsize=4)
def _evaluator(pool_code: bytes) -> Any:
    """Return the function that runs size programs.

    The running pool cannot be asked for it, since that may have come with an artifact that has none.
    """
    return load_object(pool_code, [_EVALUATE]).function(_EVALUATE, sizes_header().functions[_EVALUATE])


class LoadedSizes:
    """The size program of a program with symbols, as the `struct size_program` that fits its `table` to a call."""

    def __init__(self, program: Program, table: StepTable) -> None:
        structs = sizes_header().structs
        self.program, self.table = program.sizes, table
        self.evaluate = _evaluator(program.pool_code)
        self._instructions = np.array(list(program.sizes.instructions), structs["size_instruction"])
        members = {
            "symbol_count": len(program.sizes.symbols),
            "instruction_count": len(self._instructions),
            "instructions": address_of(self._instructions),
            "step_count": len(table.steps),
            "steps": table.address,
            "reference_counts": address_of(table.counts),
        }
        self._struct = np.zeros(1, structs["size_program"])
        for name, value in members.items():
            self._struct[name] = value
        self.address = address_of(self._struct)


class SizedTable:
    """The `values` of a size program and the steps at `address`, for one call at a time."""

    def __init__(self, sizes: LoadedSizes) -> None:
        self._sizes = sizes
        symbols, instructions, _ = sizes.program
        values = np.zeros(len(symbols) + len(instructions), np.int64)
        self._arrays = values, np.zeros_like(sizes.table.steps), np.zeros_like(sizes.table.references)
        # Those of `gradkiln_evaluate_sizes`.
        self.arguments = sizes.address, *map(address_of, self._arrays)
        self._write_symbols = struct.Struct(f"{len(symbols)}q").pack_into
        self.values: Any = values.data
        self.address = self.arguments[2]

    def fit(self, sizes: Sequence[int]) -> None:
        """Evaluate the size program, or raise `SizeError`."""
        program = self._sizes.program
        try:
            self._write_symbols(self.values, 0, *sizes)
        except struct.error:
            names = ", ".join(program.symbols)
            raise SizeError(f"expected a 64-bit integer for each of {names}, but got {list(sizes)}") from None
        if failed := self._sizes.evaluate(*self.arguments):
            raise program.error(failed - 1, self.values)
