"""Compiles ahead of time: a model or a whole training step as one file, which runs without its source.

Exporting, which `_export` drives, has these steps:

1. `_tracing` traces each entry point, as `compile` would, with the symbols that `_dynamic_shapes` reads from `_dims`.
   First, `_pytorch_models` imports a model of PyTorch's, and `_keywords` puts examples that have names in order.
2. `_side_effects` turns the rebinding of attributes into writes, since an artifact has no Python objects.
3. `_state` lays the tensors out in blocks, `_names` names them, and `_hyperparameters` adds the optimizers' numbers.
4. `_narrowing` holds the facts about sizes against the declared ranges, and `_advice` words a refusal.
5. `_modes` checks that no call changes what another would do, since an artifact has no guards.
6. `_ports` describes the inputs and outputs, and `_plan` runs the passes and generates code.

Loading needs only `_program`, which is the interface, and `_loaded`, which puts the code and the state on a device.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gradkiln._core.dims import ConstraintViolationError, Dim, dims
from gradkiln._core.frames import at_users_line
from gradkiln.aot._program import EntryPoint, Program
from gradkiln.runtime.artifact.container import ArtifactError

__all__ = ["ArtifactError", "ConstraintViolationError", "Dim", "EntryPoint", "Program", "dims", "export", "load"]


@at_users_line
def export(
    fn_or_module: Any,
    example_args: Any = None,
    path: str | os.PathLike[str] | None = None,
    freeze: bool = False,
    targets: Sequence[str] | str | None = None,
    *,
    dynamic_shapes: Any = None,
) -> None:
    """Compile a function or a module for arguments like the examples, and write it to `path` with its state.

    A dict `{name: (fn, example_args)}` in place of the first two arguments gives several entry points, which share the
    state. `freeze=True` turns the state that none of them writes into constants. `targets` name the processors, and are
    by default all those of this machine's architecture. Nothing is run, and none of the caller's state changes.

    Examples in a dict are passed by keyword. The module may be PyTorch's, as may the examples and the `Dim`s. A
    `torch.export.ExportedProgram` brings its own examples and sizes, so `export(program, path)` is enough. So does the
    path of a `.pt2` file, which can run code when it is read.

    `dynamic_shapes` says which axes vary, as in `torch.export`: `({0: Dim("batch", max=64)},)`. With several entry
    points it is a dict by their names, or else each may have its own as a third item.
    """
    if not isinstance(fn_or_module, dict):
        if path is None and isinstance(example_args, str | os.PathLike):
            example_args, path = None, example_args
        fn_or_module = {"main": (fn_or_module, example_args)}
        dynamic_shapes = {"main": dynamic_shapes}
    elif path is None:
        path = example_args
    elif example_args is not None:
        raise TypeError("with a dict of entry points, export takes the path next, and the other options by name")
    if not isinstance(path, str | os.PathLike):
        raise TypeError("export takes a function and its example arguments, or a dict of such pairs, and then a path")
    # Imported here so that loading needs no tracer, pass or code generator.
    from gradkiln.aot._export import export as export_entry_points

    export_entry_points(fn_or_module, Path(path), freeze, targets, dynamic_shapes)


def load(path: str | os.PathLike[str], device: Any = None) -> Program:
    """Check an artifact, and load its code. Calls run that code, so load only files that you trust.

    `device` is by default the CPU, or the CUDA device if the artifact has code for nothing else. Code that an earlier
    release may have compiled wrongly is compiled again from the artifact's IR.
    """
    return Program(path, device)
