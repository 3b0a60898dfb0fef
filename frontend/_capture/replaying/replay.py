"""Writes the code that, around a run of the program, does again what the traced call did in Python.

It repeats the call's changes to objects and tensors from outside, and returns its result. The objects from outside
are those that the guards have just read. The ones that the call made are made again (`rebuilding.py`).
"""

from __future__ import annotations

from typing import Any

from gradkiln._capture.guarding.finding import CallGuards
from gradkiln._capture.guarding.script import Script, tuple_of
from gradkiln._capture.guarding.sources import Source
from gradkiln._capture.guarding.tensor_guards import IsOnlyView
from gradkiln._capture.guarding.watching.changes import Appending, Binding, Change, Overwriting
from gradkiln._capture.guarding.watching.holders import Contents, base_of, put_data, put_item, put_member, refill
from gradkiln._capture.guarding.watching.objects import MISSING
from gradkiln._capture.recording.trace import Shadow
from gradkiln._capture.replaying.boundary import Compile
from gradkiln._capture.replaying.joining import join_tape
from gradkiln._capture.replaying.rebuilding import Rebuilder
from gradkiln._core.impl import DERIVED, LEAF
from gradkiln._core.modes import modes
from gradkiln._core.tape import view_edge
from gradkiln._core.tensors import record_write
from gradkiln.runtime import collector, signals

_MANY_RESULTS = 100


def _repeat_binding(body: Rebuilder, target: str, change: Binding) -> None:
    script, holder = body.script, change.holder
    key, value = body.express(change.key), body.express(change.after)
    if not isinstance(holder, Contents):
        body.effects.append(script.call(put_member, target, key, value))
    elif holder.owner:
        body.effects.append(script.call(put_member, script.constant(holder.owner), key, value))
    else:
        if change.moves:
            body.effects.append(script.call(put_item, target, key, script.constant(MISSING)))
        body.effects.append(script.call(put_item, target, key, value))


def _repeat_change(body: Rebuilder, change: Change) -> None:
    """Repeat a change to a Python object."""
    script, target = body.script, body.express(change.ref.obj)
    if isinstance(change, Binding):
        _repeat_binding(body, target, change)
    elif isinstance(change, Appending):
        elements = tuple_of(map(body.express, change.after))
        body.effects.append(script.call(base_of(change.ref.obj).extend, target, elements))
    elif isinstance(change, Overwriting):
        body.effects.append(script.call(put_data, target, script.constant(change.after)))
    else:
        old = tuple_of(map(body.express, change.before.members))
        body.effects.append(script.call(refill, target, old, *body.items(change.after)))


def _repeat_write_with_history(body: Rebuilder, shadow: Shadow) -> None:
    """Give a tensor from outside the history of what was written to it. No other view of it may take part."""
    guards, view_base = body.guards, shadow.view_base
    own = guards.tensors[shadow]
    others = tuple(sources.impl for sources in guards.tensors.values() if sources is not own)
    guards.derived.append(IsOnlyView(own.impl, body.trace.path(shadow.tensor), None, others))
    assert view_base.edge is not None
    edge = shadow.impl.edge() if shadow.impl.view_base is view_base and not shadow.has_moved else None
    written = body.edge(edge or view_edge(view_base.edge, view_base.layout))
    body.linking.append(body.script.call(record_write, body.script.variable(own.tensor), written))


def _repeat_tensor_changes(body: Rebuilder, shadow: Shadow) -> bool:
    """Repeat what the trace did to a tensor from outside, apart from its elements. Return whether it changed."""
    traced = shadow.impl
    has_new_base = traced.view_base is not shadow.view_base
    has_changed = shadow.window.is_written or has_new_base or shadow.has_moved or shadow.has_new_grad
    if not (has_changed or shadow.view_base.version or traced.storage is not shadow.window):
        return False
    impl = body.real_impl(shadow)
    if shadow.window.is_written:
        body.preparing.append(f"{impl}.storage.before_write()")
    if shadow.view_base.version:
        _repeat_write_with_history(body, shadow)
    if traced.storage is not shadow.window or shadow.has_moved:
        storage, layout = body.memory(traced.storage, traced.layout)
        body.linking.append(f"{impl}.layout, {impl}.storage = {layout}, {storage}")
    if has_new_base:
        tensor = body.script.variable(body.guards.tensors[shadow].tensor)
        body.linking.append(f"{impl}.restart({tensor}, {traced.view_base.role == LEAF})")
        if traced.view_base.role == DERIVED and (edge := traced.edge()):
            body.linking.append(f"{impl}.view_base.begin({body.edge(edge)})")
    elif shadow.has_moved:
        _, place = body.view_base(traced)
        body.linking.append(f"{impl}.move({impl}.layout, {place})")
        if edge := traced.edge():
            body.effects.append(f"{impl}.set_edge({body.edge(edge)})")
    if shadow.has_new_grad:
        body.effects.append(f"{impl}.grad = {body.express(traced.grad)}")
    return has_changed


class Replay:
    """What follows the guards in each call. Making it adds the few guards that it relies on itself.

    `outputs` are the values that it needs from the program. `changes_state` tells whether it or the program writes to
    anything that another call could see.
    """

    def __init__(self, guards: CallGuards, script: Script, result: Any, compile: Compile) -> None:
        trace = guards.trace
        body = self._body = Rebuilder(guards, script)
        self._returned = body.express(result)
        for change in trace.changes:
            _repeat_change(body, change)
        changed = [_repeat_tensor_changes(body, shadow) for shadow in trace.shadows.values()]
        if body.edges:
            join_tape(body, compile)
        if trace.final_grad_mode != modes.grad_enabled:
            body.effects.append(f"{script.constant(modes)}.grad_enabled = {trace.final_grad_mode}")
        self.outputs = body.outputs
        self._sizes = guards.sizes.values()
        self.changes_state = bool(trace.changes or any(changed))

    def statements(self, addresses: Source) -> list[str]:
        """Return the code. It calls the global `run` with the `addresses` of the program's inputs, and its sizes."""
        body, script = self._body, self._body.script
        run = f"results = run({script.expression(addresses)}, {script.expression(self._sizes)})"
        statements = [*body.preparing, run, *body.building, *body.linking, *body.effects]
        # Many new tensors replace as many old ones, but would first set off one collection after another.
        pauses = [collector.paused] if len(self.outputs) > _MANY_RESULTS else []
        if self.changes_state or pauses:
            contexts = ", ".join(script.call(context) for context in (signals.deferred, *pauses))
            statements = [f"with {contexts}:", *(f"    {statement}" for statement in statements)]
        return [*statements, f"return {self._returned}"]
