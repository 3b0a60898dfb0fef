"""Runs a traced call eagerly on copies of its state, so that its results and side effects can be compared."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gradkiln._capture.capture import Capture
from gradkiln._capture.guarding.watched import WatchedTrace
from gradkiln._capture.guarding.watching.changes import Change, Refilling, path_of
from gradkiln._capture.guarding.watching.holders import Items, attributes_of, base_of, member, slots_of
from gradkiln._capture.guarding.watching.objects import is_constant, is_value
from gradkiln._capture.guarding.watching.watcher import Watcher
from gradkiln._capture.recording.trace import Trace
from gradkiln._core.engine import OUTER_HISTORY
from gradkiln._core.impl import LEAF, UNREAD, TensorImpl
from gradkiln._core.modes import modes
from gradkiln._core.modules import named_arguments
from gradkiln._core.tape import TapeNode
from gradkiln._tensor import Tensor
from gradkiln.ir.graph import Value
from gradkiln.ir.sizes import at_hints
from gradkiln.ir.types import Array, TensorType
from gradkiln.runtime import signals
from gradkiln.runtime.storage import Storage, array_at


@contextlib.contextmanager
def _copied(trace: WatchedTrace) -> Iterator[None]:
    """Swap in a temporary `TensorImpl` for each tensor that the trace reached, over a copy of any written memory."""
    reals = {shadow.tensor: shadow.tensor._impl for shadow in trace.shadows.values()}
    storages: dict[Any, Storage] = {}
    try:
        for shadow in trace.shadows.values():
            tensor = shadow.tensor
            real = tensor._impl
            root, offset = shadow.window.root()
            if root.final and root not in storages:
                type = TensorType(root.dtype, at_hints(root.shape))
                storages[root] = Storage(array_at(root.start, type).copy(), root.dtype)
            if root.final:
                storage, layout = storages[root], at_hints(shadow.layout).shifted(offset)
            else:
                storage, layout = real.storage, real.layout
            impl = tensor._impl = TensorImpl.new_base(storage, layout, None, real.view_base.role)
            impl.grad = real.grad
            if real.view_base.edge is not None and real.is_leaf:
                impl.view_base.begin(impl.leaf_edge(tensor), LEAF)
                assert impl.leaf is not None and real.leaf is not None
                impl.leaf.hooks = {index: dict(hooks) for index, hooks in real.leaf.hooks.items()}
            elif real.view_base.edge is not None:
                impl.view_base.begin(TapeNode(OUTER_HISTORY, (), {}, (real.type,)).edge(), real.view_base.role)
        yield
    finally:
        for tensor, real in reals.items():
            tensor._impl = real


def _elements(path: str, items: Items) -> list[tuple[str, Any]]:
    keys = [repr(key) if is_constant(key) else f"key {number}" for number, key in enumerate(items.keys)]
    return [(f"{path}[{key}]", item) for key, item in zip(keys or range(len(items.values)), items.values, strict=True)]


def _observable(
    trace: WatchedTrace, result: Any, changes: Sequence[Change], impl_of: Callable[[Tensor], Any]
) -> dict[str, Any]:
    """Return the `TensorImpl` of each tensor that a call returns, stores or writes, by its path."""
    refs = trace.state.refs
    found: dict[str, Any] = {}
    seen: set[int] = set()
    waiting: list[tuple[str, Any]] = [("the result", result)]
    for change in changes:
        if isinstance(change, Refilling):
            waiting += _elements(change.ref.path, change.after)
        else:
            waiting.append((path_of(change), change.after))
    for shadow in list(trace.shadows.values()):
        path = trace.path(shadow.tensor)
        if shadow.window.root()[0].final or shadow.impl.storage is not shadow.window:
            waiting.append((path, shadow.tensor))
        if shadow.impl.grad is not UNREAD:
            waiting.append((f"{path}.grad", impl_of(shadow.tensor).grad))
    for path, obj in waiting:
        if isinstance(obj, Tensor):
            found[path] = impl_of(obj)
        elif not (is_value(obj) or id(obj) in refs or id(obj) in seen or callable(obj)):
            seen.add(id(obj))
            if base_of(obj):
                waiting += _elements(path, Items.of(obj))
            attributes = {name: member(obj, name) for name in slots_of(type(obj))} | (attributes_of(obj) or {})
            waiting += [(f"{path}.{name}", item) for name, item in attributes.items()]
    return found


def traced_values(capture: Capture) -> dict[str, Value]:
    """Return the value of each tensor that the trace leaves."""
    trace = capture.trace
    with trace.sizes.scope:
        impls = _observable(trace, capture.result, capture.changes, trace.inside)
        values = {path: impl.storage.read(impl.layout) for path, impl in impls.items()}
    trace.settle()
    return values


def eager_arrays(capture: Capture) -> dict[str, Array]:
    """Return the elements of each tensor that the call leaves when it runs as plain Python, and undo the call."""
    trace = capture.trace
    function, args, kwargs = capture.call
    outer = modes.eager, modes.grad_enabled
    # A trace without dynamism makes no number symbolic.
    watcher = Watcher(Trace().scalars)
    watcher.start_from(function, named_arguments(function, args), kwargs)
    with signals.deferred(), _copied(trace):
        modes.eager = True
        try:
            result = watcher.run(function, args, kwargs)
        finally:
            modes.eager, modes.grad_enabled = outer
            changes = watcher.undo()
        impls = _observable(trace, result, changes, lambda tensor: tensor._impl)
        return {path: np.array(impl.storage.read(impl.layout)) for path, impl in impls.items()}
