"""Hands traced code symbolic scalars for the numbers that it reads. `plain.py` does the opposite.

No object from outside is changed. The scalar takes the number's place on the stack, and the place in which that lies
counts only as probed. Any other way of reading the place is noted as usual, and so guards its value.
"""

from __future__ import annotations

import inspect
import types
from collections.abc import Container
from typing import Any

from gradkiln._capture.guarding.watching.holders import Contents, Holder, Items, attributes_of, base_of
from gradkiln._capture.guarding.watching.objects import MISSING, inherited, is_a
from gradkiln._capture.guarding.watching.refs import Ref
from gradkiln._capture.guarding.watching.stack import NULL
from gradkiln._capture.guarding.watching.state import State
from gradkiln._capture.recording.scalars import SymbolicScalar, SymbolicScalars
from gradkiln._capture.recording.scalars.scalar import is_real
from gradkiln._ops.arguments import Size

# A longer container is data, and each of its numbers would be an input of its own.
_MOST_ENTRIES = 32


class Numbers:
    """Which numbers vary is for `scalars` to say."""

    def __init__(self, state: State, scalars: SymbolicScalars) -> None:
        self._state = state
        self._scalars = scalars
        # By `id`, what stands for each tuple from outside.
        self._tuples: dict[int, Any] = {}
        # By the `id` of each new tuple among those, the one from outside.
        self.originals: dict[int, Any] = {}
        # The lists and dicts of which a copy has been iterated.
        self._copied: list[Ref] = []
        self._counters: dict[type, Container[str]] = {}

    def _unwritten(self, container: object) -> Ref | None:
        ref = self._state.refs.get(id(container))
        return ref if ref and ref.contents and not (ref.contents.is_rewritten or ref.contents.appended) else None

    def _entry(self, ref: Ref, holder: Holder | None, key: Any, *, is_counter: bool = False) -> Any:
        """Read a place and return what stands for its content, or return `MISSING` if that stands for itself."""
        assert holder is not None
        state, value = self._state, holder.get(key)
        if not (is_real(value) or is_a(value, tuple)):
            return MISSING
        state.claim(ref.obj, key)
        place = holder.place(key)
        if place.is_written or place.before is not value:
            return MISSING
        if is_a(value, tuple):
            state.read(ref, holder, key)
            other = self.for_tuple(value)
        else:
            getter = holder.base.__getitem__ if isinstance(holder, Contents) else getattr
            other = self._scalars.entry(getter, ref.obj, key, ref.path_of(holder, key), is_counter=is_counter)
            state.read(ref, holder, key, content=type(other) is not SymbolicScalar)
        return MISSING if other is value else other

    def _is_argument(self, ref: Ref | None) -> bool:
        return ref is not None and not ref.is_state and self._scalars.has_python

    def _entries(self, ref: Ref) -> list[Any] | None:
        """Read all the values of a container, and return what stands for them, if any number among them varies."""
        assert ref.contents is not None
        pairs = Items.of(ref.obj).pairs()
        if len(pairs) > _MOST_ENTRIES or any(type(key) not in (str, int) for key, _ in pairs):
            return None
        if not self._varies(ref, pairs):
            return None
        if ref.contents.is_mapping:
            self._state.read_all(ref, values=False)
        else:
            self._state.read_length(ref)
        others = [self._entry(ref, ref.contents, key) for key, _ in pairs]
        return [
            self._state.read(ref, ref.contents, key) if other is MISSING else other
            for (key, _), other in zip(pairs, others, strict=True)
        ]

    def _varies(self, ref: Ref, pairs: list[tuple[Any, Any]]) -> bool:
        """Ask of each number in a container, and in the tuples in it, so that all are known when the next changes."""
        answers = [self._any_varies(ref.path_of(ref.contents, key), value) for key, value in pairs]
        return any(answers)

    def _any_varies(self, path: str, value: Any) -> bool:
        if type(value) is tuple and len(value) <= _MOST_ENTRIES:
            answers = [self._any_varies(f"{path}[{index}]", item) for index, item in enumerate(value)]
            return any(answers)
        return self._scalars.varies(value, path)

    def for_tuple(self, obj: Any) -> Any:
        """Return what stands for an object: for a tuple among the arguments in which a number varies, a new one."""
        ref = self._state.refs.get(id(obj))
        if ref is None or not self._is_argument(ref) or base_of(obj) is not tuple or attributes_of(obj) is not None:
            return obj
        if id(obj) not in self._tuples:
            is_plain = type(obj) is tuple or hasattr(type(obj), "_fields") or type(obj) is Size
            entries = self._entries(ref) if is_plain else None
            self._tuples[id(obj)] = obj if entries is None else tuple.__new__(type(obj), entries)
            if entries is not None:
                self.originals[id(self._tuples[id(obj)])] = obj
        return self._tuples[id(obj)]

    def for_iteration(self, obj: Any) -> Any:
        """Return what to iterate in the place of a list or a dict. `finish` sees to it that a copy was as good."""
        ref = self._unwritten(obj) if type(obj) in (list, dict) else None
        entries = self._entries(ref) if ref and self._is_argument(ref) and not ref.is_written else None
        if ref is None or entries is None:
            return obj
        self._copied.append(ref)
        return entries if type(obj) is list else dict(zip(obj, entries, strict=True))

    def finish(self) -> None:
        """Refuse a call that has changed what it was iterating a copy of. It is then traced with plain numbers."""
        # In a later call, any integer that varies may be the `id` of an object.
        self._state.sees_addresses |= bool(self._scalars.sizes.numbers)
        for ref in self._copied:
            if ref.is_written:
                self._state.refuse(f"{ref.path} is both iterated and changed, so its numbers cannot vary")

    def _load(self, ref: Ref, holder: Holder | None, key: Any, *, is_counter: bool = False) -> bool:
        assert holder is not None
        other, activation = self._entry(ref, holder, key, is_counter=is_counter), self._state.running
        if other is MISSING:
            return False

        def replace(result: object) -> None:
            if activation.instruction and result is holder.place(key).before:
                activation.slots.replace(activation.instruction.result - 1, other)
            elif result is not NULL:
                self._state.tear(ref.path_of(holder, key))

        self._state.afterwards(replace)
        return True

    def load_cell(self, cell: Ref) -> bool:
        """Return whether reading a variable of a closure among the arguments gives a stand-in, and has been noted."""
        activation = self._state.running
        # The body of a class looks among its own variables first.
        is_function = activation.frame.f_code.co_flags & inspect.CO_OPTIMIZED
        if not (is_function and self._is_argument(self._state.refs.get(id(activation.slots.function())))):
            return False
        cell.members = cell.members or Holder(cell.obj)
        return self._load(cell, cell.members, "cell_contents")

    def load_item(self, container: Any, key: Any) -> bool:
        """The same for an entry of a list or a dict among the arguments."""
        is_plain = (type(container) is dict and type(key) in (str, int)) or (type(container), type(key)) == (list, int)
        ref = self._unwritten(container) if is_plain else None
        if ref is None or not self._is_argument(ref) or (type(container) is list and key < 0):
            return False
        if type(key) is str and id(key) in self._state.strings:
            self._state.strings[id(key)] = True
        return self._load(ref, ref.contents, key)

    def load_attribute(self, obj: Any, name: str) -> bool:
        """The same for an attribute of an argument, or one that its class lists among its `_gradkiln_counters`."""
        state, cls, owner = self._state, type(obj), self._state.refs.get(id(obj))
        if owner is None:
            return False
        if cls not in self._counters:
            counters = inherited(cls.__mro__, "_gradkiln_counters")
            self._counters[cls] = () if counters is MISSING else counters
        is_counter = name in self._counters[cls]
        table = attributes_of(obj) if is_counter or self._is_argument(owner) else None
        value = dict.get(table, name) if type(table) is dict else None
        if not (is_real(value) or is_a(value, tuple)):
            return False
        is_ordinary = type(inherited(cls.__mro__, "__getattribute__")) is types.WrapperDescriptorType
        if not is_ordinary or hasattr(type(state.look_up(cls, name)), "__get__"):
            return False
        ref = self._unwritten(table) if state.attributes(obj) else None
        return ref is not None and self._load(ref, ref.contents, name, is_counter=is_counter)
