"""Resolves a callable to the native function that it finally runs, through methods, partials and classes.

It also lists how far the well-known ones look into their arguments.
"""

from __future__ import annotations

import functools
import re
import types
import weakref
from typing import Any, NamedTuple

from gradkiln._capture.guarding.watching.activation import Depth
from gradkiln._capture.guarding.watching.handing import qualified
from gradkiln._capture.guarding.watching.holders import member
from gradkiln._capture.guarding.watching.objects import (
    CONTENT,
    MISSING,
    inherited,
    is_a,
    native_base,
)


def _named(depth: Depth, module: str, names: str) -> dict[str, Depth]:
    return {f"{module}.{name}": depth for name in names.split()}


# The exceptions to `depth_of`'s rule.
_DEPTHS = {
    **_named(Depth.NOTHING, "builtins", "type callable super slice property staticmethod classmethod object method"),
    **_named(Depth.NOTHING, "builtins", "object.__new__ object.__init__ object.__init_subclass__ mappingproxy"),
    **_named(Depth.NOTHING, "builtins", "function.__get__ property.getter property.setter list.__new__ dict.__new__"),
    **_named(Depth.NOTHING, "functools", "partial"),
    **_named(Depth.NOTHING, "weakref", "ReferenceType ReferenceType.__new__ ReferenceType.__init__"),
    **_named(Depth.NOTHING, "_weakref", "proxy"),
    **_named(Depth.NOTHING, "_abc", "_abc_instancecheck _abc_subclasscheck _abc_init"),
    **_named(Depth.NOTHING, "_typing", "_idfunc"),
    **_named(Depth.ELEMENTS, "builtins", "list tuple tuple.__new__ zip enumerate reversed map"),
    **_named(Depth.ELEMENTS, "itertools", "chain islice pairwise product zip_longest cycle repeat batched tee"),
    **_named(Depth.ELEMENTS, "collections", "deque"),
    **_named(Depth.EVERYTHING, "builtins", "dir object.__dir__"),
}
ATTRIBUTE_ACCESS = ("getattr", "hasattr", "setattr", "delattr", "__getattribute__", "__setattr__", "__delattr__")
COPYING = ("__reduce__", "__reduce_ex__", "__getstate__")
WRITE_THEIR_FIRST = ("_heapq.", "_bisect.insort", "_collections._count_elements")
# These reach an object that is written in Python only through its special methods.
_BY_SPECIAL_METHODS = (
    "builtins.", "math.", "_operator.", "operator.itemgetter", "itertools.", "_functools.", "numpy.ndarray.tolist",
    "numpy.ndarray.item", "numpy.ndarray.__getitem__", "numpy.ndarray.__iter__", *WRITE_THEIR_FIRST,
)  # fmt: skip
# A field of `str.format` that names an attribute.
_DOTTED_FIELD = re.compile(r"{[^}:]*\.")
_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
_BOUND = (types.BuiltinMethodType, types.MethodWrapperType)


class Native(NamedTuple):
    """A call of native code, by its qualified name. The first argument of a method of `owner` is its object."""

    name: str
    owner: type | None
    args: list[Any]
    kwargs: dict[str, Any]

    @property
    def method(self) -> str:
        """The last part of the name."""
        return self.name.rpartition(".")[2]


def depth_of(native: Native) -> Depth:
    """Return how far a call looks into its arguments: at everything, unless it is known to do less."""
    name = native.name
    if name in _DEPTHS:
        return _DEPTHS[name]
    if name in ("builtins.str.format", "builtins.str.format_map"):
        reflects = not native.args or not is_a(native.args[0], str) or bool(_DOTTED_FIELD.search(native.args[0]))
    else:
        reflects = native.method in (*ATTRIBUTE_ACCESS, *COPYING, "vars")
    return Depth.CONTENTS if name.startswith(_BY_SPECIAL_METHODS) and not reflects else Depth.EVERYTHING


def _owner(cls: type, name: str) -> type:
    """Return the class whose native method of this name an instance has, even if a subclass overrides it."""
    return next((base for base in cls.__mro__ if type(vars(base).get(name)) in (*_METHODS, *_BOUND)), native_base(cls))


def _builtin(function: Any, args: list[Any], kwargs: dict[str, Any]) -> Native:
    """Resolve a built-in function, or a native method that is bound."""
    receiver, name = function.__self__, function.__name__
    if receiver is None or is_a(receiver, types.ModuleType):
        module = getattr(function, "__module__", None) or getattr(receiver, "__name__", "builtins")
        return Native(f"{module}.{name}", None, args, kwargs)
    if (is_a(receiver, type) and name not in vars(type)) or name == "__new__":
        return Native(f"{qualified(_owner(receiver, name))}.{name}", None, args, kwargs)
    owner = _owner(type(receiver), name)
    return Native(f"{qualified(owner)}.{name}", owner, [receiver, *args], kwargs)


def _constructor(cls: type, args: list[Any], kwargs: dict[str, Any]) -> Native | None:
    """Resolve the call of a class, whose arguments go to its native base unless Python code takes them."""
    base = native_base(cls)
    taker = inherited(cls.__mro__, "__init__" if issubclass(base, list | dict | set) else "__new__")
    if base is object or type(taker) in (types.FunctionType, staticmethod):
        return None
    return Native(qualified(base), None, args, kwargs)


def resolve(function: Any, args: list[Any], kwargs: dict[str, Any]) -> Native | None:
    """Return the native code that a call comes down to, unless it is Python's."""
    cls = type(function)
    if cls is types.FunctionType or function is None or function is MISSING:
        return None
    if cls is types.MethodType:
        return resolve(function.__func__, [function.__self__, *args], kwargs)
    if cls in _METHODS:
        return Native(f"{qualified(function.__objclass__)}.{function.__name__}", function.__objclass__, args, kwargs)
    if issubclass(cls, _BOUND):
        return _builtin(function, args, kwargs)
    call = inherited(cls.__mro__, "__call__")
    if type(call) is not types.WrapperDescriptorType:
        is_bound = type(call) is not staticmethod and hasattr(type(call), "__get__")
        return resolve(call, [function, *args] if is_bound else args, kwargs)
    owner = call.__objclass__
    if owner is functools.partial:
        return resolve(function.func, [*function.args, *args], function.keywords | kwargs)
    if owner in (staticmethod, weakref.CallableProxyType):
        return resolve(member(function, "__func__" if owner is staticmethod else CONTENT), args, kwargs)
    if owner is type:
        return _constructor(function, args, kwargs)
    module, name = member(function, "__module__"), member(function, "__name__")
    if owner is not functools._lru_cache_wrapper and type(module) is str and type(name) is str:
        # Such as a function of Cython's or NumPy's.
        return Native(f"{module}.{name}", None, args, kwargs)
    return Native(f"{qualified(owner)}.__call__", owner, [function, *args], kwargs)
