"""Exports a PyTorch module in each of its modes."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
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
from gradkiln._pytorch.reading.exported.isolation import quietly
from gradkiln._pytorch.reading.exported.programs import Export, Importer, convert_program, examples_of, places_of, warn
from gradkiln._pytorch.reading.exported.small_sizes import without_wrong_sizes
from gradkiln._pytorch.reading.exported.trials import Trial
from gradkiln._pytorch.reading.exported.weights import array_of
from gradkiln._tensor import Tensor

_SEEDED = "seeds PyTorch's generator, which export drops, so its random numbers will differ from call to call"
_DRAWN = "draws from Python's or NumPy's generator, and every call would repeat the draw that was made at export"
# `torch.export` keeps its state in globals, and so does what we put around it.
_EXPORTING = threading.RLock()


def _example(leaf: Any, seen: set[int]) -> Any:
    """Return a leaf as export should see it. It would take a tensor that comes twice for one argument."""
    if isinstance(leaf, Tensor):
        return to_pytorch(leaf.detach().cpu()).clone().requires_grad_(leaf.requires_grad)
    if isinstance(leaf, np.ndarray):
        return torch.tensor(leaf)
    if isinstance(leaf, torch.Tensor) and (id(leaf) in seen or leaf.is_inference()):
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
        with _switched(module, is_training), quietly():
            if (mode := _mode_of(module)) != first:
                try:
                    has_changed = is_overridden and _checksum(module) != checksum
                    found = "the PyTorch model's train() changes its weights" if has_changed else read()
                except RuntimeError as error:
                    found = str(error)
        yield mode, found


class _Exporter:
    """Makes the plain program of a module in its present mode. `counters` are the attributes that count calls."""

    def __init__(self, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any], shapes: Any) -> None:
        seen = {id(source) for source in (*module.parameters(), *module.buffers())}
        self._args, self._kwargs = pytree.tree_map(lambda leaf: _example(leaf, seen), (tuple(args), dict(kwargs)))
        self._module, self._shapes = module, Shapes(shapes)
        parts = module.named_modules(remove_duplicate=False)
        self.importer = Importer(places_of({path: id(part) for path, part in parts}))
        self.counters: list[str] = []

    def export(self) -> Export:
        return exported(self._module, self._args, self._kwargs, self._shapes)

    def program(self, export: Export) -> Program:
        program = self.importer.program(export)
        trial = Trial(self._module, export.program, program.signature)
        if export.has_assigned and (counter := trial.counter()):
            self.counters.append(counter)
        return dataclasses.replace(program, signature=without_wrong_sizes(trial))

    def program_or_reason(self) -> Program | str:
        export = self.export()
        if export.has_drawn or export.has_seeded:
            return f"it {_DRAWN if export.has_drawn else _SEEDED}"
        return self.program(export)


def _converted(module: Any, exporter: _Exporter, has_one_mode: bool) -> ImportedModule:
    export, name = exporter.export(), type(module).__name__
    if export.has_drawn:
        # Some models draw for a LayerDrop even where they do not use it.
        warn(f"this {name} {_DRAWN}")
    if export.has_seeded:
        warn(f"this {name} {_SEEDED}")
    if isinstance(module, torch.fx.GraphModule) and "train" in vars(module):
        # This is what `ExportedProgram.module()` gives. It has one mode, which its flags do not tell.
        return convert_program(export.program)
    first = _mode_of(module)
    programs: dict[Mode, Program | str] = {first: exporter.program(export)}
    others = [(first, None)] * 2 if has_one_mode else list(_other_modes(module, exporter.program_or_reason))
    programs |= {mode: found for mode, found in others if found is not None}
    for path in dict.fromkeys(exporter.counters):
        warn(f"calls of this {name} change the number {path}, but export has fixed it; keep it in a buffer")
    return exporter.importer.module(programs, (others[0][0], others[1][0]), examples_of(export.program))


def convert_module(
    module: Any, args: Sequence[Any], kwargs: Mapping[str, Any], shapes: Any, *, has_one_mode: bool = False
) -> ImportedModule:
    """Return the module for a `torch.nn.Module`, which is left as it was."""
    if not isinstance(args, tuple | list) or not isinstance(kwargs, Mapping):
        raise TypeError("example_args must be a tuple, as in from_torch(module, (x,)), and example_kwargs a dict")
    # The caller's modes are no part of the model. Without grad mode, export would not mark its `no_grad` regions.
    with _EXPORTING, torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        return _converted(module, _Exporter(module, args, kwargs, shapes), has_one_mode)
