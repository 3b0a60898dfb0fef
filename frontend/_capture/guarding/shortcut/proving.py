"""Finds, for each guard that holds, words of memory that imply it. A guard of any other kind has no proof."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gradkiln._capture.guarding import guards, sources, tensor_guards
from gradkiln._capture.guarding.checks import items_at, same_elements
from gradkiln._capture.guarding.guards import Guard
from gradkiln._capture.guarding.shortcut.layouts import Layouts
from gradkiln._capture.guarding.shortcut.memory import Memory
from gradkiln._capture.guarding.shortcut.words import Unprovable
from gradkiln._capture.guarding.sources import Source
from gradkiln._capture.guarding.watching.objects import MISSING, is_constant, same_value
from gradkiln._capture.guarding.writing import read_by

# Their methods are the built-in ones. An `OrderedDict` keeps its order apart, so it is not among those to iterate.
_ITERABLES = (dict, list, tuple)
_CONTAINERS = (*_ITERABLES, OrderedDict)


class Proof(NamedTuple):
    """A guard holds if these `words` are unchanged, and the sources that it `needs` lead where they did.

    Something must keep what is `kept` alive. That is only classes, keys and constants.
    """

    words: list[bytes]
    kept: list[object]
    needs: list[Source]


class Prover:
    """Proves guards in their order, starting from some objects that are `found`. It adds what the guards read."""

    def __init__(self, checked: Sequence[Guard], found: Mapping[Source, object], known: Layouts) -> None:
        self.found = dict(found)
        self._checked = checked
        self._read_once = {source for guard in checked for source in read_by(guard)}
        self._memory = Memory(known)
        self._needs: list[Source] = []

    def proofs(self) -> dict[Guard, Proof]:
        """Return the proofs of the guards that have one."""
        proofs, memory = {}, self._memory
        for guard in self._checked:
            memory.words, memory.kept, self._needs = proof = Proof([], [], [])
            with contextlib.suppress(Unprovable):
                if self._holds(guard):
                    proofs[guard] = proof
        return proofs

    def _value(self, source: Source) -> Any:
        if source in self.found:
            self._needs.append(source)
            return self.found[source]
        if source in self._read_once:
            raise Unprovable
        return self._read(source)

    def _container(self, source: Source, classes: Sequence[type] | None) -> Any:
        """Return what a source leads to, which must be of one of some very classes, if there are any."""
        container = self._value(source)
        if classes and not any(type(container) is cls for cls in classes):
            raise Unprovable
        return container

    def _read(self, source: Source) -> Any:
        match source:
            case sources.Constant(obj):
                return obj
            case sources.Attribute(base, name, is_plain):
                value = self._memory.attribute(self._value(base), name)
            case sources.Item(base, key, is_plain):
                container = self._container(base, _CONTAINERS if is_plain else None)
                value = self._memory.item(container, self._key(key))
            case _:
                raise Unprovable
        if is_plain and value is MISSING:
            raise Unprovable
        return value

    def _key(self, source: Source) -> Any:
        return self._constant(self._value(source))

    def _constant(self, obj: Any) -> Any:
        """Return an object. If it is a constant, keep it, so that its address stands for its value."""
        if is_constant(obj):
            self._memory.kept.append(obj)
        return obj

    def _elements(self, source: Source) -> Sequence[Any]:
        """Return what iterating gives."""
        memory = self._memory
        if type(source) is not sources.Call:
            return memory.elements(self._container(source, _ITERABLES))
        function, operands = source.function, source.operands
        if function is items_at:
            container = self._value(operands[0])
            return [memory.item(container, key) for key in self._value(operands[1])]
        if function is dict.values:
            return memory.values(self._value(operands[0]))
        if any(function is cls.__iter__ for cls in _ITERABLES):
            return memory.elements(self._value(operands[0]))
        raise Unprovable

    def _length(self, source: Source, base: type | None) -> int:
        return self._memory.length(self._container(source, None if base else _CONTAINERS))

    def _holds(self, guard: Guard) -> bool:
        memory, value, source = self._memory, self._value, guard.source
        match guard:
            case guards.HasType(cls=cls):
                return memory.type_of(value(source)) is cls
            case guards.IsReadable():
                self.found[source] = self._read(source)
                return True
            case guards.HasValue(value=expected):
                return (found := self._constant(value(source))) is expected or same_value(found, expected)
            case guards.IsObject(obj=obj):
                return value(source) is obj
            case guards.IsAlias(other=other):
                return value(source) is value(other)
            case guards.IsPresent():
                return value(source) is not MISSING
            case guards.IsAbsent():
                return value(source) is MISSING
            case guards.LacksKeys(base=base, keys=keys):
                return memory.lacks(self._container(source, None if base else _CONTAINERS), keys)
            case guards.IsEmpty(base=base):
                return self._length(source, base) == 0
            case guards.IsNotEmpty(base=base):
                return self._length(source, base) > 0
            case guards.HasLength(base=base, length=length):
                return self._length(source, base) == length
            case guards.HasContents(contents=contents):
                # The guard keeps those that are the very same.
                elements = self._elements(source)
                memory.kept += (a for a, b in zip(elements, contents, strict=False) if a is not b)
                return same_elements(elements, contents)
            case guards.HasElements(elements=places):
                elements = self._elements(source)
                if len(elements) == len(places):
                    self.found.update(zip(places, elements, strict=True))
                return len(elements) == len(places)
        return self._holds_of_tensor(guard)

    def _holds_of_tensor(self, guard: Guard) -> bool:
        attribute, value, source = self._memory.attribute, self._value, guard.source
        match guard:
            case tensor_guards.HasVaryingSignature():
                return False
            case tensor_guards.HasSignature(signature=signature, address=address):
                impl = self._read(source)
                found, start, storage = self._memory.elements(attribute(impl, "binding"))
                if found != signature:
                    return False
                self._memory.kept += found, start
                self.found |= {source: impl, address: start, address.storage: storage}
                return True
            case tensor_guards.HasRole(role=role):
                return attribute(attribute(value(source), "view_base"), "role") is role
            case tensor_guards.HasNoHooks(leaf=leaf) if leaf:
                return self._memory.length(attribute(attribute(value(leaf), "leaf"), "hooks")) == 0
            case tensor_guards.IsFrozen(address=address, storage=storage, start=start, version=version):
                is_in_place = attribute(value(source), "storage") is storage and value(address) == start
                return is_in_place and bool(self._constant(attribute(storage, "version")) == version)
        return False
