"""Ties the inputs of a traced graph to the caller's memory, and guards how that memory is shared."""

from __future__ import annotations

import struct
from collections.abc import Container

from gradkiln._backend.devices import on_host
from gradkiln._capture.guarding.finding import CallGuards
from gradkiln._capture.guarding.guards import FitFloats
from gradkiln._capture.guarding.sources import Before, Call, Source, Tuple, Within
from gradkiln._capture.guarding.tensor_guards import AreApart, IsFrozen, IsSameAddress
from gradkiln._capture.recording.memory import Window
from gradkiln._capture.recording.trace import Shadow
from gradkiln.ir.graph import Value
from gradkiln.ir.layout import dense
from gradkiln.ir.ops import OPS
from gradkiln.ir.types import F64


def _freeze(guards: CallGuards, shadow: Shadow) -> None:
    """Make state a constant that shares its memory, for as long as nothing writes to that."""
    window, real = shadow.window, shadow.tensor._impl
    assert window.initial is not None
    array = on_host(real.storage.read(dense(window.shape).shifted(real.layout.offset)))
    guards.trace.graph.define(window.initial, OPS["constant"], (), {"type": window.initial.type, "value": array})
    _, impl, address = guards.tensors[shadow]
    path = guards.trace.path(shadow.tensor)
    guards.derived.append(IsFrozen(impl, path, None, address, real.storage, window.start, real.storage.version))


def _window_starts(guards: CallGuards, frozen: Container[Shadow]) -> dict[Window, Source]:
    """Return where each root window starts. Tensors that were merged into one must overlap just as they did."""
    starts: dict[Window, Source] = {}
    for shadow, (_, _, address) in guards.tensors.items():
        root, offset = shadow.window.root()
        start = Before(address, offset * root.dtype.itemsize) if offset else address
        if root in starts:
            guards.derived.append(IsSameAddress(start, guards.trace.path(shadow.tensor), None, starts[root]))
        else:
            starts[root] = start
        if shadow in frozen:
            _freeze(guards, shadow)
    return starts


def _guard_overlap(guards: CallGuards, starts: dict[Window, Source]) -> None:
    used = [root for root in starts if root.initial and root.has_bytes]
    written = [root for root in used if root.final]
    read = [root for root in used if not root.final]
    if written and len(used) > 1:
        written_at, read_at = (Tuple(tuple(starts[root] for root in roots)) for roots in (written, read))
        sizes = (tuple(root.nbytes for root in roots) for roots in (written, read))
        written_sizes, read_sizes = map(guards.sizes.source, sizes)
        guards.derived.append(AreApart(written_at, "", None, read_at, written_sizes, read_sizes))


def _scalar_addresses(guards: CallGuards) -> dict[Value, Source]:
    """Have each call pack the symbolic scalars that tensors use into bytes of its own, and return where each lies."""
    inputs = guards.trace.scalars.inputs
    if not inputs:
        return {}
    layout = struct.Struct("".join("d" if value.type.dtype is F64 else "q" for value in inputs.values()))
    packed = Call(layout.pack, tuple(guards.sources[scalar] for scalar in inputs))
    guards.derived.append(FitFloats(packed, "", None))
    return {value: Within(packed, place * F64.itemsize) for place, value in enumerate(inputs.values())}


def bind_inputs(guards: CallGuards, frozen: Container[Shadow]) -> Tuple:
    """Turn the `frozen` tensors into constants, and add the guards on addresses. Return those of the graph's inputs."""
    starts = _window_starts(guards, frozen)
    _guard_overlap(guards, starts)
    addresses = {root.initial: start for root, start in starts.items() if root.initial} | _scalar_addresses(guards)
    return Tuple(tuple(addresses[value] for value in guards.trace.graph.inputs))
