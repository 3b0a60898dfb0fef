"""The places in which Python objects hold other objects: how to note, compare and restore their contents."""

from __future__ import annotations

import array
import contextvars
import functools
import pickle
import random
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from gradkiln._core.frames import Origin, origin
from gradkiln._ops.devices import device

# The content of a place that is empty.
MISSING: Any = object()

_VALUE_TYPES = frozenset({type(None), type(...), bool, int, float, complex, str, bytes, range})
_MAPPINGS = (OrderedDict, dict, types.MappingProxyType)
_SEQUENCES: tuple[type, ...] = (
    list,
    tuple,
    deque,
    set,
    frozenset,
    type({}.keys()),
    type({}.values()),
    type({}.items()),
)
_BUFFERS = (np.ndarray, bytearray, array.array, memoryview)
_CONTENT = "<content>"
# References that built-in types hold outside any `__dict__`.
_MEMBERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    types.CellType: ("cell_contents",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
    defaultdict: ("default_factory",),
    deque: ("maxlen",),
    weakref.ref: (_CONTENT,),
    contextvars.ContextVar: (_CONTENT,),
}
_FUNCTION_MEMBERS = ("__defaults__", "__kwdefaults__", "__closure__")
_PLAIN_TYPES = frozenset(
    {object, types.SimpleNamespace, *_MAPPINGS, *_SEQUENCES, *_MEMBERS} - {weakref.ref, contextvars.ContextVar}
)
_PLAIN_MODULES = ("abc", "argparse", "collections", "collections.abc", "typing")
_PLAIN_PACKAGES = ("gradkiln.nn", "gradkiln.optim", "gradkiln._ops.rotations")
_PLAIN_CLASSES = ("Tensor", "Methods", "TensorBase", "Settings", "Size", "Generator", "ValuesAndIndices", "FunctionCtx")


def is_value(obj: object) -> bool:
    """Whether `obj` is an immutable value that holds no other object."""
    return type(obj) in _VALUE_TYPES or isinstance(obj, np.number | np.bool_ | np.dtype | device)


def same_value(a: object, b: object) -> bool:
    """Compare strictly: 0, 0.0, -0.0 and False all differ, and NaN equals itself."""
    return type(a) is type(b) and (a == b if isinstance(b, int | str | bytes) else repr(a) == repr(b))


def same_values(items: Iterable[object], values: Sequence[object]) -> bool:
    """Compare a long run of values strictly."""
    return all(a is b or same_value(a, b) for a, b in zip(items, values, strict=True))


def is_native(cls: type) -> bool:
    """Whether a class brings its own allocator, and so may have state that Python cannot see."""
    return isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)


def _hides_nothing(cls: type) -> bool:
    if cls in _PLAIN_TYPES:
        return True
    if origin(cls.__module__) is Origin.GRADKILN:
        return cls.__name__ in _PLAIN_CLASSES or cls.__module__.startswith(_PLAIN_PACKAGES)
    return (origin(cls.__module__) is Origin.USER or cls.__module__ in _PLAIN_MODULES) and not is_native(cls)


def is_transparent(obj: object) -> bool:
    """Whether any object of the same type and contents can stand in for `obj`. Otherwise its identity matters."""
    if isinstance(obj, types.FunctionType):
        return origin(obj.__globals__.get("__name__")) is Origin.USER
    if type(obj) is types.BuiltinMethodType:
        return not isinstance(obj.__self__, types.ModuleType | type | None)
    return type(obj) in _BUFFERS or (type(obj) is not object and all(map(_hides_nothing, type(obj).__mro__)))


def member(obj: Any, name: str) -> Any:
    """Return the content of a slot or a cell, which may be empty."""
    if name == _CONTENT:
        return obj.get(MISSING) if isinstance(obj, contextvars.ContextVar) else obj()
    try:
        return object.__getattribute__(obj, name)
    except (AttributeError, ValueError):
        return MISSING


def put(obj: Any, route: str, name: str, value: Any) -> None:
    """Set or empty a named place, past any `__setattr__` of the user's."""
    if name == _CONTENT:
        # A referent that has died stays dead, and a context variable cannot be emptied.
        if isinstance(obj, contextvars.ContextVar) and value is not MISSING:
            obj.set(value)
        return
    if route == Fields.MEMBERS or isinstance(obj, type):
        base: Any = type if isinstance(obj, type) else object
        base.__delattr__(obj, name) if value is MISSING else base.__setattr__(obj, name, value)
        return
    entries = obj if route == Fields.GLOBALS else vars(obj)
    entries.pop(name, None) if value is MISSING else entries.__setitem__(name, value)


