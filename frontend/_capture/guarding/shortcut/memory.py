"""Reads objects as guards do, and notes the words of memory from which each result follows.

The words keep no object alive, so another may come to lie at the same address. That does no harm. A word that points to
an object shows that one is alive there, and the words after it say all that is relied on: its class, and then its
fields. Only what is known by its address alone, such as a class or a key, has to be `kept`.

Other threads may change an object while it is read. Each word has the value that the result needs, which is not always
one that was found, so that gives at worst a table that never holds.
"""

from __future__ import annotations

import functools
import types
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from gradkiln._capture.guarding.shortcut import layouts
from gradkiln._capture.guarding.shortcut.layouts import Entries, Field, Layouts
from gradkiln._capture.guarding.shortcut.words import WORD, Unprovable, objects_at, peek, read, run_of, word
from gradkiln._capture.guarding.watching.holders import item, member
from gradkiln._capture.guarding.watching.objects import CONTENT, MISSING, inherited, is_a, is_builtin

# Reading a larger dict takes too long, and so does checking more keys to see that one is missing.
_MOST_ENTRIES = 1 << 14
_MOST_KEYS_TO_SEARCH = 1 << 10
# The ways to look up an attribute in which a descriptor of the class comes first.
_ORDINARY_LOOKUPS = [
    cls.__getattribute__
    for cls in (
        *(object, type, dict, OrderedDict, defaultdict, list, tuple, property, functools.partial),
        *(types.CellType, types.FunctionType, types.MethodType, types.ModuleType, types.SimpleNamespace),
    )
]
_MRO = vars(type)["__mro__"]


def _is_plain(key: object) -> bool:
    """Whether a key is compared by a value that cannot change."""
    return type(key) is str or type(key) is int


def _token(key: object) -> Hashable:
    return key if _is_plain(key) else (id(key),)


class _Keys:
    """A dict's table of keys, which lies at `address` while the `given` words are unchanged."""

    def __init__(self, given: bytes, address: int) -> None:
        # These words say where the entries lie, and `all` says which keys they have.
        (form,) = read(given, address + layouts.KEYS_FORM, 1)
        self.form = word(address + layouts.KEYS_FORM, form)
        self.entries = first, stride = Entries.of(address, form)
        (count,) = read(given, address + layouts.KEYS_COUNT, 1)
        if count > _MOST_ENTRIES:
            raise Unprovable
        counted = self.form + word(address + layouts.KEYS_COUNT, count)
        step = stride // WORD
        pointers = read(given + counted, first, max(step * (count - 1) + 1, 0))[::step]
        self.all = counted + run_of(first, stride, pointers)
        # An entry that has been removed has no key.
        used = [index for index, pointer in enumerate(pointers) if pointer]
        self.keys = dict(zip(used, objects_at(given + self.all, [pointers[index] for index in used]), strict=True))
        self.indices = {_token(key): index for index, key in self.keys.items()}
        self.are_plain = all(map(_is_plain, self.keys.values()))


