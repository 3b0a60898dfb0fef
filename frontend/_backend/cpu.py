"""The host's processor. Its data is NumPy's arrays, and NumPy evaluates its eager ops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradkiln._backend.interface import Backend, Runner
from gradkiln.ir.graph import Graph
from gradkiln.ir.interpreter import evaluate
from gradkiln.ir.op import Op
from gradkiln.ir.types import Array, DType
from gradkiln.runtime.program import Program
from gradkiln.runtime.storage import CPU, Storage, address_of, aligned_copy


class CpuBackend(Backend):
    """Generates code with LLVM, which is imported on first use, and runs it on the thread pool."""

    device = CPU
    data_type = np.ndarray

    def build(self, planned: Graph) -> Program:
        """Generate code for this very processor."""
        from gradkiln.codegen.cpu.backend import build_program
        from gradkiln.codegen.cpu.target import host_target

        return build_program(planned, host_target())

    def load(self, program: Program) -> Runner:
        """Link the program into this process."""
        from gradkiln.runtime.executable import Executable

        run = Executable(program).run
        return lambda addresses, sizes=(), on_host=(): run(addresses, sizes)

    def evaluate(self, op: Op, operands: Sequence[Array], attrs: Mapping[str, Any]) -> Sequence[Array]:
        """Apply an op's NumPy meaning."""
        return evaluate(op, operands, attrs)

    def storage(self, data: Array, dtype: DType) -> Storage:
        """Return a storage over an array's memory."""
        return Storage(data, dtype)

    def address(self, data: Array) -> int:
        """Return the address of the first element."""
        return address_of(data)

    def overlaps(self, a: Array, b: Array) -> bool:
        """Whether two arrays share an element."""
        return bool(np.shares_memory(a, b))

    def contiguous(self, data: Array) -> Array:
        """Return the elements in row-major order, aligned, and in this machine's order of bytes."""
        flags = data.flags
        if flags.c_contiguous and flags.aligned and data.dtype.isnative:
            return data
        return aligned_copy(data)

    def copy(self, data: Array) -> Array:
        """Return the elements in new memory, which starts a cache line if it is large."""
        return aligned_copy(data)

    def assign(self, target: Array, data: Array) -> None:
        """Replace the elements of `target`."""
        np.copyto(target, data)

    def from_host(self, array: Array) -> Array:
        """Return the array itself."""
        return array

    def to_host(self, data: Array) -> Array:
        """Return the array itself."""
        return data
