"""Calls of native code that the watcher has no exact model of. All that is known is whether it is pure.

The result of a pure function depends only on its arguments, so reading all of those guards it. That of any other is
doubted.
"""

from __future__ import annotations

import functools
import io
import types
from collections.abc import Sequence
from typing import Any

from gradkiln._capture.guarding.watching.activation import Depth
from gradkiln._capture.guarding.watching.bytecode import OPERATORS
from gradkiln._capture.guarding.watching.containers import MUTATORS
from gradkiln._capture.guarding.watching.handing import DRAWN, Handing
from gradkiln._capture.guarding.watching.holders import base_of
from gradkiln._capture.guarding.watching.natives import WRITE_THEIR_FIRST, Native, depth_of, resolve
from gradkiln._capture.guarding.watching.objects import (
    MAPPINGS,
    inherited,
    is_a,
)
from gradkiln._capture.guarding.watching.stack import NULL
from gradkiln._capture.guarding.watching.state import State
from gradkiln._capture.guarding.watching.trust import is_pure
from gradkiln._capture.guarding.watching.writes import Writes

# These look only at what iterating their first argument gives, which for a mapping is its keys.
_OVER_ITERATION = {f"builtins.{name}" for name in ("sorted", "set", "frozenset", "min", "max", "any", "all", "sum")}
_CALL_ANYTHING = ("operator.attrgetter", "operator.methodcaller", "_operator.call")
_ENTROPY = ("posix.urandom", "posix.getrandom")
_THREAD_STARTS = ("_thread.start_new", "_thread.start_joinable")
# Whether these fail, or what they leave in an argument, tells something even if their result is dropped.
_TELLING = ("stat", "lstat", "readinto")
_STORES = ("__setitem__", "__delitem__", *(f"__i{name}__" for name in OPERATORS.values()))


def _iterates_keys(native: Native) -> bool:
    if not native.args or base_of(native.args[0]) not in MAPPINGS:
        return False
    is_native = type(inherited(type(native.args[0]).__mro__, "__iter__")) is types.WrapperDescriptorType
    return is_native and (native.name in _OVER_ITERATION or depth_of(native) is Depth.ELEMENTS)


class Foreign:
    """Notes such calls."""

    def __init__(self, state: State, writes: Writes) -> None:
        self._state = state
        self._writes = writes
        self.handing = Handing(state, self.lend)
        # How far the native functions look that have been handed to others, which may call them at any time.
        self.lent = Depth.NOTHING

    def call(self, native: Native) -> Depth:
        """Note a call. Return how far it may read the results of the watched functions that it calls back."""
        state, handing, name = self._state, self.handing, native.name
        if name.startswith(_THREAD_STARTS):
            state.refuse("work on another thread cannot be compiled; start it outside")
        if not is_pure(name):
            self._impure(native)
            return Depth.NOTHING
        operands, depth = [*native.args, *native.kwargs.values()], depth_of(native)
        if depth is Depth.NOTHING:
            return depth
        if _iterates_keys(native):
            operands[0] = handing.keys(operands[0])
        earlier, self.lent = self.lent, Depth.NOTHING
        for operand in operands:
            self.lend(operand)
        depth, self.lent = max(depth, self.lent), max(earlier, self.lent)
        for operand in operands:
            handing.hand(operand, depth)
        if (
            name.startswith(WRITE_THEIR_FIRST)
            and operands
            and (ref := state.refs.get(id(operands[0])))
            and ref.contents
        ):
            self._writes.rewrite(ref)
        self.may_write_operands(native.method, operands, has_out="out" in native.kwargs)
        return max(depth, self.lent)

    def call_with_unknown(self, function: Any, sources: list[Any]) -> None:
        """Note a call such as `f(*generator)`, whose arguments are not known until the `sources` are iterated."""
        if native := resolve(function, [], {}):
            self.lend(function)
            depth = max(self.call(native._replace(args=[*native.args, sources])), self.lent)
            self.handing.hand(sources, depth)
            self._state.running.depth = depth

    def may_write_operands(self, name: str, operands: Sequence[Any], *, has_out: bool = False) -> None:
        """Note the operands that a call may change in place.

        Those are a list that it shuffles, and its arrays if it has an `out` argument or returns nothing new.
        """
        activation = self._state.running

        def judge(result: object) -> None:
            if has_out or result is None or activation.drops(result) or any(result is x for x in operands):
                for operand in operands:
                    self.handing.may_write(operand)

        for ref in (self._state.refs.get(id(operand)) for operand in operands) if name == "shuffle" else ():
            if ref and ref.contents:
                self._writes.rewrite(ref)
        if name in _STORES and operands:
            self.handing.may_write(operands[0])
        elif any(map(self.handing.is_buffer, operands)):
            self._state.afterwards(judge)

    def _impure(self, native: Native) -> None:
        state, activation, name = self._state, self._state.running, native.name
        ref = state.refs.get(id(native.args[0])) if native.owner and native.args else None
        if name in _ENTROPY:
            state.doubt(f"the system's entropy {DRAWN}", is_fatal=True)
            return
        is_indexing = native.method in ("__getitem__", "__setitem__", "__len__")
        is_on_data = ref is not None and is_indexing and self.handing.is_buffer(ref.obj)
        operands = [*(native.args[1:] if native.owner and not is_on_data else native.args), *native.kwargs.values()]
        for operand in operands:
            self.handing.hand(operand, Depth.CONTENTS)
        self.may_write_operands(native.method, operands)
        called = f"{ref.path}.{native.method}" if ref else name.replace("posix.", "os.").removeprefix("builtins.")

        def judge(result: object) -> None:
            # An open file tells nothing until it is read.
            if native.method in _TELLING or result is NULL or not (activation.drops(result) or is_a(result, io.IOBase)):
                state.doubt(f"{called}() gives a result that cannot be checked")

        if not is_on_data:
            state.afterwards(judge)

    def lend(self, function: Any) -> None:
        """Note a native function that is handed to code which is not watched, as in `map(log.append, items)`.

        No instruction will show its calls, so whatever it could do counts as done now.
        """
        state, native = self._state, resolve(function, [], {}) if callable(function) else None
        if native is None:
            return
        ref = state.refs.get(id(native.args[0])) if native.args else None
        if native.name in _ENTROPY:
            state.doubt(f"the system's entropy {DRAWN}", is_fatal=True)
        elif native.name == "builtins.id":
            self.handing.identifies_all = True
        elif ref and native.owner is functools._lru_cache_wrapper:
            state.doubt(f"the cached function {ref.path} is called by native code")
        elif ref and ref.contents and native.method in MUTATORS:
            self._writes.rewrite(ref, at_once=False)
        elif not is_pure(native.name) and not is_a(function, type):
            self.handing.doubt_result(f"{native.name}() gives a result that cannot be checked")
        for operand in native.args:
            if operand is not function:
                self.handing.hand(operand, Depth.CONTENTS)
        is_reflective_builtin = native.name.startswith("builtins.") and depth_of(native) is Depth.EVERYTHING
        reflects = is_reflective_builtin or native.name.startswith(_CALL_ANYTHING)
        self.lent = max(self.lent, Depth.EVERYTHING if reflects else Depth.CONTENTS)
