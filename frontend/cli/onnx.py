"""An ONNX file as the target of a command: the model, and inputs whose every size is fixed."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gradkiln as gk
from gradkiln.cli.errors import CommandError
from gradkiln.ir.types import TensorType
from gradkiln.onnx._graph import Graph


def is_onnx(target: str) -> bool:
    """Whether a command's target is meant as an ONNX file."""
    return Path(target).suffix.lower() == ".onnx"


def load_model(target: str) -> gk.onnx.Model:
    """Return the model in a file."""
    try:
        return gk.onnx.load(target)
    except ModuleNotFoundError as error:
        raise CommandError(error) from None


def input_types(model: gk.onnx.Model, dims: Sequence[tuple[str, int]]) -> list[TensorType]:
    """Return the types of the inputs, with the sizes that `--dim` gives their symbols."""
    graph = model._graph
    sizes = dict(dims)
    if twice := [name for name, size in dims if sizes[name] != size]:
        raise CommandError(f"--dim gives {twice[0]} two sizes")
    symbols = list(dict.fromkeys(size for x in graph.inputs for size in x.shape or () if isinstance(size, str)))
    if unknown := [name for name in sizes if name not in symbols]:
        raise CommandError(
            f"the model has no dimension {unknown[0]!r}; it has {', '.join(symbols) or 'no symbolic ones'}"
        )
    if unsized := [x for x in graph.inputs if x.shape is None or None in x.shape or x.name in graph.deciding]:
        first = unsized[0]
        problem = "decides a shape" if first.name in graph.deciding else "has sizes without a name"
        raise CommandError(f"the input {first.name!r}, {first}, {problem}; {_advice(graph)}")
    if unbound := [name for name in symbols if name not in sizes]:
        options = " ".join(f"--dim {shlex.quote(f'{name}=N')}" for name in unbound)
        raise CommandError(f"no size is given for {' and '.join(unbound)}; add {options}")
    return [
        TensorType(x.dtype, tuple(sizes[size] if isinstance(size, str) else size or 0 for size in x.shape or ()))
        for x in graph.inputs
    ]


def _advice(graph: Graph) -> str:
    files = f", with a .npy file for {' and '.join(sorted(graph.deciding))}" if graph.deciding else ""
    return f"give one --input for each of ({', '.join(x.name for x in graph.inputs)}){files}"


def arguments(model: gk.onnx.Model, examples: Sequence[gk.Tensor], are_files: Sequence[bool]) -> tuple[Any, ...]:
    """Return the arguments to trace with. One that decides a shape is a list, and so is fixed in what is compiled."""
    graph = model._graph
    if len(examples) != len(graph.inputs):
        raise CommandError(_advice(graph))
    for declared, example, is_file in zip(graph.inputs, examples, are_files, strict=True):
        example.name = declared.name
        if declared.name in graph.deciding and not is_file:
            raise CommandError(f"the input {declared.name!r} decides a shape; {_advice(graph)}")
    return tuple(x.tolist() if x.name in graph.deciding else x for x in examples)
