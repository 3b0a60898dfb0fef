"""Finds where export has kept a forward computation but dropped the backward function that went with it.

That is the fate of a module's backward hooks, and of each custom `autograd.Function` that `functions.py` has not kept.
The graph has no mark for it.
"""

from __future__ import annotations

import inspect
import itertools
import linecache
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch import fx

from gradkiln._pytorch.reading.exported import functions

_FRAME = re.compile(r'File "(.*)", line (\d+), in (\S+)\n?(?: {4}(.*))?')


def _subclasses(cls: Any) -> Iterator[Any]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _forward_lines(classes: Iterable[Any]) -> set[tuple[str, int | None]]:
    codes = (getattr(inspect.unwrap(cls.forward), "__code__", None) for cls in classes)
    return {(code.co_filename, line) for code in codes if code for _, _, line in code.co_lines()}


def _is_in_static_method(file: str, line: int) -> bool:
    lines = reversed([text.strip() for text in linecache.getlines(file)[:line]])
    above = itertools.islice(itertools.dropwhile(lambda text: not text.startswith("def forward("), lines), 1, None)
    return "@staticmethod" in itertools.takewhile(lambda text: text.startswith("@"), above)


class _Finder:
    """Judges nodes by the frames of `forward` methods that made them."""

    def __init__(self) -> None:
        self._lines = _forward_lines(_subclasses(torch.autograd.Function))
        self._reentrant = _forward_lines([torch.utils.checkpoint.CheckpointFunction])

    def _is_function(self, frames: Sequence[tuple[str, ...]], modules: int) -> Iterator[bool]:
        for place, (file, line, name, _) in enumerate(frames):
            # The class may not exist in the process that reads a file, and nor may its source.
            may_be = name == "forward" and len(frames) > modules and place > 0
            is_applied = may_be and (".apply(" in frames[place - 1][3] or _is_in_static_method(file, int(line)))
            # Of checkpoints, only the reentrant kind runs without history.
            is_harmless = file == torch.utils.checkpoint.__file__ and (file, int(line)) not in self._reentrant
            yield not is_harmless and (is_applied or (file, int(line)) in self._lines)

    def culprit(self, node: fx.Node) -> str | None:
        frames = _FRAME.findall(node.meta.get("stack_trace") or "")
        if any(file == functions.__file__ for file, *_ in frames):
            return None
        verdicts = self._is_function(frames, len(node.meta.get("nn_module_stack", ())))
        for file, line, _, _ in itertools.compress(frames, verdicts):
            return f"the backward of the autograd.Function at {file}:{line}"
        # In strict mode, PyTorch 2.9 leaves out the Function's own frames.
        if frames and any(name == "autograd_function_apply" for name, _ in node.meta.get("source_fn_stack") or ()):
            return f"the backward of the autograd.Function that runs at {frames[-1][0]}:{frames[-1][1]}"
        # Autograd makes such a view of an input that a Function returns unchanged.
        if node.target is torch.ops.aten.view_as.default and node.args[0] is node.args[1]:
            where = f" that runs at {frames[-1][0]}:{frames[-1][1]}" if frames else ""
            return f"the backward hook or the autograd.Function{where}"
        return None

    def within(self, node: fx.Node) -> str | None:
        """Return what is lost in a node, or in a subgraph that it runs."""
        attributes = (inner.target for inner in node.all_input_nodes if inner.op == "get_attr")
        bodies = [getattr(node.graph.owning_module, name, None) for name in attributes]
        inner = [self.within(n) for body in bodies if isinstance(body, fx.GraphModule) for n in body.graph.nodes]
        return next(filter(None, [self.culprit(node), *inner]), None) if node.op == "call_function" else None


def lost_gradient(graph: fx.Graph) -> tuple[str, set[fx.Node]] | None:
    """Say what is lost last in a graph, if anything is, with all that is read up to there."""
    finder, nodes = _Finder(), list(graph.nodes)
    for count in range(len(nodes), 0, -1):
        if culprit := finder.within(nodes[count - 1]):
            # Following the edges would miss what flows through a write to a view.
            return culprit, {source for node in nodes[:count] for source in node.all_input_nodes}
    return None
