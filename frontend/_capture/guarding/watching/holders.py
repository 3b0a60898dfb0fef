"""Places: the variables, attributes and entries in which objects hold other objects.

The functions get and set them without running any method that the user has overridden. The classes record what a call
has read and written: a `Place` for one of them, and a `Holder` for all those of one object.
"""

from __future__ import annotations

import array
import contextvars
import gc
import itertools
import pickle
import random
import types
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradkiln._capture.guarding.watching.objects import (
    CONTAINERS,
    CONTENT,
    MAPPINGS,
    MISSING,
    VIEWS,
    is_a,
    is_constant,
    is_same,
)
from gradkiln.ir.graph import Location


def member(obj: Any, name: str) -> Any:
    """Return what native code gives for an attribute, such as the content of a slot or a cell, or else `MISSING`."""
    cls = type(obj)
    try:
        if name != CONTENT:
            getter = cls.__getattribute__
            return (getter if type(getter) is types.WrapperDescriptorType else object.__getattribute__)(obj, name)
        if cls in weakref.ProxyTypes:
            # A proxy passes this on, and so gives a method of its referent.
            return obj.__dir__.__self__
    except (AttributeError, ValueError, ReferenceError):
        return MISSING
    if issubclass(cls, VIEWS):
        return gc.get_referents(obj)[0]
    return obj.get(MISSING) if cls is contextvars.ContextVar else weakref.ref.__call__(obj)


def put_member(obj: Any, name: str, value: Any) -> None:
    """Set or empty a native attribute or an entry of a class, past any `__setattr__` of the user's."""
    base: Any = type if is_a(obj, type) else object
    if name == CONTENT:
        # A context variable cannot be emptied.
        if value is not MISSING:
            obj.set(value)
    elif value is not MISSING:
        base.__setattr__(obj, name, value)
    elif name in vars(obj) if base is type else member(obj, name) is not MISSING:
        base.__delattr__(obj, name)


def slots_of(cls: type) -> list[str]:
    """Return the names of the slots that classes written in Python give their instances."""
    tables = [vars(base) for base in cls.__mro__ if "__slots__" in vars(base)]
    return [name for table in tables for name, entry in table.items() if type(entry) is types.MemberDescriptorType]


def attributes_of(obj: object) -> dict[str, Any] | None:
    """Return the dict of an instance's attributes, if it has one."""
    entries = member(obj, "__dict__")
    return entries if is_a(entries, dict) else None


def base_of(container: object) -> Any:
    """Return the built-in type whose methods show a container's true contents, or None for any other object."""
    cls = type(container)
    return cls if cls in CONTAINERS else next((base for base in CONTAINERS if issubclass(cls, base)), None)


class Items(NamedTuple):
    """The whole contents of a container. Only a mapping has `keys`."""

    keys: Sequence[Any]
    values: Sequence[Any]

    @staticmethod
    def of(container: Any) -> Items:
        """Return the present contents. Each copy is one step of the interpreter, so no other thread can tear it."""
        base = base_of(container)
        if base not in MAPPINGS:
            return Items((), list(base.__iter__(container)))
        pairs = list(base.items(container))
        return Items([key for key, _ in pairs], [value for _, value in pairs])

    @property
    def members(self) -> Sequence[Any]:
        """The keys of a mapping, or the elements of any other container."""
        return self.keys or self.values

    def pairs(self) -> list[tuple[Any, Any]]:
        """Return each value with its key, or else with its index."""
        return list(zip(self.keys or range(len(self.values)), self.values, strict=True))

    def are_within(self, container: Any) -> bool:
        """Whether a container still has all these items, in this order, with at most some more at its end."""
        now = Items.of(container)
        if base_of(container) is set:
            return {*map(id, self.values)} <= {*map(id, now.values)}
        return self.are(Items(now.keys[: len(self.keys)], now.values[: len(self.values)]))

    def are(self, other: Items) -> bool:
        """Whether the two have the very same objects, or equal constants."""
        pairs = zip(itertools.chain(*self), itertools.chain(*other), strict=True)
        return len(self.values) == len(other.values) and all(is_same(a, b) for a, b in pairs)


