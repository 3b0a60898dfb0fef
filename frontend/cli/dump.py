"""`gradkiln dump`: prints what a function or a module has become after a stage of the compiler."""

from __future__ import annotations

import contextlib
import importlib
import math
import re
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gradkiln as gk
from gradkiln._capture.entry import capture_call
from gradkiln.cli.errors import CommandError
from gradkiln.ir.printer import format_graph
from gradkiln.ir.types import DTYPES

STAGES = ("trace", "backward", "zero-init", "simplify", "fuse", "alias", "memory", "loops", "llvm", "asm")
_DTYPE_NAMES = DTYPES | {dtype.name: dtype for dtype in DTYPES.values()}
_LARGEST_INPUT = 1 << 32


def _example(spec: str) -> gk.Tensor:
    match = re.fullmatch(r"\s*(\w+)\s*\[\s*((?:[0-9]{1,12}\s*,\s*)*(?:[0-9]{1,12}\s*)?)\]\s*", spec)
    if not match or match[1] not in _DTYPE_NAMES:
        raise CommandError(f"--input {spec!r} is not a type such as f32[8,784]; element types are {', '.join(DTYPES)}")
    shape = gk.Size(map(int, re.findall("[0-9]+", match[2])))
    if math.prod(max(size, 1) for size in shape) * _DTYPE_NAMES[match[1]].itemsize > _LARGEST_INPUT:
        raise CommandError(f"--input {spec!r} is larger than {_LARGEST_INPUT >> 30} GiB")
    return gk.zeros(shape, dtype=_DTYPE_NAMES[match[1]])


@contextlib.contextmanager
def _users_code(file: str) -> Iterator[None]:
    """Keep the user's prints out of the dump, and report an error at its line in `file`."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except gk.CompileError:
        raise
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        raise CommandError(f"{file}{f':{lines[-1]}' if lines else ''}: {type(error).__name__}: {error}") from None


def _load(file: str, name: str) -> Any:
    if not Path(file).is_file():
        raise CommandError(f"there is no file {file!r}")
    sys.path.insert(0, str(Path(file).resolve().parent))
    with _users_code(file):
        sys.argv = [file]  # the file may parse its own arguments
        scope = runpy.run_path(file, run_name="__gradkiln_dump__")
    if name not in scope:
        raise CommandError(f"{file} defines no {name!r}")
    if isinstance(scope[name], type) or not callable(scope[name]):
        raise CommandError(f"{name} in {file} must be a function or an instance of a Module")
    return scope[name]


def text_after(target: str, inputs: Sequence[str], stage: str) -> str:
    """Trace `file.py:name` on inputs of the given types, and return its text after `stage`."""
    file, colon, name = target.rpartition(":")
    if not (colon and name.isidentifier()):
        raise CommandError(f"expected a target such as model.py:step, but got {target!r}")
    examples = tuple(map(_example, inputs))
    function = _load(file, name)
    with _users_code(file):
        capture = capture_call(function, examples)
    if stage in ("trace", "backward"):
        return format_graph(capture.forward_graph() if stage == "trace" else capture.graph)
    return str(importlib.import_module("gradkiln._capture.native").text_after(capture.graph, stage))
