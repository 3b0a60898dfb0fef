"""Turns the watcher's note of one object into guards: on its attributes, its items, its length and its data."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

from gradkiln._capture.guarding import guards
from gradkiln._capture.guarding.checks import items_at
from gradkiln._capture.guarding.guards import Guard
from gradkiln._capture.guarding.sources import Attribute, Call, Constant, Item, Source
from gradkiln._capture.guarding.watching.holders import Contents, Holder, Place
from gradkiln._capture.guarding.watching.objects import CONTENT, MISSING, is_constant
from gradkiln._capture.guarding.watching.refs import Ref, Spelling
from gradkiln._capture.recording.scalars import can_be_symbolic
from gradkiln._core.settings import Settings
from gradkiln.ir.graph import Location

# More places than this in one container are read together, so that a loop may check them.
_MANY = 64


def _is_symbolic(value: Any) -> bool:
    """Whether a setting becomes symbolic scalars, which have guards of their own."""
    return all(map(can_be_symbolic, value)) if type(value) is tuple else can_be_symbolic(value)


def _used_places(holder: Holder) -> list[Place]:
    return [place for place in holder.places.values() if place.is_read or place.is_probed]


def _base(contents: Contents) -> type | None:
    """Return the built-in class of a container that is of a subclass, whose own methods must not be trusted."""
    return None if type(contents.obj) is contents.base else contents.base


def _was_found(place: Place) -> bool:
    return place.is_read and place.before is not MISSING


class Reads:
    """Collects the guards on what a call has read within objects.

    The first four methods say what may stand for an object that was found there. Here that is only the very same
    object, or an equal constant, as bulk data requires. `finding.py` also accepts objects that are alike.
    """

    def __init__(self) -> None:
        self.found: list[Guard] = []
        # A line of the user's that reads what the next guards are about.
        self.line: Location | None = None

    def match(self, source: Source, obj: Any, path: str) -> None:
        """Require that `source` leads to an object that can stand for `obj`."""
        kind = guards.HasValue if is_constant(obj) else guards.IsObject
        self.found.append(kind(source, path, self.line, obj))

    def match_all(self, source: Source, objs: Sequence[Any], path: str, path_at: Callable[[int], str]) -> None:
        """Require that iterating what `source` leads to gives objects that can stand for `objs`."""
        self.found.append(guards.HasContents(source, path, self.line, objs))

    def operand(self, obj: Any) -> Source:
        """Return the source of what stands for a key or an argument."""
        return Constant(obj)

    def once_reached(self, objs: Sequence[Any], action: Callable[[], None]) -> None:
        """Do something as soon as `operand` can be asked for some objects."""
        action()

    def within(self, ref: Ref, source: Source) -> None:
        """Guard all that the call has read in one object."""
        if ref.members:
            self._places(ref, ref.members, source, _used_places(ref.members))
        if ref.contents:
            self._contents(ref, ref.contents, source)
        if ref.data:
            self.found.append(guards.HasData(source, ref.path, self.line, ref.data.before))
        if ref.randomness and ref.randomness.is_read:
            self.found.append(guards.IsUndrawn(source, ref.path, self.line, ref.randomness.before))

    def _contents(self, ref: Ref, contents: Contents, source: Source) -> None:
        outer = self.line
        self.line = contents.line or outer
        places = _used_places(contents)
        if contents.reads_keys or contents.reads_values:
            self._elements(ref, contents, source)
        else:
            self._length(ref, contents, source)
        if contents.reads_values:
            places = self._values(ref, contents, source)
        self.line = outer
        self._places(ref, contents, source, places)

    def _length(self, ref: Ref, contents: Contents, source: Source) -> None:
        about = source, ref.path, self.line, _base(contents)
        if contents.reads_length:
            self.found.append(guards.HasLength(*about, contents.length, ref.spelling is Spelling.ATTRIBUTES))
        elif contents.reads_truth:
            self.found.append(guards.IsNotEmpty(*about) if contents.length else guards.IsEmpty(*about))

    def _elements(self, ref: Ref, contents: Contents, source: Source) -> None:
        """Guard what iterating a container gives: the keys of a mapping, or the elements of any other."""
        keys, values = contents.noted()
        iterable = Call(contents.base.__iter__, (source,)) if _base(contents) else source
        if not values:
            self.found.append(guards.IsEmpty(source, ref.path, self.line, _base(contents)))
        elif contents.is_mapping:
            self.match_all(iterable, keys, ref.path, lambda index: f"a key of {ref.path}")
        else:
            self.match_all(iterable, values, ref.path, lambda index: f"{ref.path}[{index}]")

    def _values(self, ref: Ref, contents: Contents, source: Source) -> list[Place]:
        """Guard all the values of a mapping. Return the places that are left to be guarded one by one."""
        keys, values = contents.noted()
        if isinstance(ref.obj, Settings):
            places = [Place(key, value) for key, value in zip(keys, values, strict=True)]
            for place in places:
                place.is_read = True
                place.line = contents.place(place.key).line
            return places
        if keys:
            iterable = Call(contents.base.values, (source,))
            self.match_all(iterable, values, ref.path, lambda index: ref.path_of(contents, keys[index]))
        return []

    def _places(self, ref: Ref, holder: Holder, source: Source, places: list[Place]) -> None:
        absent, others = [], []
        for place in places:
            if not is_constant(place.key):
                self.once_reached([place.key], functools.partial(self._place, ref, holder, source, place))
            elif place.before is MISSING and isinstance(holder, Contents) and holder.is_mapping:
                absent.append(place)
            else:
                others.append(place)
        for place in absent:
            self._absent_key(ref, holder, source, place.key)
        read = [place for place in others if _was_found(place)]
        is_table = holder is ref.contents and ref.spelling is Spelling.ITEMS and not isinstance(ref.obj, Settings)
        if is_table and len(read) > _MANY:
            items = Call(items_at, (source, Constant([place.key for place in read])))
            values = [place.before for place in read]
            self.match_all(items, values, ref.path, lambda index: ref.path_of(holder, read[index].key))
            others = [place for place in others if not _was_found(place)]
        for place in others:
            self._place(ref, holder, source, place)

    def _absent_key(self, ref: Ref, holder: Holder, source: Source, key: Any) -> None:
        base = None if type(ref.obj) is dict else dict
        was_empty = base is None and ref.spelling is Spelling.ATTRIBUTES and not ref.obj
        key_paths = (ref.path_of(holder, key),)
        self.found.append(guards.LacksKeys(source, ref.path, self.line, base, (key,), key_paths, was_empty))

    def _place(self, ref: Ref, holder: Holder, base: Source, place: Place) -> None:
        source, path = self._source_of(holder, base, place), ref.path_of(holder, place.key)
        outer = self.line
        self.line = place.line or outer
        if place.before is MISSING:
            self.found.append(guards.IsAbsent(source, path, self.line))
        elif place.is_read and not (isinstance(ref.obj, Settings) and _is_symbolic(place.before)):
            self.match(source, place.before, path)
        else:
            self.found.append(guards.IsPresent(source, path, self.line))
        self.line = outer

    def _source_of(self, holder: Holder, base: Source, place: Place) -> Source:
        if isinstance(holder, Contents):
            is_plain = _was_found(place) and _base(holder) is None
            return Item(base, self.operand(place.key), is_plain, holder.is_mapping)
        looks_up_natively = type(type(holder.obj).__getattribute__) is types.WrapperDescriptorType
        return Attribute(base, place.key, _was_found(place) and looks_up_natively and place.key != CONTENT)


def guards_in_bulk(refs: Sequence[Ref]) -> tuple[Guard, ...]:
    """Return the guards on what a call has read in some objects, given that they are the very ones that it saw."""
    reads = Reads()
    # Assigning to `__class__` changes what attributes mean.
    reads.found += [guards.HasType(Constant(ref.obj), ref.path, None, type(ref.obj)) for ref in refs if ref.members]
    for ref in refs:
        # A tuple's contents go with its identity.
        if type(ref.obj) not in (tuple, frozenset):
            reads.within(ref, Constant(ref.obj))
    return tuple(reads.found)