def refill(container: Any, old: Sequence[Any], keys: Sequence[Any], values: Sequence[Any]) -> None:
    """Replace the `old` keys or elements of a container by new contents. What another thread has added stays."""
    base = base_of(container)
    if base in MAPPINGS:
        # Only the keys from the first that is out of place have to move.
        kept = next((n for n, (a, b) in enumerate(zip(old, keys, strict=False)) if not is_same(a, b)), len(keys))
        for key in old[kept:]:
            put_item(container, key, MISSING)
        for key, value in zip(keys, values, strict=True):
            base.__setitem__(container, key, value)
    elif base is set:
        set.difference_update(container, set(old) - set(values))
        set.update(container, values)
    elif base is list:
        list.__setitem__(container, slice(len(old)), values)
    else:
        for _ in range(min(len(old), base.__len__(container))):
            base.popleft(container)
        base.extendleft(container, reversed(values))


def item(container: Any, key: Any) -> Any:
    """Return what a container has under a key or at an index, True for a member of a set, or else `MISSING`."""
    base = base_of(container)
    if base in MAPPINGS:
        return dict.get(container, key, MISSING)
    if base in (set, frozenset):
        return True if base.__contains__(container, key) else MISSING
    try:
        return base.__getitem__(container, key)
    except IndexError:
        return MISSING


def put_item(container: Any, key: Any, value: Any) -> None:
    """Set an entry of a mapping or a sequence, or remove one of a mapping."""
    base = base_of(container)
    if value is not MISSING:
        base.__setitem__(container, key, value)
    elif dict.__contains__(container, key):
        base.__delitem__(container, key)


def token_of(key: Any) -> Hashable:
    """Return what tells a place from the others of its holder, and can be hashed without running any code."""
    return key if type(key) is str or is_constant(key) else (MISSING, id(key))


class Place:
    """An attribute, a variable or an entry. `before` is what it held when the call first came to it."""

    __slots__ = (
        "after", "before", "displaced", "is_probed", "is_read", "is_removed", "is_settled", "is_written", "key", "line",
        "turn",
    )  # fmt: skip

    def __init__(self, key: Any, before: Any) -> None:
        self.key = key
        self.before = before
        # Whether the call depends on the content, or only on whether there is any, and the line that first does.
        self.is_read = self.is_probed = False
        self.line: Location | None = None
        # A write is noted before it happens, and is settled once it has.
        self.is_written = self.is_settled = False
        # What the call's first write found, and what its last left.
        self.displaced = self.after = before
        # The number of the write that added it. Repeating writes in this order keeps the order of a dict's keys.
        self.turn = 0
        # Whether the call has removed its key from a mapping, and so moves it to the end if it comes back.
        self.is_removed = False


class Holder:
    """The records of one object's places. This base class serves attributes that native code provides."""

    def __init__(self, obj: Any) -> None:
        self.obj = obj
        self.places: dict[Hashable, Place] = {}

    def get(self, key: Any) -> Any:
        """Return what a place holds now."""
        return member(self.obj, key)

    def put(self, key: Any, value: Any) -> None:
        """Set or empty a place."""
        put_member(self.obj, key, value)

    def place(self, key: Any) -> Place:
        """Return the record of a place, made on first use. Its key is a constant, or is hashed by its identity."""
        token = token_of(key)
        if token not in self.places:
            self.places[token] = Place(key, self.get(key))
        return self.places[token]


