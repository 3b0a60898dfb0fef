"""Finds the Python state that a call can read, as the call runs, and afterwards undoes what the call changed.

Before a function's first instruction runs, every place that it names has been noted, on every object reached so far.
Containers are noted whole. This may watch more than the call reads, but not less.
"""

from __future__ import annotations

import codecs
import functools
import gc
import io
import itertools
import operator
import sys
import weakref
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gradkiln._capture.bytecode import names_in
from gradkiln._capture.holders import (
    MISSING,
    Data,
    Fields,
    Holder,
    Items,
    Randomness,
    holders_of,
    is_buffer,
    is_transparent,
    is_value,
    put,
    put_data,
    refill,
    same_data,
    same_value,
)
from gradkiln._core.frames import Origin, frame_origin, origin, user_location
from gradkiln._core.modes import CompileError, modes
from gradkiln._core.tensors import TensorBase
from gradkiln.ir.graph import Location
from gradkiln.nn._modules.module import Module

# Whatever is reached is checked on every call.
MAX_OBJECTS = 200_000
MAX_ARRAY_BYTES = 64 << 20
# The attributes that gradkiln and decorators call on the user's behalf.
_CALLED = ("forward", "backward", "__call__", "__wrapped__")
# Standard modules that read objects on the user's behalf.
_AGENTS = ("collections", "copy", "dataclasses", "os", "weakref", "configparser", "threading")
_STATEFUL = ("gradkiln.nn", "gradkiln.optim", "gradkiln._ops.random", "gradkiln._ops.rotations")
_NOT_ITERATORS = (io.IOBase, codecs.StreamWriter, *weakref.ProxyTypes)
_QUEUE_MODULES = ("queue", "_queue", "multiprocessing.queues", "asyncio.queues")
_THREAD_STARTS = ("Thread.start", "ThreadPoolExecutor.submit")
_DRAWN = "is drawn from while compiling, so every call would repeat that draw; use gradkiln.rand, or draw outside"


@dataclass(eq=False)
class Ref:
    """An object that the call can reach. `via` is the name that led to it, and state is all but plain arguments."""

    obj: Any
    path: str
    via: str
    is_state: bool
    holders: list[Holder]


class Change(NamedTuple):
    """What the call left in a holder: in one named place, or as its whole contents."""

    holder: Holder
    name: str
    after: Any

    def displaced(self) -> list[Any]:
        """Return the objects that are no longer where they were."""
        if isinstance(self.holder, Items):
            return [old for old, new in itertools.zip_longest(self.holder.before, self.after) if old is not new]
        return [self.holder.before.get(self.name)] if isinstance(self.holder, Fields) else []


@functools.lru_cache(maxsize=1024)
def _own_attributes(cls: Any) -> frozenset[str]:
    """Return the attributes that gradkiln's own code keeps on instances of `cls`, and reads unwatched."""
    constructors = [vars(base).get("__init__") for base in cls.__mro__ if str(base.__module__).startswith(_STATEFUL)]
    return frozenset(name for init in constructors if init for name in names_in(init.__code__).stored)


def is_users(obj: object) -> bool:
    """Whether the user's code may add attributes to `obj`, or list them."""
    if isinstance(obj, ModuleType | type):
        return origin(obj.__name__ if isinstance(obj, ModuleType) else obj.__module__) is Origin.USER
    return not str(type(obj).__module__).startswith("gradkiln._capture")


def item_path(path: str, items: Items, index: int) -> str:
    """Describe where an element of a container is."""
    count = len(items.before) // 2
    if not items.is_mapping:
        return f"{path}[{index}]"
    if index < count:
        return f"a key of {path}"
    key = items.before[index - count]
    owner, _, last = path.rpartition(".")
    if last in ("_modules", "_parameters", "_buffers"):
        return f"{owner}.{key}"
    return f"{path}[{key!r}]" if is_value(key) else f"{path}[key {index - count}]"


def field_path(path: str, fields: Fields, name: str) -> str:
    """Describe where a named place is."""
    if name == "cell_contents":
        return path
    return name if fields.route == Fields.GLOBALS else f"{path}.{name}"


