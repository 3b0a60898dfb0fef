"""What a call of native code reads and writes. A call of Python code needs nothing here, since its frame is seen.

Functions such as `len`, `getattr` and the methods of containers are modelled exactly. The rest go to `foreign.py`.
"""

from __future__ import annotations

import contextvars
import functools
import sys
import types
import weakref
from typing import Any

from gradkiln._capture.guarding.watching.activation import Depth
from gradkiln._capture.guarding.watching.attributes import Attributes
from gradkiln._capture.guarding.watching.containers import Containers
from gradkiln._capture.guarding.watching.foreign import Foreign
from gradkiln._capture.guarding.watching.handing import is_iterator
from gradkiln._capture.guarding.watching.holders import base_of, member
from gradkiln._capture.guarding.watching.natives import ATTRIBUTE_ACCESS, COPYING, Native, resolve
from gradkiln._capture.guarding.watching.objects import (
    CONTAINERS,
    CONTENT,
    MAPPINGS,
    MISSING,
    VIEWS,
    inherited,
    is_a,
    is_hashed_by_identity,
)
from gradkiln._capture.guarding.watching.recalls import GETTERS, Recalls
from gradkiln._capture.guarding.watching.refs import Ref
from gradkiln._capture.guarding.watching.state import State
from gradkiln._capture.guarding.watching.trust import is_pure
from gradkiln._capture.guarding.watching.writes import Writes

# These are another spelling of a special method, with the same operands.
_SPECIAL = {
    "builtins.len": "__len__", "builtins.bool": "__bool__", "builtins.iter": "__iter__", "builtins.next": "__next__",
    "_operator.getitem": "__getitem__", "_operator.setitem": "__setitem__", "_operator.delitem": "__delitem__",
    "_operator.contains": "__contains__", "_operator.iadd": "__iadd__", "_operator.ior": "__ior__",
}  # fmt: skip
_NAMESPACES = ("builtins.globals", "builtins.vars", "builtins.locals", "builtins.eval", "builtins.exec")
_MAKE_MAPPINGS = ("builtins.dict", "collections.OrderedDict", "collections.defaultdict", "types.SimpleNamespace")
_MAKE_CLASSES = ("builtins.type", "builtins.type.__new__")
_OUTPUT = ("builtins.print", "builtins.breakpoint", "_warnings.warn")


