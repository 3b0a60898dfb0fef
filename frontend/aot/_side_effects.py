"""Lowers the side effects that entry points have on Python objects to writes to the state, or refuses them.

An artifact has no objects, only buffers. So `self.h = new` is lowered to `self.h.copy_(new)`. That means the same only
if nothing else refers to the old tensor, and if no later write could tell a copy of `new` from `new` itself.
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
from gradkiln._capture.recording.scalars import SymbolicScalar, can_be_symbolic
from gradkiln._core.impl import LEAF, PLAIN, UNREAD
from gradkiln._core.settings import Settings
from gradkiln._tensor import Tensor
from gradkiln.aot._modes import ModeChange, attribute_change, requires_grad_change
from gradkiln.aot._ports import spelled
from gradkiln.aot._tracing import TracedCall
from gradkiln.ir.layout import are_disjoint, is_contiguous, may_repeat
from gradkiln.ir.printer import printable
from gradkiln.ir.sizes import is_symbolic, refined
from gradkiln.ir.types import TensorType

_RULE = "the state must have the same structure after a call as before it"
_RUN_IT = "If it has that structure from then on, run the step once before exporting"
_PASS_IT = "The state's shapes cannot vary, so take it as an argument and return the new one"


class _Rebinding(NamedTuple):
    """A tensor of the state, and the traced `TensorImpl` that takes its place."""

    old: Tensor
    new: Any
    path: str


def _described(obj: Any) -> str:
    if isinstance(obj, tuple | list | dict | deque):
        return f"a {type(obj).__name__} of {len(obj)}"
    if obj is MISSING:
        return "missing"
    plain = obj.value if type(obj) is SymbolicScalar else obj
    return reprlib.repr(plain) if is_value(plain) else f"a {type(obj).__name__}"


def _is_constant(obj: Any) -> bool:
    return obj is MISSING or (is_value(obj) and type(obj) is not SymbolicScalar)


def _slot(container: Any, key: Any) -> Hashable:
    """Identify an entry of a container, such that `x[-1]` and `x[len(x) - 1]` are equal."""
    if isinstance(container, list | tuple | deque) and type(key) is int and key < 0:
        return id(container), key + len(container)
    return id(container), token_of(key)


def _references(call: TracedCall) -> Iterator[tuple[Any, Hashable, str]]:
    """Yield each reference that the call has followed: the object, the slot that holds it (if any), and a path."""
    for ref in call.trace.state.refs.values():
        for holder in ref.holders():
            held = [(place.key, place.before) for place in holder.places.values()]
            if isinstance(holder, Contents) and holder.reads_values:
                held += holder.noted().pairs()
            for key, obj in held:
                yield obj, _slot(ref.obj, key), ref.path_of(holder, key)
                yield key, None, f"a key of {ref.path}"
        if ref.is_pinned:
            yield ref.obj, None, ref.path
    for key, shadow in call.trace.shadows.items():
        if shadow.reads_grad:
            yield shadow.tensor._impl.grad, (key, "grad"), f"{call.trace.path(shadow.tensor)}.grad"


class _StateUsage:
    """How all the entry points together use the state. Objects and tensors are keyed by their `id`."""

    def __init__(self, calls: Sequence[TracedCall]) -> None:
        # For each object, the slots that refer to it, and their paths.
        self.references = defaultdict[int, dict[Hashable, str]](dict)
        for call in calls:
            for obj, slot, path in _references(call):
                self.references[id(obj)].setdefault(slot, path)
        shadows = [(call, shadow) for call in calls for shadow in call.state_shadows().values()]
        self.tensors = {id(s.tensor): (s.tensor.numpy(force=True), call.trace.path(s.tensor)) for call, s in shadows}
        self.written = {id(s.tensor) for _, s in shadows if s.window.is_written}
        self.read_grads = {id(s.tensor) for _, s in shadows if s.reads_grad}
        self.inspected_grads = {id(s.tensor) for _, s in shadows if s.looks_at_grad}
        # An edge joins two tensors if, in eager mode, one would take over or share the other's memory.
        self.aliases = networkx.Graph()
        # The tensors that overlap another only after a call, each with that call and a description.
        self.new_overlaps: list[tuple[TracedCall, int, str]] = []
        self.differentiates = any(call.trace.forward is not None for call in calls)


class SideEffects:
    """What one call leaves behind for the next. Making it adds a write to the trace for each tensor that is rebound."""

    def __init__(self, call: TracedCall, usage: _StateUsage) -> None:
        self._call, self._usage = call, usage
        self._trace = call.trace
        self.mode_changes: list[ModeChange] = []
        # The optimizers' numbers that the call assigns: the group, the key and the new number.
        self.hyperparameters: list[tuple[Settings, str, Any]] = []
        self._rebindings: dict[int, _Rebinding] = {}
        # For each object that is replaced, its path and the slots in which it is.
        self._displaced: dict[int, tuple[str, set[Hashable]]] = {}
        with call.trace.sizes.scope:
            for change in call.changes:
                self._lower(change)
            self._lower_tensor_changes()
            self._check_unaliased()
            self._note_aliases()
            self._emit_writes()

    def _emit_writes(self) -> None:
        rebindings = self._rebindings.values()
        # All reads come before any write, since two tensors may swap.
        values = [new.storage.read(new.layout) for _, new, _ in rebindings]
        for rebinding, value in zip(rebindings, values, strict=True):
            self._trace.inside(rebinding.old)
            shadow = self._trace.shadows[id(rebinding.old)]
            shadow.window.writable = True
            shadow.window.write(shadow.layout, value)

    def _refuse(self, difference: str, advice: str) -> NoReturn:
        self._call.refuse(f"{_RULE}, but {difference}. {advice}")

    def _differs(self, path: str, before: str, after: str, advice: str = _RUN_IT) -> NoReturn:
        self._refuse(f"{path} is {before} before and {after} after", advice)

    def _tensor(self, type: TensorType) -> str:
        labels = {name: printable(root.name) for name, root in self._call.spec.varying.roots.items()}
        return f"a tensor {spelled(refined(type), labels)}"

    def _lower(self, change: Change) -> None:
        ref = change.ref
        if not ref.is_state:
            advice = "Return the new value, or write to its tensors in place"
            self._refuse(f"the argument {ref.path} is changed", advice)
        if isinstance(change, Overwriting):
            self._refuse(f"the array {ref.path} is changed", "Keep it in a tensor")
        elif isinstance(change, Appending):
            self._differs(ref.path, f"of length {len(ref.obj)}", f"of length {len(ref.obj) + len(change.after)}")
        elif not isinstance(change, Binding):
            self._compare_contents(ref, change.before, change.after)
        elif change.holder is ref.contents and ref.spelling is Spelling.ITEMS:
            self._compare_item(change)
        elif _is_constant(change.before) and _is_constant(change.after):
            self.mode_changes.append(attribute_change(change.holder, change.key, change.after, path_of(change)))
        else:
            self._compare(change.before, change.after, _slot(ref.obj, change.key), path_of(change))

    def _compare_item(self, change: Binding) -> None:
        ref = change.ref
        length = len(ref.obj)
        if change.before is MISSING or change.after is MISSING:
            gained = f" with the keys {[change.key]}" if change.before is MISSING and type(change.key) is str else ""
            after = length + 1 if change.before is MISSING else length - 1
            self._differs(ref.path, f"of length {length}", f"of length {after}{gained}")
        if change.moves and list(ref.obj)[-1] is not change.key:
            self._refuse(f"the keys of {ref.path} are reordered or replaced", "Keep what takes turns in a tensor")
        self._replace(ref, change.key, change.before, change.after)

    def _compare_contents(self, ref: Ref, before: Items, after: Items) -> None:
        old = {_slot(ref.obj, key): (key, value) for key, value in before.pairs()}
        new = {_slot(ref.obj, key): (key, value) for key, value in after.pairs()}
        if old.keys() != new.keys():
            added = [key for slot, (key, _) in new.items() if slot not in old and isinstance(key, str)]
            gained = f" with the keys {added}" if added else ""
            self._differs(ref.path, f"of length {len(old)}", f"of length {len(new)}{gained}")
        if list(map(repr, old)) != list(map(repr, new)):
            self._refuse(f"the keys of {ref.path} are reordered or replaced", "Keep what takes turns in a tensor")
        for slot, (key, value) in old.items():
            self._replace(ref, key, value, new[slot][1])

    def _replace(self, ref: Ref, key: Any, old: Any, new: Any) -> None:
        is_hyperparameter = isinstance(ref.obj, Settings) and can_be_symbolic(old)
        if not (is_hyperparameter and (type(new) is SymbolicScalar or can_be_symbolic(new))):
            self._compare(old, new, _slot(ref.obj, key), ref.path_of(ref.contents, key))
        elif new is not old:
            self.hyperparameters.append((ref.obj, str(key), new))

    def _compare(self, before: Any, after: Any, slot: Hashable, path: str) -> None:
        """Match what a slot held with what it holds now, down to the tensors, which alone may differ."""
        if before is after or (is_value(before) and same_value(after, before)):
            return
        self._displaced.setdefault(id(before), (path, set()))[1].add(slot)
        existed_before = id(after) in self._trace.state.refs and not isinstance(after, tuple)
        self._trace.state.reach(before, path)
        if isinstance(before, Tensor) and isinstance(after, Tensor):
            self._rebind(before, self._trace.inside(after), path)
        elif type(before) is type(after) and isinstance(before, tuple | list | dict | deque) and not existed_before:
            self._compare_contents(self._trace.state.refs[id(before)], Items.of(before), Items.of(after))
        else:
            advice = _RUN_IT
            if isinstance(before, int | float):
                advice = "Keep values that change in tensors, and leave a scheduler's work to set_learning_rate"
            elif path.endswith(".grad"):
                advice = "Use zero_grad(set_to_none=False), and run backward() once before exporting"
            old, new = (self._tensor(x._impl.type) if isinstance(x, Tensor) else _described(x) for x in (before, after))
            self._differs(path, old, "another" if old == new else new, advice)

    def _check_autograd_role(self, old: Tensor, new: Any, path: str) -> None:
        roles = old._impl.view_base.role, new.view_base.role
        if roles[0] != roles[1] and self._usage.differentiates:
            before, after = ("without history" if role == PLAIN else f"a {role} tensor with history" for role in roles)
            self._differs(path, before, after, "Store its detach(), or put requires_grad back as it was")

    def _rebind(self, old: Tensor, new: Any, path: str) -> None:
        if old._impl.type != new.type:
            advice = _PASS_IT if is_symbolic(refined(new.type)) else _RUN_IT
            self._differs(path, self._tensor(old._impl.type), self._tensor(new.type), advice)
        if may_repeat(old._impl.layout):
            self._differs(path, "an expanded tensor", "another", "Start from a clone() of it")
        if id(old) in self._usage.written and is_contiguous(old._impl.layout) != is_contiguous(new.layout):
            self._refuse(f"{path} is contiguous only before or only after", "Use contiguous() on both")
        self._check_autograd_role(old, new, path)
        first = self._rebindings.setdefault(id(old), _Rebinding(old, new, path))
        if first.new is not new:
            self._refuse(f"{first.path} and {path} are one tensor before and two after", "Start from two tensors")

    def _lower_tensor_changes(self) -> None:
        """Lower what was done to tensor objects themselves: to their `.data`, `requires_grad` and `.grad`."""
        for key, shadow in self._call.state_shadows().items():
            inside = shadow.impl
            path = self._trace.path(shadow.tensor)
            if inside.storage is not shadow.window or shadow.has_moved:
                self._rebind(shadow.tensor, inside, path)
            roles = {shadow.tensor._impl.view_base.role, inside.view_base.role}
            if roles == {PLAIN, LEAF} and key not in self._rebindings:
                self.mode_changes.append(requires_grad_change(shadow.tensor, inside.view_base.role == LEAF, path))
            else:
                self._check_autograd_role(shadow.tensor, inside, path)
            # A `.grad` is state only if some entry point reads it before it assigns it.
            if inside.grad is not UNREAD and key in self._usage.read_grads:
                old, new = shadow.tensor._impl.grad, inside.grad
                if old is not None and new is None and key not in self._usage.inspected_grads:
                    new = self._call.zeros(old)
                self._compare(old, new, (key, "grad"), f"{path}.grad")

    def _check_unaliased(self) -> None:
        """Refuse to overwrite an old value that something else still refers to."""
        advice = "Start from a clone(), or write with copy_()"
        for key, (path, changed) in self._displaced.items():
            for slot, other in self._usage.references[key].items():
                if slot not in changed:
                    self._refuse(f"{path} and {other} are the same object before and not after", advice)
        for key, (old, _, path) in self._rebindings.items():
            array = old.numpy(force=True)
            for sharer, (elements, where) in self._usage.tensors.items():
                if sharer != key and np.shares_memory(array, elements):
                    self._refuse(f"{path} and {where} share memory before and not after", advice)

    def _note_aliases(self) -> None:
        """Note which tensors would share memory after an eager call. In the artifact they will be copies."""
        usage = self._usage
        shadows = self._call.state_shadows()
        owners = {id(shadow.window): key for key, shadow in shadows.items()}
        finals = [(key, rebinding.new, rebinding.path) for key, rebinding in self._rebindings.items()]
        usage.aliases.add_edges_from((key, owners.get(id(new.storage), key)) for key, new, _ in finals)
        finals += [
            (key, s.impl, self._trace.path(s.tensor)) for key, s in shadows.items() if key not in self._rebindings
        ]
        sharers = defaultdict[int, list[Any]](list)
        for key, impl, path in finals:
            for other, layout, where in sharers[id(impl.storage)]:
                if not are_disjoint(layout, impl.layout):
                    usage.aliases.add_edge(key, other)
                    difference = f"{where} and {path} share memory after and not before"
                    usage.new_overlaps.append((self._call, key, difference))
            sharers[id(impl.storage)].append((key, impl.layout, path))


def _check_arrays(calls: Sequence[TracedCall]) -> None:
    """A NumPy array that a call reads becomes a constant, so no call may write to it through a tensor."""
    written = [s.tensor.numpy(force=True) for call in calls for s in call.trace.shadows.values() if s.window.is_written]
    for call in calls:
        for ref in call.trace.state.refs.values():
            if ref.data and any(np.shares_memory(np.asarray(ref.obj), array) for array in written):
                call.refuse(f"the array {ref.path} shares memory with a tensor that is written; read that tensor")


def lower_side_effects(calls: Sequence[TracedCall]) -> list[SideEffects]:
    """Lower the side effects of each call, and return them."""
    usage = _StateUsage(calls)
    effects = [SideEffects(call, usage) for call in calls]
    # A write in place would show that tensors which should share memory are copies.
    for call, key, difference in usage.new_overlaps:
        if not usage.written.isdisjoint(networkx.node_connected_component(usage.aliases, key)):
            call.refuse(f"{_RULE}, but {difference}. Store a clone()")
    _check_arrays(calls)
    return effects