class Contents(Holder):
    """The places of a built-in container, and what the call has done to it as a whole.

    If it is the dict of a class, that class is its `owner`. Writes then go through the class, whose caches depend on
    it.
    """

    def __init__(self, obj: Any) -> None:
        super().__init__(obj)
        self.base = base_of(obj)
        self.is_mapping = self.base in MAPPINGS
        self.owner: type | None = None
        # All of it from before the call, taken at the first write or the first look at all of it.
        self.before: Items | None = None
        # What the call depends on, besides its places.
        self.reads_truth = self.reads_length = self.reads_keys = self.reads_values = False
        self.length = -1
        self.line: Location | None = None
        # The call's writes, besides those to its places: elements that it appends, or anything at all. `after` is what
        # the last of those left.
        self.appended: list[Any] = []
        # The length before an append that is under way, and that an interrupt may keep from happening.
        self.appending_at = -1
        self.is_rewritten = False
        self.after: Items | None = None

    def get(self, key: Any) -> Any:
        """Return what a place holds now."""
        return item(self.obj, key)

    def put(self, key: Any, value: Any) -> None:
        """Set or empty a place."""
        if self.owner is None:
            put_item(self.obj, key, value)
        else:
            put_member(self.owner, key, value)

    @property
    def is_touched(self) -> bool:
        """Whether the call has read or written it as a whole."""
        return bool(self.before or self.reads_truth)

    def has_seen(self, key: Any) -> bool:
        """Whether the call could know if there is an entry for a key that is hashed by its identity."""
        return self.is_touched or token_of(key) in self.places

    def noted(self) -> Items:
        """Return all the contents from before the call, and copy them now if that has not been done."""
        self.before = self.before or Items.of(self.obj)
        return self.before

    def note_length(self) -> None:
        """Set `length` to that from before the call."""
        if self.length < 0:
            self.length = len(self.before.values) if self.before else self.base.__len__(self.obj)

    def take_back(self) -> None:
        """Remove the appended elements, and keep whatever another thread has appended since."""
        if self.base.__len__(self.obj) <= self.appending_at:
            self.appended.pop()
        for element in reversed(self.appended):
            now = list(self.base.__reversed__(self.obj))
            if (back := next((n for n, other in enumerate(now) if other is element), None)) is not None:
                self.base.__delitem__(self.obj, len(now) - 1 - back)


def same_data(obj: Any, before: Any) -> bool:
    """Whether an array or another buffer holds exactly what `before` does."""
    now = np.asarray(obj)
    return bool(now.dtype == before.dtype and now.shape == before.shape and now.tobytes() == before.tobytes())


def put_data(obj: Any, data: Any) -> None:
    """Replace the contents of an array or another buffer."""
    if is_a(obj, bytearray):
        obj[:] = data.tobytes()
    elif is_a(obj, array.array):
        obj[:] = array.array(obj.typecode, data.tobytes())
    else:
        np.asarray(obj)[...] = data


class Data:
    """A copy of the bytes that an array or another buffer had before the call."""

    def __init__(self, obj: Any) -> None:
        self.obj = obj
        self.before = np.array(obj)
        self.is_written = False

    def holds(self) -> bool:
        """Whether they are as they were."""
        return same_data(self.obj, self.before)


def _generator_parts(generator: Any) -> tuple[Any, Any]:
    """Return the object that has the state of one of NumPy's generators, and the one that counts its children."""
    bits = generator.bit_generator if is_a(generator, np.random.Generator) else generator
    return bits, bits.seed_seq if is_a(bits, np.random.BitGenerator) else bits


def generator_state(generator: Any) -> bytes:
    """Return the state of a generator of Python's or NumPy's."""
    if is_a(generator, random.Random):
        return pickle.dumps(random.Random.getstate(generator))
    if is_a(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    bits, seeds = _generator_parts(generator)
    return pickle.dumps((bits.state, seeds.state if is_a(seeds, np.random.SeedSequence) else None))


class Randomness:
    """The state that a generator of random numbers had before the call. It `is_read` if the call may have looked."""

    def __init__(self, obj: Any) -> None:
        self.obj = obj
        self.before = generator_state(obj)
        self.is_read = False

    def holds(self) -> bool:
        """Whether nothing has been drawn."""
        return generator_state(self.obj) == self.before

    def rewind(self) -> None:
        """Restore the state."""
        generator, state = self.obj, pickle.loads(self.before)
        if is_a(generator, random.Random):
            random.Random.setstate(generator, state)
        elif is_a(generator, np.random.RandomState):
            generator.set_state(state)
        else:
            bits, seeds = _generator_parts(generator)
            if bits is not seeds:
                bits.state = state[0]
            if state[1]:
                seeds.__init__(**state[1])
