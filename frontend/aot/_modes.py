"""Modes that entry points leave set, as `model.eval()` does. They may do so if no entry point can tell."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from gradkiln._capture.guarding.watching.holders import Holder
from gradkiln._core.impl import TensorImpl
from gradkiln._core.modes import CompileError
from gradkiln._tensor import Tensor

# Entry points that set modes reach a few combinations of them. More than this is a count.
_MOST_MODES = 8


class Flag(NamedTuple):
    """A plain value that a call leaves in a place. `enter` puts it there until the stack that it is given closes."""

    place: Hashable
    value: str
    path: str
    enter: Callable[[contextlib.ExitStack], None]


class Traced(NamedTuple):
    """For each entry point, something that is equal only if it does the same, and the flags that it leaves."""

    meanings: Callable[[], Mapping[str, Hashable]]
    flags: Sequence[list[Flag]]


def attribute_flag(holder: Holder, name: str, value: Any, path: str) -> Flag:
    """Return the flag for an attribute or a variable."""

    def enter(undo: contextlib.ExitStack) -> None:
        undo.callback(holder.put, name, holder.get(name))
        holder.put(name, value)

    return Flag((id(holder.obj), name), repr(value), path, enter)


def requires_grad_flag(tensor: Tensor, value: bool, path: str) -> Flag:
    """Return the flag for a leaf's `requires_grad`."""

    def enter(undo: contextlib.ExitStack) -> None:
        # Another inside leaves the history that the caller may hold alone.
        undo.callback(setattr, tensor, "_impl", real := tensor._impl)
        tensor._impl = TensorImpl.new_base(real.storage, real.layout, None)
        tensor._impl.grad, tensor._impl.leaf = real.grad, real.leaf
        tensor.requires_grad_(value)

    return Flag(id(tensor), repr(value), f"{path}.requires_grad", enter)


def check_modes(first: Traced, trace_again: Callable[[contextlib.ExitStack], Traced]) -> None:
    """Trace again after whatever calls can precede, and refuse if that matters."""
    waiting = [flags for flags in first.flags if flags]
    meanings, seen = first.meanings() if waiting else {}, set[Hashable]()
    for flags in waiting:
        if (mode := frozenset({flag.place: flag.value for flag in flags}.items())) in seen:
            continue
        seen.add(mode)
        names = " and ".join(list(dict.fromkeys(flag.path for flag in flags))[:2])
        if len(seen) > _MOST_MODES:
            raise CompileError(f"cannot export: each call changes {names}; keep values that change in tensors")
        with contextlib.ExitStack() as undo:
            for flag in flags:
                flag.enter(undo)
            again = trace_again(undo)
        if changed := [name for name, meaning in again.meanings().items() if meaning != meanings[name]]:
            raise CompileError(
                f"cannot export {changed[0]!r}: it does something else once a call has changed {names}. "
                "Set modes at the start of each entry point, and keep values that change in tensors"
            )
        waiting += [flags + more for more in again.flags if more]
