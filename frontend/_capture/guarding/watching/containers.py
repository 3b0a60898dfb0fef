"""What the methods of the built-in containers read and write. A method that is not known here may do anything."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

from gradkiln._capture.guarding.watching.activation import Depth
from gradkiln._capture.guarding.watching.handing import Handing
from gradkiln._capture.guarding.watching.holders import Items, base_of, item
from gradkiln._capture.guarding.watching.objects import (
    MAPPINGS,
    MISSING,
    is_a,
    is_constant,
    is_hashed_by_identity,
)
from gradkiln._capture.guarding.watching.refs import Ref
from gradkiln._capture.guarding.watching.state import LONG_RUN, State
from gradkiln._capture.guarding.watching.writes import Writes

# The methods that change a container, by how far they look into it and into their arguments.
MUTATORS = {
    **dict.fromkeys(
        ("append", "appendleft", "insert", "pop", "popleft", "popitem", "clear", "reverse", "rotate"), Depth.NOTHING
    ),
    **dict.fromkeys(("extend", "extendleft", "__iadd__", "__imul__", "__init__"), Depth.ELEMENTS),
    **dict.fromkeys(
        (
            "sort", "remove", "add", "discard", "update", "setdefault", "move_to_end", "difference_update",
            "intersection_update", "symmetric_difference_update", "__ior__", "__iand__", "__isub__", "__ixor__",
            "__setitem__", "__delitem__", "__missing__",
        ),
        Depth.CONTENTS,
    ),
}  # fmt: skip
_COPYING = ("copy", "__copy__", "__add__", "__mul__", "__rmul__", "__or__", "__ror__", "values", "items")
_ITERATING = ("__iter__", "__reversed__", "keys")
_KEYED = ("__getitem__", "get", "__contains__", "__setitem__", "setdefault", "__delitem__", "pop")


class Containers:
    """Calls of the methods of lists, tuples, deques, dicts and sets, from outside the call or not."""

    def __init__(self, state: State, writes: Writes, handing: Handing) -> None:
        self._state = state
        self._writes = writes
        self._handing = handing

    def _use_as_key(self, key: Any, *, is_outside: bool) -> bool:
        """Note a lookup of `key`. Return whether a guard can repeat it without running any code."""
        state = self._state
        if is_outside or type(key) is not int:
            self._handing.hand(key, Depth.CONTENTS)
        return is_constant(key) or (is_hashed_by_identity(key) and id(key) in state.refs)

    def _keyed(self, ref: Ref, name: str, key: Any) -> None:
        state, contents = self._state, ref.contents
        state.claim(ref.obj, key)
        is_there = item(ref.obj, key) is not MISSING
        if name == "__contains__":
            state.read(ref, contents, key, content=False)
        elif name not in ("__setitem__", "__delitem__"):
            state.read(ref, contents, key)
        fills = name == "setdefault" or (name == "__getitem__" and is_a(ref.obj, defaultdict))
        if name == "__setitem__" or (fills and not is_there):
            self._writes.place(ref, contents, key)
        elif name == "__delitem__" or (name == "pop" and is_there):
            self._writes.place(ref, contents, key, removes=True)

    def _mapping(self, mapping: Any, ref: Ref | None, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        handing = self._handing
        if name in _KEYED and args:
            is_plain = self._use_as_key(args[0], is_outside=ref is not None)
            if name == "__getitem__" and is_a(mapping, defaultdict) and not is_a(mapping.default_factory, type):
                handing.lend(mapping.default_factory)
            if ref and args[1:]:
                handing.store(args[1])
            if ref and is_plain and ref.contents and not ref.contents.is_rewritten:
                self._keyed(ref, name, args[0])
            elif ref:
                handing.hand(handing.keys(mapping), Depth.CONTENTS)
                self._state.read_all(ref)
                if name in MUTATORS or (name == "__getitem__" and is_a(mapping, defaultdict)):
                    self._writes.rewrite(ref)
            return True
        if name in ("update", "__ior__", "__init__") and all(base_of(other) in MAPPINGS for other in args):
            for other in args:
                handing.hand(other, Depth.ELEMENTS)
            for key in [*(key for other in args for key in Items.of(other).keys), *kwargs] if ref else ():
                self._mapping(mapping, ref, "__setitem__", [key], {})
            return True
        return False

    def _indexed(self, ref: Ref, name: str, index: Any) -> bool:
        state, contents = self._state, ref.contents
        assert contents is not None
        state.claim(ref.obj)
        length = contents.base.__len__(ref.obj)
        if contents.is_rewritten or contents.appended:
            return False
        if type(index) is slice and name == "__getitem__" and is_constant((index.start, index.stop, index.step)):
            if index.step == 0 or len(indices := range(length)[index]) > LONG_RUN:
                return False
            state.read_length(ref)
            for position in indices:
                state.read(ref, contents, position)
            return True
        if type(index) is not int:
            return False
        if name == "__setitem__" or (index < 0 and contents.before):
            # Counting from the end, or writing, must name each place in one way.
            state.read_length(ref)
            if not -length <= index < length:
                return True
            index %= length
        if name == "__setitem__":
            self._writes.place(ref, contents, index)
        else:
            state.read(ref, contents, index)
        return True

    def _sequence(self, ref: Ref | None, name: str, args: Sequence[Any]) -> bool:
        if name == "append" and ref and len(args) == 1 and not (is_a(ref.obj, deque) and ref.obj.maxlen is not None):
            self._handing.store(args[0])
            self._writes.append(ref, args[0])
            return True
        if name not in ("__getitem__", "__setitem__", "__delitem__") or not args:
            return False
        self._handing.hand(args[0], Depth.CONTENTS)
        if type(args[0]) is slice and args[1:]:
            self._handing.hand(args[1], Depth.ELEMENTS)
        if ref and (name == "__delitem__" or not self._indexed(ref, name, args[0])):
            self._state.read_all(ref)
            if name != "__getitem__":
                self._writes.rewrite(ref)
        return True

    def _set(self, ref: Ref | None, name: str, args: Sequence[Any]) -> bool:
        if name not in ("__contains__", "add", "discard", "remove") or len(args) != 1:
            return False
        is_plain = self._use_as_key(args[0], is_outside=ref is not None)
        if ref and is_plain and name == "__contains__" and ref.contents and not ref.contents.is_rewritten:
            self._state.read(ref, ref.contents, args[0], content=False)
            return True
        return ref is None

    def call(self, container: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Depth:
        """Note a call of a method. Return how far it may read the results of watched callbacks."""
        state, handing, base = self._state, self._handing, base_of(container)
        ref = state.refs.get(id(container))
        if name in ("__len__", "__bool__"):
            if ref:
                state.read_length(ref, exactly=name == "__len__")
            return Depth.NOTHING
        if base in MAPPINGS:
            is_done = self._mapping(container, ref, name, args, kwargs)
        elif base in (set, frozenset):
            is_done = self._set(ref, name, args)
        else:
            is_done = self._sequence(ref, name, args)
        if is_done:
            return Depth.NOTHING
        if name in _ITERATING:
            if ref:
                state.read_all(ref, values=False)
            return Depth.NOTHING
        is_copy = name in _COPYING and base not in (set, frozenset)
        depth = Depth.ELEMENTS if is_copy else MUTATORS.get(name, Depth.CONTENTS)
        if name == "__init__" and base not in (list, deque):
            depth = Depth.CONTENTS
        for operand in (container, *args, *kwargs.values()):
            handing.hand(operand, depth)
        if ref and name in MUTATORS:
            self._writes.rewrite(ref)
        return depth
