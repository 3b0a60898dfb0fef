"""Calls whose results depend on hidden state, but which are cheap and harmless to repeat.

The guards simply make them again and check the result. Examples are a function under `functools.cache`, and
`os.getpid`.
"""

from __future__ import annotations

import abc
import sys
from typing import Any

from gradkiln._capture.guarding.watching.activation import Depth
from gradkiln._capture.guarding.watching.handing import Handing
from gradkiln._capture.guarding.watching.holders import Items
from gradkiln._capture.guarding.watching.natives import Native
from gradkiln._capture.guarding.watching.objects import (
    is_a,
    is_constant,
    is_hashed_by_identity,
)
from gradkiln._capture.guarding.watching.stack import NULL
from gradkiln._capture.guarding.watching.state import Recall, State
from gradkiln._core.modes import modes
from gradkiln._core.tensors import TensorBase

# These have no effect, and seldom change.
GETTERS = ("_thread.get_ident", "posix.getpid", "posix.getcwd", "posix.cpu_count", "sys.getrecursionlimit")


def _is_uncleared(function: Any, misses: int) -> bool:
    return bool(function.cache_info().misses >= misses)


def _leaves(operand: Any) -> list[Any]:
    return [leaf for element in operand for leaf in _leaves(element)] if type(operand) is tuple else [operand]


class Recalls:
    """Adds to the `recalls` of a state."""

    def __init__(self, state: State, handing: Handing) -> None:
        self._state = state
        self._handing = handing
        self._classes: set[tuple[type, type]] = set()

    def getter(self, native: Native) -> None:
        """Note a call of one of `GETTERS`."""
        state, line = self._state, self._state.line()
        function, path = getattr(sys.modules[native.name.partition(".")[0]], native.method), f"{native.name}()"
        state.afterwards(lambda result: state.recalls.append(Recall(function, (), {}, True, result, path, line)))

    def subclass_test(self, cls: Any, classes: Any) -> None:
        """Note an `issubclass`. One that fails may hold once a class is registered with an abstract one."""
        state = self._state
        if type(classes) is tuple:
            self._handing.hand(classes, Depth.ELEMENTS)
            for other in classes:
                self.subclass_test(cls, other)
        elif type(classes) is abc.ABCMeta and is_a(cls, type) and state.running.is_users:
            is_new = state.is_made(cls) or state.is_made(classes)
            if not (is_new or (cls, classes) in self._classes or issubclass(cls, classes)):
                self._classes.add((cls, classes))
                path = f"whether {cls.__name__} is a {classes.__name__}"
                state.recalls.append(Recall(issubclass, (cls, classes), {}, True, False, path, state.line()))

    def _has_written(self) -> bool:
        return self._state.writes > 0 or (modes.trace is not None and modes.trace.root.has_written())

    def _repeatable(self, operand: Any, path: str) -> Any:
        """Return an argument of a cached function as the guards will pass it."""
        state, plain = self._state, modes.trace.root.scalars.pin(operand) if modes.trace else operand
        if ref := state.refs.get(id(plain)):
            # The guards ask before the call's writes, and with a new argument the function then runs.
            if not ref.is_state and self._has_written():
                state.doubt(f"the cached function {path} is given {ref.path} after writes that it would not see")
        elif type(plain) is tuple and not is_constant(plain):
            return tuple(self._repeatable(element, path) for element in Items.of(plain).values)
        else:
            is_known = is_constant(plain) or state.is_internal(type(plain)) or is_a(plain, TensorBase)
            if is_hashed_by_identity(plain) and not is_known:
                state.doubt(f"the cached function {path} is given a new {type(plain).__name__} on each call")
            self._handing.hand(plain, Depth.EVERYTHING)
        return plain

    def cached(self, native: Native) -> None:
        """Note a call of a function under `functools.cache`, which runs eagerly."""
        state, (function, *operands) = self._state, native.args
        ref, line, grad_enabled = state.refs[id(function)], state.line(), modes.grad_enabled
        args = tuple(self._repeatable(operand, ref.path) for operand in operands)
        kwargs = {key: self._repeatable(operand, ref.path) for key, operand in native.kwargs.items()}
        given = [state.refs.get(id(operand)) for operand in _leaves((*args, *kwargs.values()))]
        is_state, path = all(other.is_state for other in given if other), f"{ref.path}(...)"
        is_private, autocast = state.running.is_library, modes.autocast

        def note(result: object) -> None:
            if result is NULL:
                state.doubt(f"the cached function {ref.path} raises, and so runs on each call")
                return
            if self._has_written():
                # After `cache_clear` it would run in the guards, too early.
                asked, whether = (function, function.cache_info().misses), f"whether {ref.path} keeps its cache"
                state.recalls.append(Recall(_is_uncleared, asked, {}, True, True, whether, line))
            state.reach(result, path, ref.via, is_state=is_state, is_private=is_private)
            state.recalls.append(Recall(function, args, kwargs, grad_enabled, result, path, line, is_state, autocast))

        state.afterwards(note)
