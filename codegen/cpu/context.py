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
from gradkiln.runtime.pool import pool_header

_INSTRUCTIONS_PER_CYCLE = 2


class Work(NamedTuple):
    """How many tasks a kernel has, and about how many cycles they take together. That decides how many threads help."""

    tasks: int
    cycles: float


def instruction_cost(value: Instruction) -> int:
    """Estimate the vector instructions that compute a value from its arguments."""
    return OPS[value.op].cost if isinstance(value, Apply) else 1


def _member_of_reference(references: Pointer, number: int, name: str) -> Vec:
    """Load a member from an array of the `struct reference` of `runtime/pool.h`, whose members are all `int64_t`."""
    struct = pool_header().structs["reference"]
    assert struct.fields is not None
    offset = number * struct.itemsize + struct.fields[name][1]
    return (references + offset // I64.itemsize).load()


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
            base = (bases + _member_of_reference(references, number, "base")).load()
            offset = _member_of_reference(references, number, "offset")
            self.params.append(Pointer(fn, fn.assign(f"inttoptr {base + offset} to ptr"), dtype))

    def instructions(self) -> int:
        """Estimate the instructions that evaluate and store one vector of points."""
        return sum(map(instruction_cost, self.kernel.values)) + len(self.kernel.stores)

    def cycles_per_vector(self) -> float:
        """Estimate the time that those instructions take."""
        return self.instructions() / _INSTRUCTIONS_PER_CYCLE
