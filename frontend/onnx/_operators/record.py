"""What a translation's signature says about its operator.

Inputs are positional, and attributes go by name; one that later opsets made an input is both. An annotation below says
how an input is used, `Literal` lists the supported values of an attribute, and `DType` marks an element type. A
translation that has a parameter `opset` or `outputs` is told the model's opset, or how many outputs the node has.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

from gradkiln._ops.arguments import wrap_dim
from gradkiln._tensor import Tensor
from gradkiln.ir.types import Array, DType, TensorType
from gradkiln.onnx._graph import Use
from gradkiln.onnx._size_arrays import SizeArray

Statistic = Annotated[Tensor, Use.STATISTIC]
Either = Annotated[Tensor | Array, Use.EITHER]
Known = Annotated[Array, Use.KNOWN]
Sizes = Annotated[SizeArray | Array, Use.SIZES]
Ints = Annotated[list[int], Use.INTS]
Typed = Annotated[TensorType, Use.TYPE]
Translations = dict[str, Callable[..., Any]]

_CONTEXT = frozenset({"opset", "outputs"})


class Operator(NamedTuple):
    """A translation, and what its signature says. The last of `uses` also applies to any further inputs."""

    translate: Callable[..., Any]
    uses: tuple[Use, ...]
    attributes: frozenset[str]
    choices: Mapping[str, tuple[Any, ...]]
    element_types: frozenset[str]
    context: frozenset[str]


def _parts(hint: Any) -> Iterator[Any]:
    yield hint
    for argument in get_args(hint):
        yield from _parts(argument)


def operator(translate: Callable[..., Any]) -> Operator:
    """Read a translation's signature. A function of the API has only tensors as inputs."""
    parameters = inspect.signature(translate).parameters
    is_own = translate.__module__.startswith(__package__)
    hints = get_type_hints(translate, include_extras=True) if is_own else {}
    parts = {name: list(_parts(hints.get(name))) for name in parameters}
    inputs = (name for name, parameter in parameters.items() if parameter.kind is not parameter.KEYWORD_ONLY)
    return Operator(
        translate,
        uses=tuple(next((part for part in parts[name] if isinstance(part, Use)), Use.TENSOR) for name in inputs),
        attributes=frozenset(parameters if is_own else ()) - _CONTEXT,
        choices={name: get_args(part) for name in parameters for part in parts[name] if get_origin(part) is Literal},
        element_types=frozenset(name for name in parameters if DType in parts[name]),
        context=_CONTEXT.intersection(parameters),
    )


def axes_of(axes: list[int] | None, rank: int) -> list[int]:
    """Return the axes that are listed, counted from the front, or else all."""
    found = list(range(rank)) if axes is None else [wrap_dim(axis, rank) for axis in axes]
    if len(set(found)) != len(found) or (found and not rank):
        raise IndexError(f"the axes {axes} do not fit a tensor of {rank} dimensions")
    return found
