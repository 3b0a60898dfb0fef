"""Turns what entry points do to Python objects into writes to a state of fixed structure, or refuses.

An artifact has no objects. Where a call binds a new tensor in the place of an old one, the old one's memory takes the
new elements. That is the same only if nothing else reaches the old tensor, and nothing can tell a copy from the new.
"""

from __future__ import annotations

import reprlib
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gradkiln._capture.holders import MISSING, Fields, Holder, Items, is_value, same_value
from gradkiln._capture.memory import Window
from gradkiln._capture.numbers import LiveNumber, is_open
from gradkiln._capture.watcher import Change, field_path, item_path
from gradkiln._core.impl import PLAIN, UNREAD
from gradkiln._core.modes import CompileError
from gradkiln._core.settings import Settings
from gradkiln._tensor import Tensor
from gradkiln.aot._calls import Call
from gradkiln.ir.layout import are_disjoint, may_repeat

_RUN_IT = "If it has that structure from then on, run the step once before exporting"


class Flag(NamedTuple):
    """A plain value that a call leaves in an attribute, as `model.eval()` does."""

    change: Change
    path: str


class _Move(NamedTuple):
    old: Tensor
    new: Any
    path: str


def _described(obj: Any) -> str:
    if isinstance(obj, Tensor):
        return f"a tensor {obj._impl.type}"
    if isinstance(obj, tuple | list | dict | deque):
        return f"a {type(obj).__name__} of {len(obj)}"
    plain = obj.value if type(obj) is LiveNumber else obj
    return "missing" if obj is MISSING else reprlib.repr(plain) if is_value(plain) else f"a {type(obj).__name__}"


def _by_key(items: Items, contents: Sequence[Any]) -> dict[Hashable, Any]:
    if not items.is_mapping:
        return dict(enumerate(contents))
    count = len(contents) // 2
    return {key if is_value(key) else (id(key),): v for key, v in zip(contents[:count], contents[count:], strict=True)}


def _owner(holder: Holder) -> int:
    # A compiled module shares its attributes with the original.
    is_shared = isinstance(holder, Fields) and holder.route == Fields.ATTRIBUTES and not isinstance(holder.obj, type)
    return id(vars(holder.obj) if is_shared else holder.obj)


def _places(call: Call) -> Iterator[tuple[Any, Hashable, str]]:
    """Yield each object that the call can reach, with each place that holds it and a description of that."""
    watcher = call.trace.watcher
    holders = [(ref.path, holder) for ref in watcher.refs.values() for holder in ref.holders]
    for path, holder in [*holders, *(("", fields) for fields, _ in watcher.scopes.values())]:
        if isinstance(holder, Fields):
            for name in holder.watched:
                yield holder.before[name], (_owner(holder), name), field_path(path, holder, name)
        elif isinstance(holder, Items):
            members = _by_key(holder, holder.before)
            for index, (key, item) in enumerate(members.items(), len(holder.before) - len(members)):
                yield item, (_owner(holder), key), item_path(path, holder, index)
            yield from ((key, None, f"a key of {path}") for key in holder.before[: len(holder.before) - len(members)])
    for ref in watcher.pinned:
        yield ref.obj, None, ref.path
    for key, shadow in call.trace.shadows.items():
        if shadow.reads_grad:
            yield shadow.tensor._impl.grad, (key, "grad"), f"{call.trace.path(shadow.tensor)}.grad"


