"""Turns what entry points do to Python objects into writes to a state of fixed structure, or refuses.

An artifact has no objects. Where a call binds a new tensor in the place of an old one, the old one's memory takes the
new elements. That is the same only if nothing else reaches the old tensor, and nothing can tell a copy from the new.
"""

from __future__ import annotations

import reprlib
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import networkx
import numpy as np

from gradkiln._capture.guarding.watching.changes import Appending, Binding, Change, Overwriting, path_of
from gradkiln._capture.guarding.watching.holders import Contents, Items, token_of
from gradkiln._capture.guarding.watching.objects import MISSING, is_value, same_value
from gradkiln._capture.guarding.watching.refs import Ref, Spelling
from gradkiln._capture.recording.scalars import SymbolicScalar, is_open
from gradkiln._core.impl import LEAF, PLAIN, UNREAD
from gradkiln._core.settings import Settings
from gradkiln._tensor import Tensor
from gradkiln.aot._calls import Call
from gradkiln.aot._modes import Flag, attribute_flag, requires_grad_flag
from gradkiln.ir.layout import are_disjoint, is_contiguous, may_repeat

_RULE = "the state must have the same structure after a call as before it"
_RUN_IT = "If it has that structure from then on, run the step once before exporting"


class _Move(NamedTuple):
    old: Tensor
    new: Any
    path: str


def _described(obj: Any) -> str:
    if isinstance(obj, Tensor):
        return f"a tensor {obj._impl.type}"
    if isinstance(obj, tuple | list | dict | deque):
        return f"a {type(obj).__name__} of {len(obj)}"
    plain = obj.value if type(obj) is SymbolicScalar else obj
    return "missing" if obj is MISSING else reprlib.repr(plain) if is_value(plain) else f"a {type(obj).__name__}"


def _token(container: Any, key: Any) -> Hashable:
    """Name a place of a container in one way."""
    if isinstance(container, list | tuple | deque) and type(key) is int and key < 0:
        return id(container), key + len(container)
    return id(container), token_of(key)


