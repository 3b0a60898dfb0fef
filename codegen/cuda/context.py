"""What every CUDA schedule is given, and what it gives back."""

from __future__ import annotations

from typing import NamedTuple

from gradkiln.codegen.cuda.emitter import Function
from gradkiln.codegen.loops.kernel import Kernel
from gradkiln.ir.types import I32, I64
from gradkiln.runtime.cuda.program import BASE_SHIFT

_OFFSET_MASK = (1 << BASE_SHIFT) - 1


class Grid(NamedTuple):
    """How many blocks a launch has, and how many threads each."""

    blocks: int
    threads: int


class KernelContext:
    """A kernel, and its function `kernel(table, step, r0, r1, ...)`, which `runtime/cuda/program.py` describes.

    `params` are the kernel's pointers. Indices have 32 bits unless it `is_large`.
    """

    def __init__(self, kernel: Kernel, is_large: bool) -> None:
        self.kernel = kernel
        self.fn = Function(I64 if is_large else I32)
        self.table = self.fn.pointer("table", I64)
        # Each parameter arrives as a reference: the place of a base address in the table, and a byte offset from it.
        self.params = [
            self.fn.pointer(f"{self.table.ref}[r{number} >> {BASE_SHIFT}] + (r{number} & {_OFFSET_MASK})", dtype)
            for number, dtype in enumerate(kernel.params)
        ]

    def source(self) -> str:
        """Return the function's Python source."""
        references = "".join(f", r{number}" for number in range(len(self.params)))
        return f"def kernel(table, step{references}):\n{self.fn.body()}"