class _World:
    """What all the entry points reach and do."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.places = defaultdict[int, dict[Hashable, str]](dict)
        for obj, place, path in (found for call in calls for found in _places(call)):
            self.places[id(obj)].setdefault(place, path)
        shadows = [(call, s) for call in calls for key, s in call.trace.shadows.items() if key not in call.arguments]
        self.tensors = {id(s.tensor): (s.tensor.numpy(force=True), call.trace.path(s.tensor)) for call, s in shadows}
        self.written = {id(s.tensor) for _, s in shadows if s.window.is_written}
        self.read_grads = {id(s.tensor) for _, s in shadows if s.reads_grad}
        self.differentiates = any(call.trace.forward is not None for call in calls)


class Carried:
    """What one call leaves for the next. Making it adds the writes of replaced tensors to the trace.

    `numbers` are the settings of optimizers that the call replaces: the group, the key and the new number.
    """

    def __init__(self, call: Call, world: _World) -> None:
        self._call, self._trace, self._world = call, call.trace, world
        self.flags: list[Flag] = []
        self.numbers: list[tuple[Settings, str, Any]] = []
        self._moves: dict[int, _Move] = {}
        self._displaced: dict[int, tuple[str, set[Hashable]]] = {}
        for change in call.changes:
            self._change(change)
        self._tensor_changes()
        self._check_old()
        self._check_new()
        values = [move.new.storage.read(move.new.layout) for move in self._moves.values()]
        for move, value in zip(self._moves.values(), values, strict=True):
            self._trace.shadow(move.old)
            shadow = self._trace.shadows[id(move.old)]
            shadow.window.writable = True
            shadow.window.write(shadow.layout, value)

    def _refuse(self, difference: str, advice: str) -> NoReturn:
        problem = f"the state must have the same structure after a call as before it, but {difference}"
        raise CompileError(f"cannot export {self._call.source.name!r}: {problem}. {advice}")

    def _differs(self, path: str, before: str, after: str, advice: str = _RUN_IT) -> NoReturn:
        self._refuse(f"{path} is {before} before and {after} after", advice)

    def _change(self, change: Change) -> None:
        holder, name, after = change
        ref = self._trace.watcher.refs.get(id(holder.obj))
        path = ref.path if ref else ""
        if ref and not ref.is_state:
            self._refuse(f"the argument {path} is changed", "Return the new value, or write to its tensors in place")
        if isinstance(holder, Fields):
            before, path = holder.before.get(name, MISSING), field_path(path, holder, name)
            if all(
                value is MISSING or (is_value(value) and type(value) is not LiveNumber) for value in (before, after)
            ):
                self.flags.append(Flag(change, path))
            else:
                self._compare(before, after, (_owner(holder), name), path)
        elif isinstance(holder, Items):
            self._contents(holder, after, path)
        else:
            self._refuse(f"the array {path} is changed", "Keep it in a tensor")

    def _contents(self, items: Items, contents: Sequence[Any], path: str) -> None:
        before, after = _by_key(items, items.before), _by_key(items, contents)
        if before.keys() != after.keys():
            new = [key for key in after if key not in before and isinstance(key, str)]
            gained = f" with the keys {new}" if new else ""
            self._differs(path, f"of length {len(before)}", f"of length {len(after)}{gained}")
        for index, (key, old) in enumerate(before.items(), len(items.before) - len(before)):
            new = after[key]
            if isinstance(items.obj, Settings) and is_open(old) and (type(new) is LiveNumber or is_open(new)):
                self.numbers += [(items.obj, str(key), new)] * (new is not old)
            else:
                self._compare(old, new, (id(items.obj), key), item_path(path, items, index))

    def _compare(self, before: Any, after: Any, place: Hashable, path: str) -> None:
        if before is after or (is_value(before) and same_value(after, before)):
            return
        self._displaced.setdefault(id(before), (path, set()))[1].add(place)
        is_outer = id(after) in self._trace.watcher.refs and not isinstance(after, tuple)
        if isinstance(before, Tensor) and isinstance(after, Tensor):
            self._move(before, self._call.inside(after), path)
        elif type(before) is type(after) and isinstance(before, tuple | list | dict | deque) and not is_outer:
            self._contents(Items(before), Items(after).before, path)
        else:
            is_number = isinstance(before, int | float)
            advice = "Keep values that change in tensors" if is_number else _RUN_IT
            shown = _described(before), _described(after)
            self._differs(path, shown[0], "another" if shown[0] == shown[1] else shown[1], advice)

    def _check_role(self, old: Tensor, new: Any, path: str) -> None:
        roles = old._impl.family.role, new.family.role
        if roles[0] != roles[1] and self._world.differentiates:
            before, after = ("without history" if role == PLAIN else f"a {role} tensor with history" for role in roles)
            self._differs(path, before, after, "Store its detach(), or put requires_grad back as it was")

    def _move(self, old: Tensor, new: Any, path: str) -> None:
        if old._impl.type != new.type:
            self._differs(path, f"a tensor {old._impl.type}", f"a tensor {new.type}")
        if may_repeat(old._impl.layout):
            self._differs(path, "an expanded tensor", "another", "Start from a clone() of it")
        self._check_role(old, new, path)
        first = self._moves.setdefault(id(old), _Move(old, new, path))
        if first.new is not new:
            self._refuse(f"{first.path} and {path} are one tensor before and two after", "Start from two tensors")

    def _tensor_changes(self) -> None:
        for key, shadow in list(self._trace.shadows.items()):
            inside, path = shadow.impl, self._trace.path(shadow.tensor)
            if key in self._call.arguments:
                continue
            if inside.storage is not shadow.window or shadow.has_moved:
                self._move(shadow.tensor, inside, path)
            self._check_role(shadow.tensor, inside, path)
            # A gradient that no entry point finds waiting is no state.
            if inside.grad is not UNREAD and key in self._world.read_grads:
                self._compare(shadow.tensor._impl.grad, inside.grad, (key, "grad"), f"{path}.grad")

    def _check_old(self) -> None:
        advice = "Start from a clone(), or write with copy_()"
        for key, (path, changed) in self._displaced.items():
            for other in (where for place, where in self._world.places[key].items() if place not in changed):
                self._refuse(f"{path} and {other} are the same object before and not after", advice)
        for key, (old, _, path) in self._moves.items():
            array = old.numpy(force=True)
            for sharer, (elements, where) in self._world.tensors.items():
                if sharer != key and np.shares_memory(array, elements):
                    self._refuse(f"{path} and {where} share memory before and not after", advice)

    def _check_new(self) -> None:
        """Refuse tensors that come to share memory, if a write in place would show that they are copies."""
        finals = [(key, move.new, move.path) for key, move in self._moves.items()]
        kept = (
            s for key, s in self._trace.shadows.items() if key not in self._moves and key not in self._call.arguments
        )
        finals += [(id(s.tensor), s.impl, self._trace.path(s.tensor)) for s in kept]
        sharers = defaultdict[int, list[Any]](list)
        for key, impl, path in finals:
            for other, layout, where in sharers[id(impl.storage)]:
                is_seen = not self._world.written.isdisjoint((key, other))
                if is_seen and (isinstance(impl.storage, Window) or not are_disjoint(layout, impl.layout)):
                    self._refuse(f"{where} and {path} share memory after and not before", "Store a clone()")
            sharers[id(impl.storage)].append((key, impl.layout, path))


def carry(calls: Sequence[Call]) -> list[Carried]:
    """Return what each call leaves for the next."""
    world = _World(calls)
    return [Carried(call, world) for call in calls]