class Watcher:
    """The objects that one call can reach, as they were before it. `pinned` ones may be found by no path."""

    def __init__(self) -> None:
        self.refs: dict[int, Ref] = {}
        self.pinned: dict[Ref, None] = {}
        self.scopes: dict[int, tuple[Fields, set[str]]] = {}
        self.attributes = set(_CALLED)
        self.methods: set[str] = set()
        self.reflects = False
        self.refusal: CompileError | None = None
        self._lines: dict[str, Location] = {}
        self._users: dict[CodeType, dict[str, Location]] = {}
        self._seen: dict[int, CodeType] = {}
        self._waiting: deque[Ref] = deque()
        self._iterators: dict[Ref, object] = {}
        # The code of functions whose results are cached, and of those that traced code defines.
        self._cached: set[int] = set()
        self._nested: set[int] = set()
        self._has_getter = False
        self._aside: tuple[FrameType, Any] | None = None

    def refuse(self, problem: str, location: Location | None = None) -> NoReturn:
        """Raise `CompileError`, and remember it in case the user's code catches it."""
        location = location or user_location()
        self.refusal = self.refusal or CompileError(f"{location}: {problem}" if location else problem)
        raise self.refusal

    def line_for(self, fields: Fields, name: str, path: str) -> Location | None:
        """Return a line that reads a named place, if one can be told from those that read others of that name."""
        is_variable = fields.route == Fields.GLOBALS or name == "cell_contents"
        key = f" {path if name == 'cell_contents' else name}" if is_variable else f".{name}"
        found = {code: lines[key] for code, lines in self._users.items() if key in lines}
        if is_variable:
            return next((line for code, line in found.items() if key[1:] not in code.co_varnames), None)
        classes = {cls.__qualname__ for cls in type(fields.obj).__mro__}
        own = [line for code, line in found.items() if code.co_qualname.rpartition(".")[0] in classes]
        is_plain = len(found) == 1 and name not in _own_attributes(fields.obj.__class__)
        return own[0] if own else next(iter(found.values())) if is_plain else None

    def _add(self, obj: Any, path: str, via: str, is_state: bool) -> None:
        if is_value(obj) or id(obj) in self.refs:
            return
        if isinstance(obj, functools._lru_cache_wrapper) and hasattr(obj.__wrapped__, "__code__"):
            self._cached.add(id(obj.__wrapped__.__code__))
        self._has_getter |= isinstance(obj, operator.attrgetter | operator.methodcaller)
        if is_buffer(obj) and np.asarray(obj).nbytes > MAX_ARRAY_BYTES:
            problem = f"{path} is an array of over {MAX_ARRAY_BYTES >> 20} MiB, which every call would compare"
            self.refuse(f"{problem}; make it a tensor with from_numpy() outside", self._lines.get(via))
        if any(cls.__module__ in _QUEUE_MODULES for cls in type(obj).__mro__):
            self.refuse(
                f"{path} is a queue, which only the first call would use; do that outside", self._lines.get(via)
            )
        if len(self.refs) >= MAX_OBJECTS:
            self.refuse(f"the function reaches over {MAX_OBJECTS} objects, such as {path}; pass only those it needs")
        self.refs[id(obj)] = Ref(obj, path, via, is_state or isinstance(obj, Module), holders_of(obj))
        self._waiting.append(self.refs[id(obj)])
        if hasattr(type(obj), "__next__") and not is_transparent(obj) and not isinstance(obj, _NOT_ITERATORS):
            self._iterators[self.refs[id(obj)]] = self._progress(obj)

    def _progress(self, iterator: Any) -> object:
        """Return something that changes when an iterator is advanced, or None if there is nothing to tell by."""
        if isinstance(iterator, GeneratorType):
            return id(iterator.gi_code) in self._seen
        return operator.length_hint(iterator) if hasattr(iterator, "__length_hint__") else None

    def _check_iterators(self) -> None:
        """Refuse an iterator that is evidently meant to be advanced, if possible before it has been."""
        advances = any("next" in names for _, names in self.scopes.values())
        for ref, before in self._iterators.items():
            if advances or ref.path == ref.via or before is None or before is True or self._progress(ref.obj) != before:
                problem = f"{ref.path} is an iterator, which only the first call would advance; take its items outside"
                self.refuse(problem, self._lines.get(ref.via))

    def _is_named(self, fields: Fields, name: str, value: Any) -> bool:
        """Whether code that has run may read or write this place."""
        if fields.route == Fields.GLOBALS:
            return name in self.scopes[id(fields.obj)][1]
        if fields.always or name in self.attributes or name in _own_attributes(fields.obj.__class__):
            return True
        # A layer reads its weights unwatched, and a plain attribute can take a parameter's place.
        if isinstance(fields.obj, Module) and (value is None or isinstance(value, TensorBase)):
            return True
        if name in self.methods and (
            callable(value) or isinstance(value, classmethod | property | functools.cached_property)
        ):
            return True
        return self.reflects and is_users(fields.obj) and not str(name).startswith("__")

    def _follow(self, fields: Fields, ref: Ref | None, names: Collection[str]) -> None:
        for name in [name for name in fields.before if name in names and name not in fields.watched]:
            value = fields.before[name]
            if self._is_named(fields, name, value):
                fields.watched.append(name)
                if name == "__closure__" and value:
                    for variable, cell in zip(fields.obj.__code__.co_freevars, value, strict=True):
                        self._add(cell, variable, variable, True)
                via = ref.via if ref and fields.always else name
                self._add(value, field_path(ref.path if ref else "", fields, name), via, not ref or ref.is_state)

    def _spread(self) -> None:
        while self._waiting:
            ref = self._waiting.popleft()
            for cls in (ref.obj if isinstance(ref.obj, type) else type(ref.obj)).__mro__:
                if origin(cls.__module__) is not Origin.LIBRARY:
                    self._add(cls, cls.__name__, cls.__name__, True)
                    self.pinned[self.refs[id(cls)]] = None
            for holder in ref.holders:
                if isinstance(holder, Fields):
                    self._follow(holder, ref, holder.before)
                elif isinstance(holder, Items):
                    for index, item in enumerate(holder.before):
                        if not is_value(item):
                            self._add(item, item_path(ref.path, holder, index), ref.via, ref.is_state)

    def reach(self, roots: Collection[tuple[Any, str]], *, is_state: bool) -> None:
        """Watch objects whose places the caller checks, each with its description."""
        for obj, path in roots:
            self._add(obj, path, path, is_state)
        self._spread()

    def pin(self, obj: Any, path: str) -> None:
        """Watch this very object, whatever path leads to it."""
        self.reach([(obj, path)], is_state=True)
        self.pinned[self.refs[id(obj)]] = None

    def items_of(self, container: object) -> Items | None:
        """Return the note of a container that was reached and has not changed since."""
        ref = self.refs.get(id(container))
        return next((h for h in ref.holders if isinstance(h, Items) and not h.has_changed()), None) if ref else None

    def held(self, mapping: object, key: str, value: object) -> bool:
        """Whether a mapping was reached, and had this very value under a string key before the call."""
        ref = self.refs.get(id(mapping))
        before = next((holder.before for holder in ref.holders if isinstance(holder, Items)), []) if ref else []
        return any(k == key and v is value for k, v in zip(before, before[len(before) // 2 :], strict=False))

    def renote(self, items: Items) -> None:
        """Take a container's present contents as those from before the call."""
        items.before = items.now()
        self._waiting.append(self.refs[id(items.obj)])
        self._spread()

    def _enter(self, frame: FrameType) -> None:
        code, author, module = frame.f_code, frame_origin(frame), frame.f_globals.get("__name__")
        is_import = code.co_name == "_find_and_load" and author is Origin.LIBRARY
        if is_import or id(code) in self._cached or module == "gradkiln._core.device_data":
            # An import, the filling of a cache or new state on the device happens once. It is no part of the call.
            self._aside, modes.trace = (frame, modes.trace), None
            return
        if author is Origin.LIBRARY and code.co_qualname in _THREAD_STARTS:
            self.refuse("work on another thread cannot be compiled; start it outside")
        if module == "random" and modes.trace:
            seeds = code.co_qualname == "Random.seed"
            if code.co_qualname.startswith("SystemRandom") or (seeds and frame.f_locals["a"] is None):
                self.refuse(f"the system's entropy {_DRAWN}")
            if seeds:
                return
        if author is Origin.LIBRARY and str(module).startswith("scipy.stats"):
            self.pin(np.random.mtrand._rand, "np.random")
        if author is Origin.LIBRARY and module in _AGENTS:
            caller = frame.f_back
            while caller and frame_origin(caller) is Origin.LIBRARY:
                caller = caller.f_back
            if not caller or frame_origin(caller) is not Origin.USER:
                return
        self._seen[id(code)] = code
        if author is Origin.USER or module in _AGENTS:
            self._learn(code, frame.f_globals if author is Origin.USER or module == "os" else None)
        if author is Origin.USER:
            self._find_closure(code)
            if self._has_getter and not self.reflects:
                self._learn(code, None)
            self._check_iterators()

    def _find_closure(self, code: CodeType) -> None:
        """Watch the closure of a function that a library has called, and to which no watched path leads."""
        self._nested.update(id(constant) for constant in code.co_consts if isinstance(constant, CodeType))
        if set(code.co_freevars) <= {"__class__"} or id(code) in self._nested:
            return
        if not any(type(ref.obj) is FunctionType and ref.obj.__code__ is code for ref in self.refs.values()):
            # The search skips frozen objects. To freeze again would also keep newer garbage for ever.
            gc.unfreeze()
            for function in gc.get_referrers(code):
                if isinstance(function, FunctionType):
                    self.pin(function, function.__qualname__)

    def _learn(self, code: CodeType, scope: dict[str, Any] | None) -> None:
        names = names_in(code)
        new = (names.attributes | (names.methods - self.methods)) - self.attributes
        everything = (names.reflects or self._has_getter) and not self.reflects
        self.attributes |= names.attributes
        self.methods |= names.methods
        self.reflects |= everything
        self._lines |= names.lines
        self._users[code] = names.lines
        for ref in list(self.refs.values()) if new or everything else ():
            for fields in ref.holders:
                if isinstance(fields, Fields) and (everything or not fields.before.keys().isdisjoint(new)):
                    self._follow(fields, ref, fields.before if everything else new)
        if scope is not None:
            if id(scope) not in self.scopes:
                self.scopes[id(scope)] = Fields(scope, Fields.GLOBALS), set()
            fields, named = self.scopes[id(scope)]
            computes = not names.globals.isdisjoint({"globals", "eval"})
            named |= names.globals | {name for name in scope if computes and not name.startswith("__")}
            self._follow(fields, None, named)
            for name in sorted({part for path in names.imports for part in (path, path.partition(".")[0])}):
                if name in sys.modules:
                    self.pin(sys.modules[name], name)
        self._spread()

    def _pin_keyed_by_id(self) -> None:
        """A table that holds an object's `id` tells it from others that are alike."""
        tables = [holder.before for ref in self.refs.values() for holder in ref.holders if isinstance(holder, Items)]
        for key in (key for table in tables for key in table if type(key) is int and key in self.refs):
            self.pinned[self.refs[key]] = None

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._aside:
            if event == "return" and frame is self._aside[0]:
                modes.trace, self._aside = self._aside[1], None
                if isinstance(argument, ModuleType) and is_users(argument):
                    self.pin(argument, argument.__name__)
        elif event == "call" and id(frame.f_code) not in self._seen:
            self._enter(frame)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the code that this thread runs meanwhile."""
        outer: Any = sys.getprofile()
        sys.setprofile(self._on_event)
        try:
            yield
            self._pin_keyed_by_id()
            self._check_iterators()
            if self.refusal:
                raise self.refusal
            if sys.getprofile() != self._on_event:
                self.refuse("a profiler was started or stopped inside the function; do that outside")
        finally:
            # cProfile is not a Python function, and installs itself.
            sys.setprofile(outer if callable(outer) else None)
            if outer is not None and not callable(outer):
                outer.enable()

    def undo(self) -> list[Change]:
        """Restore every watched place, and return what the call had left in those that changed."""
        changes, drawn = [], []
        holders: list[tuple[Ref | None, Holder]] = [(ref, h) for ref in self.refs.values() for h in ref.holders]
        for ref, holder in [*holders, *((None, fields) for fields, _ in self.scopes.values())]:
            if isinstance(holder, Fields) and is_users(holder.obj):
                now = holder.now()
                added = [name for name in now if name not in holder.before and self._is_named(holder, name, now[name])]
                for name in (*holder.watched, *added):
                    after, before = now.get(name, MISSING), holder.before.get(name, MISSING)
                    # A built-in member, such as a deque's `maxlen`, is a new object each time it is read.
                    if after is not before and not (is_value(before) and same_value(after, before)):
                        changes.append(Change(holder, name, after))
                        put(holder.obj, holder.route, name, before)
            elif isinstance(holder, Items) and holder.has_changed():
                changes.append(Change(holder, "", holder.now()))
                refill(holder.obj, holder.before)
            elif isinstance(holder, Data) and not same_data(holder.obj, holder.before):
                changes.append(Change(holder, "", np.array(holder.obj)))
                put_data(holder.obj, holder.before)
            elif isinstance(holder, Randomness) and holder.rewind() and ref:
                drawn.append(ref)
        for ref in drawn:
            self.refuse(f"{ref.path.removesuffix('.__self__')} {_DRAWN}", self._lines.get(ref.via))
        return changes
