"""The manual's table of names is true, and the names and their parameters are PyTorch's."""

import functools
import inspect
import re
from pathlib import Path

import pytest

import gradkiln as gk

PAGE = (Path(__file__).parents[2] / "docs" / "api.md").read_text(encoding="utf-8")
TABLE = {
    owner: set(names.split())
    for owner, names in re.findall(r"^\| `(gradkiln[\w.]*)` \| `(.*)` \|$", PAGE.replace("`, `", " "), re.MULTILINE)
}
INTERNAL = {"cli", "codegen", "ir", "passes", "runtime"}
OUR_OWN = {
    "CompileError",
    "RetraceWarning",
    "UncheckedWarning",
    "aot",
    "debug",
    "from_torch",
    "quantize",
    "mark_dynamic",
    "gradient",
}
# PyTorch keeps these in submodules.
OUR_OWN |= {"GradcheckError", "scan"}
# PyTorch's Python bindings add these parameters to what the schemas have.
BINDINGS_OWN = ("input", "requires_grad", "as_tuple", "device", "device_type", "non_blocking", "memory_format")


def found(root, path):
    return functools.reduce(getattr, path.split(".")[1:], root)


def public(owner):
    return set(getattr(owner, "__all__", None) or {name for name in dir(owner) if name[0] != "_"} - INTERNAL)


def namespaces(owner, path):
    yield path
    for name in public(owner):
        if inspect.ismodule(inner := getattr(owner, name)) and inner.__name__ == f"{path}.{name}":
            yield from namespaces(inner, inner.__name__)


def test_the_table_lists_every_public_name_and_no_other():
    paths = {"gradkiln.Tensor", "gradkiln.nn.Module", *namespaces(gk, "gradkiln")}
    assert {path: public(found(gk, path)) for path in paths} == TABLE


@pytest.mark.parametrize("path", sorted(TABLE.keys() - {"gradkiln.aot", "gradkiln.debug", "gradkiln.onnx"}))
def test_pytorch_has_each_name(path):
    theirs = found(pytest.importorskip("torch"), path)
    assert {name for name in TABLE[path] if not hasattr(theirs, name)} <= OUR_OWN


def spellings(torch, path, name):
    """Return each list of parameter names that PyTorch has for a function: in Python, or in the op's schemas."""
    function, packet = getattr(found(torch, path), name, None), getattr(torch.ops.aten, name, None)
    if inspect.isfunction(function) and "args" not in inspect.signature(function).parameters:
        return [list(inspect.signature(function).parameters)]
    schemas = [getattr(packet, overload)._schema for overload in getattr(packet, "overloads", list)()]
    # Python takes a schema's keyword-only arguments last.
    return [[a.name for a in sorted(schema.arguments, key=lambda a: a.kwarg_only)] for schema in schemas]


@pytest.mark.parametrize("path", ["gradkiln", "gradkiln.Tensor"])
def test_parameters_are_named_and_ordered_as_in_pytorch(path):
    torch, wrong, checked = pytest.importorskip("torch"), {}, 0
    for name in TABLE[path]:
        function, theirs = getattr(found(gk, path), name), spellings(torch, path, name)
        if inspect.isfunction(function) and theirs and name != "compile":
            parameters = list(inspect.signature(function).parameters.values())[path != "gradkiln" :]
            positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
            names = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}.union(positional)
            shared = [[n for n in spelling if n in positional] for spelling in theirs]
            fullest = [order for order in shared if len(order) == max(map(len, shared))]
            in_order = any(order == sorted(order, key=positional.index) for order in fullest)
            if names.difference(BINDINGS_OWN, *theirs) or not in_order:
                wrong[name] = positional, names
            checked += 1
    assert checked > 150 and wrong == {}
