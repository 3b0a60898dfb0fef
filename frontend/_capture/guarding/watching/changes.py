"""Undoes a call's writes to Python objects, and returns them as a list of `Change`s for the replay to repeat.

What other threads have written meanwhile stays.
"""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gradkiln._capture.guarding.watching.activation import Depth
from gradkiln._capture.guarding.watching.handing import Handing
from gradkiln._capture.guarding.watching.holders import Contents, Holder, Items, put_data, refill
from gradkiln._capture.guarding.watching.objects import MISSING, is_same
from gradkiln._capture.guarding.watching.refs import Ref
from gradkiln._capture.guarding.watching.state import State
from gradkiln.ir.types import Array


class Binding(NamedTuple):
    """A place that held `before` was given `after`, or was emptied if that is `MISSING`.

    A key that `moves` was removed and added again, and so goes to the end of its dict.
    """

    ref: Ref
    holder: Holder
    key: Any
    before: Any
    after: Any
    moves: bool


class Appending(NamedTuple):
    """Elements were added to the end of a sequence."""

    ref: Ref
    after: list[Any]


class Refilling(NamedTuple):
    """A container was given other contents."""

    ref: Ref
    before: Items
    after: Items


class Overwriting(NamedTuple):
    """An array was given other data."""

    ref: Ref
    after: Array


Change = Binding | Appending | Refilling | Overwriting


def path_of(change: Change) -> str:
    """Describe what has changed."""
    return change.ref.path_of(change.holder, change.key) if isinstance(change, Binding) else change.ref.path


def displaced(change: Change) -> list[Any]:
    """Return the objects that are no longer where they were."""
    if isinstance(change, Refilling):
        pairs = itertools.zip_longest(change.before.values, change.after.values)
        return [old for old, new in pairs if old is not new]
    return [change.before] if isinstance(change, Binding) else []


def _restore_order(contents: Contents) -> None:
    """Put the keys that were removed, and have come back at the end, where they were."""
    keys, base = contents.noted().keys, contents.base
    now = Items.of(contents.obj).keys
    first = next((n for n, (a, b) in enumerate(zip(keys, now, strict=False)) if a is not b), len(keys))
    for key in (key for key in keys[first:] if dict.__contains__(contents.obj, key)):
        if base is OrderedDict:
            base.move_to_end(contents.obj, key)
        else:
            dict.__setitem__(contents.obj, key, dict.pop(contents.obj, key))


def _undo_places(state: State, handing: Handing, ref: Ref, holder: Holder) -> Iterator[Change]:
    written = sorted((place for place in holder.places.values() if place.is_written), key=lambda place: place.turn)
    for place in written:
        now, moves = holder.get(place.key), place.is_removed
        if place.is_settled and not is_same(now, place.after):
            # Another thread has overwritten the call's write. That stays, but a later call must make the write.
            state.tear(ref.path_of(holder, place.key))
        elif is_same(now, place.displaced) and not (moves and now is not MISSING):
            # A write that changes nothing is not repeated. Instead a guard checks that the place still holds this.
            place.is_read = True
            handing.hand(place.before, Depth.CONTENTS, only_constants=True)
        else:
            holder.put(place.key, place.displaced)
            yield Binding(ref, holder, place.key, place.before, now, moves)
    if isinstance(holder, Contents) and holder.owner is None and any(place.is_removed for place in written):
        _restore_order(holder)


def _undo_contents(state: State, handing: Handing, ref: Ref, contents: Contents) -> Iterator[Change]:
    if not contents.is_rewritten:
        if contents.appended:
            contents.take_back()
            yield Appending(ref, contents.appended)
        yield from _undo_places(state, handing, ref, contents)
        return
    before, after = contents.noted(), contents.after or Items.of(ref.obj)
    if not after.are_within(ref.obj):
        state.doubt(f"{ref.path} was changed both by this call and by another thread; use a lock", is_fatal=True)
    elif not after.are(before):
        refill(ref.obj, after.members, *before)
        yield Refilling(ref, before, after)
    else:
        handing.hand(tuple(before.values), Depth.CONTENTS, only_constants=True)


def undo(state: State, handing: Handing) -> list[Change]:
    """Restore what the call has written, and return what it had left there."""
    changes: list[Change] = []
    for ref in list(state.refs.values()):
        if ref.members:
            changes += _undo_places(state, handing, ref, ref.members)
        if ref.contents and ref.contents.before:
            changes += _undo_contents(state, handing, ref, ref.contents)
    # Arrays may overlap, so all are compared before any is restored.
    arrays = [(ref, ref.data) for ref in state.refs.values() if ref.data and ref.data.is_written]
    overwritten = [(Overwriting(ref, np.array(ref.obj)), data) for ref, data in arrays if not data.holds()]
    for change, data in reversed(overwritten):
        put_data(data.obj, data.before)
        changes.append(change)
    return changes


def can_repeat(change: Change) -> bool:
    """Whether to repeat a change now would overwrite nothing that another thread has written since."""
    if isinstance(change, Binding):
        place = change.holder.place(change.key)
        return not place.is_read or is_same(change.holder.get(change.key), place.before)
    if isinstance(change, Refilling):
        return change.before.are_within(change.ref.obj)
    return isinstance(change, Appending) or change.ref.data is None or change.ref.data.holds()