class Fields:
    """Places with names. Only those that traced code names are `watched`, unless they all are `always`."""

    ATTRIBUTES, GLOBALS, MEMBERS = "attributes", "globals", "members"

    def __init__(self, obj: Any, route: str, members: Collection[str] = (), *, always: bool = False) -> None:
        self.obj = obj
        self.route = route
        self.members = members
        self.always = always
        self.before = self.now()
        self.watched: list[str] = []

    def now(self) -> dict[str, Any]:
        """Return the places that are filled."""
        if self.route == self.MEMBERS:
            return {name: value for name in self.members if (value := member(self.obj, name)) is not MISSING}
        return dict(self.obj if self.route == self.GLOBALS else vars(self.obj))


def _base_of(container: object) -> Any:
    """Return the built-in type whose methods show a container's true contents."""
    return next(base for base in (*_MAPPINGS, *_SEQUENCES) if isinstance(container, base))


def refill(container: Any, items: Sequence[Any]) -> None:
    """Replace the contents of a container; for a mapping, `items` are the keys followed by the values."""
    base = _base_of(container)
    base.clear(container)
    if base in _MAPPINGS:
        for key, value in zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True):
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, items)


class Items:
    """The whole contents of a container: its elements, or its keys followed by its values."""

    def __init__(self, obj: Any) -> None:
        self.obj = obj
        self.base = _base_of(obj)
        self.is_mapping = self.base in _MAPPINGS
        self.before = self.now()

    def now(self) -> list[Any]:
        """Return the contents."""
        return [*self.base.__iter__(self.obj), *(self.base.values(self.obj) if self.is_mapping else ())]

    def has_changed(self) -> bool:
        """Whether the contents are other objects than before."""
        if self.base not in (list, deque, set, dict, OrderedDict):
            return False
        now = self.now()
        return len(now) != len(self.before) or any(a is not b for a, b in zip(now, self.before, strict=True))


def same_data(obj: Any, before: Any) -> bool:
    """Whether an array or another buffer holds exactly what `before` does."""
    now = np.asarray(obj)
    return bool(now.dtype == before.dtype and now.shape == before.shape and now.tobytes() == before.tobytes())


def put_data(obj: Any, data: Any) -> None:
    """Replace the contents of an array or another buffer."""
    np.asarray(obj)[...] = data


class Data:
    """The bytes of an array or another buffer."""

    def __init__(self, obj: Any) -> None:
        self.obj = obj
        self.before = np.array(obj)


class Randomness:
    """The state of a generator of Python's or NumPy's."""

    def __init__(self, obj: Any) -> None:
        self.obj = obj
        self.before = self._state()

    def _state(self) -> bytes:
        obj = self.obj
        if isinstance(obj, np.random.Generator):
            return pickle.dumps(obj.bit_generator.state)
        return pickle.dumps(obj.getstate() if isinstance(obj, random.Random) else obj.get_state(legacy=False))

    def rewind(self) -> bool:
        """Restore the state, and return whether anything had been drawn."""
        obj, state = self.obj, pickle.loads(self.before)
        if self._state() == self.before:
            return False
        if isinstance(obj, np.random.Generator):
            obj.bit_generator.state = state
        else:
            (obj.setstate if isinstance(obj, random.Random) else obj.set_state)(state)
        return True


Holder = Fields | Items | Data | Randomness
# Naming these now also loads `np.random`, which NumPy would otherwise add to itself in the middle of a trace.
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


def is_buffer(obj: object) -> bool:
    """Whether `obj` holds raw data."""
    return isinstance(obj, _BUFFERS)


def holders_of(obj: Any) -> list[Holder]:
    """Note what `obj` holds now."""
    if is_buffer(obj):
        return [Data(obj)]
    if isinstance(obj, _GENERATORS):
        return [] if isinstance(obj, random.SystemRandom) else [Randomness(obj)]
    if isinstance(obj, type):
        return [] if origin(obj.__module__) is Origin.LIBRARY else [Fields(obj, Fields.ATTRIBUTES)]
    cls = type(obj)
    holders: list[Holder] = [Items(obj)] if issubclass(cls, (*_MAPPINGS, *_SEQUENCES)) else []
    members = [name for base in cls.__mro__ for name in _MEMBERS.get(base, ())]
    if cls is types.FunctionType and is_transparent(obj):
        members += _FUNCTION_MEMBERS
    if members and (cls is not types.BuiltinFunctionType or is_transparent(obj)):
        holders.append(Fields(obj, Fields.MEMBERS, members, always=True))
    own = [vars(base) for base in cls.__mro__ if origin(base.__module__) is Origin.USER]
    if slots := [name for entries in own for name, v in entries.items() if isinstance(v, types.MemberDescriptorType)]:
        holders.append(Fields(obj, Fields.MEMBERS, slots))
    forwards = issubclass(cls, (threading.local, *weakref.ProxyTypes))
    if isinstance(getattr(obj, "__dict__", None) if forwards else member(obj, "__dict__"), dict):
        holders.append(Fields(obj, Fields.ATTRIBUTES))
    return holders
