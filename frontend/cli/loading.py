"""Finds what a command is given: Python objects, ONNX models, .pt2 files, IR text, artifacts, and inputs for them."""

from __future__ import annotations

import contextlib
import itertools
import re
import shlex
import zipfile
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import gradkiln as gk
from gradkiln._core.pytorch import is_pytorch
from gradkiln.cli import onnx
from gradkiln.cli.errors import CommandError
from gradkiln.cli.inputs import Inputs, parse_inputs
from gradkiln.cli.keywords import split_keyword
from gradkiln.cli.python_objects import KINDS, find_object, inputs_for, parse_reference, users_code
from gradkiln.cli.ranges import SizeRange, by_name
from gradkiln.ir.graph import Graph
from gradkiln.ir.op import IRError
from gradkiln.runtime.artifact.container import is_sealed
from gradkiln.runtime.artifact.contents import Contents, read_artifact
from gradkiln.runtime.targets import GPU_TARGETS

_DEFAULT_ARCH = "sm_80"
_LARGEST_TEXT = 1 << 30
# Each example for a PyTorch module takes seconds to try.
_MOST_PYTORCH_EXAMPLES = 4
_T = TypeVar("_T")


def architecture(options: Namespace, is_implied: bool = False) -> str | None:
    """Return the CUDA architecture that `--device` and `--arch` ask for, if any."""
    wanted = options.arch is not None or is_implied
    if wanted and options.device == "cpu":
        raise CommandError("--arch and the stage ptx are for --device cuda")
    if options.arch not in (None, *GPU_TARGETS):
        raise CommandError(f"there is no architecture {options.arch!r}; they are {', '.join(GPU_TARGETS)}")
    if wanted or options.device == "cuda":
        return options.arch or _DEFAULT_ARCH
    return None


def chosen_entry(names: Sequence[str], chosen: str | None) -> str:
    """Return the entry point that `--entry` names, or else the only one."""
    name = names[0] if chosen is None and len(names) == 1 else chosen
    if name is None or name not in names:
        raise CommandError(f"choose an entry point with --entry: {', '.join(map(repr, names))}")
    return name


def refuse_overwriting(output: str | None, *inputs: str) -> None:
    """Refuse to write over a file that the command reads."""
    if not output or not Path(output).exists():
        return
    for _, file in map(split_keyword, inputs):
        if Path(file).exists() and Path(file).samefile(output):
            raise CommandError(f"writing to {output} would destroy an input of the command; choose another name")


def _is_pt2(target: str) -> bool:
    """Whether a command's target is meant as a file from `torch.export.save`.

    Reading one can run code, so only the name can say so.
    """
    path = Path(target)
    if path.suffix.lower() == ".pt2":
        return True
    if path.is_file():
        with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            if any(name.endswith("/archive_format") for name in archive.namelist()):
                raise CommandError(f"{target} is from torch.export.save; if you trust it, give it the suffix .pt2")
    return False


def needs_compiling(model: str) -> bool:
    """Whether `run` or `bench` is given the source of a model, and not an artifact."""
    return onnx.is_onnx(model) or _is_pt2(model) or (not Path(model).exists() and bool(parse_reference(model)))


class PythonTarget(NamedTuple):
    """A function, a module or a dict of entry points, the file that defines it, and what to call it with.

    One that `is_imported` comes from ONNX or PyTorch.
    """

    obj: Any
    file: str
    inputs: Inputs
    is_imported: bool = False

    def _at(self, sizes: Mapping[str, int], trace: Callable[[Mapping[str, Any]], _T]) -> _T:
        entry = self.obj, *self.inputs.entry(sizes)
        with users_code(self.file):
            return trace({"main": entry})

    def traced(self, trace: Callable[[Mapping[str, Any]], _T]) -> _T:
        """Hand the entry points to `trace`, at the first example sizes that the model accepts."""
        if isinstance(self.obj, dict):
            with users_code(self.file):
                return trace(self.obj)
        is_slow = is_pytorch(self.obj, "nn.Module")
        candidates = self.inputs.candidates()[: _MOST_PYTORCH_EXAMPLES if is_slow else None]
        errors: list[CommandError] = []
        for sizes in candidates:
            try:
                return self._at(sizes, trace)
            except gk.aot.ConstraintViolationError as error:
                if not errors or 1 not in error.advice.values():
                    raise CommandError(_narrowing(error)) from None
                return self._beyond_one(sizes, error, f"with {_spelled(candidates[0])}: {errors[0]}", trace)
            except CommandError as error:
                if is_slow and str(error) in map(str, errors):
                    raise
                errors.append(error)
        if len(candidates) == 1:
            raise errors[0]
        advice = f"{len(candidates) - 1} other examples fail too; give one that fits, as in NAME=1..512@64"
        raise CommandError(f"{errors[0]} (with {_spelled(candidates[0])}; {advice})")

    def _beyond_one(
        self,
        sizes: Mapping[str, int],
        error: gk.aot.ConstraintViolationError,
        failure: str,
        trace: Callable[[Mapping[str, Any]], _T],
    ) -> _T:
        """A size of 1 may fit only because it broadcasts. Try those with which a larger example has clashed."""
        names = [name for name, size in error.advice.items() if size == 1]
        mentioned = map(int, re.findall(r"(?<![\w:=.])[0-9]{1,9}\b", failure))
        others = (size for size in dict.fromkeys(mentioned) if size > 1)
        for size in itertools.islice(others, 8):
            if all(self.inputs.ranges[name].nearest(size) == size for name in names):
                try:
                    return self._at({**sizes, **dict.fromkeys(names, size)}, trace)
                except gk.aot.ConstraintViolationError as better:
                    raise CommandError(_narrowing(better)) from None
                except CommandError:
                    continue
        raise CommandError(f"{_narrowing(error)} ({failure})")


