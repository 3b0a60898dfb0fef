"""Finds the guards whose words stay the same from call to call, and writes a function that checks only the others."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from gradkiln._capture.guarding import guards
from gradkiln._capture.guarding.checks import Spans
from gradkiln._capture.guarding.guards import Guard
from gradkiln._capture.guarding.miss import Miss, Roots
from gradkiln._capture.guarding.script import Script
from gradkiln._capture.guarding.shortcut.layouts import Layouts, layouts
from gradkiln._capture.guarding.shortcut.proving import Proof, Prover
from gradkiln._capture.guarding.shortcut.words import native, without_repeats
from gradkiln._capture.guarding.sources import (
    ARGS,
    FUNCTION,
    KWARGS,
    Attribute,
    Before,
    CachedCall,
    Constant,
    Item,
    Sized,
    Source,
    Tuple,
)
from gradkiln._capture.guarding.tensor_guards import AreApart
from gradkiln._capture.guarding.watching.objects import is_a
from gradkiln._capture.guarding.writing import Check, checking_function, checks_of, guarded_function, read_by
from gradkiln._core.tensors import TensorBase
from gradkiln.runtime import claims, collector, signals

# Fewer guards take about as long as a native call.
FEWEST_GUARDS = 48
# So many calls go by before each of the first two looks at the words. A look costs as much as a hundred calls' guards,
# so each later pair waits several times as long as the last.
PATIENCE, _BACKOFF = 8, 4
# A guard whose words have changed so often stays in Python.
_MOST_CHANGES = 3
# What the short function returns to leave a call to all the guards.
_CHANGED = Miss("")


def _reads_arguments(guard: Guard) -> bool:
    source = guard.source
    return bool(read_by(guard)) and (source is ARGS or (type(source) is Item and source.base is KWARGS))


def _anchors(checked: Sequence[Guard], roots: Roots) -> Iterator[tuple[Source, weakref.ref[Any]]]:
    """Yield those among the function and the arguments that may be the same in each call, as a module is."""
    for source in (FUNCTION, *(source for guard in filter(_reads_arguments, checked) for source in read_by(guard))):
        # A new batch often has the address of the last. Only a weak reference tells them apart.
        with contextlib.suppress(TypeError):
            if not is_a(obj := source.read(roots), TensorBase):
                yield source, weakref.ref(obj)


def _known(source: Source, steady: Mapping[Source, Any]) -> int | None:
    """Return an address, unless it varies."""
    if type(source) is Before:
        return None if (address := _known(source.address, steady)) is None else address - source.nbytes
    return steady.get(source)


def _distinct(guard: guards.AreDistinct, steady: Mapping[Source, Any]) -> list[Guard]:
    """Return guards that compare only the objects that vary, with each other and with the rest."""
    fixed = [s.obj if type(s) is Constant else steady[s] for s in guard.source.elements if _is_fixed(s, steady)]
    varying = Tuple(tuple(source for source in guard.source.elements if not _is_fixed(source, steady)))
    ids = frozenset(map(id, fixed))
    if len(ids) < len(fixed):
        return [guard]
    among_themselves = [dataclasses.replace(guard, source=varying)] if len(varying.elements) > 1 else []
    return [*among_themselves, guards.AreNoneOf(varying, "", None, ids)]


def _is_fixed(source: Source, steady: Mapping[Source, Any]) -> bool:
    return type(source) is Constant or source in steady


def _apart(guard: AreApart, steady: Mapping[Source, Any]) -> Guard:
    """If all that is written stays in its place, return a guard on only those other spans that move."""
    assert isinstance(guard.source, Tuple)
    written: Any = tuple(_known(source, steady) for source in guard.source.elements)
    if None in written or type(guard.written_sizes) is not Constant:
        return guard
    sizes = guard.read_sizes
    assert isinstance(sizes, Sized | Constant)
    fixed, moving = [], []
    for source, size in zip(guard.read.elements, sizes.value if isinstance(sizes, Sized) else sizes.obj, strict=True):
        if type(size) is int and (address := _known(source, steady)) is not None:
            fixed.append((address, size))
        else:
            moving.append((source, size))
    fixed_at, fixed_sizes = tuple(address for address, _ in fixed), tuple(size for _, size in fixed)
    if not Spans().are_apart(written, guard.written_sizes.obj, fixed_at, fixed_sizes):
        return guard
    moving_sizes = Sized(tuple(size for _, size in moving), sizes.symbols if isinstance(sizes, Sized) else {})
    read = Tuple(tuple(source for source, _ in moving))
    return dataclasses.replace(guard, source=Constant(written), read=read, read_sizes=moving_sizes)


def _remaining(check: Check, steady: Mapping[Source, Any]) -> list[Check]:
    """Return what the short function checks for a guard that is not steady. It should not read much that is."""
    guard, miss = check
    match guard:
        case guards.AreDistinct():
            return [(part, miss) for part in _distinct(guard, steady)]
        case AreApart():
            return [(_apart(guard, steady), miss)]
        case guards.IsAdmitted():
            # Only while another thread traces is there anything to ask.
            return [(guards.HasValue(Attribute(Constant(claims.board), "call"), "", None, None), _CHANGED)]
    return [check]


def _no_shortcut(*roots: object) -> Miss:
    return _CHANGED


class Shortcut:
    """The short function of one trace. `call` does the work, returns a `Miss`, or leaves the call to all the guards.

    Words are steady if two looks, some calls apart, find the same.
    """

    def __init__(
        self, script: Script, checked: Sequence[Guard], body: Sequence[str], known: Layouts, **names: object
    ) -> None:
        self.call: Callable[..., Any] = _no_shortcut
        self._script, self._checked, self._body, self._layouts, self._names = script, checked, body, known, names
        self._calls, self._patience = 0, PATIENCE
        # From the latest look: a hash of each guard's words, the anchors, and what is kept at its address.
        self._hashes: dict[Guard, int] = {}
        self._anchors: dict[Source, weakref.ref[Any]] = {}
        self._kept: list[object] = []
        self._changes: Counter[Guard] = Counter()

    def note(self, *roots: Any) -> None:
        """Count a call that needed all the guards, and has passed them. Now and then, look at their words."""
        self._calls = calls = self._calls + 1
        if calls % (self._patience + 1) == 0:
            is_second = calls > self._patience + 1
            if is_second:
                self._calls, self._patience = 0, _BACKOFF * self._patience
            # The proofs are many small objects, and none is in a cycle.
            with signals.deferred(), collector.paused_if_alone(), signals.allowed():
                self._look(roots, is_second)

    def _look(self, roots: Roots, is_second: bool) -> None:
        anchors = dict(_anchors(self._checked, roots))
        prover = Prover(self._checked, {source: anchor() for source, anchor in anchors.items()}, self._layouts)
        proofs = prover.proofs()
        before, hashes = self._hashes, {guard: hash(tuple(proof.words)) for guard, proof in proofs.items()}
        self._changes.update(guard for guard, digest in hashes.items() if before.get(guard, digest) != digest)
        same = [
            source for source, anchor in self._anchors.items() if source in anchors and anchor() is anchors[source]()
        ]
        self._hashes, self._anchors, self._kept = hashes, anchors, [proof.kept for proof in proofs.values()]
        if is_second:
            repeated = {guard: proof for guard, proof in proofs.items() if before.get(guard) == hashes[guard]}
            self.call = self._short_function(same, repeated, prover.found)

    def _short_function(
        self, anchors: Sequence[Source], proofs: Mapping[Guard, Proof], found: Mapping[Source, Any]
    ) -> Callable[..., Any]:
        steady = {source: found[source] for source in anchors}
        words, kept = dict[bytes, None](), list[object]()
        first, others = list[Check](), list[Check]()
        for guard, miss in checks_of(self._checked):
            proof = proofs.get(guard)
            if _reads_arguments(guard):
                first.append((guard, _CHANGED))
            elif proof and self._changes[guard] < _MOST_CHANGES and all(source in steady for source in proof.needs):
                words.update(dict.fromkeys(proof.words))
                kept += proof.kept
                steady.update((source, found[source]) for source in read_by(guard))
            else:
                others.append((guard, miss))
        ids = {source: id(obj) for source, obj in steady.items()}
        anchored = tuple(ids.pop(source) for source in anchors)
        unchanged = guards.IsUnchanged(Tuple(tuple(anchors)), "", None, anchored, without_repeats(words), ids)
        checks = [*first, (unchanged, _CHANGED), *(part for check in others for part in _remaining(check, steady))]
        if recalls := [place for place, (guard, _) in enumerate(checks) if type(guard.source) is CachedCall]:
            # They may run the user's code.
            checks.insert(recalls[-1] + 1, (dataclasses.replace(unchanged, found={}), _CHANGED))
        kept = list({id(obj): obj for obj in kept}.values())
        return checking_function(self._script.copy(), checks, self._body, kept=kept, **self._names)


def function_with_shortcut(
    script: Script, checked: Sequence[Guard], body: Sequence[str], **names: object
) -> Callable[..., Any]:
    """Do as `guarded_function` does, but let the function take a shortcut, if that can pay."""
    # The records within bulk data would take far more memory than their loops do.
    is_worthwhile = len(checked) >= FEWEST_GUARDS and not any(type(guard) is guards.InBulk for guard in checked)
    if not (is_worthwhile and (known := layouts())):
        return guarded_function(script, checked, body, **names)
    # A later call must not wait for LLVM, which another thread may be using.
    native()
    shortcut = Shortcut(script.copy(), checked, body, known, **names)
    in_full = guarded_function(script, checked, ["note(function, args, kwargs)", *body], note=shortcut.note, **names)

    # Even to enter and leave the long function takes time, since it has a variable for each parameter.
    @functools.wraps(in_full)
    def call(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = shortcut.call(function, args, kwargs)
        return in_full(function, args, kwargs) if result is _CHANGED else result

    return call
