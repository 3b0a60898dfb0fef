"""Finds what a command is pointed at: Python objects, ONNX models, IR text, artifacts, and inputs for them."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import inspect
import runpy
import shlex
import sys
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import gradkiln as gk
from gradkiln.cli import onnx
from gradkiln.cli.errors import CommandError
from gradkiln.cli.inputs import Inputs, parse_input
from gradkiln.cli.ranges import SizeRange, by_name
from gradkiln.ir.graph import Graph
from gradkiln.ir.op import IRError
from gradkiln.runtime.artifact.container import is_sealed
from gradkiln.runtime.artifact.contents import Contents, read_artifact
from gradkiln.runtime.targets import GPU_TARGETS

_DEFAULT_ARCH = "sm_80"
_LARGEST_TEXT = 1 << 30
_KINDS = "a target such as model.py:step or package.module:step, or a file: an ONNX model, IR text or an artifact"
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
    for file in inputs:
        if Path(file).exists() and Path(file).samefile(output):
            raise CommandError(f"writing to {output} would destroy an input of the command; choose another name")


def _check_count(obj: Any, examples: Sequence[object]) -> None:
    function = obj.forward if isinstance(obj, gk.nn.Module) else obj
    if callable(function):
        try:
            signature = inspect.signature(function)
        except ValueError:
            return
        try:
            signature.bind(*examples)
        except TypeError as error:
            names = ", ".join(signature.parameters)
            raise CommandError(f"give one --input, such as 'f32[8,784]', for each of ({names}): {error}") from None


@contextlib.contextmanager
def users_code(file: str) -> Iterator[None]:
    """Keep the user's prints out of the output, and report an error at its line in `file`."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (gk.CompileError, CommandError):
        raise
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        place = f"{file}:{lines[-1]}" if lines else file
        raise CommandError(f"{place}: {type(error).__name__}: {error}") from None


class PythonTarget(NamedTuple):
    """A function, a module or a dict of entry points, the file that defines it, and what to call it with."""

    obj: Any
    file: str
    inputs: Inputs

    def traced(self, trace: Callable[[Mapping[str, Any]], _T]) -> _T:
        """Hand the entry points to `trace`, at the first example sizes that the model accepts."""
        if isinstance(self.obj, dict):
            with users_code(self.file):
                return trace(self.obj)
        candidates, errors = self.inputs.candidates(), []
        for sizes in candidates:
            entry = self.obj, self.inputs.examples(sizes), self.inputs.dynamic_shapes()
            try:
                with users_code(self.file):
                    return trace({"main": entry})
            except gk.aot.ConstraintViolationError as error:
                raise CommandError(_narrowing(error)) from None
            except CommandError as error:
                errors.append(error)
        if len(candidates) == 1:
            raise errors[0]
        first = ", ".join(f"{name}={size}" for name, size in candidates[0].items())
        advice = f"{len(candidates) - 1} other examples fail too; give one that fits, as in NAME=1..512@64"
        raise CommandError(f"{errors[0]} (with {first}; {advice})")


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


def _is_compilable(obj: object, module: str) -> bool:
    """Whether a global is a `Module`, or a function that `module` defines and does not merely import."""
    is_own = getattr(obj, "__module__", None) == module or isinstance(obj, gk.nn.Module)
    return is_own and callable(obj) and not isinstance(obj, type)


def _python_target(source: str, path: str, inputs: Inputs) -> PythonTarget:
    name, *attributes = path.split(".")
    sys.argv = [source]  # the file may parse its own arguments
    if source.endswith(".py") or not all(map(str.isidentifier, source.split("."))):
        file = source
        if not Path(file).is_file():
            raise CommandError(f"there is no file {source!r}")
        sys.path.insert(0, str(Path(source).resolve().parent))
        with users_code(source):
            scope = runpy.run_path(source, run_name="__gradkiln_target__")
    else:
        sys.path.insert(0, str(Path.cwd()))
        with users_code(source):
            spec = importlib.util.find_spec(source)
        if spec is None:
            raise CommandError(f"there is no module {source!r}; expected {_KINDS}")
        file = spec.origin or source
        with users_code(file):
            scope = vars(importlib.__import__(source, fromlist=["__name__"]))
    if name not in scope:
        usable = [key for key, obj in scope.items() if _is_compilable(obj, scope["__name__"])]
        raise CommandError(f"{source} defines no {name!r}; its functions and modules are {', '.join(usable) or 'none'}")
    with users_code(file):
        obj = functools.reduce(getattr, attributes, scope[name])
    if isinstance(obj, type) or not (callable(obj) or isinstance(obj, dict)):
        raise CommandError(f"{path} in {source} must be a function, an instance of a Module, or a dict of entry points")
    _check_count(obj, inputs.arguments)
    return PythonTarget(obj, file, inputs)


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


def load_target(target: str, specs: Sequence[str], dims: Sequence[SizeRange]) -> PythonTarget | Graph | Contents:
    """Return what a command's TARGET names, with the inputs that `--input` and `--dim` describe."""
    parsed = list(map(parse_input, specs))
    inputs = Inputs([x for x, _ in parsed], by_name(size for _, ranges in parsed for size in ranges))
    if onnx.is_onnx(target):
        model = onnx.load_model(target)
        return PythonTarget(model, target, onnx.inputs_of(model, inputs, dims))
    if unknown := [size.name for size in dims if size.name not in inputs.ranges]:
        raise CommandError(f"--dim is for a file named .onnx or a name in --input, and {target} has no {unknown[0]!r}")
    inputs = inputs._replace(ranges=by_name([*inputs.ranges.values(), *dims]))
    source, _, name = target.rpartition(":")
    path = Path(target)
    found: PythonTarget | Graph | Contents
    if path.is_file() and path.suffix != ".py":
        found = read_artifact(path) if path.suffix == ".gk" or is_sealed(path) else _graph(path)
    elif source and all(map(str.isidentifier, name.split("."))):
        found = _python_target(source, name, inputs)
    else:
        raise CommandError(f"expected {_KINDS}, but got {target!r}{'' if path.exists() else ', which does not exist'}")
    if specs and not (isinstance(found, PythonTarget) and callable(found.obj)):
        raise CommandError(f"{target} has its own inputs; leave out --input")
    return found
