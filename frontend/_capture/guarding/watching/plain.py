"""Gives plain numbers to the code that could tell a symbolic scalar from one, or that would keep it unseen.

Other code may yet reject a scalar, or name a symbol in an error. If that is caught, the call is traced again without.
"""

from __future__ import annotations

import functools
import re
import types
from collections.abc import Mapping
from typing import Any, SupportsIndex

import numpy as np

from gradkiln._capture.guarding.watching.holders import Items, attributes_of, base_of
from gradkiln._capture.guarding.watching.natives import resolve
from gradkiln._capture.guarding.watching.objects import MAPPINGS, NUMBERS, is_a
from gradkiln._capture.guarding.watching.state import State
from gradkiln._capture.guarding.watching.trust import Author, author_of
from gradkiln._capture.recording.scalars import SymbolicScalar, SymbolicScalars
from gradkiln._capture.recording.scalars.scalar import value_of
from gradkiln.ir.graph import Location
from gradkiln.ir.sizes import SizeError

_MAY_HOLD_SCALARS = (SymbolicScalar, tuple, list, dict)
# The native code that only keeps a number, passes it on, or uses its methods.
_TRANSPARENT = (
    "builtins.", "_operator.", "operator.", "itertools.", "math.", "_functools.", "functools.partial", "collections.",
    "_collections.", "_bisect.", "_heapq.", "types.", "_abc.", "_contextvars.", "_warnings.",
)  # fmt: skip
# For a number, the result or the error of these follows from its type. They are found by `id`, which runs no code.
_BY_TYPE = frozenset(map(id, (hasattr, dir, vars, len, iter, list, tuple)))
# How Python says that an object is no container, which a plain number is not either.
_NO_CONTAINER = re.compile("is not iterable|non-iterable|is not subscriptable|has no len")
_OF_SYMBOLS = re.compile(r"\b(s\d+(_by_\d+)*|SymInt|SymbolicScalar)\b")


@functools.lru_cache(maxsize=4096)
def _is_unwatched_package(code: types.CodeType, module: str) -> bool:
    return author_of(code, module) in (Author.PURE, Author.IMPURE)


def lacks(obj: object, name: object) -> bool:
    """Whether `obj` is a symbolic scalar whose number has no such attribute. The scalar itself may have one."""
    return type(obj) is SymbolicScalar and type(name) is str and not hasattr(obj.value, name)


def _asks_for_type(function: object, args: list[Any]) -> bool:
    if function is getattr or function is isinstance:
        return len(args) > 1 and (lacks(*args[:2]) or type(args[1]) is type(SupportsIndex))
    return id(function) in _BY_TYPE


class PlainNumbers:
    """`originals` has, by the `id` of each tuple that stands for one from outside, that one."""

    def __init__(self, state: State, scalars: SymbolicScalars, originals: Mapping[int, Any]) -> None:
        self._state = state
        self._scalars = scalars
        self._originals = originals
        # Whether native code that has been given a scalar is under way.
        self._is_on_trial = False
        self._caught: tuple[type[BaseException], Location | None] | None = None

    def _plain(self, obj: Any, seen: frozenset[int] = frozenset()) -> Any:
        if type(obj) is SymbolicScalar:
            return self._scalars.pin(obj)
        base = base_of(obj)
        if base not in (tuple, list, *MAPPINGS) or id(obj) in seen or id(obj) in self._state.refs:
            return obj
        items = Items.of(obj)
        if NUMBERS.issuperset(map(type, items.values)):
            return obj
        pairs, seen = items.pairs(), seen | {id(obj)}
        values = [self._plain(value, seen) for _, value in pairs]
        changed = [(key, new) for (key, old), new in zip(pairs, values, strict=True) if new is not old]
        if id(obj) in self._originals:
            return self._originals[id(obj)]
        if base is tuple:
            return tuple.__new__(type(obj), values) if changed and attributes_of(obj) is None else obj
        # The code may write to it, so it must be the very same one. Its numbers no longer vary anyway.
        for key, new in changed:
            base.__setitem__(obj, key, new)
        return obj

    def _keeps_unseen(self, obj: object) -> bool:
        """Whether each call could not put its own number where one is now stored in `obj`."""
        ref = self._state.refs.get(id(obj))
        return is_a(obj, np.ndarray) or (ref is not None and ref.is_private and self._state.running.is_library)

    def for_callee(self, function: Any, args: list[Any]) -> list[Any] | None:
        """Return the arguments with plain numbers in them, if the function is one that could tell the difference."""
        # This runs for every call, and a plain loop is quicker than `any`.
        for cls in map(type, args) if self._scalars.exist else ():
            if issubclass(cls, _MAY_HOLD_SCALARS):
                if type(args[0]) is SymbolicScalar and _asks_for_type(function, args):
                    return [args[0].value, *args[1:]]
                return list(map(self._plain, args)) if self._needs_plain_numbers(function, args) else None
        return None

    def _needs_plain_numbers(self, function: Any, args: list[Any]) -> bool:
        if type(function) is types.FunctionType:
            return _is_unwatched_package(function.__code__, str(function.__globals__.get("__name__")))
        native = resolve(function, args, {})
        if native is None or type(function) is np.ufunc:
            return False
        if native.owner in (int, float, complex) or not native.name.startswith(_TRANSPARENT):
            return True
        if native.owner and native.args and self._keeps_unseen(native.args[0]):
            return True
        if SymbolicScalar in map(type, args):
            self._is_on_trial = True
            self._state.afterwards(lambda _: setattr(self, "_is_on_trial", False))
        return False

    def for_storing(self, value: Any, obj: object) -> list[Any] | None:
        """Return what to store in an object in the place of `value`, as the only one of a list."""
        may_differ = issubclass(type(value), _MAY_HOLD_SCALARS) and self._scalars.exist
        return [self._plain(value)] if may_differ and self._keeps_unseen(obj) else None

    def for_identity(self, left: Any, right: Any) -> list[Any] | None:
        """Return the two sides of an `is`, as they are without the trace, if they might then be one object."""
        if right is None or left is right or type(value_of(left)) is not type(value_of(right)):
            return None
        if self._state.running.author is Author.LAYER:
            # `Settings` asks just so as to tell a scalar from the number that it holds.
            return None
        has_stand_in = any(type(side) is SymbolicScalar or id(side) in self._originals for side in (left, right))
        return [self._plain(left), self._plain(right)] if has_stand_in else None

    def note_error(self, error: BaseException) -> None:
        """Note an error that watched code may catch, and that would not arise, or not read so, with plain numbers."""
        if self._caught or not self._scalars.can_be_avoided:
            return
        text = " ".join(arg for arg in vars(BaseException)["args"].__get__(error) if type(arg) is str)
        if type(error) is TypeError and (self._is_on_trial or SymbolicScalar.__name__ in text):
            would_differ = not _NO_CONTAINER.search(text)
        else:
            # An export has no other way to go on.
            has_choice = self._scalars.has_python and bool(self._scalars.sizes.scope.declared)
            would_differ = has_choice and (type(error) is SizeError or bool(_OF_SYMBOLS.search(text)))
        if would_differ:
            self._caught = type(error), self._state.line()

    def finish(self) -> None:
        """Refuse a call that has gone on after such an error."""
        if self._caught:
            kind, line = self._caught
            self._state.refuse(f"the {kind.__name__} from this line is caught, so sizes and numbers cannot vary", line)
