"""What a translation's signature says about its operator.

Inputs are positional, and attributes go by name; one that later opsets made an input is both. An annotation below says
how an input is used, `Literal` lists the supported values of an attribute, and `DType` marks an element type. A
translation that has a parameter `opset` or `outputs` is told the model's opset, or how many outputs the node has.
`_nibbles.py` fills in `nibbles` and `packed`. An input that is annotated `None` is not supported.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from types import NoneType
from typing import Annotated, Any, Literal, NamedTuple, Protocol, TypeVar, get_args, get_origin, get_type_hints

from gradkiln._ops.arguments import wrap_dim
from gradkiln._tensor import Tensor
from gradkiln.ir.types import Array, DType, TensorType
from gradkiln.onnx._graph import Body, Use
from gradkiln.onnx._size_arrays import SizeArray

Statistic = Annotated[Tensor, Use.STATISTIC]
Stored = Annotated[Tensor, Use.STORED]
Either = Annotated[Tensor | Array, Use.EITHER]
Table = Annotated[Tensor | Array, Use.TABLE]
Known = Annotated[Array, Use.KNOWN]
Sizes = Annotated[SizeArray | Array, Use.SIZES]
Ints = Annotated[list[int], Use.INTS]
Axes = Annotated[list[int], Use.AXES]
Bounds = Annotated[list[Any], Use.BOUNDS]
Decision = Annotated[SizeArray | Array | Tensor, Use.DECISION]
Selection = Annotated[Array | Tensor, Use.SELECTION]
Typed = Annotated[TensorType, Use.TYPE]
Translations = dict[str, Callable[..., Any]]

_CONTEXT = frozenset({"opset", "outputs", "nibbles", "packed"})
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Unrounded(NamedTuple):
    """A value of a narrow float type, not yet rounded to it."""

    tensor: Tensor
    dtype: DType


def unrounded(x: Tensor, dtype: DType) -> Tensor | Unrounded:
    """Return a result in float32 as a value of `dtype`."""
    return Unrounded(x, dtype) if dtype.is_narrow else x.to(dtype)


class Subgraph(Protocol):
    """An attribute that is a graph, with the values that are around it. `advice` says how else it might compile."""

    graph: Body
    advice: str

    def __call__(self, *inputs: Any) -> list[Any]:
        """Run the graph."""

    def decides(self, place: int) -> bool:
        """Whether an input decides a shape."""


class Operator(NamedTuple):
    """A translation, and what its signature says. The last of `uses` also applies to any further inputs."""

    translate: Callable[..., Any]
    uses: tuple[Use, ...]
    attributes: frozenset[str]
    choices: Mapping[str, tuple[Any, ...]]
    element_types: frozenset[str]
    context: frozenset[str]
    lacking_inputs: Mapping[int, str]
    # The inputs and the attributes that a node must have.
    required_inputs: Mapping[int, str]
    required_attributes: frozenset[str]
    most_inputs: float


def _parts(hint: Any) -> Iterator[Any]:
    yield hint
    for argument in get_args(hint):
        yield from _parts(argument)


def passes_attributes_to(other: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Say that the `**attributes` of a translation are those that `other` takes by name."""

    def mark(translate: _Function) -> _Function:
        vars(translate)["passes_to"] = other
        return translate

    return mark


def _parameters(translate: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Return the parameters, with their annotations evaluated. A function of the API has only tensors as inputs."""
    is_own = translate.__module__.startswith(__package__)
    hints = get_type_hints(translate, include_extras=True) if is_own else {}
    found = {name: p.replace(annotation=hints.get(name)) for name, p in inspect.signature(translate).parameters.items()}
    if other := getattr(translate, "passes_to", None):
        del found["attributes"]
        found |= {name: p for name, p in _parameters(other).items() if p.kind is p.KEYWORD_ONLY}
    return found


def operator(translate: Callable[..., Any], *, is_standard: bool) -> Operator:
    """Read a translation's signature. For an operator of another domain, `opset` is an attribute like any other."""
    parameters = _parameters(translate)
    context = _CONTEXT if is_standard else _CONTEXT - {"opset"}
    parts = {name: list(_parts(parameter.annotation)) for name, parameter in parameters.items()}
    inputs = [name for name, parameter in parameters.items() if parameter.kind is not parameter.KEYWORD_ONLY]
    variadic = [name for name, parameter in parameters.items() if parameter.kind is parameter.VAR_POSITIONAL]
    required = {name for name, p in parameters.items() if p.default is p.empty and NoneType not in parts[name]}
    return Operator(
        translate,
        uses=tuple(next((part for part in parts[name] if isinstance(part, Use)), Use.TENSOR) for name in inputs),
        attributes=frozenset(parameters if translate.__module__.startswith(__package__) else ()) - context,
        choices={name: get_args(part) for name in parameters for part in parts[name] if get_origin(part) is Literal},
        element_types=frozenset(name for name in parameters if DType in parts[name]),
        context=context.intersection(parameters),
        lacking_inputs={place: name for place, name in enumerate(inputs) if parts[name] == [NoneType]},
        required_inputs={place: name for place, name in enumerate(inputs) if name in required},
        required_attributes=frozenset(required.difference(inputs, context)),
        most_inputs=math.inf if variadic else len(inputs),
    )


def axes_of(axes: list[int] | None, rank: int) -> list[int]:
    """Return the axes that are listed, counted from the front, or else all."""
    found = list(range(rank)) if axes is None else [wrap_dim(axis, rank) for axis in axes]
    if len(set(found)) != len(found) or (found and not rank):
        raise IndexError(f"the axes {axes} do not fit a tensor of {rank} dimensions")
    return found
