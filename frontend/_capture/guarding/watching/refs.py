"""`Ref`: what the watcher keeps about one object from outside a call."""

from __future__ import annotations

import enum
from typing import Any

from gradkiln._capture.guarding.watching.holders import Contents, Data, Holder, Randomness, base_of
from gradkiln._capture.guarding.watching.objects import (
    CONTENT,
    is_constant,
)

_MODULE_TABLES = ("_modules", "_parameters", "_buffers")


class Spelling(enum.Enum):
    """How the places of a container are written in the user's code."""

    ITEMS = enum.auto()
    ATTRIBUTES = enum.auto()
    VARIABLES = enum.auto()


class Ref:
    """An object from outside, with what the call has read and written in it.

    `path` spells the way to it, and `via` is the last name on that way. It `is_state` unless it was reached through a
    plain argument. Its places lie in `contents` if it is a container, and in `members` if they are slots or other
    attributes that native code provides. Ordinary attributes lie in the `contents` of its `__dict__`, which has a `Ref`
    of its own.
    """

    __slots__ = (
        "contents", "data", "is_compared", "is_entered", "is_pinned", "is_private", "is_state", "members", "obj",
        "path", "randomness", "spelling", "via",
    )  # fmt: skip

    def __init__(self, obj: Any, path: str, via: str, is_state: bool, is_private: bool) -> None:
        self.obj = obj
        self.path = path
        self.via = via
        self.is_state = is_state
        # Whether it is a library's own business, such as a cache.
        self.is_private = is_private
        # Whether later calls must find this very object, and not just one that is alike.
        self.is_pinned = False
        # Whether the call has used its identity, as `is` does, so that it must stay distinct from the others.
        self.is_compared = False
        # For a function, whether its closure and its defaults have been read.
        self.is_entered = False
        self.spelling = Spelling.ITEMS
        self.contents = Contents(obj) if base_of(obj) else None
        self.members: Holder | None = None
        self.data: Data | None = None
        self.randomness: Randomness | None = None

    def holders(self) -> list[Holder]:
        """Return its `members` and its `contents`, as far as it has them."""
        return [holder for holder in (self.members, self.contents) if holder]

    @property
    def is_written(self) -> bool:
        """Whether the call has written to it, even if it has then put back what was there."""
        contents = self.contents
        if (self.data and self.data.is_written) or (contents and (contents.is_rewritten or contents.appended)):
            return True
        return any(place.is_written for holder in self.holders() for place in holder.places.values())

    def read_objects(self) -> list[Any]:
        """Return what the call has read in it."""
        places = [place for holder in self.holders() for place in holder.places.values()]
        found = [place.key for place in places] + [place.before for place in places if place.is_read]
        if self.contents and self.contents.reads_keys:
            found += self.contents.noted().keys
        if self.contents and self.contents.reads_values:
            found += self.contents.noted().values
        return found

    def path_of(self, holder: Holder | None, key: Any) -> str:
        """Describe one of its places."""
        if holder is self.members:
            return self.path if key in ("cell_contents", "__dict__", CONTENT) else f"{self.path}.{key}"
        if self.spelling is not Spelling.ITEMS:
            return str(key) if self.spelling is Spelling.VARIABLES else f"{self.path}.{key}"
        owner, _, last = self.path.rpartition(".")
        if last in _MODULE_TABLES and type(key) is str:
            return f"{owner}.{key}"
        return f"{self.path}[{key!r}]" if is_constant(key) else f"{self.path}[a {type(key).__name__}]"