class Calls:
    """Notes the calls that watched code makes.

    The private methods return how far a call reads the results of watched callbacks, or None if they do not know the
    call.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self.writes = Writes(state)
        self.foreign = Foreign(state, self.writes)
        self._handing = self.foreign.handing
        self.attributes = Attributes(state, self.writes, self._handing, lambda f, args: self.call(f, args, {}))
        self._containers = Containers(state, self.writes, self._handing)
        self._recalls = Recalls(state, self._handing)

    def special(self, name: str, args: list[Any]) -> None:
        """Note a call of the first argument's special method."""
        method = inherited(type(args[0]).__mro__, name)
        if name == "__bool__" and method is MISSING:
            if base_of(args[0]) and type(inherited(type(args[0]).__mro__, "__len__")) is types.WrapperDescriptorType:
                self._containers.call(args[0], name, [], {})
            else:
                self.special("__len__", args)
        elif name == "__iter__" and method is MISSING:
            self.special("__getitem__", [*args, slice(None)])
        else:
            self.call(method, args, {})

    def call(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        """Note a call."""
        if native := resolve(function, args, kwargs):
            depth = self._method(native) if native.owner and native.args else None
            depth = self._function(native) if depth is None else depth
            depth = self.foreign.call(native) if depth is None else depth
            self._state.running.depth = max(self._state.running.depth, depth)

    def _method(self, native: Native) -> Depth | None:
        """Follow the methods of containers and of other holders. Return None for any other."""
        state, handing, (obj, *args), name = self._state, self._handing, native.args, native.method
        ref = state.refs.get(id(obj))
        if name in COPYING:
            handing.attributes(obj)
            handing.hand(obj, Depth.ELEMENTS)
        elif name in ATTRIBUTE_ACCESS or type(obj) is type or not is_a(obj, native.owner):
            return None
        elif base_of(obj) and issubclass(native.owner or object, CONTAINERS):
            depth = self._containers.call(obj, name, args, native.kwargs)
            return None if "key" in native.kwargs else depth
        elif type(obj) is types.GeneratorType and not ref:
            return Depth.NOTHING
        elif name in ("__iter__", "__next__") and not ref and is_iterator(obj) and is_pure(native.name):
            # What it goes through was read when it was made.
            return self.foreign.lent
        elif type(obj) in (types.MappingProxyType, *weakref.ProxyTypes):
            self.special(name, [member(obj, CONTENT), *args])
        elif is_a(obj, VIEWS) and name in ("__len__", "__iter__", "__reversed__"):
            handing.hand(obj, Depth.ELEMENTS)
        elif ref and type(obj) is contextvars.ContextVar and name == "get":
            state.read_member(ref, CONTENT)
        elif ref and type(obj) is contextvars.ContextVar:
            self.writes.member(ref, CONTENT)
        elif native.owner is functools._lru_cache_wrapper:
            self._cache(native, ref)
        elif ref and native.name == "numpy.ndarray.__len__":
            state.read_member(ref, "shape")
        elif args and native.name == "builtins.property.__get__":
            self.call(obj.fget, args[:1], {})
        elif args and native.name == "builtins.member_descriptor.__get__":
            self.attributes.read(args[0], obj.__name__)
        elif native.name != "weakref.ReferenceType.__call__":
            return None
        return Depth.NOTHING

    def _cache(self, native: Native, ref: Ref | None) -> None:
        if ref is None:
            self._handing.hand([*native.args[1:], *native.kwargs.values()], Depth.CONTENTS)
        elif native.method == "__call__":
            self._recalls.cached(native)
        else:
            self._state.doubt(f"the cache of {ref.path} is looked at or changed")

    def _function(self, native: Native) -> Depth | None:
        """Follow the functions that read one place, or that give access to a namespace. Return None for any other."""
        state, name, args = self._state, native.name, native.args
        if native.method in ATTRIBUTE_ACCESS and len(args) > 1 and is_a(args[1], str) and is_pure(name):
            self._handing.hand(args[1], Depth.CONTENTS)
            if native.method in ("getattr", "hasattr", "__getattribute__"):
                self.attributes.read(args[0], args[1])
            else:
                self.attributes.write(args[0], args[1], args[2] if args[2:] else MISSING)
        elif name in _SPECIAL and args and not (name == "builtins.iter" and args[1:]):
            self.special(_SPECIAL[name], args[:1] if name == "builtins.next" else args)
        elif name == "builtins.vars" and args:
            self.attributes.read(args[0], "__dict__")
        elif name in _NAMESPACES:
            self._namespaces(native)
        elif name in ("builtins.id", "builtins.hash") and args:
            self._identify(args[0], is_hash=name == "builtins.hash")
        elif name in ("builtins.isinstance", "builtins.issubclass") and len(args) == 2:
            self._recalls.subclass_test(args[0] if name == "builtins.issubclass" else type(args[0]), args[1])
        elif name in GETTERS:
            self._recalls.getter(native)
        elif name == "builtins.__import__":
            state.afterwards(self.imported)
        elif name in ("builtins.__build_class__", "builtins.function"):
            state.afterwards(state.made)
        elif name in _MAKE_CLASSES and len(args) > 2:
            self._handing.hand(args[-1], Depth.ELEMENTS)
            self._handing.hand(args[-2], Depth.ELEMENTS)
            state.afterwards(state.made)
        elif name in _MAKE_MAPPINGS:
            for source in args:
                is_pairs = base_of(source) not in MAPPINGS
                self._handing.hand(source, Depth.CONTENTS if is_pairs else Depth.ELEMENTS)
            return Depth.NOTHING if all(base_of(source) in MAPPINGS for source in args) else Depth.CONTENTS
        elif name.startswith(_OUTPUT) and "file" not in native.kwargs:
            state.running.is_muted = True
        else:
            return None
        return Depth.NOTHING

    def _namespaces(self, native: Native) -> None:
        state, activation = self._state, self._state.running
        state.scope(activation.frame.f_globals)
        self._handing.hand(native.args[:1], Depth.CONTENTS)
        for namespace in native.args[1:]:
            if id(namespace) not in state.refs:
                state.made(namespace)
        if native.name != "builtins.globals":
            # The free variables are among the local ones.
            for cell in activation.slots.function().__closure__ or ():
                if ref := state.refs.get(id(cell)):
                    state.read_member(ref, "cell_contents")

    def _identify(self, obj: object, *, is_hash: bool) -> None:
        """Note an `id` or a `hash`. Libraries use those only to tell the objects of one call apart."""
        if is_hash or type(obj) is str:
            self._handing.hand(obj, Depth.CONTENTS)
        if ref := self._state.refs.get(id(obj)):
            ref.is_compared = True
            if self._state.running.is_users:
                self._handing.identified[id(obj)] = ref
                ref.is_pinned |= is_hash and is_hashed_by_identity(obj)

    def imported(self, module: object) -> None:
        """Note a module that an import has given."""
        state = self._state
        if is_a(module, types.ModuleType) and (table := state.pin(sys.modules, "sys.modules")):
            name = str(vars(module).get("__name__"))
            state.pin(module, name)
            state.read(table, table.contents, name)
