"""All that the watcher has noted: the objects from outside that a call has reached, and what it has read in them.

An object that has no `Ref` here was made by the call. That holds because the call can come by an object from outside in
only two ways, and both note it: by reading a place in another, or as the result of code that is not watched.
"""

from __future__ import annotations

import functools
import gc
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gradkiln._capture.guarding.watching.activation import Activation
from gradkiln._capture.guarding.watching.holders import Data, Holder, attributes_of
from gradkiln._capture.guarding.watching.objects import (
    MEMBERS,
    MISSING,
    is_a,
    is_builtin,
    is_constant,
    is_same,
    is_transparent,
    is_value,
    module_of,
)
from gradkiln._capture.guarding.watching.refs import Ref, Spelling
from gradkiln._capture.guarding.watching.trust import Author, belongs_to_library, is_internal
from gradkiln._core.frames import Origin, origin, user_location
from gradkiln._core.modes import Autocast, CompileError
from gradkiln._core.modules import ModuleBase
from gradkiln._core.tensors import TensorBase
from gradkiln.ir.graph import Location
from gradkiln.runtime import claims
from gradkiln.runtime.footprints import Region, identity

# Whatever is read is checked on every call.
MAX_OBJECTS = 200_000
MAX_ARRAY_BYTES = 64 << 20
# Longer runs of constants are compared by a loop, and their tuples are not noted one by one.
LONG_RUN = 8
# No object lies at a lower address, and few counts are as high.
_LOWEST_ADDRESS = 1 << 32
_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Semaphore)


def place_for(key: object) -> str | None:
    """Return what other threads know a place as. Any key but a string may name it otherwise, so that stands for all."""
    return key if type(key) is str else None


class Doubt(NamedTuple):
    """Something that the call depends on, and that no guard can check. It gives an `UncheckedWarning`.

    If it `is_fatal`, later calls are sure to be wrong, and it gives a `CompileError` instead.
    """

    problem: str
    line: Location | None
    is_fatal: bool = False
    # Whether it arises at that line, and not in a library that the line calls.
    is_direct: bool = True


