"""Exports a PyTorch module in each of its modes."""

from __future__ import annotations

import contextlib
import io
import logging
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from gradkiln._ops.exchange import to_pytorch
from gradkiln._pytorch.exported.model import Mode
from gradkiln._pytorch.exported.module import ImportedModule
from gradkiln._pytorch.exported.program import Program
from gradkiln._pytorch.reading.exported.dims import Shapes
from gradkiln._pytorch.reading.exported.exporting import exported
from gradkiln._pytorch.reading.exported.programs import Importer, examples_of, places_of, warn
from gradkiln._pytorch.reading.exported.weights import array_of
from gradkiln._tensor import Tensor

_DRAWN = "draws from Python's or NumPy's generator, and every call would repeat the draw that was made at export"


def _example(leaf: Any, seen: set[int]) -> Any:
    """Return a leaf as export should see it. It would take a tensor that comes twice for one argument."""
    if isinstance(leaf, Tensor):
        return to_pytorch(leaf.detach().cpu()).clone().requires_grad_(leaf.requires_grad)
    if isinstance(leaf, np.ndarray):
        return torch.tensor(leaf)
    if isinstance(leaf, torch.Tensor) and id(leaf) in seen:
        return leaf.detach().clone().requires_grad_(leaf.requires_grad)
    seen.add(id(leaf))
    return leaf


def _checksum(module: Any) -> int:
    total = 0
    for path, source in (*module.named_parameters(), *module.named_buffers()):
        total = zlib.crc32(np.ascontiguousarray(array_of(source, path)).reshape(-1).view(np.uint8).data, total)
    return total


@contextlib.contextmanager
def _switched(module: Any, mode: bool) -> Iterator[None]:
    before = [(part, part.training) for part in module.modules()]
    module.train(mode)
    try:
        yield
    finally:
        module.train(before[0][1])
        for part, flag in before:
            part.training = flag


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """An export that fails prints its graph, and the user has not asked for this one."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _other_modes(
    module: Any, first: Mode, program: Program, read: Callable[[], Program | str]
) -> Iterator[tuple[Mode, Program | str]]:
    """Yield what `train()` and `eval()` make of a model. A failure matters only to those who use that mode."""
    # An override of `train` may merge weights, and then the graph is not all that differs.
    is_overridden = any(type(part).train is not torch.nn.Module.train for part in module.modules())
    checksum = is_overridden and _checksum(module)
    for mode in (False, True):
        found: Program | str = program
        with _switched(module, mode), _quietly():
            if tuple(part.training for _, part in module.named_modules(remove_duplicate=False)) != first:
                try:
                    has_changed = is_overridden and _checksum(module) != checksum
                    found = "the PyTorch model's train() changes its weights" if has_changed else read()
                except RuntimeError as error:
                    found = str(error)
        yield (mode,) * len(first), found


def convert_module(
    module: Any, args: Sequence[Any], kwargs: Mapping[str, Any], shapes: Any, *, has_one_mode: bool = False
) -> ImportedModule:
    """Return the module for a `torch.nn.Module`, which is left as it was."""
    if not isinstance(args, tuple | list) or not isinstance(kwargs, Mapping):
        raise TypeError("example_args must be a tuple, as in from_torch(module, (x,)), and example_kwargs a dict")
    seen = {id(source) for source in (*module.parameters(), *module.buffers())}
    examples = pytree.tree_map(lambda leaf: _example(leaf, seen), (tuple(args), dict(kwargs)))
    parts, varying = dict(module.named_modules(remove_duplicate=False)), Shapes(shapes)
    importer = Importer(places_of({path: id(part) for path, part in parts.items()}))

    def read() -> Program | str:
        export = exported(module, *examples, varying)
        return f"it {_DRAWN}" if export.has_drawn else importer.program(export)

    export = exported(module, *examples, varying)
    if export.has_drawn:
        # Some models draw for a LayerDrop even where they do not use it.
        warn(f"this {type(module).__name__} {_DRAWN}")
    program, first = importer.program(export), tuple(part.training for part in parts.values())
    programs: dict[Mode, Program | str] = {first: program}
    for mode, found in () if has_one_mode else _other_modes(module, first, program, read):
        programs.setdefault(mode, found)
    return importer.module(programs, examples_of(export.program), is_modeless=False)
