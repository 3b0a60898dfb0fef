"""The note of one object from outside a call."""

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
    """An object from outside. `via` is the name that led to it, and state is all but plain arguments."""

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
        # Whether no other object could stand in for it, and whether the call has told it from others by its identity.
        self.is_pinned = self.is_compared = False
        self.is_entered = False
        self.spelling = Spelling.ITEMS
        self.contents = Contents(obj) if base_of(obj) else None
        self.members: Holder | None = None
        self.data: Data | None = None
        self.randomness: Randomness | None = None

    def holders(self) -> list[Holder]:
        """Return those that have places."""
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
