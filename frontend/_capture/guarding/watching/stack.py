"""Reads and replaces the variables and the operand stack of a frame that is paused in a trace function.

CPython has no interface for the stack. Both lie in one array of pointers, whose place is found by probing a frame with
known contents, so that no layout of any version is written down here.
"""

from __future__ import annotations

import _ctypes
import ctypes
import inspect
import sys
from types import CellType, FrameType, FunctionType
from typing import Any

from gradkiln._capture.guarding.watching.holders import member
from gradkiln._core.modes import CompileError

_WORD = ctypes.sizeof(ctypes.c_size_t)
_Words = ctypes.c_size_t * (1 << 24)
# A frame object points to the interpreter's frame from the word after its caller.
_LINK = object.__basicsize__ + _WORD
_PROBED_WORDS = 12
# From Python 3.14 the low bits of a slot are a tag. With one set the reference is borrowed, and with both the slot
# holds a small integer and no object.
_TAG = 3
_object_at: Any = vars(_ctypes)["PyObj_FromPtr"]
_add_reference = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))
_drop_reference = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_DecRef", ctypes.pythonapi))

# The content of a slot that holds no object.
NULL: Any = object()


def _words_of(frame: FrameType) -> Any:
    return _Words.from_address(ctypes.c_size_t.from_address(id(frame) + _LINK).value)


def _probe(marker: object) -> tuple[int, int]:
    """Return the words of a frame that hold its function and its first variable."""
    words = [word & ~_TAG for word in _words_of(sys._getframe())[:_PROBED_WORDS]]
    if id(_probe) not in words or id(marker) not in words:
        raise CompileError(f"gradkiln cannot follow the frames of Python {sys.version}")
    return words.index(id(_probe)), words.index(id(marker))


_FUNCTION, _FIRST_SLOT = _probe(object())


class Slots:
    """A frame's variables, followed by its stack. Valid until the frame returns or yields."""

    __slots__ = ("_words",)

    def __init__(self, frame: FrameType) -> None:
        self._words = _words_of(frame)

    def function(self) -> FunctionType:
        """Return the function that the frame runs."""
        function: FunctionType = _object_at(self._words[_FUNCTION] & ~_TAG)
        return function

    def between(self, start: int, end: int) -> list[Any]:
        """Return some slots, which must lie below the top of the stack."""
        words = self._words[_FIRST_SLOT + start : _FIRST_SLOT + end]
        return [_object_at(word & ~_TAG) if word > _TAG and word & _TAG != _TAG else NULL for word in words]

    def replace(self, slot: int, obj: object) -> None:
        """Put another object in a slot that holds one. The slot owns a reference, unless its tag says otherwise."""
        word = self._words[_FIRST_SLOT + slot]
        _add_reference(obj)
        self._words[_FIRST_SLOT + slot] = id(obj)
        if not word & _TAG:
            _drop_reference(_object_at(word))


def arguments_of(frame: FrameType) -> list[Any]:
    """Return the arguments of a frame that has just started, with `*args` and `**kwargs` unpacked."""
    code, found = frame.f_code, list[Any]()
    named = code.co_argcount + code.co_kwonlyargcount
    packed = (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
    for position, argument in enumerate(Slots(frame).between(0, named + packed)):
        if type(argument) is CellType and code.co_varnames[position] in code.co_cellvars:
            argument = member(argument, "cell_contents")
        if position >= named and type(argument) in (tuple, dict):
            found += argument.values() if type(argument) is dict else argument
        elif argument is not NULL:
            found.append(argument)
    return found
