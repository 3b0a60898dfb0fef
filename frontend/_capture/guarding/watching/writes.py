"""Notes each write of a call to an object from outside, before it happens, so that `changes.py` can undo it."""

from __future__ import annotations

import functools
from typing import Any

from gradkiln._capture.guarding.watching.holders import Contents, Holder, Items, Place
from gradkiln._capture.guarding.watching.objects import MISSING, is_same
from gradkiln._capture.guarding.watching.refs import Ref
from gradkiln._capture.guarding.watching.stack import NULL
from gradkiln._capture.guarding.watching.state import Doubt, State


def _appended(contents: Contents, result: object) -> None:
    if result is not NULL:
        contents.appending_at = -1


class Writes:
    """Is told what the present instruction may write.

    A library's writes to its own *private* state, such as a cache, are neither undone nor repeated. They are doubted if
    they do more than fill a cache.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        # Each such place or container, with the doubt that it may raise and a container's earlier contents.
        self._private: dict[tuple[Holder, Place | None], tuple[Doubt, Items | None]] = {}

    def _is_librarys_own(self, ref: Ref) -> bool:
        return ref.is_private and self._state.running.is_library

    def _claim(self, ref: Ref, key: object = None) -> None:
        if not self._is_librarys_own(ref):
            self._state.claim_to_write(ref.obj, key)

    def _is_private(self, ref: Ref, holder: Holder, place: Place | None) -> bool:
        if not self._is_librarys_own(ref):
            return False
        if (holder, place) not in self._private:
            problem = f"{ref.path_of(holder, place.key) if place else ref.path} is changed by a library as it is used"
            doubt = self._state.make_doubt(problem)
            self._private[holder, place] = doubt, None if place else Items.of(ref.obj)
        return True

    def place(self, ref: Ref, holder: Holder | None, key: Any, *, removes: bool = False) -> None:
        """Note a write to one place, or the removal of its content."""
        assert holder is not None
        self._claim(ref, key)
        state, place = self._state, holder.place(key)
        if removes:
            state.read(ref, holder, key, content=False)
        if self._is_private(ref, holder, place):
            return
        if isinstance(holder, Contents):
            holder.noted()
            if holder.is_rewritten:
                self.rewrite(ref)
            if holder.owner:
                state.lookups.clear()
            place.is_removed |= removes
        if not place.is_written or holder.get(key) is MISSING:
            place.turn = state.writes
        if not place.is_written:
            place.is_written, place.displaced = True, holder.get(key)
            state.reach_within(ref, holder, key, place.before)
            if not is_same(place.displaced, place.before):
                state.tear(ref.path_of(holder, key))
        state.writes += 1

        def settle(_: object) -> None:
            place.is_settled, place.after = True, holder.get(key)

        state.afterwards(settle)

    def member(self, ref: Ref, name: str, *, removes: bool = False) -> None:
        """Note a write to an attribute that native code provides."""
        ref.members = ref.members or Holder(ref.obj)
        self.place(ref, ref.members, name, removes=removes)

    def append(self, ref: Ref, element: object) -> None:
        """Note an element that is appended to a list or a deque."""
        assert ref.contents is not None
        self._claim(ref)
        if ref.contents.is_rewritten:
            self.rewrite(ref)
        elif not self._is_private(ref, ref.contents, None):
            ref.contents.noted()
            ref.contents.appending_at = ref.contents.base.__len__(ref.obj)
            ref.contents.appended.append(element)
            self._state.writes += 1
            self._state.afterwards(functools.partial(_appended, ref.contents))

    def rewrite(self, ref: Ref, *, at_once: bool = True) -> None:
        """Note that a container may change in any way, as by `sort`, so that all of it is undone and repeated.

        Unless it happens `at_once`, a method has been handed to native code, which may call it at any later time.
        """
        state, contents = self._state, ref.contents
        assert contents is not None
        self._claim(ref)
        if self._is_private(ref, contents, None):
            return
        if not ref.is_written and not Items.of(ref.obj).are(contents.noted()):
            state.tear(ref.path)
            contents.before = Items.of(ref.obj)
            contents.reads_keys = contents.reads_values = False
        state.read_all(ref)
        state.writes += 1
        is_tracked = at_once and (contents.after is not None or not contents.is_rewritten)
        contents.is_rewritten, contents.after = True, None
        if is_tracked:
            state.afterwards(lambda _: setattr(contents, "after", Items.of(ref.obj)))

    def finish(self) -> None:
        """Make the guards expect private state as this call has left it. Doubt what was replaced and not just added."""
        for (holder, place), (doubt, before) in self._private.items():
            if place and not is_same(now := holder.get(place.key), place.before):
                if place.is_read and place.before is not MISSING and place.before is not None:
                    self._state.doubts.append(doubt)
                place.before, place.is_read = now, True
            elif before and not (after := Items.of(holder.obj)).are(before):
                if not {*map(id, before.values)} <= {*map(id, after.values)}:
                    self._state.doubts.append(doubt)
                holder.places = {}
            else:
                continue
            if isinstance(holder, Contents):
                holder.before, holder.length = Items.of(holder.obj), holder.base.__len__(holder.obj)
