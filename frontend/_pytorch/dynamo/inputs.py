"""The inputs of a graph that it has captured."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import fx, nn


class Input(NamedTuple):
    """An attribute of the graph, or an argument."""

    name: str
    has_fixed_sizes: bool


def attributes_of(module: nn.Module) -> dict[str, Any]:
    """Return the tensors that Dynamo has put in the graph itself, such as an optimizer's parameters and state."""
    parameters, buffers = module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False)
    return {**dict(parameters), **dict(buffers)}


def inputs_of(module: nn.Module, examples: Sequence[Any]) -> list[Input]:
    """Describe the inputs as AOTAutograd has them: first the attributes, and then the arguments of a call."""
    attributes = [Input(_readable(name), has_fixed_sizes=True) for name in attributes_of(module)]
    if isinstance(module, fx.GraphModule):
        return [*attributes, *map(_described, module.graph.find_nodes(op="placeholder"))]
    # It wraps a graph that takes lists, as those of compiled autograd do.
    return [*attributes, *(Input(f"input_{n}", has_fixed_sizes=False) for n in range(len(examples)))]


def _described(placeholder: fx.Node) -> Input:
    is_symbolic = getattr(placeholder.meta.get("example_value"), "_has_symbolic_sizes_strides", True)
    return Input(_readable(placeholder.name), has_fixed_sizes=not is_symbolic)


def _readable(name: str) -> str:
    """Shorten Dynamo's name of an input, such as `l_self_modules_head_parameters_bias_`."""
    for noise in ("_modules_", "_parameters_", "_buffers_"):
        name = name.replace(noise, ".")
    return name.removeprefix("l_").removesuffix("_")
