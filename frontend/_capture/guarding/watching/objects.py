"""What kind of thing a Python object is. Nothing here runs code of the user's, as `isinstance` might."""

from __future__ import annotations

import array
import contextvars
import functools
import random
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gradkiln._core.frames import Origin, origin
from gradkiln._ops.devices import device

# The content of a place that is empty.
MISSING: Any = object()
# The name of the one object that a weak reference, a context variable or a view of a dict stands for.
CONTENT = "<content>"

VALUE_TYPES = frozenset({type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range})
NUMBERS = frozenset({type(None), bool, int, float})
MAPPINGS = (OrderedDict, dict)
CONTAINERS: tuple[type, ...] = (*MAPPINGS, list, tuple, deque, set, frozenset)
BUFFERS = (np.ndarray, bytearray, array.array, memoryview)
KEY_VIEWS: tuple[type, ...] = (type({}.keys()), type(OrderedDict().keys()))
VIEWS = (*KEY_VIEWS, type({}.values()), type({}.items()), types.MappingProxyType)
# Naming these now also loads `np.random`, which NumPy would otherwise add to itself in the middle of a trace.
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator, np.random.SeedSequence)
# The references that built-in types hold outside any `__dict__`, and follow whenever they are used.
MEMBERS: dict[type, tuple[str, ...]] = {
    types.FunctionType: ("__code__", "__globals__"),
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__", "__name__"),
    types.MethodWrapperType: ("__self__", "__name__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
    defaultdict: ("default_factory",),
    deque: ("maxlen",),
    **dict.fromkeys((weakref.ref, *weakref.ProxyTypes, *VIEWS), (CONTENT,)),
}
_IDENTIFIED = (weakref.ref, contextvars.ContextVar, *weakref.ProxyTypes)
_PLAIN_TYPES = frozenset({object, types.SimpleNamespace, types.CellType, *CONTAINERS, *MEMBERS} - {*_IDENTIFIED})
_PLAIN_MODULES = ("abc", "argparse", "collections", "collections.abc", "typing")
_PLAIN_PACKAGES = (
    "gradkiln.nn", "gradkiln.optim", "gradkiln.utils", "gradkiln._ops.complex_numbers",
    "gradkiln._pytorch.exported.module", "gradkiln._pytorch.exported.containers",
)  # fmt: skip
_PLAIN_CLASSES = (
    "Tensor", "Methods", "TensorBase", "ModuleBase", "Settings", "Size", "Generator", "ValuesAndIndices", "FunctionCtx",
)  # fmt: skip
_IMMUTABLE_TYPE = 1 << 8


def is_a(obj: object, classes: Any) -> bool:
    """Like `isinstance`, but without asking the object for its `__class__`."""
    return issubclass(type(obj), classes)


def is_value(obj: object) -> bool:
    """Whether `obj` is an immutable value that holds no other object."""
    return type(obj) in VALUE_TYPES or issubclass(type(obj), (np.number, np.bool_, np.dtype, device))


def is_constant(obj: Any) -> bool:
    """Whether `obj` is a value, or a tuple of such constants."""
    return all(map(is_constant, obj)) if type(obj) is tuple else is_value(obj)


def same_value(a: Any, b: Any) -> bool:
    """Compare with a constant `b` strictly: 0, 0.0, -0.0 and False all differ, and NaN equals itself."""
    if type(a) is not type(b):
        return False
    if type(b) is tuple:
        return len(a) == len(b) and same_values(a, b)
    return bool(a == b) if isinstance(b, int | str | bytes) else repr(a) == repr(b)


def same_values(items: Iterable[object], values: Sequence[object]) -> bool:
    """Compare a long run of constants strictly."""
    return all(a is b or same_value(a, b) for a, b in zip(items, values, strict=True))


def is_same(a: object, b: object) -> bool:
    """Whether two objects are one, or are equal constants."""
    return a is b or (is_constant(b) and same_value(a, b))


def is_hashed_by_identity(obj: object) -> bool:
    """Whether an object is a key that equals no other."""
    return inherited(type(obj).__mro__, "__hash__") is vars(object)["__hash__"]


def is_hashed_by_value(cls: type) -> bool:
    """Whether the instances of a class are hashed by their contents, and so by convention never change."""
    return inherited(cls.__mro__, "__hash__") not in (None, vars(object)["__hash__"])


def is_builtin(cls: type) -> bool:
    """Whether a class is not written in Python, and cannot be changed."""
    return bool(cls.__flags__ & _IMMUTABLE_TYPE)


def is_native(cls: type) -> bool:
    """Whether a class is built in or brings its own allocator, and so may have state that Python cannot see."""
    return is_builtin(cls) or type(vars(cls).get("__new__")) is types.BuiltinFunctionType


def native_base(cls: type) -> type:
    """Return the first base that is not written in Python; `object` if there is no other."""
    return next(base for base in cls.__mro__ if is_native(base))


def module_of(cls: type) -> str:
    """Return the name of a class's module, past any property of its metaclass."""
    return str(vars(type)["__module__"].__get__(cls))


def inherited(classes: Iterable[type], name: str) -> Any:
    """Return the first entry of this name in some classes, or `MISSING`."""
    return next((entries[name] for entries in map(vars, classes) if name in entries), MISSING)


def _hides_nothing(cls: type) -> bool:
    if cls in _PLAIN_TYPES:
        return True
    module = module_of(cls)
    if origin(module) is Origin.GRADKILN:
        return cls.__name__ in _PLAIN_CLASSES or module.startswith(_PLAIN_PACKAGES)
    return (origin(module) is Origin.USER or module in _PLAIN_MODULES) and not is_native(cls)


def is_transparent(obj: Any) -> bool:
    """Whether another object of the same type and contents can stand for `obj` in a later call.

    That is so if the watcher can see all of its state. Otherwise the guards require this very object.
    """
    cls = type(obj)
    if cls is types.FunctionType:
        return origin(obj.__globals__.get("__name__")) is Origin.USER
    if cls is types.BuiltinMethodType:
        return obj.__self__ is not None and not is_a(obj.__self__, (types.ModuleType, type))
    return cls in BUFFERS or (cls is not object and all(map(_hides_nothing, cls.__mro__)))
