"""Finds the object that `file.py:name` or `package.module:name` means, by running the user's code."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import importlib.util
import inspect
import re
import runpy
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import gradkiln as gk
from gradkiln._core.pytorch import is_pytorch
from gradkiln.cli.errors import CommandError
from gradkiln.cli.inputs import Inputs

KINDS = (
    "a target such as model.py:step or package.module:step, or a file: an ONNX model, a .pt2 file, IR text or an "
    "artifact"
)


class Reference(NamedTuple):
    """A file or a module, the dotted path of an object in it, and perhaps the arguments to call that with."""

    source: str
    path: str
    call: str | None


def parse_reference(target: str) -> Reference | None:
    """Read `source:path` or `source:path(arguments)`."""
    match = re.fullmatch(r"(.+?):([\w.]+)(\(.*\))?", target, re.DOTALL)
    return Reference(*match.groups()) if match and all(map(str.isidentifier, match[2].split("."))) else None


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


def _is_module(obj: object) -> bool:
    return isinstance(obj, gk.nn.Module) or is_pytorch(obj, "nn.Module")


def _is_compilable(obj: object, module: str) -> bool:
    """Whether a global is a `Module`, or a function that `module` defines and does not merely import."""
    is_own = getattr(obj, "__module__", None) == module or _is_module(obj)
    return is_own and callable(obj) and not isinstance(obj, type)


def _run(source: str) -> tuple[Any, str]:
    """Return what a file or a module defines, and the name of its file."""
    sys.argv = [source]  # the file may parse its own arguments
    if source.endswith(".py") or not all(map(str.isidentifier, source.split("."))):
        if not Path(source).is_file():
            raise CommandError(f"there is no file {source!r}")
        sys.path.insert(0, str(Path(source).resolve().parent))
        with users_code(source):
            return SimpleNamespace(**runpy.run_path(source, run_name="__gradkiln_target__")), source
    sys.path.insert(0, str(Path.cwd()))
    with users_code(source):
        spec = importlib.util.find_spec(source)
    if spec is None:
        raise CommandError(f"there is no module {source!r}; expected {KINDS}")
    with users_code(spec.origin or source):
        return importlib.__import__(source, fromlist=["__name__"]), spec.origin or source


def _literal_arguments(text: str) -> tuple[list[Any], dict[str, Any]]:
    try:
        call = ast.parse(f"f{text}", mode="eval").body
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and all(x.arg for x in call.keywords):
            args = list(map(ast.literal_eval, call.args))
            return args, {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, TypeError):
        pass
    raise CommandError(f"the arguments {text} must be literals, such as numbers and strings in quotes")


def _signature(obj: Any) -> inspect.Signature | None:
    try:
        return inspect.signature(obj.forward if _is_module(obj) else obj)
    except (TypeError, ValueError):
        return None


def _bound(signature: inspect.Signature, inputs: Inputs) -> inspect.BoundArguments:
    keywords = {x.keyword: x for x in inputs.arguments if x.keyword}
    return signature.bind(*(x for x in inputs.arguments if not x.keyword), **keywords, **inputs.constants)


def _makes_the_model(obj: Any, inputs: Inputs) -> bool:
    """Whether this is a function that needs no argument, and that the inputs cannot be meant for."""
    if not (inspect.isfunction(obj) and inputs.arguments) or (signature := _signature(obj)) is None:
        return False
    if any(
        p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in signature.parameters.values()
    ):
        return False
    try:
        filled = [name for name, x in _bound(signature, inputs).arguments.items() if name not in inputs.constants]
    except TypeError:
        return True
    return any(isinstance(signature.parameters[name].default, bool | str) for name in filled)


def find_object(reference: Reference, inputs: Inputs) -> tuple[Any, str]:
    """Return a function, a module, a dict of entry points or an exported program, and the file that defines it."""
    source, path, call = reference
    arguments = None if call is None else _literal_arguments(call)
    scope, file = _run(source)
    first, *attributes = path.split(".")
    with users_code(file):
        if not hasattr(scope, first):
            usable = ", ".join(key for key, obj in vars(scope).items() if _is_compilable(obj, scope.__name__))
            raise CommandError(f"{source} defines no {first!r}; its functions and modules are {usable or 'none'}")
        obj = functools.reduce(getattr, attributes, getattr(scope, first))
        if arguments is not None:
            obj = obj(*arguments[0], **arguments[1])
        elif _makes_the_model(obj, inputs):
            obj = obj()
            if not (_is_module(obj) or is_pytorch(obj, "export.ExportedProgram")):
                raise CommandError(f"{path} takes no such inputs, and returns no module; leave out --input")
    is_known = callable(obj) or isinstance(obj, dict) or is_pytorch(obj, "export.ExportedProgram")
    if isinstance(obj, type) or not is_known:
        kinds = "a function, an instance of a Module, or a dict of entry points"
        advice = f"; to make an instance, write '{source}:{path}()'" if isinstance(obj, type) else ""
        raise CommandError(f"{path} in {source} must be {kinds}{advice}")
    return obj, file


def inputs_for(function: Any, inputs: Inputs) -> Inputs:
    """Check the inputs against a function or a module. If some have names, it is given all by name."""
    signature = _signature(function)
    names = list(signature.parameters) if signature else []
    try:
        if signature:
            _bound(signature, inputs)
        if is_pytorch(function, "nn.Module") and not inputs.arguments:
            raise TypeError("a PyTorch module needs at least one")
    except TypeError as error:
        advice = f"give one --input, such as 'f32[8,784]' or 'NAME=f32[8,784]', for each of ({', '.join(names)})"
        raise CommandError(f"{advice}: {error}") from None
    if not inputs.constants and not any(x.keyword for x in inputs.arguments):
        return inputs
    parameters = signature.parameters.values() if signature else ()
    free = iter([p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD])
    keys = [*(x.keyword or next(free, None) for x in inputs.arguments), *inputs.constants]
    if None in keys:
        raise CommandError("an input without a name goes to no parameter that has one; name all the inputs, or none")
    return inputs._replace(nest=lambda items: dict(zip(keys, items, strict=True)))
