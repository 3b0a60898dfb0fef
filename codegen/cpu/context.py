"""What every CPU schedule is given, and what it gives back.

A schedule divides a kernel into independent, numbered *tasks*, and emits a function that does a range of them. The
thread pool gives each thread one range.
"""

from __future__ import annotations

from typing import NamedTuple

from gradkiln.codegen.cpu.emitter import Function, Module, Vec
from gradkiln.codegen.cpu.pointer import Pointer
from gradkiln.codegen.loops.kernel import Apply, Instruction, Kernel
from gradkiln.ir.ops import OPS
from gradkiln.ir.types import I64, U8

_INSTRUCTIONS_PER_CYCLE = 2


class Work(NamedTuple):
    """How many tasks a kernel has, and about how many cycles they take together. That decides how many threads help."""

    tasks: int
    cycles: float


def instruction_cost(value: Instruction) -> int:
    """Estimate the vector instructions that compute a value from its arguments."""
    return OPS[value.op].cost if isinstance(value, Apply) else 1


class KernelContext:
    """A kernel, and its function `i32 kernel(bases, references, first_task, end_task, scratch)`.

    That is a `kernel_function` of `runtime/pool.h`, and returns 0 unless a check fails. `scratch` is `SCRATCH_BYTES` of
    the thread's own memory. `params` are the kernel's pointers.
    """

    def __init__(self, module: Module, name: str, kernel: Kernel) -> None:
        self.kernel = kernel
        self.target = module.target
        self.varying_axes = kernel.varying_axes()
        self.fn = fn = Function(module, "i32", name, ("ptr", "ptr", "i64", "i64", "ptr"))
        bases = Pointer(fn, "%a0", I64)
        references = Pointer(fn, "%a1", I64)
        self.first_task = Vec(fn, "%a2", I64)
        self.end_task = Vec(fn, "%a3", I64)
        self.scratch = Pointer(fn, "%a4", U8)
        self.params: list[Pointer] = []
        for number, dtype in enumerate(kernel.params):
            # A reference is two words: an index into `bases`, and a byte offset from that address.
            base = (bases + (references + 2 * number).load()).load()
            offset = (references + (2 * number + 1)).load()
            self.params.append(Pointer(fn, fn.assign(f"inttoptr {base + offset} to ptr"), dtype))

    def instructions(self) -> int:
        """Estimate the instructions that evaluate and store one vector of points."""
        return sum(map(instruction_cost, self.kernel.values)) + len(self.kernel.stores)

    def cycles_per_vector(self) -> float:
        """Estimate the time that those instructions take."""
        return self.instructions() / _INSTRUCTIONS_PER_CYCLE
