"""Where in the PyTorch model a node comes from."""

from __future__ import annotations

import functools
import os
import re
from typing import Any

import torch

from gradkiln.ir.graph import Location

_FRAME = re.compile(r'^\s*File "(.+)", line (\d+)', re.MULTILINE)
# A saved program names the files of the machine that exported it.
_IN_PYTORCH = re.compile(rf"^{re.escape(os.path.dirname(torch.__file__) + os.sep)}|-packages[/\\]torch[/\\]|^<")
# Dynamo spells a path as the Python that reaches the module from the frame's variables.
_ROOT = re.compile(r"^(?:getattr\()*[LG]\['[^']*'\]")
_STEP = re.compile(r"\w+")


@functools.lru_cache(maxsize=4096)
def _line(stack_trace: str) -> tuple[str, int]:
    """Return the innermost line outside PyTorch's own files."""
    frames = [(file, int(line)) for file, line in _FRAME.findall(stack_trace) if not _IN_PYTORCH.search(file)]
    return frames[-1] if frames else ("", 0)


@functools.lru_cache(maxsize=4096)
def _dotted(path: str) -> str:
    if not (root := _ROOT.match(path)):
        return path
    return ".".join(step for step in _STEP.findall(path[root.end() :]) if step not in ("_modules", "_orig_mod"))


def location_of(node: Any) -> Location | None:
    """Return the line and the module of an FX node. Those of a backward node are its forward op's."""
    modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    module = _dotted(next(reversed(modules.values()))[0]) if modules else ""
    file, line = _line(node.meta.get("stack_trace") or "")
    return Location(file, line, module) if file or module else None
