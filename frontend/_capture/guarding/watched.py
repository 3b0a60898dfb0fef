"""A trace that also follows the Python between the ops, so that the call can be guarded and replayed."""

from __future__ import annotations

import re
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any, NoReturn

import numpy as np

from gradkiln._capture.guarding.watching.changes import Change
from gradkiln._capture.guarding.watching.snapshots import Snapshot
from gradkiln._capture.guarding.watching.watcher import Watcher, aside
from gradkiln._capture.recording.dynamism import Dynamism
from gradkiln._capture.recording.trace import Trace
from gradkiln._core.modules import named_arguments
from gradkiln._ops.random import default_generators
from gradkiln._tensor import Tensor
from gradkiln.runtime import claims, signals
from gradkiln.runtime.footprints import GRAD, METADATA


def _put_if_missing(mapping: MutableMapping[Any, Any], key: Any, entry: Any) -> None:
    claims.write(id(mapping), None)
    if key not in mapping:
        mapping[key] = entry


class WatchedTrace(Trace):
    """After `run`, `state` has all that the call read, and `changes` what it wrote, which has been undone."""

    def __init__(self, dynamism: Dynamism | None = None) -> None:
        super().__init__(dynamism)
        self.watcher = Watcher(self.scalars, lambda: self.ops)
        self.state = self.watcher.state
        self.scalars.is_muted = self.watcher.only_writes_output
        self.changes: list[Change] = []
        # The optimizer state that the trace has created, each with its mapping and its key.
        self.installed: list[tuple[MutableMapping[Any, Any], Any, Any]] = []

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Trace a call, and undo it. Refuse one that is sure to be wrong if it is repeated."""
        self.watcher.start_from(function, named_arguments(function, args), kwargs)
        with signals.deferred(), self.watcher.apart_from_garbage():
            result = super().run(function, args, kwargs)
        self._doubt_shared_arrays()
        for doubt in self.state.doubts:
            if doubt.is_fatal:
                self.state.refuse(doubt.problem, doubt.line)
        for generator in default_generators():
            if id(generator._state) in self.shadows and (ref := self.state.pin(generator._state, "")):
                ref.path = "generator"
        return result

    def _doubt_shared_arrays(self) -> None:
        """The call sees an array as it was before, even where it has written to a tensor in the same memory."""
        for ref in self.state.refs.values():
            is_read = type(ref.obj) is np.ndarray and (ref.data or ref.is_compared)
            if is_read and (line := self.memory.line_that_writes(*np.lib.array_utils.byte_bounds(ref.obj))):
                self.state.doubt(f"the array {ref.path} shares memory with a tensor that is written here", line=line)

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Make the call under the watcher."""
        return self.watcher.run(function, args, kwargs)

    def after_call(self) -> None:
        """Undo the call's writes to Python objects."""
        self.changes = self.watcher.undo()

    def refuse(self, problem: str) -> NoReturn:
        """Raise `CompileError` at the user's line, and again at the end if the user's code catches it."""
        self.state.refuse(problem)

    def path(self, tensor: Tensor) -> str:
        """Describe where a tensor from outside was found."""
        return self.state.refs[id(tensor)].path

    def is_argument(self, tensor: Tensor) -> bool:
        """Whether a tensor from outside came with the call, and is no part of the state."""
        return not self.state.refs[id(tensor)].is_state

    def module_path(self, module: object) -> str:
        """Name a module by where it was found."""
        ref = self.state.refs.get(id(module))
        return re.sub(r"^(self|.*__self__)\b", "model", ref.path) if ref else super().module_path(module)

    def setting_path(self, group: dict[str, Any], key: str, value: Any) -> str | None:
        """Describe where an optimizer's setting was found, if the group is the caller's and already held `value`."""
        ref = self.state.refs.get(id(group))
        if ref is None or ref.contents is None:
            return None
        if ref.contents.is_rewritten or ref.contents.place(key).before is not value:
            return None
        return f"{ref.path}[{key!r}]"

    def note_tensor(self, tensor: Tensor) -> None:
        """Depend on the very tensor, if the watcher has not seen the way to it."""
        self.state.claim(tensor, METADATA)
        if id(tensor) not in self.state.refs:
            self.depend_on_identity(tensor)

    def depend_on_identity(self, tensor: Tensor) -> None:
        """Note that no other tensor could stand in for this one."""
        self.state.pin(tensor, "a hidden tensor")

    def note_grad(self, tensor: Tensor) -> None:
        """Reach the `.grad` of a tensor from outside."""
        self.state.claim(tensor, GRAD)
        ref = self.state.refs[id(tensor)]
        self.state.reach(tensor._impl.grad, f"{ref.path}.grad", is_state=ref.is_state)

    def note_hook(self, tensor: Tensor, hook: Callable[..., Any]) -> None:
        """Reach a hook, which code that is not watched is about to call."""
        self.state.reach(hook, f"a hook of {self.path(tensor)}")
        self.watcher.handing.lend(hook)

    def snapshot(self, roots: Sequence[object]) -> Callable[[], str | None]:
        """Return a function that names a Python object which has changed since now, and which `roots` could reach."""
        return Snapshot(self.state, self.watcher.handing, roots).changed

    def install(self, mapping: MutableMapping[Any, Any], key: Any, make: Callable[[], Any]) -> None:
        """Create a parameter's missing optimizer state as if it had existed before, unless the call has looked."""
        ref = self.state.refs.get(id(mapping))
        if not (ref and ref.contents) or ref.contents.has_seen(key) or key._impl.trace:
            return
        self.state.claim(mapping)
        if key not in mapping:
            self.installed.append((mapping, key, aside(make)))
            _put_if_missing(*self.installed[-1])

    def uninstall(self) -> None:
        """Take back what `install` did. State that another thread has created in its place stays."""
        for mapping, key, entry in self.installed:
            if mapping.get(key) is entry:
                del mapping[key]

    def reinstall(self) -> None:
        """Do again what `install` did, for a call that is about to run."""
        for mapping, key, entry in self.installed:
            _put_if_missing(mapping, key, entry)
