"""A compiled program, as plain data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradkiln.ir.ops import OPS
from gradkiln.ir.ops.indexing import failure, with_limit
from gradkiln.ir.types import Array, TensorType
from gradkiln.runtime.flow import Flow
from gradkiln.runtime.size_program import NO_SIZES, Size, SizeProgram, value_of

# Each thread has this much memory for a kernel's private use, such as packed panels.
SCRATCH_BYTES = 1 << 20


class Failure(NamedTuple):
    """What to raise when a step's check fails. `limit` is the size that the message names, if that varies."""

    error: str
    message: str
    location: str
    limit: Size = 0

    def exception(self, value: int, values: Sequence[int] = ()) -> Exception:
        """Return the exception for the value that failed. `values` are those of the size program."""
        message = with_limit(self.message, value_of(self.limit, values))
        return failure(self.error, message, value, f" (at {self.location})" if self.location else "")


class Collective(NamedTuple):
    """A collective op of the IR, with its attributes and its operand's type."""

    op: str
    attrs: Mapping[str, Any]
    operand: TensorType

    @property
    def result(self) -> TensorType:
        """The type of the result."""
        return OPS[self.op].result_types([self.operand], self.attrs)[0]

    def __str__(self) -> str:
        settings = [f"{key}={value}" for key, value in self.attrs.items() if key != "ranks"]
        return f"{self.op}({', '.join([] if self.op == 'barrier' else [str(self.operand), *settings])})"


class Step(NamedTuple):
    """One launch of the function `symbol`, whose `tasks` are worth dividing among at most `parts` threads.

    A reference is the number of a base and a byte offset from it. The bases are the program's inputs, then its
    results, then its constants, then the arena, and last those of its flow. After a kernel's pointers come its size
    arguments, as offsets.
    """

    symbol: str
    references: tuple[tuple[int, Size], ...]
    tasks: Size
    parts: Size
    failure: Failure | None


def checked_steps(steps: Sequence[Step]) -> int:
    """Return how many steps there are up to the last check. Every write to an input comes after them."""
    return max((number for number, step in enumerate(steps, 1) if step.failure), default=0)


@dataclass(frozen=True)
class Program:
    """Steps over buffers, with the object files of their kernels and of the thread pool.

    The shapes of its results and of its collectives' operands hold a `Size` for each axis.
    """

    code: bytes
    pool_code: bytes
    steps: tuple[Step, ...]
    inputs: int
    results: tuple[TensorType, ...]
    constants: tuple[Array, ...]
    arena_bytes: Size
    # The line that makes the largest buffer, to blame if memory runs out.
    largest: str
    # How many steps come before the first that writes to an input.
    harmless: int
    # The steps that Python performs, by their numbers. The first reference is the operand, and the last the result.
    collectives: tuple[tuple[int, Collective], ...] = ()
    sizes: SizeProgram = NO_SIZES
    # A number that grows as the time of a call does.
    work: Size = 0
    # Without it, each step runs once, in order. With it, `harmless` and `work` mean nothing.
    flow: Flow | None = None
    # For running a graph kernel by kernel: the command with which each begins, and then the number of commands.
    starts: tuple[int, ...] = ()
