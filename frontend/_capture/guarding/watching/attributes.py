"""Follows Python's own search for an attribute, and notes each place that it looks in.

A descriptor or a `__getattr__` that is written in Python needs nothing here, since it is watched as it runs.
"""

from __future__ import annotations

import types
import weakref
from collections.abc import Callable
from typing import Any

from gradkiln._capture.guarding.watching.activation import Depth
from gradkiln._capture.guarding.watching.handing import Handing
from gradkiln._capture.guarding.watching.holders import member
from gradkiln._capture.guarding.watching.objects import CONTENT, MISSING, inherited, is_a, is_same, is_value, module_of
from gradkiln._capture.guarding.watching.refs import Ref
from gradkiln._capture.guarding.watching.state import State
from gradkiln._capture.guarding.watching.writes import Writes

_QUEUE_MODULES = ("queue", "_queue", "multiprocessing.queues", "asyncio.queues")
# A tensor's inside is the trace's own business, and every object's type is checked.
_CHECKED_ELSEWHERE = ("_impl", "__class__")


def _is_data_descriptor(entry: object) -> bool:
    cls = type(entry)
    return cls is not types.FunctionType and any(
        inherited(cls.__mro__, name) is not MISSING for name in ("__set__", "__delete__")
    )


def _is_native_descriptor(entry: object) -> bool:
    return type(inherited(type(entry).__mro__, "__get__")) is types.WrapperDescriptorType


class Attributes:
    """Reads and writes of attributes. `call` is told of the calls that native descriptors make."""

    def __init__(self, state: State, writes: Writes, handing: Handing, call: Callable[[Any, list[Any]], None]) -> None:
        self._state = state
        self._writes = writes
        self._handing = handing
        self._call = call

    def _read_native(self, obj: object, name: str) -> None:
        """Have an attribute that native code computes read again on each call, or else check all that it may use."""
        state, ref = self._state, self._state.refs.get(id(obj))
        if name in ("f_globals", "__globals__"):
            state.scope(member(obj, name))
        if name == "f_locals":
            state.doubt("the variables of a frame are read from outside it")
        if ref is None or name in _CHECKED_ELSEWHERE:
            return
        if is_a(obj, type) and name == "__dict__":
            state.entries_of(ref.obj)
        elif is_same(member(obj, name), member(obj, name)):
            state.read_member(ref, name)
        else:
            self._handing.hand(obj, Depth.CONTENTS)

    def _read_descriptor(self, obj: object, name: str, descriptor: Any) -> None:
        if is_a(descriptor, property):
            self._call(member(descriptor, "fget"), [obj])
        elif _is_native_descriptor(descriptor):
            self._read_native(obj, name)

    def _refuse_queue(self, ref: Ref) -> None:
        is_queue = any(module_of(cls) in _QUEUE_MODULES for cls in type(ref.obj).__mro__)
        if is_queue and not self._state.running.is_library:
            self._state.refuse(f"{ref.path} is a queue, which only the first call would use; do that outside")

    def read(self, obj: Any, name: str) -> None:
        """Note what `obj.name` depends on."""
        state, cls = self._state, type(obj)
        if is_value(obj):
            self._handing.hand(obj, Depth.CONTENTS)
        elif cls is super:
            self.read_after(obj.__thisclass__, obj.__self__, name)
        elif cls in weakref.ProxyTypes:
            self.read(member(obj, CONTENT), name)
        elif cls is types.MethodType and name not in vars(cls):
            self.read(obj.__func__, name)
        elif not state.is_internal(cls):
            self._search(obj, name)

    def _search(self, obj: Any, name: str) -> None:
        state, ref = self._state, self._state.refs.get(id(obj))
        if ref and ref.is_private:
            self._refuse_queue(ref)
        found = state.look_up(type(obj), name)
        if _is_data_descriptor(found):
            self._read_descriptor(obj, name, found)
        elif is_a(obj, type):
            state.look_up(obj, name)
        elif table := state.attributes(obj):
            self._read_entry(table, name, is_module=is_a(obj, types.ModuleType))
        elif ref and found is MISSING and self._handing.hides_state(obj):
            self._read_native(obj, name)

    def _read_entry(self, table: Ref, name: str, *, is_module: bool) -> None:
        state = self._state
        if is_module and name not in table.obj:
            # A module's `__getattr__` may import what is missing.
            state.read(table, table.contents, "__getattr__")
            state.afterwards(lambda _: state.read(table, table.contents, name))
        else:
            state.read(table, table.contents, name)

    def read_after(self, start: type, obj: Any, name: str) -> None:
        """Note what `super(start, obj).name` depends on."""
        cls = obj if is_a(obj, type) and start in obj.__mro__ else type(obj)
        found = self._state.look_up(cls, name, start)
        if cls is not obj and _is_data_descriptor(found):
            self._read_descriptor(obj, name, found)

    def write(self, obj: Any, name: str, value: object) -> None:
        """Note an assignment to `obj.name`, or with `MISSING` a deletion, by Python's own rules."""
        state, cls = self._state, type(obj)
        if cls in weakref.ProxyTypes:
            self.write(member(obj, CONTENT), name, value)
            return
        if is_value(obj) or state.is_internal(cls):
            return
        found, ref = state.look_up(cls, name), state.refs.get(id(obj))
        self._handing.store(value)
        if is_a(found, property):
            self._call(member(found, "fdel" if value is MISSING else "fset"), [obj, value])
        elif _is_data_descriptor(found):
            if ref and _is_native_descriptor(found) and name != "_impl":
                self._writes.member(ref, name, removes=value is MISSING)
        elif table := state.entries_of(obj) if is_a(obj, type) else state.attributes(obj):
            self._writes.place(table, table.contents, name, removes=value is MISSING)
