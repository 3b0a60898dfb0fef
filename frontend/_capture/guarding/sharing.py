"""What each call of a trace reads and writes, so that it can wait for another thread's trace that shares some of it."""

from __future__ import annotations

from collections.abc import Iterator

from gradkiln._capture.guarding.checks import Touched
from gradkiln._capture.guarding.finding import CallGuards
from gradkiln._capture.guarding.guards import IsAdmitted
from gradkiln._capture.guarding.sources import Constant, Source, Tuple
from gradkiln._capture.guarding.watched import WatchedTrace
from gradkiln._capture.guarding.watching.changes import Binding
from gradkiln._capture.guarding.watching.state import place_for
from gradkiln.runtime.footprints import ELEMENTS, GRAD, METADATA, Place, Region, identity


def _written(trace: WatchedTrace) -> Iterator[tuple[object, Place]]:
    for change in trace.changes:
        yield change.ref.obj, place_for(change.key) if isinstance(change, Binding) else None
    for shadow in trace.shadows.values():
        if shadow.window.is_written:
            yield shadow.tensor, ELEMENTS
        if shadow.has_new_grad:
            yield shadow.tensor, GRAD
        has_new_history = shadow.view_base.version or shadow.impl.view_base is not shadow.view_base
        if has_new_history or shadow.has_moved or shadow.impl.storage is not shadow.window:
            yield shadow.tensor, METADATA


def guard_admission(guards: CallGuards) -> None:
    """Have a call that changes state ask whether it may go on. It names the objects that differ from call to call."""
    state, writes = guards.trace.state, Region()
    for obj, place in _written(guards.trace):
        writes.add(identity(obj), place)
    touched, varying = Touched(), list[Source]()
    for key, ref in state.refs.items():
        source, obj = guards.sources.get(key), identity(ref.obj)
        if source and obj in state.reads:
            places = state.reads[obj], writes.get(obj)
            if isinstance(source, Constant):
                touched.fixed.include(obj, *places)
            else:
                touched.varying.append(places)
                varying.append(source)
    guards.derived.append(IsAdmitted(Tuple(tuple(varying)), "", None, touched))
