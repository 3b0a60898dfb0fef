"""Which places of which objects a trace or a call reads and writes."""

from __future__ import annotations

from collections.abc import Set

import numpy as np

from gradkiln.runtime.storage import owner_of

# A place is named by a string, such as an attribute or a key. None stands for all of an object.
Place = str | None
Places = Set[Place]
_ALL: Places = frozenset({None})

# The places of a tensor: its `.grad`, its elements, and the rest, such as its storage, shape and `requires_grad`.
GRAD, ELEMENTS, METADATA = "<grad>", "<elements>", "<metadata>"


def identity(obj: object) -> int:
    """Return what tells an object from others. Arrays over the same memory count as one."""
    return owner_of(obj) if type(obj) is np.ndarray else id(obj)


def _meet(ours: Places, theirs: Places) -> bool:
    return ours is _ALL or theirs is _ALL or not ours.isdisjoint(theirs)


class Region(dict[int, Places]):
    """Some places, by the `identity` of their objects. Other threads may look while one adds to it."""

    __slots__ = ()

    def add(self, obj: int, place: Place) -> bool:
        """Add a place, and return whether it is new."""
        places = self.get(obj)
        if places is _ALL or (places and place in places):
            return False
        if place is None:
            self[obj] = _ALL
        elif isinstance(places, set):
            places.add(place)
        else:
            self[obj] = {place}
        return True

    def touches(self, obj: int, place: Place) -> bool:
        """Whether it has a place, or a part of that."""
        places = self.get(obj)
        return places is not None and (place is None or places is _ALL or place in places)

    def overlaps(self, other: Region) -> bool:
        """Whether the two have a place in common."""
        return any(_meet(self[obj], other[obj]) for obj in self.keys() & other.keys())


class Footprint:
    """What one trace or call `reads` and `writes`."""

    __slots__ = ("reads", "writes")

    def __init__(self) -> None:
        self.reads = Region()
        self.writes = Region()

    def copy(self) -> Footprint:
        """Return one that can `include` more."""
        twin = Footprint()
        twin.reads.update(self.reads)
        twin.writes.update(self.writes)
        return twin

    def include(self, obj: int, reads: Places, writes: Places | None) -> None:
        """Add the places of an object. If it is already there, all of it counts."""
        self.reads[obj] = _ALL if obj in self.reads else reads
        if writes:
            self.writes[obj] = _ALL if obj in self.writes else writes

    def conflicts(self, other: Footprint) -> bool:
        """Whether either writes what the other reads. Whatever is written counts as read too."""
        return self.writes.overlaps(other.reads) or self.reads.overlaps(other.writes)
