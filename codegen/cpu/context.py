"""What every CPU schedule is given, and what it gives back.

A schedule divides a kernel into independent, numbered *tasks*, and emits a function that does a range of them. The
thread pool gives each thread a few ranges, and never enters a kernel that has no tasks.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import NamedTuple

from gradkiln.codegen.cpu.emitter import Function, Module, Vec
from gradkiln.codegen.cpu.pointer import Pointer
from gradkiln.codegen.loops.builder import unravel
from gradkiln.codegen.loops.kernel import Apply, Axes, Instruction, Kernel
from gradkiln.ir.ops import OPS
from gradkiln.ir.sizes import Dim, is_symbolic, possible
from gradkiln.ir.types import I64, U8
from gradkiln.runtime.pool import pool_header

_INSTRUCTIONS_PER_CYCLE = 2
_COST_RESOLUTION = 1024


class Work(NamedTuple):
    """How many tasks a kernel has, and about how many cycles they take together. That decides how many threads help."""

    tasks: Dim
    cycles: Dim


def scaled(count: Dim, factor: float) -> Dim:
    """Return about `count * factor`, such as the cycles of so many points. Sizes have only integer arithmetic."""
    ratio = Fraction(round(factor * _COST_RESOLUTION), _COST_RESOLUTION)
    return count * ratio.numerator // ratio.denominator


def instruction_cost(value: Instruction) -> int:
    """Estimate the vector instructions that compute a value from its arguments."""
    return OPS[value.op].cost if isinstance(value, Apply) else 1


def _member_of_reference(number: int, name: str) -> int:
    """Return the position of a member in an array of `runtime/pool.h`'s `struct reference`, seen as of `int64_t`."""
    struct = pool_header().structs["reference"]
    assert struct.fields is not None
    return int(number * struct.itemsize + struct.fields[name][1]) // I64.itemsize


class _KernelFunction(Function):
    """A `kernel_function` of `runtime/pool.h`. Among its references, the sizes follow so many `pointers`."""

    def __init__(self, module: Module, name: str, pointers: int) -> None:
        super().__init__(module, "i32", name, ("ptr", "ptr", "i64", "i64", "ptr"))
        self._pointers = pointers

    def _receive_size(self, register: Vec) -> None:
        position = _member_of_reference(self._pointers + len(self.sizes), "offset")
        self._entry += [
            f"  {register.ref}.address = getelementptr i64, ptr %a1, i64 {position}",
            f"  {register.ref} = load i64, ptr {register.ref}.address",
        ]


class KernelContext:
    """A kernel, and its function `i32 kernel(bases, references, first_task, end_task, scratch)`.

    That is a `kernel_function` of `runtime/pool.h`, and returns 0 unless a check fails. `scratch` is `SCRATCH_BYTES` of
    the thread's own memory. `params` are the kernel's pointers.
    """

    def __init__(self, module: Module, name: str, kernel: Kernel) -> None:
        self.kernel = kernel
        self.target = module.target
        self.varying_axes = kernel.varying_axes()
        fn: Function = _KernelFunction(module, name, len(kernel.params))
        self.fn = fn
        bases = Pointer(fn, "%a0", I64)
        references = Pointer(fn, "%a1", I64)
        self.first_task = Vec(fn, "%a2", I64)
        self.end_task = Vec(fn, "%a3", I64)
        self.scratch = Pointer(fn, "%a4", U8)
        self.params: list[Pointer] = []
        for number, dtype in enumerate(kernel.params):
            base = (bases + (references + _member_of_reference(number, "base")).load()).load()
            offset = (references + _member_of_reference(number, "offset")).load()
            self.params.append(Pointer.at(base + offset, dtype))

    def for_version(self, kernel: Kernel) -> KernelContext:
        """Return the context for a kernel with the same parameters, whose code goes into the same function."""
        other = copy.copy(self)
        other.kernel, other.varying_axes = kernel, kernel.varying_axes()
        return other

    @property
    def sizes(self) -> list[Dim]:
        """The symbolic sizes that the code so far uses. Each is the `offset` of a reference, after the pointers'."""
        return list(self.fn.sizes)

    @contextmanager
    def task_loop(self, axes: Axes) -> Iterator[dict[int, Vec]]:
        """Run the enclosed code for each task of the range, with its index along each of `axes`. The last runs fastest.

        To divide by a symbolic size takes longer than a short task, so such indices are counted up from the first
        task's: the fastest by a loop, which lets LLVM turn its multiplications into additions.
        """
        fn = self.fn
        long_axes = {axis: size for axis, size in axes.items() if possible(size != 1)}
        if not is_symbolic(tuple(long_axes.values())[1:]):
            with fn.loop(self.first_task, self.end_task) as task:
                yield dict.fromkeys(axes, fn.constant(0)) | unravel(task, long_axes)
            return
        *outer, fastest = long_axes
        counters = {axis: fn.variable(index) for axis, index in unravel(self.first_task, long_axes).items()}
        left = fn.variable(self.end_task - self.first_task)
        with fn.repeat(lambda: left.get() > 0):
            indices = dict.fromkeys(axes, fn.constant(0)) | {axis: counter.get() for axis, counter in counters.items()}
            start = indices[fastest]
            stop = (start + left.get()).at_most(axes[fastest])
            with fn.loop(start, stop) as index:
                yield indices | {fastest: index}
            left.set(left.get() - (stop - start))
            counters[fastest].set(fn.constant(0))
            carry = fn.constant(1)
            for axis in reversed(outer):
                following = indices[axis] + carry
                wraps = following.eq(axes[axis])
                counters[axis].set(wraps.select(0, following))
                carry = wraps.convert("zext", I64)

    def instructions(self) -> int:
        """Estimate the instructions that evaluate and store one vector of points."""
        return sum(map(instruction_cost, self.kernel.values)) + len(self.kernel.stores)

    def cycles_per_vector(self) -> float:
        """Estimate the time that those instructions take."""
        return self.instructions() / _INSTRUCTIONS_PER_CYCLE
