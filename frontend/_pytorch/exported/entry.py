"""The function `from_torch`, which loads PyTorch and the importer only when it is called."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Mapping, Sequence
from typing import Any

from gradkiln._core.frames import at_users_line
from gradkiln._core.pytorch import is_pytorch, kind_of
from gradkiln.nn._modules.module import Module


@at_users_line
def from_torch(
    model: Any,
    example_args: Sequence[Any] | None = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
) -> Module:
    """Return a module that does what a PyTorch model does, on copies of its weights, and never calls PyTorch.

    `model` is a `torch.nn.Module`, which goes through `torch.export.export` with the other arguments, or an
    `ExportedProgram`, or the path of a `.pt2` file. Such a file can run code when it is read, so it must be trusted.
    Raises `NotImplementedError` with all that gradkiln lacks for the model.
    """
    is_module, is_path = is_pytorch(model, "nn.Module"), isinstance(model, str | os.PathLike)
    if not (is_module or is_path or is_pytorch(model, "export.ExportedProgram")):
        expected = "a torch.nn.Module, an ExportedProgram or the path of a .pt2 file"
        raise TypeError(f"expected {expected}, but got {kind_of(model)}")
    if is_module and example_args is None and example_kwargs is None:
        raise TypeError("a PyTorch module needs examples of its arguments, as in from_torch(module, (x,))")
    if not is_module and any(given is not None for given in (example_args, example_kwargs, dynamic_shapes)):
        raise TypeError("an exported program already has its arguments and sizes, so give from_torch nothing else")
    if importlib.util.find_spec("torch") is None:
        raise ModuleNotFoundError("reading a .pt2 file needs PyTorch; install gradkiln's extra [torch]", name="torch")
    from gradkiln._pytorch.reading.exported.files import load_program
    from gradkiln._pytorch.reading.exported.modules import convert_module
    from gradkiln._pytorch.reading.exported.programs import convert_program

    if is_module:
        return convert_module(model, () if example_args is None else example_args, example_kwargs or {}, dynamic_shapes)
    return convert_program(load_program(os.fspath(model)) if is_path else model)
