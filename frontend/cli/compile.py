"""`gradkiln compile`: writes an artifact or a C library."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gradkiln._core.pytorch import is_pytorch
from gradkiln.aot import _plan
from gradkiln.aot._export import traced
from gradkiln.cli.errors import CommandError
from gradkiln.cli.loading import PythonTarget, architecture, load_target, refuse_overwriting
from gradkiln.cli.quantizing import check_quantizing, traced_quantized
from gradkiln.codegen.c.library import check_options
from gradkiln.ir.printer import printable
from gradkiln.runtime.artifact.contents import Contents
from gradkiln.runtime.artifact.manifest import Entry
from gradkiln.runtime.artifact.shapes import axis_of, spell_range
from gradkiln.runtime.cuda.driver import driver
from gradkiln.runtime.targets import requested_target, runnable_targets


def _is_training(model: Any) -> bool:
    """Whether a PyTorch module has dropout or batch normalisation in training mode, as a new one has."""
    kinds = "nn.modules.dropout._DropoutNd", "nn.modules.batchnorm._BatchNorm"
    return any(part.training and is_pytorch(part, kind) for part in model.modules() for kind in kinds)


def _warn_of_training(found: PythonTarget) -> None:
    if is_pytorch(found.obj, "nn.Module") and _is_training(found.obj):
        print("The model is in training mode. For inference, call its eval() in the source.", file=sys.stderr)


def _traced(found: PythonTarget, freeze: bool) -> _plan.Plan:
    plan = found.traced(lambda entries: traced(entries, freeze))
    _warn_of_training(found)
    return plan


def compile_for_this_machine(options: Namespace, path: Path) -> list[str]:
    """Write the artifact of the model given to `run` or `bench`. Return the files that it still takes."""
    found = load_target(
        options.artifact, options.input or options.inputs, options.dims, may_ignore_inputs=not options.input
    )
    assert isinstance(found, PythonTarget)
    target = driver().arch if options.device == "cuda" else (requested_target() or runnable_targets()[-1])
    refuse_overwriting(getattr(options, "save", None), found.file)
    refuse_overwriting(getattr(options, "output", None), found.file)
    _plan.save_artifact(_traced(found, freeze=found.is_imported), [target], path)
    if isinstance(found.obj, dict) or (options.input and options.inputs):
        return list(options.inputs)
    return [x.file for x in found.inputs.arguments if x.file and not x.decides]


def _plan_of(options: Namespace) -> _plan.Plan:
    found = load_target(options.target, options.input, options.dims)
    check_quantizing(options, found)
    refuse_overwriting(options.output, *options.input)
    # An artifact may be rebuilt in place.
    if not isinstance(found, Contents):
        refuse_overwriting(options.output, found.file if isinstance(found, PythonTarget) else options.target)
    if isinstance(found, PythonTarget):
        fixed = [x.file for x in found.inputs.arguments if x.file and x.decides]
        if fixed:
            print(f"The values in {' and '.join(fixed)} decide a shape or a branch, and so are fixed in the result.")
        if options.quantize:
            _warn_of_training(found)
            return traced_quantized(found, options)
        return _traced(found, found.is_imported if options.freeze is None else options.freeze)
    if options.freeze:
        raise CommandError(f"--freeze needs the Python source, and {options.target} is already traced")
    if isinstance(found, Contents):
        return _plan.plan_of_artifact(found)
    return _plan.simplified(_plan.plan_of_graph(found))


def _destination(options: Namespace) -> Path:
    if options.output is not None:
        return Path(options.output)
    if options.emit == "c" or not options.target.endswith(".gk"):
        raise CommandError(f"say where to write with -o {'DIR' if options.emit == 'c' else 'model.gk'}")
    return Path(options.target)


def _ranges(entry: Entry) -> Iterator[str]:
    """Say which sizes the calls of an entry point may have."""
    free = {axis_of(entry, source).name for source in entry.symbols}
    for name, axis in {axis.name: axis for port in entry.inputs for axis in port.axes}.items():
        sizes = spell_range(axis.lowest, axis.highest, axis.step)
        yield f"{name} is {sizes}" if name in free else f"{name} follows from the other sizes"
    yield from entry.requirements


def run(options: Namespace) -> None:
    """Compile the target, and list its ranges and what was written."""
    destination = _destination(options)
    try:
        names = [name.strip() for names in options.targets for name in names.split(",")]
        if arch := architecture(options):
            names.append(arch)
        targets = _plan.chosen_targets(names or None)
        if options.emit == "c":
            check_options(options.name, targets)
    except ValueError as error:
        raise CommandError(error) from None
    plan = _plan_of(options)
    if options.emit == "c":
        files = _plan.save_library(plan, targets, destination, options.name)
    else:
        _plan.save_artifact(plan, targets, destination)
        files = [destination]
    for entry in plan.manifest.entries:
        for line in _ranges(entry):
            print(printable(line if len(plan.manifest.entries) == 1 else f"{entry.name}: {line}"))
    for file in files:
        print(f"{file}: {file.stat().st_size:,} bytes")
    if options.emit == "c" and destination / "main.c" not in files:
        print(f"{destination / 'main.c'} was there already, and is left as it is.")
    if options.emit == "c" and files[-1].suffix != ".so":
        print(f"There is no linker for {targets[0]} here, so there is no shared library.")
