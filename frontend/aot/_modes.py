"""Checks the modes that entry points leave set, as `model.eval()` and `requires_grad_(False)` do.

An artifact has one graph for each entry point. So a call may leave a mode set only if every entry point, traced again
in that mode, gives the same graph.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from gradkiln._capture.guarding.watching.holders import Holder
from gradkiln._core.impl import TensorImpl
from gradkiln._core.modes import CompileError
from gradkiln._tensor import Tensor
from gradkiln.runtime import claims
from gradkiln.runtime.footprints import METADATA

# Real modes reach only a few combinations. A value that reaches more is probably a counter.
_MOST_MODES = 8


class ModeChange(NamedTuple):
    """A constant that a call leaves in a slot. `apply` puts it there, until the stack that it is given closes."""

    slot: Hashable
    value: str
    path: str
    apply: Callable[[contextlib.ExitStack], None]


class TraceSummary(NamedTuple):
    """For each entry point, a fingerprint of its graph (made on demand), and the modes that it leaves set."""

    fingerprints: Callable[[], Mapping[str, Hashable]]
    mode_changes: Sequence[list[ModeChange]]


def attribute_change(holder: Holder, name: str, value: Any, path: str) -> ModeChange:
    """Return the change of an attribute or a variable."""

    def apply(undo: contextlib.ExitStack) -> None:
        undo.callback(holder.put, name, holder.get(name))
        holder.put(name, value)

    return ModeChange((id(holder.obj), name), repr(value), path, apply)


def requires_grad_change(tensor: Tensor, value: bool, path: str) -> ModeChange:
    """Return the change of a leaf's `requires_grad`."""

    def apply(undo: contextlib.ExitStack) -> None:
        claims.write(id(tensor), METADATA)
        # A temporary `TensorImpl` keeps the caller's autograd history intact.
        real = tensor._impl
        undo.callback(setattr, tensor, "_impl", real)
        tensor._impl = TensorImpl.new_base(real.storage, real.layout, None)
        tensor._impl.grad, tensor._impl.leaf = real.grad, real.leaf
        tensor.requires_grad_(value)

    return ModeChange(id(tensor), repr(value), f"{path}.requires_grad", apply)


def check_modes(first: TraceSummary, trace_again: Callable[[contextlib.ExitStack], TraceSummary]) -> None:
    """Trace again in each combination of modes that some sequence of calls reaches, and refuse if a graph differs."""
    worklist = [changes for changes in first.mode_changes if changes]
    if not worklist:
        return
    expected = first.fingerprints()
    seen: set[Hashable] = set()
    for changes in worklist:
        mode = frozenset({change.slot: change.value for change in changes}.items())
        if mode in seen:
            continue
        seen.add(mode)
        paths = list(dict.fromkeys(change.path for change in changes))
        names = " and ".join(paths[:2])
        if len(seen) > _MOST_MODES:
            raise CompileError(f"cannot export: each call changes {names}; keep values that change in tensors")
        with contextlib.ExitStack() as undo:
            for change in changes:
                change.apply(undo)
            again = trace_again(undo)
        for name, fingerprint in again.fingerprints().items():
            if fingerprint != expected[name]:
                raise CompileError(
                    f"cannot export {name!r}: it does something else once a call has changed {names}. "
                    "Set modes at the start of each entry point, and keep values that change in tensors"
                )
        worklist += [changes + more for more in again.mode_changes if more]
