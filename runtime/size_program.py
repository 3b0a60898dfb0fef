"""Size programs, as plain data. One turns the values of a program's symbols into every number that depends on them.

It fills an array of values: first come the symbols, and then one for each instruction. `codegen/cpu/sizes.c` runs it.
The instructions that must wait for a size from data are a *stage*, and the rest are stage 0.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from gradkiln.ir.sizes import SizeError
from gradkiln.ir.types import TensorType
from gradkiln.runtime.header import Header, read_header

# A number from 0 up stands for itself, and `~k` for the value `k` of the size program.
Size: TypeAlias = int
# Arithmetic fails if an operand or a result has a larger magnitude.
LARGEST = (1 << 62) - 1


@functools.cache
def sizes_header() -> Header:
    """Return `sizes.h`, which defines the memory of a size program and the function that runs it."""
    return read_header("sizes.h")


class Operation(enum.IntEnum):
    """What an instruction does. Division rounds down and needs a positive divisor. A requirement gives its `left`."""

    ADD = 0
    SUBTRACT = 1
    MULTIPLY = 2
    DIVIDE = 3
    MINIMUM = 4
    MAXIMUM = 5
    REQUIRE_AT_LEAST = 6
    REQUIRE_AT_MOST = 7
    REQUIRE_OTHER = 8
    # The instructions up to the next of these belong to the stage `left`. A stage's first has the size that was read.
    STAGE = 9


class Instruction(NamedTuple):
    """An operation on two sizes, and the number of the message that says why it may fail."""

    operation: Operation
    left: Size
    right: Size
    message: int


class SizeProgram(NamedTuple):
    """The names of the symbols, and the instructions. A `{}` in a message stands for the left operand that failed."""

    symbols: tuple[str, ...] = ()
    instructions: tuple[Instruction, ...] = ()
    messages: tuple[str, ...] = ()

    def error(self, number: int, values: Sequence[int]) -> SizeError:
        """Return what to raise when the instruction `number` has failed, and left these values."""
        message = self.messages[self.instructions[number].message]
        if "{}" in message:
            return SizeError(message.replace("{}", str(values[len(self.symbols) + number])))
        where = ", ".join(f"{name} = {value}" for name, value in zip(self.symbols, values, strict=False))
        return SizeError(f"{message}, with {where}" if where else message)


# That of a program without symbols.
NO_SIZES = SizeProgram()


def value_of(size: Size, values: Sequence[int]) -> int:
    """Return the number that a size stands for."""
    return values[~size] if size < 0 else size


def type_at(type: TensorType, values: Sequence[int]) -> TensorType:
    """Return a type whose shape holds sizes with the numbers that they stand for."""
    return TensorType(type.dtype, tuple([values[~size] if size < 0 else size for size in type.shape]))
