"""Exports a PyTorch module in each of its modes."""

from __future__ import annotations

import contextlib
import inspect
import random
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from gradkiln._ops.exchange import to_pytorch
from gradkiln._pytorch.exported.model import Mode
from gradkiln._pytorch.exported.module import ImportedModule
from gradkiln._pytorch.exported.program import Program
from gradkiln._pytorch.reading.exported.dims import pytorch_shapes
from gradkiln._pytorch.reading.exported.programs import Export, Importer, examples_of, places_of
from gradkiln._pytorch.reading.exported.weights import array_of
from gradkiln._tensor import Tensor

_LEAVES = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, str, bytes)
# What to add to PyTorch's own message, by a phrase in it.
_ADVICE = {
    "not a known type": "If that is a cache, pass use_cache=False among the examples",
    "specialized it to be a constant (1)": "A size that varies must be at least 2 in the example",
    "data-dependent": 'torch.compile(module, backend="gradkiln") can run Python that depends on a tensor\'s data',
}


class _HookSpy(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Notices the hooks that a model puts on its tensors, which leave no trace in the graph."""

    hook: str | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.register_hook:
            self.hook = f"the tensor hook {getattr(args[1], '__qualname__', type(args[1]).__name__)}"
        return function(*args, **(kwargs or {}))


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


def _exportable(result: Any) -> Any:
    """Return a result with a tuple for each iterable that export does not know, such as a cache of transformers."""

    def convert(leaf: Any) -> Any:
        return _exportable(tuple(leaf)) if isinstance(leaf, Iterable) and not isinstance(leaf, _LEAVES) else leaf

    is_known = all(isinstance(x, _LEAVES) or not isinstance(x, Iterable) for x in pytree.tree_leaves(result))
    return result if is_known else pytree.tree_map(convert, result)


def _random_states() -> object:
    _, keys, *rest = np.random.get_state()
    return random.getstate(), keys.tobytes(), rest  # type: ignore[attr-defined]


def _export(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Any) -> Export:
    hooks = (f"the backward hook of {path or 'the model'}" for path, m in module.named_modules() if m._backward_hooks)
    states, spy = _random_states(), _HookSpy()
    try:
        with module.register_forward_hook(lambda _, __, result: _exportable(result)), torch.enable_grad(), spy:
            program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)
    except Exception as error:
        advice = "".join(f"\n{text}" for phrase, text in _ADVICE.items() if phrase in str(error))
        problem = f"{type(error).__name__}: {str(error).strip()}"
        raise RuntimeError(f"torch.export cannot export this {type(module).__name__}. {problem}{advice}") from error
    if _random_states() != states:
        raise RuntimeError(
            f"this {type(module).__name__} draws from Python's or NumPy's generator, and torch.export would make every "
            "call repeat that draw; turn that off, or draw with torch.rand"
        )
    return Export(program, inspect.signature(module.forward), spy.hook or next(hooks, None))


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


def _other_modes(
    module: Any, first: Mode, program: Program, read: Callable[[], Program]
) -> Iterator[tuple[Mode, Program | str]]:
    """Yield what `train()` and `eval()` make of a model. A failure matters only to those who use that mode."""
    # An override of `train` may merge weights, and then the graph is not all that differs.
    is_overridden = any(type(part).train is not torch.nn.Module.train for part in module.modules())
    checksum = is_overridden and _checksum(module)
    for mode in (False, True):
        found: Program | str = program
        with _switched(module, mode):
            if tuple(part.training for _, part in module.named_modules(remove_duplicate=False)) != first:
                try:
                    has_changed = is_overridden and _checksum(module) != checksum
                    found = "the PyTorch model's train() changes its weights" if has_changed else read()
                except RuntimeError as error:
                    found = str(error)
        yield (mode,) * len(first), found


def convert_module(module: Any, args: Sequence[Any], kwargs: Mapping[str, Any], shapes: Any) -> ImportedModule:
    """Return the module for a `torch.nn.Module`, which is left as it was."""
    if not isinstance(args, tuple | list) or not isinstance(kwargs, Mapping):
        raise TypeError("example_args must be a tuple, as in from_torch(module, (x,)), and example_kwargs a dict")
    seen = {id(source) for source in (*module.parameters(), *module.buffers())}
    examples = pytree.tree_map(lambda leaf: _example(leaf, seen), (tuple(args), dict(kwargs)))
    parts = dict(module.named_modules(remove_duplicate=False))
    importer = Importer(places_of({path: id(part) for path, part in parts.items()}))
    shapes = pytorch_shapes(shapes)
    export = _export(module, *examples, shapes)
    program, first = importer.program(export), tuple(part.training for part in parts.values())
    programs: dict[Mode, Program | str] = {first: program}
    for mode, found in _other_modes(
        module, first, program, lambda: importer.program(_export(module, *examples, shapes))
    ):
        programs.setdefault(mode, found)
    return importer.module(programs, examples_of(export.program), is_modeless=False)
