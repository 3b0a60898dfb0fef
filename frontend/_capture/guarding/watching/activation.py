"""The record of one watched frame, and the `Depth` to which code that is not watched may read its arguments."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable
from types import FrameType
from typing import Any

from gradkiln._capture.guarding.watching.bytecode import Instruction, instructions_of
from gradkiln._capture.guarding.watching.stack import Slots
from gradkiln._capture.guarding.watching.trust import Author

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Depth(enum.IntEnum):
    """How far code that is not watched may look into an object that it is handed."""

    # It keeps the object, or asks for its type.
    NOTHING = 0
    # It takes a container's elements, and does not look into them.
    ELEMENTS = 1
    # It looks through containers, as `==` and `repr` do. For objects written in Python it calls their special methods.
    CONTENTS = 2
    # It may read any attribute too.
    EVERYTHING = 3


class Activation:
    """One frame, from its call to its return or its next `yield`. Its `instruction` is under way."""

    def __init__(self, frame: FrameType, author: Author, caller: Activation | None) -> None:
        self.frame = frame
        self.author = author
        self.caller = caller
        self.is_library = author in (Author.LIBRARY, Author.OUTPUT)
        self.is_users = author in (Author.USER, Author.PACKAGE)
        self.is_installed = self.is_library or author is Author.PACKAGE
        self.slots = Slots(frame)
        self.instructions, first = instructions_of(frame.f_code)
        # The offsets of the instructions that can come next, if that is known.
        self.expected: frozenset[int] | None = None if frame.f_code.co_flags & _RESUMABLE else first
        self.instruction: Instruction | None = None
        # What to do once the instruction is over. Each is given the result, or `NULL` after an exception.
        self.after: list[Callable[[Any], object]] = []
        # If the instruction runs code that is not watched, how far that reads the results of watched callbacks.
        self.depth = Depth.NOTHING
        # Whether that code only writes output, as `print` and `logging` do. Nothing that it reads is then doubted.
        self.is_muted = False
        # The number of doubts and of ops on tensors when the instruction began.
        self.doubts = self.progress = 0
        # In the outermost frame of a library, the call's number of writes at its start. If that is the same at its
        # end, and its result is dropped, the library has only written output.
        self.earlier_writes: int | None = None

    @property
    def gives_one_result(self) -> bool:
        """Whether the present instruction leaves one object in the place of its operands. Loading a method does not."""
        return self.instruction is not None and self.instruction.result == self.instruction.start + 1

    def drops(self, result: object) -> bool:
        """Whether the frame ignores the result of the present instruction: it pops it, or returns it and it is None."""
        following = self.instruction.following if self.instruction else ""
        return following == "POP_TOP" or (result is None and following == "RETURN_VALUE")