def _places(call: Call) -> Iterator[tuple[Any, Hashable, str]]:
    """Yield each object that the call has found, with each place that holds it and a description of that."""
    for ref in call.trace.state.refs.values():
        for holder in ref.holders():
            held = [(place.key, place.before) for place in holder.places.values()]
            if isinstance(holder, Contents) and holder.reads_values:
                held += holder.noted().pairs()
            for key, obj in held:
                yield obj, _token(ref.obj, key), ref.path_of(holder, key)
                yield key, None, f"a key of {ref.path}"
        if ref.is_pinned:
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
        self.seen_grads = {id(s.tensor) for _, s in shadows if s.looks_at_grad}
        # Tensors between which memory is handed on, and why two of them come to hold the same.
        self.handovers = networkx.Graph()
        self.sharing: list[tuple[Call, int, str]] = []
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
        self._note_sharing()
        values = [move.new.storage.read(move.new.layout) for move in self._moves.values()]
        for move, value in zip(self._moves.values(), values, strict=True):
            self._trace.inside(move.old)
            shadow = self._trace.shadows[id(move.old)]
            shadow.window.writable = True
            shadow.window.write(shadow.layout, value)

    def _refuse(self, difference: str, advice: str) -> NoReturn:
        self._call.refuse(f"{_RULE}, but {difference}. {advice}")

    def _differs(self, path: str, before: str, after: str, advice: str = _RUN_IT) -> NoReturn:
        self._refuse(f"{path} is {before} before and {after} after", advice)

    def _change(self, change: Change) -> None:
        ref = change.ref
        if not ref.is_state:
            advice = "Return the new value, or write to its tensors in place"
            self._refuse(f"the argument {ref.path} is changed", advice)
        if isinstance(change, Overwriting):
            self._refuse(f"the array {ref.path} is changed", "Keep it in a tensor")
        elif isinstance(change, Appending):
            self._differs(ref.path, f"of length {len(ref.obj)}", f"of length {len(ref.obj) + len(change.after)}")
        elif not isinstance(change, Binding):
            self._contents(ref, change.before, change.after)
        elif change.holder is ref.contents and ref.spelling is Spelling.ITEMS:
            self._entry(change)
        elif all(
            x is MISSING or (is_value(x) and type(x) is not SymbolicScalar) for x in (change.before, change.after)
        ):
            self.flags.append(attribute_flag(change.holder, change.key, change.after, path_of(change)))
        else:
            self._compare(change.before, change.after, _token(ref.obj, change.key), path_of(change))

    def _entry(self, change: Binding) -> None:
        ref, length = change.ref, len(change.ref.obj)
        if change.before is MISSING or change.after is MISSING:
            gained = f" with the keys {[change.key]}" if change.before is MISSING and type(change.key) is str else ""
            after = length + 1 if change.before is MISSING else length - 1
            self._differs(ref.path, f"of length {length}", f"of length {after}{gained}")
        if change.moves and list(ref.obj)[-1] is not change.key:
            self._refuse(f"the keys of {ref.path} are reordered or replaced", "Keep what takes turns in a tensor")
        self._replace(ref, change.key, change.before, change.after)

    def _contents(self, ref: Ref, before: Items, after: Items) -> None:
        old, new = ({_token(ref.obj, key): (key, value) for key, value in items.pairs()} for items in (before, after))
        if old.keys() != new.keys():
            added = [key for token, (key, _) in new.items() if token not in old and isinstance(key, str)]
            gained = f" with the keys {added}" if added else ""
            self._differs(ref.path, f"of length {len(old)}", f"of length {len(new)}{gained}")
        if list(map(repr, old)) != list(map(repr, new)):
            self._refuse(f"the keys of {ref.path} are reordered or replaced", "Keep what takes turns in a tensor")
        for token, (key, value) in old.items():
            self._replace(ref, key, value, new[token][1])

    def _replace(self, ref: Ref, key: Any, old: Any, new: Any) -> None:
        if not (isinstance(ref.obj, Settings) and is_open(old) and (type(new) is SymbolicScalar or is_open(new))):
            self._compare(old, new, _token(ref.obj, key), ref.path_of(ref.contents, key))
        elif new is not old:
            self.numbers.append((ref.obj, str(key), new))

    def _compare(self, before: Any, after: Any, place: Hashable, path: str) -> None:
        if before is after or (is_value(before) and same_value(after, before)):
            return
        self._displaced.setdefault(id(before), (path, set()))[1].add(place)
        is_outer = id(after) in self._trace.state.refs and not isinstance(after, tuple)
        self._trace.state.reach(before, path)
        if isinstance(before, Tensor) and isinstance(after, Tensor):
            self._move(before, self._trace.inside(after), path)
        elif type(before) is type(after) and isinstance(before, tuple | list | dict | deque) and not is_outer:
            self._contents(self._trace.state.refs[id(before)], Items.of(before), Items.of(after))
        else:
            advice = _RUN_IT
            if isinstance(before, int | float):
                advice = "Keep values that change in tensors, and leave a scheduler's work to set_learning_rate"
            elif path.endswith(".grad"):
                advice = "Use zero_grad(set_to_none=False), and run backward() once before exporting"
            shown = _described(before), _described(after)
            self._differs(path, shown[0], "another" if shown[0] == shown[1] else shown[1], advice)

    def _check_role(self, old: Tensor, new: Any, path: str) -> None:
        roles = old._impl.view_base.role, new.view_base.role
        if roles[0] != roles[1] and self._world.differentiates:
            before, after = ("without history" if role == PLAIN else f"a {role} tensor with history" for role in roles)
            self._differs(path, before, after, "Store its detach(), or put requires_grad back as it was")

    def _move(self, old: Tensor, new: Any, path: str) -> None:
        if old._impl.type != new.type:
            self._differs(path, f"a tensor {old._impl.type}", f"a tensor {new.type}")
        if may_repeat(old._impl.layout):
            self._differs(path, "an expanded tensor", "another", "Start from a clone() of it")
        if id(old) in self._world.written and is_contiguous(old._impl.layout) != is_contiguous(new.layout):
            self._refuse(f"{path} is contiguous only before or only after", "Use contiguous() on both")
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
            roles = {shadow.tensor._impl.view_base.role, inside.view_base.role}
            if roles == {PLAIN, LEAF} and key not in self._moves:
                self.flags.append(requires_grad_flag(shadow.tensor, inside.view_base.role == LEAF, path))
            else:
                self._check_role(shadow.tensor, inside, path)
            # A gradient that no entry point finds waiting is no state.
            if inside.grad is not UNREAD and key in self._world.read_grads:
                old, new = shadow.tensor._impl.grad, inside.grad
                if old is not None and new is None and key not in self._world.seen_grads:
                    new = self._call.zeros(old)
                self._compare(old, new, (key, "grad"), f"{path}.grad")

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

    def _note_sharing(self) -> None:
        world, shadows = self._world, {k: s for k, s in self._trace.shadows.items() if k not in self._call.arguments}
        owners = {id(shadow.window): key for key, shadow in shadows.items()}
        finals = [(key, move.new, move.path) for key, move in self._moves.items()]
        world.handovers.add_edges_from((key, owners.get(id(new.storage), key)) for key, new, _ in finals)
        finals += [(key, s.impl, self._trace.path(s.tensor)) for key, s in shadows.items() if key not in self._moves]
        sharers = defaultdict[int, list[Any]](list)
        for key, impl, path in finals:
            for other, layout, where in sharers[id(impl.storage)]:
                if not are_disjoint(layout, impl.layout):
                    world.handovers.add_edge(key, other)
                    world.sharing.append((self._call, key, f"{where} and {path} share memory after and not before"))
            sharers[id(impl.storage)].append((key, impl.layout, path))


def _check_arrays(calls: Sequence[Call]) -> None:
    """A NumPy array that a call reads becomes a constant, so no call may write to it through a tensor."""
    written = [s.tensor.numpy(force=True) for call in calls for s in call.trace.shadows.values() if s.window.is_written]
    for call in calls:
        for ref in call.trace.state.refs.values():
            if ref.data and any(np.shares_memory(np.asarray(ref.obj), array) for array in written):
                call.refuse(f"the array {ref.path} shares memory with a tensor that is written; read that tensor")


def carry(calls: Sequence[Call]) -> list[Carried]:
    """Return what each call leaves for the next."""
    world = _World(calls)
    carried = [Carried(call, world) for call in calls]
    # A write in place would show that tensors which should share memory are copies.
    for call, key, difference in world.sharing:
        if not world.written.isdisjoint(networkx.node_connected_component(world.handovers, key)):
            call.refuse(f"{_RULE}, but {difference}. Store a clone()")
    _check_arrays(calls)
    return carried
