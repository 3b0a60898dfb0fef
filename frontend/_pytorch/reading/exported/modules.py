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
from gradkiln._pytorch.reading.exported.programs import Importer, convert_program, examples_of, places_of, warn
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


def _mode_of(module: Any) -> Mode:
    return tuple(part.training for _, part in module.named_modules(remove_duplicate=False))


def _other_modes(module: Any, read: Callable[[], Program | str]) -> Iterator[tuple[Mode, Program | str | None]]:
    """Yield the modes after `eval()` and `train()`, with a program if it is another than the present one.

    A failure matters only to those who use that mode.
    """
    # An override of `train` may merge weights, and then the graph is not all that differs.
    is_overridden = any(type(part).train is not torch.nn.Module.train for part in module.modules())
    first, checksum = _mode_of(module), is_overridden and _checksum(module)
    for is_training in (False, True):
        found: Program | str | None = None
        with _switched(module, is_training), _quietly():
            if (mode := _mode_of(module)) != first:
                try:
                    has_changed = is_overridden and _checksum(module) != checksum
                    found = "the PyTorch model's train() changes its weights" if has_changed else read()
                except RuntimeError as error:
                    found = str(error)
        yield mode, found


def convert_module(
    module: Any, args: Sequence[Any], kwargs: Mapping[str, Any], shapes: Any, *, has_one_mode: bool = False
) -> ImportedModule:
    """Return the module for a `torch.nn.Module`, which is left as it was."""
    if not isinstance(args, tuple | list) or not isinstance(kwargs, Mapping):
        raise TypeError("example_args must be a tuple, as in from_torch(module, (x,)), and example_kwargs a dict")
    seen = {id(source) for source in (*module.parameters(), *module.buffers())}
    positional, keywords = pytree.tree_map(lambda leaf: _example(leaf, seen), (tuple(args), dict(kwargs)))
    parts, varying = dict(module.named_modules(remove_duplicate=False)), Shapes(shapes)
    importer = Importer(places_of({path: id(part) for path, part in parts.items()}))

    def read() -> Program | str:
        export = exported(module, positional, keywords, varying)
        return f"it {_DRAWN}" if export.has_drawn else importer.program(export)

    export = exported(module, positional, keywords, varying)
    if export.has_drawn:
        # Some models draw for a LayerDrop even where they do not use it.
        warn(f"this {type(module).__name__} {_DRAWN}")
    if isinstance(module, torch.fx.GraphModule) and "train" in vars(module):
        # This is what `ExportedProgram.module()` gives. It has one mode, which its flags do not tell.
        return convert_program(export.program)
    first = _mode_of(module)
    programs: dict[Mode, Program | str] = {first: importer.program(export)}
    others = [(first, None)] * 2 if has_one_mode else list(_other_modes(module, read))
    programs |= {mode: found for mode, found in others if found is not None}
    return importer.module(programs, (others[0][0], others[1][0]), examples_of(export.program))