def _spelled(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def _narrowing(error: gk.aot.ConstraintViolationError) -> str:
    """Say in the terms of the command line which ranges a model does hold for."""
    advice = []
    for name, new in error.advice.items():
        if isinstance(new, int):
            advice.append(SizeRange(name, new, new))
        else:
            # A relation to other sizes is found again, and checked by each call, if no end is promised.
            advice.append(SizeRange(name, new.min, new.max) if new.name == name else SizeRange(name))
    options = " and ".join(shlex.quote(str(size)) for size in advice)
    return f"the model does not hold for all the sizes: {'; '.join(error.findings)}" + (
        f"; write {options}" if advice else ""
    )


def _graph(path: Path) -> Graph:
    if path.stat().st_size > _LARGEST_TEXT:
        raise CommandError(f"{path} is no artifact, and IR text may have at most {_LARGEST_TEXT >> 30} GiB")
    from gradkiln.ir.parser import parse_graph

    try:
        return parse_graph(path.read_text(encoding="utf-8-sig"))
    except UnicodeError:
        raise CommandError(f"{path} is neither an artifact nor IR text in UTF-8") from None
    except IRError as error:
        raise CommandError(f"{path}: {error}") from None


def _exported(source: Any, file: str, inputs: Inputs, dims: Sequence[SizeRange]) -> PythonTarget:
    # Imported here so that running an artifact loads no table of ops.
    from gradkiln.cli import pytorch

    module = pytorch.load_model(source)
    return PythonTarget(module, file, pytorch.inputs_of(module._model, inputs, dims), is_imported=True)


def _with_dims(target: str, inputs: Inputs, dims: Sequence[SizeRange]) -> Inputs:
    if unknown := [size.name for size in dims if size.name not in inputs.ranges]:
        kinds = "a file named .onnx or .pt2, or a name in --input"
        raise CommandError(f"--dim is for {kinds}, and {target} has no {unknown[0]!r}")
    return inputs._replace(ranges=by_name([*inputs.ranges.values(), *dims]))


def load_target(
    target: str, specs: Sequence[str], dims: Sequence[SizeRange], *, may_ignore_inputs: bool = False
) -> PythonTarget | Graph | Contents:
    """Return what a command's TARGET names, with the inputs that `--input` and `--dim` describe."""
    inputs, path = parse_inputs(specs), Path(target)
    if onnx.is_onnx(target):
        model = onnx.load_model(target)
        return PythonTarget(model, target, onnx.inputs_of(model, inputs, dims), is_imported=True)
    if _is_pt2(target):
        return _exported(target, target, inputs, dims)
    if path.is_file() and path.suffix != ".py":
        _with_dims(target, inputs, dims)
        found = read_artifact(path) if path.suffix == ".gk" or is_sealed(path) else _graph(path)
        if specs:
            raise CommandError(f"{target} has its own inputs; leave out --input")
        return found
    if not (reference := parse_reference(target)):
        raise CommandError(f"expected {KINDS}, but got {target!r}{'' if path.exists() else ', which does not exist'}")
    obj, file = find_object(reference, inputs)
    if is_pytorch(obj, "export.ExportedProgram"):
        return _exported(obj, file, inputs, dims)
    inputs = _with_dims(target, inputs, dims)
    if callable(obj):
        return PythonTarget(obj, file, inputs_for(obj, inputs), is_pytorch(obj, "nn.Module"))
    if specs and not may_ignore_inputs:
        raise CommandError(f"{target} has its own inputs; leave out --input")
    return PythonTarget(obj, file, Inputs())
