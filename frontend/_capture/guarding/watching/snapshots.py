"""Tells whether a part of a call has changed any Python object that is older than that part.

Writes to objects from outside the call are noted as they happen. Those that the call has made are not watched, so all
that the part could reach of them is compared.
"""

from __future__ import annotations

import gc
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gradkiln._capture.guarding.watching.activation import Depth
from gradkiln._capture.guarding.watching.handing import Handing, is_iterator, progress_of
from gradkiln._capture.guarding.watching.holders import (
    Items,
    attributes_of,
    base_of,
    generator_state,
    member,
    slots_of,
)
from gradkiln._capture.guarding.watching.objects import BUFFERS, GENERATORS, MISSING, is_a, is_same, is_value
from gradkiln._capture.guarding.watching.refs import Ref
from gradkiln._capture.guarding.watching.state import State

_OPAQUE = (types.ModuleType, types.CodeType, types.FrameType, types.TracebackType)


def _parts(obj: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield all that an object holds, each with its name. Native state that is no object is given as text."""
    if is_a(obj, type):
        yield from ((f"{path}.{name}", entry) for name, entry in vars(obj).items())
        return
    if base_of(obj):
        keys, values = Items.of(obj)
        yield from ((f"an element of {path}", part) for part in (*keys, *values))
    elif type(obj) is types.FunctionType:
        yield from zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True)
        yield from ((f"a default argument of {obj.__name__}", part) for part in (obj.__defaults__, obj.__kwdefaults__))
    elif is_a(obj, BUFFERS):
        yield path, np.asarray(obj).tobytes()
    elif is_a(obj, GENERATORS):
        yield path, generator_state(obj)
    elif attributes_of(obj) is None and not slots_of(type(obj)):
        yield from ((path, part) for part in gc.get_referents(obj))
        if is_iterator(obj):
            yield path, str(member(obj.gi_frame, "f_lasti") if type(obj) is types.GeneratorType else progress_of(obj))
    else:
        attributes = attributes_of(obj)
        yield from ((path, part) for part in gc.get_referents(obj) if part is not attributes)
    yield from ((f"{path}.{name}", part) for name, part in (attributes_of(obj) or {}).items())
    yield path, type(obj)


def _written_parts(ref: Ref) -> Iterator[tuple[str, Any]]:
    """Yield what the call may have put into an object from outside."""
    for holder in ref.holders():
        written = (place for place in holder.places.values() if place.is_written)
        yield from ((ref.path_of(holder, place.key), holder.get(place.key)) for place in written)
    if ref.data or (ref.contents and (ref.contents.is_rewritten or ref.contents.appended)):
        yield from _parts(ref.obj, ref.path)


def _differs(before: Sequence[tuple[str, Any]], after: Sequence[tuple[str, Any]]) -> bool:
    return len(before) != len(after) or not all(is_same(a, b) for (_, a), (_, b) in zip(before, after, strict=True))


class Snapshot:
    """What the objects hold now that a function among the `roots` could change."""

    def __init__(self, state: State, handing: Handing, roots: Sequence[object]) -> None:
        self._state, self._handing = state, handing
        written = [ref for ref in state.refs.values() if ref.is_written] if state.writes else []
        self._writes = state.writes
        holders = [holder for ref in written for holder in ref.holders()]
        self._places = {p: holder.get(p.key) for holder in holders for p in holder.places.values() if p.is_written}
        self._generators = {ref: generator_state(ref.obj) for ref in state.refs.values() if ref.randomness}
        self._contents = {ref: Items.of(ref.obj) for ref in written if ref.contents}
        self._data = {ref: np.asarray(ref.obj).tobytes() for ref in written if ref.data}
        self._made: dict[int, tuple[object, str, list[tuple[str, Any]]]] = {}
        waiting = [("an argument", root) for root in roots] + [part for ref in written for part in _written_parts(ref)]
        for path, obj in waiting:
            if id(obj) not in self._made and self._may_be_made(obj):
                parts = list(_parts(obj, path))
                self._made[id(obj)] = obj, path, parts
                waiting += parts

    def _may_be_made(self, obj: object) -> bool:
        state = self._state
        if is_a(obj, type):
            return state.is_made(obj)
        is_fixed = is_value(obj) or obj is MISSING or is_a(obj, _OPAQUE) or state.is_internal(type(obj))
        return not is_fixed and id(obj) not in state.refs

    def _change_in(self, ref: Ref) -> str | None:
        for holder in ref.holders():
            for place in (place for place in holder.places.values() if place.is_written):
                if not is_same(holder.get(place.key), self._places.get(place, place.displaced)):
                    return ref.path_of(holder, place.key)
                if place not in self._places:
                    # The write changes nothing only while the place holds this, whatever the call puts there later.
                    place.is_read = True
                    self._handing.hand(place.before, Depth.CONTENTS, only_constants=True)
        contents, data = ref.contents, ref.data
        if contents and (contents.is_rewritten or contents.appended):
            return None if Items.of(ref.obj).are(self._contents.get(ref) or contents.noted()) else ref.path
        if data and data.is_written and np.asarray(ref.obj).tobytes() != self._data.get(ref, data.before.tobytes()):
            return ref.path
        return None

    def changed(self) -> str | None:
        """Name something that no longer holds what it did."""
        for ref in list(self._state.refs.values()) if self._state.writes != self._writes else ():
            if path := self._change_in(ref):
                return path
        for ref in self._state.refs.values():
            if ref.randomness and generator_state(ref.obj) != self._generators.get(ref, ref.randomness.before):
                return ref.path.removesuffix(".__self__")
        for obj, path, before in self._made.values():
            if _differs(before, list(_parts(obj, path))):
                return path
        return None
