"""The pass over a call's guards: returns fewer that accept just the same calls, in the same order."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

from gradkiln._capture.guarding.guards import Guard, HasStrings, HasType, HasValue, InBulk, IsEmpty, LacksKeys
from gradkiln._capture.guarding.sources import Constant, Source

# A reason names at most this many keys.
_NAMED_KEYS = 3


def _without_repeated_values(guards: Iterable[Guard]) -> Iterator[Guard]:
    """Drop a check of a value that has been made before, or that compares a constant with itself."""
    checked: set[tuple[Source, int]] = set()
    for guard in guards:
        if type(guard) is HasValue:
            is_trivial = isinstance(guard.source, Constant) and guard.source.obj is guard.value
            if is_trivial or (guard.source, id(guard.value)) in checked:
                continue
            checked.add((guard.source, id(guard.value)))
        yield guard


def _with_values_for_types(guards: Sequence[Guard]) -> Iterator[Guard]:
    """Check a string's value in the place of its type, which it implies. The later check is then a repeat."""
    values = {guard.source: guard for guard in guards if type(guard) is HasValue and type(guard.value) is str}
    for guard in guards:
        if type(guard) is HasType and guard.cls is str and guard.source in values:
            yield dataclasses.replace(values[guard.source], line=guard.line)
        else:
            yield guard


def _without_implied_absences(guards: Iterable[Guard]) -> Iterator[Guard]:
    """Drop the search for keys in a mapping whose keys are all known, and do not include them."""
    known_keys: dict[Source, frozenset[str]] = {}
    for guard in guards:
        if type(guard) is IsEmpty:
            known_keys[guard.source] = frozenset()
        elif type(guard) is HasStrings:
            known_keys[guard.source] = frozenset(guard.contents)
        keys = known_keys.get(guard.source)
        if not (type(guard) is LacksKeys and keys is not None and keys.isdisjoint(guard.keys)):
            yield guard


def _searched_mapping(guard: Guard) -> Source | None:
    return guard.source if type(guard) is LacksKeys else None


def _with_absences_joined(guards: Iterable[Guard]) -> Iterator[Guard]:
    """Make one test of neighbours that search one mapping. Each method call is such a search of a `__dict__`."""
    for mapping, neighbours in itertools.groupby(guards, _searched_mapping):
        if mapping is None:
            yield from neighbours
            continue
        searches = [guard for guard in neighbours if isinstance(guard, LacksKeys)]
        keys = tuple(key for search in searches for key in search.keys)
        key_paths = tuple(path for search in searches for path in search.key_paths)
        yield dataclasses.replace(searches[0], keys=keys, key_paths=key_paths if len(keys) <= _NAMED_KEYS else ())


def _with_bulk_merged(guards: Iterable[Guard]) -> Iterator[Guard]:
    """Merge the guards within bulk data too, and drop it if there are none."""
    for guard in guards:
        if type(guard) is not InBulk:
            yield guard
        elif guard.guards:
            yield dataclasses.replace(guard, guards=tuple(merge(guard.guards)))


def merge(guards: Sequence[Guard]) -> list[Guard]:
    """Return the guards without those that others imply, and with the absent keys of each mapping in one."""
    merged = _with_values_for_types(guards)
    merged = _without_repeated_values(merged)
    merged = _without_implied_absences(merged)
    merged = _with_absences_joined(merged)
    return list(_with_bulk_merged(merged))
