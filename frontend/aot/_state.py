"""Lays out the state that entry points use. Tensors that overlap in memory are views of one block, stored once."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from gradkiln._capture.recording.memory import Window
from gradkiln._capture.recording.scalars import can_be_symbolic
from gradkiln._core.modes import CompileError
from gradkiln._tensor import Tensor
from gradkiln.aot._names import StateNames
from gradkiln.aot._tracing import TracedCall
from gradkiln.ir.layout import dense, is_contiguous
from gradkiln.ir.printer import printable
from gradkiln.ir.types import Array
from gradkiln.passes.inline import inline
from gradkiln.runtime.artifact.manifest import Binding, View


def _used_windows(call: TracedCall) -> Iterator[tuple[Window, Tensor]]:
    """Yield each tensor of the state that the graph needs, after the span of memory through which the graph sees it."""
    graph = inline(call.trace.graph).without_dead_code()
    read = {*graph.results(), *graph.writes, *(value for node in graph.nodes for value in node.inputs)}
    used = {traced for traced, value in zip(call.trace.graph.inputs, graph.inputs, strict=True) if value in read}
    for shadow in call.state_shadows().values():
        root = shadow.window.root()[0]
        if root.initial in used and shadow.window.nbytes:
            yield root, shadow.tensor


def _address(tensor: Tensor) -> int:
    return tensor._impl.bind()[1]


def _span(tensor: Tensor) -> Array:
    """Return the memory from a tensor's first element to its last, as a flat array."""
    start, end = tensor._impl.layout.span()
    elements: Array = tensor._impl.storage.read(dense((end - start,)).shifted(start))
    return elements


class StateLayout:
    """The blocks of an artifact's state, which are numbered in order, and the named views of them."""

    def __init__(self, calls: Sequence[TracedCall]) -> None:
        self._names = StateNames(calls)
        # These arrays may share the caller's memory.
        self.blocks: dict[str, Array] = {}
        self.views: dict[str, View] = {}
        self.bindings: dict[Window, Binding] = {}
        # The number of each hyperparameter's block.
        self.hyperparameters: dict[Hashable, int] = {}
        self._first_names: dict[int, str] = {}
        found = [pair for call in calls for pair in _used_windows(call)]
        # Merge the intervals of addresses that overlap.
        groups: list[list[int]] = []
        end = 0
        for index in sorted(range(len(found)), key=lambda index: found[index][0].start):
            root = found[index][0]
            if root.start >= end:
                groups.append([])
            groups[-1].append(index)
            end = max(end, root.start + root.nbytes)
        # In the order of use, since addresses differ from run to run.
        for group in sorted(map(sorted, groups)):
            self._add_block([found[index] for index in group])

    def _add_block(self, members: Sequence[tuple[Window, Tensor]]) -> None:
        roots = [root for root, _ in members]
        tensors = list({id(tensor): tensor for _, tensor in members}.values())
        number = len(self.blocks)
        dtype = roots[0].dtype
        start = min(root.start for root in roots)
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
        # No one tensor covers the block, so it is pieced together.
        block = np.zeros(size, dtype.numpy)
        self.blocks[self._names.claim(f"{self._first_names[id(tensors[0])]}.storage")] = block
        for tensor, offset in zip(tensors, offsets, strict=True):
            block[offset : offset + len(_span(tensor))] = _span(tensor)

    def hyperparameter(self, group: dict[str, Any], *keys: Any) -> int:
        """Return the number of the block for `group[key]` or `group[key][index]`, which is added on first use."""
        if (id(group), *keys) not in self.hyperparameters:
            value = dict.__getitem__(group, keys[0])
            name = self._names.claim(".".join([self._names.of(group)[0], *map(str, keys)]))
            self.hyperparameters[(id(group), *keys)] = len(self.blocks)
            self.views[name] = View(len(self.blocks), (), (), 0)
            self.blocks[name] = np.array(value[keys[1]] if len(keys) > 1 else value, np.float64)
        return self.hyperparameters[(id(group), *keys)]

    def rates(self) -> tuple[str | None, ...]:
        """Return the name of each group's learning rate; none at all unless an entry point uses one."""
        rates = [(group, dict.get(group, "lr")) for group in self._names.groups]
        if not any((id(group), "lr") in self.hyperparameters or id(rate) in self._first_names for group, rate in rates):
            return ()
        blocks = [self.hyperparameter(group, "lr") if can_be_symbolic(rate) else None for group, rate in rates]
        names = list(self.blocks)
        return tuple(
            self._first_names.get(id(rate)) if block is None else names[block]
            for block, (_, rate) in zip(blocks, rates, strict=True)
        )

    def unused(self) -> tuple[str, ...]:
        """Return the names of the modules' tensors that are not in the state."""
        return tuple(name for name in map(printable, self._names.in_modules) if name not in self.views)