class Recall(NamedTuple):
    """A call of a cached function, which the guards repeat."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    grad_enabled: bool
    result: Any
    path: str
    line: Location | None
    # Whether it is given none of the call's arguments.
    is_state: bool = True
    autocast: Autocast = Autocast()


class State:
    """What one call has reached, read and doubted. `activation` is the watched frame whose instruction is under way."""

    def __init__(self, within: types.CodeType) -> None:
        self.refs: dict[int, Ref] = {}
        # The same in brief, for telling what the call shares with other threads.
        self.reads = Region()
        self.recalls: list[Recall] = []
        self.doubts: list[Doubt] = []
        self.refusal: CompileError | None = None
        self.activation: Activation | None = None
        # The functions, classes and namespaces that the call has made, and that would pass for older ones.
        self._made: dict[int, Callable[[], object]] = {}
        # By the `id` of each string from outside, whether its value matters. An argument's may only be passed on.
        self.strings: dict[int, bool] = {}
        # The `id` of each function under `functools.cache`, and outside generators by the `id` of their frames.
        self.cached: set[int] = set()
        self.generators: dict[int, Ref] = {}
        # How many writes the call has made.
        self.writes = 0
        # If not empty, the reason why the trace must not be kept for later calls.
        self.lapse = ""
        # Whether the call has read an integer so large that it may be the `id` of an object.
        self.sees_addresses = False
        self._within = within
        self._count = 0
        # The results of `look_up`, until the call writes to a class.
        self.lookups: dict[tuple[type, str], Any] = {}
        self._internal: dict[type, bool] = {}

    def line(self) -> Location | None:
        """Return the user's line that is running."""
        return user_location(self._within)

    def refuse(self, problem: str, location: Location | None = None) -> NoReturn:
        """Raise `CompileError`, and remember it in case the user's code catches it."""
        location = location or user_location()
        self.refusal = self.refusal or CompileError(f"{location}: {problem}" if location else problem)
        raise self.refusal

    def make_doubt(self, problem: str) -> Doubt:
        """Return a doubt about the present instruction, at a line of the user's own if any is running."""
        activation = self.activation
        while activation and activation.author is not Author.USER:
            activation = activation.caller
        if activation is None:
            return Doubt(problem, self.line() or user_location())
        line = Location(activation.frame.f_code.co_filename, activation.frame.f_lineno)
        return Doubt(problem, line, is_direct=activation is self.activation)

    def doubt(self, problem: str, *, line: Location | None = None, is_fatal: bool = False) -> None:
        """Note something that cannot be checked."""
        doubt = self.make_doubt(problem)
        self.doubts.append(doubt._replace(line=line or doubt.line, is_fatal=is_fatal))

    def tear(self, path: str) -> None:
        """Note that another thread has changed a place between two of the call's accesses.

        The trace may rest on both values, so it serves this call alone.
        """
        self.lapse = self.lapse or f"{path} was changed by another thread during the trace"

    def claim(self, obj: object, key: object = None) -> None:
        """Keep other threads' calls and traces from changing a place that is about to be read, or all of an object."""
        number, place = identity(obj), place_for(key)
        if type(obj) is not tuple and self.reads.add(number, place):
            claims.read(number, place)

    def claim_to_write(self, obj: object, key: object = None) -> None:
        """Keep other threads' calls and traces from reading or changing a place that is about to be written."""
        self.claim(obj, key)
        claims.write(identity(obj), place_for(key))

    def is_internal(self, cls: type) -> bool:
        """Whether the instances of a class need no watching."""
        if cls not in self._internal:
            self._internal[cls] = is_internal(cls)
        return self._internal[cls]

    def reach(self, obj: Any, path: str, via: str = "", *, is_state: bool = True, is_private: bool = False) -> None:
        """Give an object from outside its `Ref`, if it has none. The caller must have noted the read that led to it.

        `path` is how messages spell it, such as `model.layers[0]`. The other arguments are described at `Ref`.
        """
        cls = type(obj)
        if is_value(obj):
            if cls is str:
                self.strings[id(obj)] = is_state or self.strings.get(id(obj), False)
            self.sees_addresses |= cls is int and obj >= _LOWEST_ADDRESS
            return
        if id(obj) in self.refs or self.is_made(obj) or obj is MISSING:
            return
        if issubclass(cls, TensorBase) and getattr(getattr(obj, "_impl", None), "trace", None):
            return
        self._count += 1
        if self._count > MAX_OBJECTS:
            self.refuse(f"the function reads over {MAX_OBJECTS} objects, such as {path}; keep the data in tensors")
        if issubclass(cls, _LOCKS):
            # It must not come to wait for the writer while it holds a lock that the writer needs.
            claims.become_writer()
        is_namespace = issubclass(cls, type | types.ModuleType)
        module = module_of(obj) if issubclass(cls, type) else module_of(cls)
        if issubclass(cls, types.ModuleType):
            module = str(vars(obj).get("__name__"))
        is_state = is_state or is_namespace or issubclass(cls, ModuleBase)
        ref = self.refs[id(obj)] = Ref(obj, path, via or path, is_state, is_private or belongs_to_library(module))
        self.reach_class(cls)
        if issubclass(cls, type):
            self._reach_entries(ref)
        elif cls is functools._lru_cache_wrapper:
            self.cached.add(id(vars(obj).get("__wrapped__")))
        elif cls is types.GeneratorType and obj.gi_frame:
            self.generators[id(obj.gi_frame)] = ref
        if cls not in (types.FunctionType, types.BuiltinFunctionType) or is_transparent(obj):
            for name in (name for base in cls.__mro__ for name in MEMBERS.get(base, ())):
                self.read_member(ref, name)
        if cls is functools.partial:
            self.read_all(self.refs[id(obj.args)])
            self.read_all(self.refs[id(obj.keywords)])

    def pin(self, obj: Any, path: str, *, is_private: bool = False) -> Ref | None:
        """Reach an object, and make the guards require this very one instead of any that is alike."""
        self.reach(obj, path, is_private=is_private)
        if ref := self.refs.get(id(obj)):
            ref.is_pinned = True
        return ref

    def scope(self, variables: dict[str, Any]) -> Ref | None:
        """Return the `Ref` of a module's dict of globals."""
        ref = self.refs.get(id(variables))
        if ref is None or ref.spelling is not Spelling.VARIABLES:
            module = str(variables.get("__name__"))
            ref = self.pin(variables, module, is_private=belongs_to_library(module))
            if ref and ref.spelling is Spelling.ITEMS:
                ref.spelling = Spelling.VARIABLES
        return ref

    def reach_class(self, cls: type) -> None:
        """Reach a class, unless it is one that cannot change."""
        if not is_builtin(cls) and id(cls) not in self.refs and not self.is_internal(cls):
            self.reach(cls, cls.__name__)

    def entries_of(self, cls: type) -> Ref | None:
        """Return the `Ref` of the dict behind a class's `__dict__`."""
        self.reach_class(cls)
        return self.refs.get(id(gc.get_referents(vars(cls))[0])) if id(cls) in self.refs else None

    def _reach_entries(self, ref: Ref) -> None:
        """Read the special methods of a class now, since the interpreter looks them up without any instruction."""
        cls = ref.obj
        if is_builtin(cls) or self.is_internal(cls):
            return
        entries = self.pin(gc.get_referents(vars(cls))[0], cls.__name__, is_private=ref.is_private)
        assert entries and entries.contents
        entries.spelling, entries.contents.owner = Spelling.ATTRIBUTES, cls
        for base in cls.__mro__[1:]:
            self.reach_class(base)
        author = origin(module_of(cls))
        if author is Origin.USER:
            self.read_length(entries)
            self.read_all(self.refs[id(self.read_member(ref, "__mro__"))])
        if author is Origin.USER or (author is Origin.GRADKILN and not issubclass(cls, TensorBase)):
            for name, entry in list(entries.obj.items()):
                is_method = callable(entry) or hasattr(type(entry), "__get__")
                if str(name).startswith("__") and is_method and type(entry) is not types.GetSetDescriptorType:
                    self.read(entries, entries.contents, name)

    def look_up(self, cls: type, name: str, after: type | None = None) -> Any:
        """Read an attribute of a class, or of the bases that come `after` one of them. It may be `MISSING`."""
        if after is None and (cls, name) in self.lookups:
            return self.lookups[cls, name]
        found = MISSING
        for base in cls.__mro__[cls.__mro__.index(after) + 1 if after in cls.__mro__ else 0 :]:
            entries = self.entries_of(base)
            found = self.read(entries, entries.contents, name) if entries else vars(base).get(name, MISSING)
            if found is not MISSING:
                break
        if after is None and not self.is_made(cls):
            self.lookups[cls, name] = found
        return found

    def reach_within(self, ref: Ref, holder: Holder | None, key: Any, value: Any) -> None:
        """Reach the `value` that a place of `ref` holds."""
        if id(value) in self.refs:
            return
        if key == "__globals__" and holder is ref.members:
            self.scope(value)
            return
        is_named = holder is ref.contents and ref.spelling is not Spelling.ITEMS
        is_table = holder is ref.members and key == "__dict__"
        by_library = bool(self.activation and self.activation.is_library)
        path = "" if is_value(value) else ref.path_of(holder, key)
        is_private = ref.is_private and (by_library or is_table)
        if is_table:
            # An instance and its `__dict__` count as one object.
            self._count -= 1
        self.reach(value, path, str(key) if is_named else ref.via, is_state=ref.is_state, is_private=is_private)
        if is_table and (table := self.refs.get(id(value))):
            table.spelling = Spelling.ATTRIBUTES

    def read(self, ref: Ref, holder: Holder | None, key: Any, *, content: bool = True) -> Any:
        """Note a read of one place, and return what it holds. Without `content`, only whether it is empty matters.

        A read of what the call has itself written there depends on nothing from outside.
        """
        assert holder is not None
        self.claim(ref.obj, key)
        place, now = holder.place(key), holder.get(key)
        if place.is_settled:
            return now
        if not (place.is_written or ref.is_private or is_same(now, place.before)):
            self.tear(ref.path_of(holder, key))
        if not place.is_read:
            place.line = place.line or self.line()
            place.is_read, place.is_probed = content, not content
            if content:
                self.reach_within(ref, holder, key, place.before)
        if now is not place.before and content and not place.is_written:
            self.reach_within(ref, holder, key, now)
        return now

    def read_member(self, ref: Ref, name: str) -> Any:
        """Read an attribute that native code provides."""
        ref.members = ref.members or Holder(ref.obj)
        return self.read(ref, ref.members, name)

    def attributes(self, obj: object) -> Ref | None:
        """Return the `Ref` of an instance's `__dict__`, unless the call has made that."""
        if (entries := attributes_of(obj)) is None:
            return None
        if ref := self.refs.get(id(obj)):
            self.read_member(ref, "__dict__")
        return self.refs.get(id(entries))

    def read_length(self, ref: Ref, *, exactly: bool = True) -> None:
        """Depend on the length of a container, or only on whether it is empty."""
        contents = ref.contents
        assert contents is not None
        self.claim(ref.obj)
        if contents.is_mapping and contents.before:
            # Which keys it had decides how many the call's writes have added.
            self.read_all(ref, values=False)
            return
        contents.note_length()
        contents.line = contents.line or self.line()
        is_shared = exactly and not (contents.before or ref.is_private)
        if is_shared and contents.length != contents.base.__len__(ref.obj):
            self.tear(ref.path)
        contents.reads_length |= exactly or contents.before is not None
        contents.reads_truth = True

    def read_all(self, ref: Ref, *, values: bool = True) -> None:
        """Depend on all the elements of a container, or only on a mapping's keys."""
        contents = ref.contents
        assert contents is not None
        self.claim(ref.obj)
        keys, elements = contents.noted()
        contents.line = contents.line or self.line()
        if contents.is_mapping and not contents.reads_keys:
            contents.reads_keys = True
            for key in keys:
                self.reach(key, f"a key of {ref.path}", ref.via, is_state=ref.is_state or type(key) is str)
                if key_ref := self.refs.get(id(key)):
                    key_ref.is_compared = True
        if contents.reads_values or (contents.is_mapping and not values):
            return
        contents.reads_values = True
        if len(elements) > LONG_RUN and all(map(is_constant, elements)):
            self.sees_addresses |= any(type(x) is int and x >= _LOWEST_ADDRESS for x in elements)
            return
        for key, element in contents.noted().pairs():
            self.reach_within(ref, contents, key, element)

    def read_data(self, ref: Ref) -> Data:
        """Depend on the bytes of an array or another buffer."""
        if ref.data is None:
            self.claim(ref.obj)
            array = np.asarray(ref.obj)
            if array.nbytes > MAX_ARRAY_BYTES:
                problem = f"{ref.path} is an array of over {MAX_ARRAY_BYTES >> 20} MiB, which every call would compare"
                self.refuse(f"{problem}; make it a tensor with from_numpy() outside")
            ref.data = Data(ref.obj)
            # The bytes of such an array are addresses.
            for element in array.flat if array.dtype == object else ():
                self.pin(element, f"an element of {ref.path}")
        return ref.data

    @property
    def running(self) -> Activation:
        """The frame whose instruction is under way."""
        assert self.activation is not None
        return self.activation

    def afterwards(self, action: Callable[[Any], object]) -> None:
        """Have `action` called with the result of the present instruction, once that has run."""
        self.running.after.append(action)

    def is_made(self, obj: object) -> bool:
        """Whether the call has made this function, class or namespace."""
        return id(obj) in self._made and self._made[id(obj)]() is obj

    def made(self, obj: object) -> None:
        """Note that the call has made an object. A class is reached while its body runs, so that is taken back."""
        self._made[id(obj)] = weakref.ref(obj) if is_a(obj, (types.FunctionType, type)) else lambda: obj
        if isinstance(obj, type) and id(obj) in self.refs:
            del self.refs[id(obj)]
            self.refs.pop(id(gc.get_referents(vars(obj))[0]), None)
            self.lookups = {}
