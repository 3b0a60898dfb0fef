"""Gathers the tensors and settings that entry points use into blocks, so that what overlaps is stored once."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from gradkiln._capture.recording.memory import Window
from gradkiln._capture.recording.scalars import is_open
from gradkiln._core.modes import CompileError
from gradkiln._tensor import Tensor
from gradkiln.aot._calls import Call
from gradkiln.aot._names import Names
from gradkiln.ir.layout import dense, is_contiguous
from gradkiln.ir.printer import printable
from gradkiln.ir.types import Array
from gradkiln.passes.inline import inline
from gradkiln.runtime.artifact.manifest import Binding, View


def _used_windows(call: Call) -> Iterator[tuple[Window, Tensor]]:
    """Yield each tensor of the state that the graph needs, with the root of its window."""
    graph = inline(call.trace.graph).without_dead_code()
    read = {*graph.results(), *graph.writes, *(value for node in graph.nodes for value in node.inputs)}
    used = {traced for traced, value in zip(call.trace.graph.inputs, graph.inputs, strict=True) if value in read}
    for key, shadow in call.trace.shadows.items():
        root = shadow.window.root()[0]
        if key not in call.arguments and root.initial in used and shadow.window.nbytes:
            yield root, shadow.tensor


def _address(tensor: Tensor) -> int:
    return tensor._impl.bind()[1]


def _span(tensor: Tensor) -> Array:
    start, end = tensor._impl.layout.span()
    elements: Array = tensor._impl.storage.read(dense((end - start,)).shifted(start))
    return elements


class State:
    """`blocks` may share the caller's memory. `settings` are the numbers of those that hold an optimizer's numbers."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._names = Names(calls)
        self.blocks: dict[str, Array] = {}
        self.views: dict[str, View] = {}
        self.bindings: dict[Window, Binding] = {}
        self.settings: dict[Hashable, int] = {}
        self._first_names: dict[int, str] = {}
        found = [pair for call in calls for pair in _used_windows(call)]
        groups, end = list[list[int]](), 0
        for index in sorted(range(len(found)), key=lambda index: found[index][0].start):
            root = found[index][0]
            if root.start >= end:
                groups.append([])
            groups[-1].append(index)
            end = max(end, root.start + root.nbytes)
        # In the order of use, since addresses differ from run to run.
        for group in sorted(map(sorted, groups)):
            self._add([found[index] for index in group])

    def _add(self, members: Sequence[tuple[Window, Tensor]]) -> None:
        roots, tensors = [root for root, _ in members], list({id(t): t for _, t in members}.values())
        start, dtype, number = min(root.start for root in roots), roots[0].dtype, len(self.blocks)
        size = (max(root.start + root.nbytes for root in roots) - start) // dtype.itemsize
        if any(root.dtype is not dtype or (root.start - start) % dtype.itemsize for root in roots):
            name = self._names.of(tensors[0])[0]
            raise CompileError(f"cannot export {name}, which shares memory with a tensor of another dtype; clone() it")
        self.bindings |= {root: Binding("state", number, root.start - start, root.nbytes) for root in roots}
        offsets = [(_address(tensor) - start) // dtype.itemsize for tensor in tensors]
        for tensor, offset in zip(tensors, offsets, strict=True):
            for name in map(self._names.claim, self._names.of(tensor)):
                self._first_names.setdefault(id(tensor), name)
                self.views[name] = View(number, *tensor._impl.layout[:2], offset)
        whole = next((t for t in tensors if t.numel() == size and is_contiguous(t._impl.layout)), None)
        if whole is not None:
            self.blocks[self._first_names[id(whole)]] = _span(whole).reshape(whole.shape)
            return
        block = self.blocks[self._names.claim(f"{self._first_names[id(tensors[0])]}.storage")] = np.zeros(
            size, dtype.numpy
        )
        for tensor, offset in zip(tensors, offsets, strict=True):
            block[offset : offset + len(_span(tensor))] = _span(tensor)

    def setting(self, group: dict[str, Any], *keys: Any) -> int:
        """Return the number of the block that holds a number of a group, or of a tuple in that."""
        if (id(group), *keys) not in self.settings:
            value = dict.__getitem__(group, keys[0])
            name = self._names.claim(".".join([self._names.of(group)[0], *map(str, keys)]))
            self.settings[(id(group), *keys)] = len(self.blocks)
            self.views[name] = View(len(self.blocks), (), (), 0)
            self.blocks[name] = np.array(value[keys[1]] if keys[1:] else value, np.float64)
        return self.settings[(id(group), *keys)]

    def rates(self) -> tuple[str | None, ...]:
        """Return the name of each group's learning rate; none at all unless an entry point uses one."""
        rates = [(group, dict.get(group, "lr")) for group in self._names.groups]
        if not any((id(group), "lr") in self.settings or id(rate) in self._first_names for group, rate in rates):
            return ()
        blocks = [self.setting(group, "lr") if is_open(rate) else None for group, rate in rates]
        names = list(self.blocks)
        return tuple(
            self._first_names.get(id(rate)) if block is None else names[block]
            for block, (_, rate) in zip(blocks, rates, strict=True)
        )

    def unused(self) -> tuple[str, ...]:
        """Return the names of the modules' tensors that are not in the state."""
        return tuple(name for name in map(printable, self._names.in_modules) if name not in self.views)
