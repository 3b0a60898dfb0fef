"""Where CPython keeps what guards read, in bytes from the start of an object.

None of it is in the stable API. So it is probed, or else written down and tried out on objects with known contents.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import types
from typing import Any, NamedTuple

from gradkiln._capture.guarding.shortcut.words import WORD, Unprovable, peek
from gradkiln._capture.guarding.watching.objects import MISSING

TYPE = WORD
# Of a dict, a list or a tuple.
LENGTH = 2 * WORD
LIST_ITEMS = 3 * WORD
TUPLE_ITEMS = tuple.__basicsize__
# A dict points to a table of keys. Instances may share that, and then each of their dicts points to its own values.
DICT_KEYS, DICT_VALUES = 4 * WORD, 5 * WORD
# In a table of keys: the word that ends with its size and its kind, and the number of entries that have been used.
# The word starts in the upper half of a reference count, because what follows the kind changes as code is specialised.
KEYS_FORM, KEYS_COUNT = 4, 3 * WORD
_KEYS_INDICES = 4 * WORD

_NEWEST_PYTHON = (3, 15)
_MANAGED_DICT = 1 << 4
# What an empty slot gives, for the kinds of `PyMemberDef` that hold objects.
_EMPTY_MEMBERS = {6: None, 16: MISSING}


class Field(NamedTuple):
    """A pointer within an object, and what Python finds there when it is null."""

    offset: int
    if_null: object = MISSING


class Entries(NamedTuple):
    """Where the first key lies in a table, and how far apart the keys are. Each value follows its key."""

    first: int
    stride: int

    @staticmethod
    def of(keys: int, form: int) -> Entries:
        """Return those of the table at this address, which has this word at `KEYS_FORM`."""
        *_, log_index_bytes, kind, _ = form.to_bytes(WORD, "little")
        start = keys + _KEYS_INDICES + (1 << log_index_bytes)
        return Entries(start, 2 * WORD) if kind else Entries(start + WORD, 3 * WORD)

    @property
    def has_hashes(self) -> bool:
        """Whether each key follows its hash, as it does unless all the keys are strings."""
        return self.stride == 3 * WORD


class _MemberDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("kind", ctypes.c_int), ("offset", ctypes.c_ssize_t))


def _offset_of(value: object, address: int, start: int, end: int) -> int:
    """Return the place of the only word in some range that points to an object."""
    found = [offset for offset in range(start, end, WORD) if peek(address + offset) == id(value)]
    if len(found) != 1:
        raise Unprovable
    return found[0]


def _expect(address: int, *values: int) -> None:
    if any(peek(address + WORD * index) != value for index, value in enumerate(values)):
        raise Unprovable


def _try_dict(sample: dict[Any, Any]) -> None:
    """Check the layout of a dict that has its own keys, from which nothing has been removed."""
    _expect(id(sample) + TYPE, id(dict), len(sample))
    _expect(id(sample) + DICT_VALUES, 0)
    keys = peek(id(sample) + DICT_KEYS)
    _expect(keys + KEYS_COUNT, len(sample))
    entries = Entries.of(keys, peek(keys + KEYS_FORM))
    for index, (key, value) in enumerate(sample.items()):
        _expect(entries.first + index * entries.stride, id(key), id(value))
    sample.popitem()
    _expect(keys + KEYS_COUNT, len(sample))
    key = next(iter(sample))
    if entries.has_hashes:
        _expect(entries.first - WORD, hash(key))
    del sample[key]
    _expect(entries.first, 0, 0)


def _try_sequences() -> None:
    elements = [object(), object()]
    for sequence in (elements, tuple(elements)):
        _expect(id(sequence) + TYPE, id(type(sequence)), len(elements))
        first = peek(id(sequence) + LIST_ITEMS) if sequence is elements else id(sequence) + TUPLE_ITEMS
        _expect(first, *map(id, elements))


def _computed_fields() -> dict[object, Field]:
    """Probe the attributes that have native getters, but are no more than fields. Return them by their descriptors."""

    def function(first: object = 1, *, second: object = 2) -> None: ...

    samples = [(function, "__code__", MISSING), (function, "__defaults__", None), (function, "__kwdefaults__", None)]
    fields = {}
    for obj, name, if_null in (*samples, (types.CellType(1), "cell_contents", MISSING), (Field, "__mro__", None)):
        offset = _offset_of(getattr(obj, name), id(obj), LENGTH, type(obj).__basicsize__)
        fields[vars(type(obj))[name]] = Field(offset, if_null)
    return fields


class Layouts:
    """What differs between versions. Making it raises `Unprovable` unless all is as this module says."""

    def __init__(self) -> None:
        sizes = object.__basicsize__, dict.__basicsize__, list.__basicsize__, types.MemberDescriptorType.__basicsize__
        # Only then is it safe to follow pointers. A build without the GIL has larger objects.
        if sys.version_info[:2] > _NEWEST_PYTHON or sys.byteorder != "little" or sizes != (16, 48, 40, 48):
            raise Unprovable
        _try_sequences()
        for count in (3, 300):
            _try_dict({str(number): object() for number in range(count)})
            _try_dict({number: object() for number in range(count)})
        self._computed = _computed_fields()

        instance = type("Sample", (), {})()
        instance.first, instance.second = object(), object()
        attributes = vars(instance)
        self._managed_dict = _offset_of(attributes, id(instance), -3 * WORD, 0)
        keys, values = peek(id(attributes) + DICT_KEYS), peek(id(attributes) + DICT_VALUES)
        if not values:
            raise Unprovable
        # Where the first value lies, in the values of a dict that shares its keys.
        self.first_value = _offset_of(instance.first, values, 0, 2 * WORD)
        entries = Entries.of(keys, peek(keys + KEYS_FORM))
        _expect(entries.first, id("first"), 0, id("second"), 0)
        del instance.first
        _expect(values + self.first_value, 0, id(instance.second))

        slotted = type("Sample", (), {"__slots__": ("slot",)})()
        slotted.slot = object()
        _expect(id(slotted) + self.field(type(slotted), vars(type(slotted))["slot"]).offset, id(slotted.slot))

    def field(self, cls: type, descriptor: Any) -> Field:
        """Return the field that a descriptor reads in the instances of a class."""
        if type(descriptor) is types.MemberDescriptorType:
            # A descriptor ends with a pointer to its definition, which is in the stable ABI.
            member = _MemberDef.from_address(peek(id(descriptor) + type(descriptor).__basicsize__ - WORD))
            if member.kind in _EMPTY_MEMBERS:
                return Field(member.offset, _EMPTY_MEMBERS[member.kind])
        elif type(descriptor) is types.GetSetDescriptorType:
            if descriptor in self._computed:
                return self._computed[descriptor]
            if descriptor.__name__ == "__dict__" and vars(type)["__flags__"].__get__(cls) & _MANAGED_DICT:
                return Field(self._managed_dict)
            if descriptor.__name__ == "__dict__" and (offset := vars(type)["__dictoffset__"].__get__(cls)) > 0:
                return Field(offset)
        raise Unprovable


@functools.cache
def layouts() -> Layouts | None:
    """Return this interpreter's layouts, or None if they are not the known ones."""
    try:
        return Layouts()
    except Unprovable:
        return None
