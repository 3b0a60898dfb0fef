"""Hands traced code symbolic scalars for the numbers that it reads, and other code plain numbers for those.

No object from outside is changed. The scalar takes the number's place on the stack, and the place in which that lies
counts only as probed. Any other way of reading the place is noted as usual, and so guards its value.
"""

from __future__ import annotations

import functools
import inspect
import re
import types
from collections.abc import Container
from typing import Any

import numpy as np

from gradkiln._capture.guarding.watching.holders import Contents, Holder, Items, attributes_of, base_of
from gradkiln._capture.guarding.watching.natives import resolve
from gradkiln._capture.guarding.watching.objects import MISSING, inherited, is_a
from gradkiln._capture.guarding.watching.refs import Ref
from gradkiln._capture.guarding.watching.stack import NULL
from gradkiln._capture.guarding.watching.state import State
from gradkiln._capture.guarding.watching.trust import Author, author_of
from gradkiln._capture.recording.scalars import SymbolicScalar, SymbolicScalars
from gradkiln._capture.recording.scalars.scalar import is_real
from gradkiln._ops.arguments import Size
from gradkiln.ir.graph import Location
from gradkiln.ir.sizes import SizeError

# A longer container is data, and each of its numbers would be an input of its own.
_MOST_ENTRIES = 32
_MAY_HOLD_SCALARS = (SymbolicScalar, tuple, list, dict)
_OF_SYMBOLS = re.compile(r"\b(s\d+(_by_\d+)*|SymInt|SymbolicScalar)\b")
# The native code that only keeps a number, passes it on, or uses its methods.
_TRANSPARENT = (
    "builtins.", "_operator.", "operator.", "itertools.", "math.", "_functools.", "functools.partial", "collections.",
    "_collections.", "_bisect.", "_heapq.", "types.", "_abc.", "_contextvars.", "_warnings.",
)  # fmt: skip


@functools.lru_cache(maxsize=4096)
def _is_unwatched_package(code: types.CodeType, module: str) -> bool:
    return author_of(code, module) in (Author.PURE, Author.IMPURE)


def _needs_plain_numbers(function: Any) -> bool:
    if type(function) is types.FunctionType:
        return _is_unwatched_package(function.__code__, str(function.__globals__.get("__name__")))
    native = resolve(function, [], {})
    return native is not None and type(function) is not np.ufunc and not native.name.startswith(_TRANSPARENT)


class Numbers:
    """Which numbers vary is for `scalars` to say."""

    def __init__(self, state: State, scalars: SymbolicScalars) -> None:
        self._state = state
        self._scalars = scalars
        # By `id`, what stands for each tuple from outside.
        self._tuples: dict[int, Any] = {}
        # The lists and dicts of which a copy has been iterated.
        self._copied: list[Ref] = []
        self._caught: tuple[type[BaseException], Location | None] | None = None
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
        return self._tuples[id(obj)]

    def for_iteration(self, obj: Any) -> Any:
        """Return what to iterate in the place of a list or a dict. `finish` sees to it that a copy was as good."""
        ref = self._unwritten(obj) if type(obj) in (list, dict) else None
        entries = self._entries(ref) if ref and self._is_argument(ref) and not ref.is_written else None
        if ref is None or entries is None:
            return obj
        self._copied.append(ref)
        return entries if type(obj) is list else dict(zip(obj, entries, strict=True))

    def note_error(self, error: BaseException) -> None:
        """Note an error that watched code may catch, and that would not arise, or not read so, with plain numbers."""
        if self._scalars.has_python and self._scalars.sizes.scope.declared and not self._caught:
            texts = (arg for arg in vars(BaseException)["args"].__get__(error) if type(arg) is str)
            if type(error) is SizeError or any(map(_OF_SYMBOLS.search, texts)):
                self._caught = type(error), self._state.line()

    def finish(self) -> None:
        """Refuse a call that has caught such an error, or changed what it was iterating a copy of.

        It is then traced with plain numbers.
        """
        if self._caught:
            kind, line = self._caught
            self._state.refuse(f"the {kind.__name__} from this line is caught, so the sizes cannot vary", line)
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

    def _plain(self, obj: Any, seen: set[int]) -> Any:
        if type(obj) is SymbolicScalar:
            return self._scalars.pin(obj)
        base = base_of(obj)
        if base not in (tuple, list, dict) or id(obj) in seen or id(obj) in self._state.refs:
            return obj
        pairs = Items.of(obj).pairs()
        values = [self._plain(value, seen | {id(obj)}) for _, value in pairs]
        changed = [(key, new) for (key, old), new in zip(pairs, values, strict=True) if new is not old]
        if base is tuple:
            return tuple.__new__(type(obj), values) if changed and attributes_of(obj) is None else obj
        # The code may write to it, so it must be the very same one. Its numbers no longer vary anyway.
        for key, new in changed:
            base.__setitem__(obj, key, new)
        return obj

    def for_callee(self, function: Any, args: list[Any]) -> list[Any] | None:
        """Return the arguments with plain numbers in them, if the function is one that could tell the difference."""
        # This runs for every call, and a plain loop is quicker than `any`.
        for cls in map(type, args) if self._scalars.exist else ():
            if issubclass(cls, _MAY_HOLD_SCALARS):
                return [self._plain(arg, set()) for arg in args] if _needs_plain_numbers(function) else None
        return None
