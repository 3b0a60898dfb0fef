"""Notes the reads of code that is not watched, such as `sorted`, NumPy or an op.

What such code reads cannot be seen, so all that it could reach from its arguments counts as read, down to a `Depth`.
"""

from __future__ import annotations

import functools
import gc
import io
import operator
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gradkiln._capture.guarding.watching.activation import Depth
from gradkiln._capture.guarding.watching.holders import Items, Randomness, attributes_of, base_of, member, slots_of
from gradkiln._capture.guarding.watching.objects import (
    BUFFERS,
    CONTENT,
    GENERATORS,
    KEY_VIEWS,
    MEMBERS,
    MISSING,
    NUMBERS,
    VIEWS,
    inherited,
    is_a,
    is_hashed_by_value,
    is_value,
    module_of,
    native_base,
)
from gradkiln._capture.guarding.watching.refs import Ref
from gradkiln._capture.guarding.watching.state import State
from gradkiln._capture.guarding.watching.trust import is_operand, is_pure
from gradkiln._core.frames import Origin, origin
from gradkiln._core.modes import modes
from gradkiln._core.pytorch import is_pytorch, kind_of
from gradkiln._core.settings import Settings
from gradkiln._core.tensors import TensorBase

# Native objects that are only ever called, taken or released, or whose references can all be seen.
_STATELESS = (
    *MEMBERS, types.ModuleType, type, types.CellType, types.SimpleNamespace, BaseException, types.CodeType,
    types.GenericAlias, types.UnionType,
)  # fmt: skip
_STATELESS_NAMES = ("_thread.", "_multiprocessing.SemLock", "_struct.Struct", "_abc.", "_contextvars.", "typing.")
DRAWN = "is drawn from while compiling, so every call would repeat that draw; use gradkiln.rand, or draw outside"
NOT_ADVANCED = "is an iterator, which only the first call would advance; take its items outside"


def qualified(cls: type) -> str:
    """Return the name of a class, with that of its module."""
    return f"{module_of(cls)}.{cls.__name__}"


def _has_buffer(obj: Any) -> bool:
    try:
        memoryview(obj).release()
    except (TypeError, ValueError, BufferError):
        return False
    return True


def _is_users(namespace: dict[str, Any]) -> bool:
    return origin(str(namespace.get("__module__") or namespace.get("__name__"))) is Origin.USER


def is_iterator(obj: object) -> bool:
    """Whether an object is a native iterator, other than a file."""
    is_native = type(inherited(type(obj).__mro__, "__next__")) is types.WrapperDescriptorType
    return is_native and not is_a(obj, io.IOBase) and type(obj) not in MEMBERS


def progress_of(iterator: Any) -> object:
    """Return something that changes when a native iterator is advanced, or None if there is nothing to tell by."""
    if hasattr(iterator, "__length_hint__"):
        return operator.length_hint(iterator)
    if "__repr__" in vars(type(iterator)):
        return repr(iterator)
    inner = [progress_of(part) for part in gc.get_referents(iterator) if is_iterator(part)]
    return inner if any(inner) else None