class Memory:
    """Each method adds to `words` and `kept`, and raises `Unprovable` if words cannot show its result.

    The words so far must show that the objects which it is given are alive.
    """

    def __init__(self, known: Layouts) -> None:
        self.words: list[bytes] = []
        self.kept: list[object] = []
        self._layouts = known
        self._keys: dict[int, _Keys] = {}
        # By the `id` of a class and a name: the result, its words, and what they need kept.
        self._lookups: dict[tuple[int, str], tuple[Any, bytes, list[object]]] = {}

    def type_of(self, obj: object) -> type:
        """Return an object's class."""
        cls = type(obj)
        self.words.append(word(id(obj) + layouts.TYPE, id(cls)))
        self.kept.append(cls)
        return cls

    def attribute(self, obj: object, name: str) -> Any:
        """Return an attribute that is a field of the object, or `MISSING` if that is empty."""
        cls = self.type_of(obj)
        getter, descriptor = self._lookup(cls, "__getattribute__"), self._lookup(cls, name)
        if type(getter) is not types.WrapperDescriptorType or getter not in _ORDINARY_LOOKUPS:
            raise Unprovable
        value = self._field(obj, descriptor, self._layouts.field(cls, descriptor))
        if value is MISSING and is_a(obj, types.ModuleType):
            # It would ask its `__getattr__`.
            raise Unprovable
        return value

    def _field(self, obj: object, descriptor: Any, field: Field) -> Any:
        try:
            value = descriptor.__get__(obj)
        except (AttributeError, ValueError):
            value = MISSING
        except TypeError:
            raise Unprovable from None
        pointer = peek(id(obj) + field.offset)
        if pointer != id(value) and (pointer or value is not field.if_null):
            raise Unprovable
        self.words.append(word(id(obj) + field.offset, pointer))
        return value

    def _lookup(self, cls: type, name: str) -> Any:
        """Return what a class has or inherits under a name."""
        if (id(cls), name) not in self._lookups:
            inner = Memory(self._layouts)
            inner._keys = self._keys
            found = inner._inherited(cls, name)
            self._lookups[id(cls), name] = found, b"".join(inner.words), [cls, found, inner.kept]
        found, words, kept = self._lookups[id(cls), name]
        self.words.append(words)
        self.kept.append(kept)
        return found

    def _inherited(self, cls: type, name: str) -> Any:
        if is_builtin(cls):
            return inherited(cls.__mro__, name)
        classes = self._field(cls, _MRO, self._layouts.field(type, _MRO))
        self.kept.append(classes)
        for base in classes:
            entries = member(vars(type)["__dict__"].__get__(base), CONTENT)
            found = entries.get(name, MISSING) if is_builtin(base) else self.item(entries, name)
            if found is not MISSING:
                return found
        return MISSING

    def length(self, container: Any) -> int:
        """Return the length of a dict, a list or a tuple, whatever a subclass says."""
        length: int = self._base(container).__len__(container)
        self.words.append(word(id(container) + layouts.LENGTH, length))
        return length

    def _base(self, container: object) -> Any:
        cls = self.type_of(container)
        for base in (dict, list, tuple):
            if issubclass(cls, base):
                return base
        raise Unprovable

    def item(self, container: Any, key: Any) -> Any:
        """Return what a dict has under a key, or `MISSING`; or what a list or a tuple has at an index."""
        if self._base(container) is dict:
            return self._entry(container, key)
        length = self.length(container)
        if type(key) is not int or not -length <= key < length or (element := item(container, key)) is MISSING:
            raise Unprovable
        self.words.append(word(self._first_element(container) + key % length * WORD, id(element)))
        return element

    def elements(self, container: Any) -> Sequence[Any]:
        """Return the keys of a dict or the elements of a list or a tuple, in the order of the built-in class."""
        if self._base(container) is dict:
            return list(self._own_keys(container).keys.values()) if dict.__len__(container) else self._none(container)
        elements: Sequence[Any] = list.copy(container) if is_a(container, list) else tuple(tuple.__iter__(container))
        self.words.append(word(id(container) + layouts.LENGTH, len(elements)))
        self.words.append(run_of(self._first_element(container), WORD, list(map(id, elements))))
        return elements

    def values(self, mapping: Any) -> Sequence[Any]:
        """Return the values of a dict, in the order of the built-in class."""
        return [self._entry(mapping, key) for key in self.elements(mapping)]

    def _none(self, mapping: dict[Any, Any]) -> Sequence[Any]:
        self.words.append(word(id(mapping) + layouts.LENGTH, 0))
        return ()

    def _first_element(self, sequence: object) -> int:
        if is_a(sequence, tuple):
            return id(sequence) + layouts.TUPLE_ITEMS
        first = peek(id(sequence) + layouts.LIST_ITEMS)
        self.words.append(word(id(sequence) + layouts.LIST_ITEMS, first))
        return first

    def _table(self, mapping: dict[Any, Any]) -> tuple[_Keys, int]:
        """Return a dict's keys. If it shares them, also return where its first value lies."""
        address, values = peek(id(mapping) + layouts.DICT_KEYS), peek(id(mapping) + layouts.DICT_VALUES)
        pointers = run_of(id(mapping) + layouts.DICT_KEYS, WORD, (address, values))
        if address not in self._keys:
            self._keys[address] = _Keys(pointers, address)
        self.words += pointers, self._keys[address].form
        return self._keys[address], values and values + self._layouts.first_value

    def _all_keys(self, keys: _Keys) -> None:
        if not keys.are_plain or len(keys.keys) > _MOST_KEYS_TO_SEARCH:
            raise Unprovable
        self.words.append(keys.all)
        self.kept.append(keys.keys)

    def _own_keys(self, mapping: dict[Any, Any]) -> _Keys:
        keys, values = self._table(mapping)
        if values:
            # Such a dict keeps its order elsewhere.
            raise Unprovable
        self._all_keys(keys)
        return keys

    def lacks(self, mapping: Any, keys: Iterable[Any]) -> bool:
        """Whether a dict has none of some keys."""
        return self._base(mapping) is dict and all(self._entry(mapping, key) is MISSING for key in keys)

    def _entry(self, mapping: dict[Any, Any], key: Any) -> Any:
        if not _is_plain(key) and self._lookup(self.type_of(key), "__hash__") is not vars(object)["__hash__"]:
            raise Unprovable
        if not dict.__len__(mapping):
            self._none(mapping)
            return MISSING
        keys, values = self._table(mapping)
        index = keys.indices.get(_token(key))
        if index is None:
            if not _is_plain(key):
                raise Unprovable
            self._all_keys(keys)
            return MISSING
        place = keys.entries.first + index * keys.entries.stride
        self.words.append(word(place, id(keys.keys[index])))
        if _is_plain(key):
            self.kept.append(keys.keys[index])
        elif keys.entries.has_hashes:
            self.words.append(word(place - WORD, hash(key) % (1 << 64)))
        value = dict.get(mapping, key, MISSING)
        self.words.append(word(values + index * WORD if values else place + WORD, 0 if value is MISSING else id(value)))
        return value
