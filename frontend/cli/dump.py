"""`gradkiln dump`: prints what a function or a module has become after a stage of the compiler."""

from __future__ import annotations

import importlib
from collections.abc import Sequence

from gradkiln._capture.entry import capture_call
from gradkiln.cli.loading import example, load_target, users_code
from gradkiln.ir.printer import format_graph

STAGES = ("trace", "backward", "zero-init", "simplify", "fuse", "alias", "memory", "loops", "llvm", "asm")


def text_after(target: str, inputs: Sequence[str], stage: str) -> str:
    """Trace `file.py:name` on inputs of the given types, and return its text after `stage`."""
    examples = tuple(map(example, inputs))
    function, file = load_target(target, bool(examples))
    with users_code(file):
        capture = capture_call(function, examples)
    if stage in ("trace", "backward"):
        return format_graph(capture.forward_graph() if stage == "trace" else capture.graph)
    return str(importlib.import_module("gradkiln._capture.native").text_after(capture.graph, stage))
