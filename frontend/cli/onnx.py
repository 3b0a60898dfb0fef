"""An ONNX file as the target of a command: the model, and the inputs that it declares."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import gradkiln as gk
from gradkiln.cli.errors import CommandError
from gradkiln.cli.inputs import Input, Inputs
from gradkiln.cli.keywords import by_place
from gradkiln.cli.ranges import SizeRange, by_name
from gradkiln.onnx import _graph


def is_onnx(target: str) -> bool:
    """Whether a command's target is meant as an ONNX file."""
    return Path(target).suffix.lower() == ".onnx"


def load_model(target: str) -> gk.onnx.Model:
    """Return the model in a file."""
    try:
        return gk.onnx.load(target)
    except ModuleNotFoundError as error:
        raise CommandError(error) from None


def _needing_files(graph: _graph.Graph) -> list[str]:
    """Return the inputs that are shapes or axes. Any other that decides something may also be data."""
    # Imported here so that other commands load no operator.
    from gradkiln.onnx._deciding import NUMBERS, deciding_values

    return sorted(graph.deciding & deciding_values(graph.body, graph.weights, NUMBERS))


def _advice(graph: _graph.Graph) -> str:
    files = f", with a .npy file for {' and '.join(names)}" if (names := _needing_files(graph)) else ""
    return f"give one --input for each of ({', '.join(x.name for x in graph.inputs)}){files}"


def _named_shape(x: _graph.Input, dims: Mapping[str, SizeRange]) -> tuple[int | str, ...]:
    """Return a declared shape with a name for every size that is open. Those that are called `?` need not be equal."""
    shape: list[int | str] = []
    for axis, size in enumerate(x.shape or ()):
        is_blank = isinstance(size, str) and size not in dims and not any(map(str.isalpha, size))
        shape.append(f"{x.name}.shape[{axis}]" if size is None or is_blank else size)
    return tuple(shape)


def _declared(graph: _graph.Graph, dims: Mapping[str, SizeRange]) -> Inputs:
    for x in graph.inputs:
        if x.shape is None or x.name in _needing_files(graph):
            problem = "has no declared shape" if x.shape is None else "decides a shape"
            raise CommandError(f"the input {x.name!r}, {x}, {problem}; {_advice(graph)}")
    arguments = [Input(x.dtype, _named_shape(x, dims)) for x in graph.inputs]
    names = (size for x in arguments for size in x.shape if isinstance(size, str))
    return Inputs(arguments, {name: dims.get(name, SizeRange(name)) for name in names})


def _given(graph: _graph.Graph, given: Inputs, dims: Mapping[str, SizeRange]) -> Inputs:
    """Return the inputs of the command. Where `--dim` gives a range for one of their sizes, that is the example."""
    if len(given.arguments) != len(graph.inputs) or given.constants:
        raise CommandError(_advice(graph))
    placed = by_place([(x.keyword, x) for x in given.arguments], [x.name for x in graph.inputs])
    if any(size.is_fixed for size in dims.values()):
        raise CommandError("the inputs that are given have all their sizes; leave out --dim, or give it a range")
    arguments, ranges = [], list(given.ranges.values())
    for declared, x in zip(graph.inputs, placed.values(), strict=True):
        decides = declared.name in graph.deciding and x.elements is not None
        if not decides and declared.name in _needing_files(graph):
            raise CommandError(f"the input {declared.name!r} decides a shape; {_advice(graph)}")
        shape = list(x.shape)
        for axis, (name, size) in enumerate(zip(_named_shape(declared, dims), x.shape, strict=False)):
            if isinstance(name, str) and name in dims and isinstance(size, int) and not decides:
                if dims[name].nearest(size) != size:
                    raise CommandError(f"the input {declared.name!r} has the size {size}, outside --dim {dims[name]}")
                shape[axis] = name
                ranges.append(dims[name]._replace(example=size))
            elif isinstance(size, str) and size in dims:
                ranges.append(dims[size])
        arguments.append(x._replace(shape=tuple(shape), decides=decides))
    return Inputs(arguments, by_name(ranges))


def inputs_of(model: gk.onnx.Model, given: Inputs, ranges: Sequence[SizeRange]) -> Inputs:
    """Return the inputs that `--input` gives or else those that the model declares, with the `ranges` of `--dim`."""
    for x in model._graph.inputs:
        if x.is_sequence:
            raise CommandError(
                f"the input {x.name!r} is a sequence, which only Python can give; see gradkiln.onnx.load"
            )
    dims = by_name(ranges)
    inputs = _given(model._graph, given, dims) if given.arguments or given.constants else _declared(model._graph, dims)
    if unknown := [name for name in dims if name not in inputs.ranges]:
        shapes = (_named_shape(x, dims) for x in model._graph.inputs)
        names = dict.fromkeys(size for shape in shapes for size in shape if isinstance(size, str))
        if unknown[0] in names:
            raise CommandError(f"the inputs that are given settle {unknown[0]}; leave out its --dim")
        raise CommandError(
            f"the model has no dimension {unknown[0]!r}; it has {', '.join(names) or 'no symbolic ones'}"
        )
    return inputs