class Handing:
    """Walks the objects that are handed over. `lend` is told of each that the receiver might call."""

    def __init__(self, state: State, lend: Callable[[Any], None]) -> None:
        self._state = state
        self.lend = lend
        # How far each object from outside has been walked, since the last write to any.
        self._walked: dict[int, Depth] = {}
        self._writes = 0
        # The objects whose `id` the user's code has taken.
        self.identified: dict[int, Ref] = {}
        # Whether `id` itself has been handed to native code, which may apply it to anything.
        self.identifies_all = False
        self._iterators: dict[Ref, tuple[object, Any]] = {}
        self._generators: dict[Ref, Any] = {}

    def hides_state(self, obj: object) -> bool:
        """Whether an object has native state that may change, and that cannot be compared."""
        base = native_base(type(obj))
        if (
            base is object
            or base_of(obj)
            or issubclass(base, _STATELESS)
            or qualified(base).startswith(_STATELESS_NAMES)
        ):
            return False
        # What is hashed by its value is immutable, and what is called is judged when it is.
        return not (
            is_hashed_by_value(base) or callable(obj) or inherited(base.__mro__, "__get__") is not MISSING
        ) or _has_buffer(obj)

    def is_buffer(self, obj: object) -> bool:
        """Whether an object holds raw data that can be compared."""
        return is_a(obj, BUFFERS) or (not is_value(obj) and self.hides_state(obj) and _has_buffer(obj))

    def store(self, obj: object) -> None:
        """Note that a value outlives the call. If it is the `id` of an object, no other object can stand for that."""
        if type(obj) is int and obj in self.identified:
            self.identified[obj].is_pinned = True

    def _elements(self, obj: Any, ref: Ref | None, depth: Depth) -> Iterable[Any]:
        if ref:
            self._state.read_all(ref)
        if depth is Depth.ELEMENTS:
            return ()
        keys, values = Items.of(obj)
        if is_a(obj, Settings) and modes.trace:
            for key in keys:
                modes.trace.root.scalars.pin(obj[key])
        return [*keys, *values] if keys or self.identified or not NUMBERS.issuperset(map(type, values)) else ()

    def attributes(self, obj: Any) -> list[Any]:
        """Read all the attributes of an instance, and return them."""
        state, ref = self._state, self._state.refs.get(id(obj))
        if table := state.attributes(obj):
            state.read_all(table)
        found = [state.read_member(ref, name) if ref else member(obj, name) for name in slots_of(type(obj))]
        return [*found, *(attributes_of(obj) or {}).values()]

    def _namespace(self, obj: Any) -> list[Any]:
        """Read the variables of a class or a module of the user's, and return those that are data."""
        state, found = self._state, list[Any]()
        tables = map(state.entries_of, obj.__mro__) if is_a(obj, type) else [state.attributes(obj)]
        for table in (table for table in tables if table and _is_users(table.obj)):
            for name in [name for name in table.obj if not str(name).startswith("__")]:
                value = state.read(table, table.contents, name)
                found += [] if callable(value) or is_a(value, types.ModuleType) else [value]
        return found

    def _native_parts(self, obj: Any, ref: Ref | None, *, is_direct: bool) -> Iterable[Any]:
        """Note the native state of an object that is no container, and return the objects in that."""
        state, base = self._state, native_base(type(obj))
        if is_a(obj, GENERATORS):
            self.may_draw(ref, reads_state=is_direct)
        elif self.is_buffer(obj):
            if ref:
                state.read_data(ref)
            return list(np.asarray(obj).flat) if is_a(obj, np.ndarray) and obj.dtype == object else ()
        elif is_iterator(obj) and ref:
            if is_direct:
                state.refuse(f"{ref.path} {NOT_ADVANCED}")
            self._iterators.setdefault(ref, (progress_of(obj), state.line()))
        elif self.hides_state(obj) and (ref or not is_pure(qualified(base))):
            remark = f", being {kind_of(obj)}" if is_pytorch(obj) else ""
            self.doubt_result(f"{ref.path if ref else f'a {base.__name__}'} has state that Python cannot see{remark}")
        elif base is types.CellType:
            return [state.read_member(ref, "cell_contents") if ref else member(obj, "cell_contents")]
        elif ref and is_a(obj, BaseException):
            return [state.read_member(ref, "args")]
        elif base in MEMBERS:
            return [member(obj, name) for name in MEMBERS[base]] if base is not types.FunctionType else ()
        elif not (ref or callable(obj) or is_a(obj, (types.GeneratorType, types.FrameType, types.TracebackType))):
            # Iterators and the like that the call has made may hold objects from outside.
            return gc.get_referents(obj) if base is not object else ()
        return ()

    def doubt_result(self, problem: str) -> None:
        """Note a doubt, unless the call drops the result of the present instruction."""
        activation = self._state.running
        activation.after.append(lambda result: None if activation.drops(result) else self._state.doubt(problem))

    def _parts(self, obj: Any, depth: Depth, *, is_direct: bool) -> Iterable[Any]:
        """Note what is read of one object, and return the objects that are looked into next."""
        state, cls, ref = self._state, type(obj), self._state.refs.get(id(obj))
        if ref and depth is not Depth.ELEMENTS:
            ref.is_compared = True
        if issubclass(cls, TensorBase) or state.is_internal(cls):
            return ()
        if issubclass(cls, VIEWS):
            return self._view(obj, depth)
        if depth is Depth.EVERYTHING:
            self.lend(obj)
        if issubclass(cls, type | types.ModuleType):
            return self._namespace(obj) if depth is Depth.EVERYTHING else ()
        parts = list(
            self._elements(obj, ref, depth) if base_of(obj) else self._native_parts(obj, ref, is_direct=is_direct)
        )
        if depth is Depth.ELEMENTS:
            return ()
        if depth is Depth.EVERYTHING and cls is not types.FunctionType and not is_a(obj, GENERATORS):
            parts += [*self.attributes(obj), cls]
        elif is_a(obj, (types.SimpleNamespace, functools.partial)) or (cls not in MEMBERS and is_operand(cls)):
            parts += self.attributes(obj)
        return parts

    def _view(self, view: Any, depth: Depth) -> Iterable[Any]:
        mapping = member(view, CONTENT)
        if is_a(view, KEY_VIEWS):
            keys = self.keys(mapping)
            return () if depth is Depth.ELEMENTS else keys
        return self._parts(mapping, depth, is_direct=False)

    def keys(self, mapping: Any) -> list[Any]:
        """Read the keys of a mapping, and return them."""
        if ref := self._state.refs.get(id(mapping)):
            self._state.read_all(ref, values=False)
        return list(Items.of(mapping).keys)

    def hand(self, obj: Any, depth: Depth, *, only_constants: bool = False) -> None:
        """Note as read all that code could see which looks into `obj` as far as `depth`.

        With `only_constants`, the walk keeps to strings and tuples, and stops at any other object.
        """
        if not depth or (type(obj) in NUMBERS and not self.identified):
            return
        state = self._state
        if state.writes != self._writes:
            self._walked, self._writes = {}, state.writes
        waiting, seen = [obj], set[int]()
        for position, part in enumerate(waiting):
            key = id(part)
            if type(part) is str:
                if key in state.strings:
                    state.strings[key] = True
            elif is_value(part) or part is MISSING:
                self.store(part)
            elif only_constants and type(part) is not tuple:
                continue
            elif key not in seen and (self._walked.get(key, Depth.NOTHING) < depth or not base_of(part)):
                seen.add(key)
                if key in state.refs:
                    self._walked[key] = depth
                waiting += self._parts(part, depth, is_direct=not position)

    def may_draw(self, ref: Ref | None, *, reads_state: bool = False) -> None:
        """Note that code may draw from a generator."""
        if ref:
            ref.randomness = ref.randomness or Randomness(ref.obj)
            ref.randomness.is_read |= reads_state
            self._generators.setdefault(ref, self._state.line())

    def may_write(self, obj: object) -> None:
        """Note that native code may write to an array, and so to those from outside that share its memory."""
        if self.is_buffer(obj):
            for ref in self._state.refs.values():
                if ref.data and (ref.obj is obj or np.may_share_memory(np.asarray(obj), np.asarray(ref.obj))):
                    self._state.claim_to_write(ref.obj)
                    ref.data.is_written = True
                    self._state.writes += 1

    def finish(self) -> None:
        """At the end of the call, doubt the iterators that it has advanced and the generators that it has drawn from.

        The generators are rewound. Objects whose `id` may have been compared with a number from outside are pinned.
        """
        state = self._state
        for ref in self.identified.values() if state.sees_addresses else ():
            ref.is_pinned = True
        for ref in state.refs.values() if self.identifies_all and state.sees_addresses else ():
            ref.is_pinned |= ref.is_compared
        for ref, (before, line) in self._iterators.items():
            if before is None and not is_a(ref.obj, types.GeneratorType):
                state.doubt(f"{ref.path} is an iterator that native code may advance", line=line)
            elif before != progress_of(ref.obj):
                state.doubt(f"{ref.path} {NOT_ADVANCED}", line=line, is_fatal=True)
        for ref, line in reversed(self._generators.items()):
            if ref.randomness and not ref.randomness.holds():
                ref.randomness.rewind()
                state.doubt(f"{ref.path.removesuffix('.__self__')} {DRAWN}", line=line, is_fatal=True)
