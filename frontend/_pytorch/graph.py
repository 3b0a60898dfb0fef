"""A graph of ATen ops as plain data, which can be run, copied and pickled without PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gradkiln.ir.graph import Location
from gradkiln.ir.types import DType


@dataclass(frozen=True)
class Symbol:
    """A number that each call gives, most often as a size of an input."""

    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Formula:
    """A number that follows from symbols. `function` is a key of `formulas.FUNCTIONS`."""

    function: str
    operands: tuple[Number, ...]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Formula) or (self.function, self.operands) != (other.function, other.operands):
            return False
        # `2 * n` is not `2.0 * n`.
        return list(map(type, self.operands)) == list(map(type, other.operands))

    def __hash__(self) -> int:
        return hash((self.function, self.operands))

    def __str__(self) -> str:
        return f"{self.function}({', '.join(map(str, self.operands))})"


Number = bool | int | float | Symbol | Formula


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor, as PyTorch has inferred it. The tensor that stands for it need not have its strides and offset."""

    dtype: DType
    shape: tuple[Number, ...]
    strides: tuple[Number, ...]
    offset: Number = 0

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)


def leaves(arguments: Iterable[Any]) -> Iterator[Any]:
    """Yield arguments, with the items of each list in its place."""
    for argument in arguments:
        if isinstance(argument, list):
            yield from leaves(argument)
        else:
            yield argument


def values_in(arguments: Iterable[Any]) -> list[Value]:
    """Return the tensors among some arguments."""
    return [leaf for leaf in leaves(arguments) if type(leaf) is Value]


@dataclass(frozen=True, eq=False)
class Gradient:
    """PyTorch's derivative of `op`, with an entry for each tensor that the op takes.

    A graph takes those tensors, the op's results, and the gradients of the results at the places `differentiable`. None
    stands for no gradient, and a text says why there is no graph. One that `is_final` has no gradient in its turn.
    """

    op: str
    by_input: tuple[Graph | str | None, ...]
    differentiable: tuple[int, ...]
    is_final: bool = False


@dataclass(frozen=True, eq=False)
class Node:
    """A call of the overload `op`, such as `add.Tensor`, with every argument of its schema.

    - An argument is a `Value`, a `Number`, a constant or a list of those.
    - `results` are flat, and None where there is no tensor. They define any symbols that are new in them.
    - A node `is_fresh` if its results share no memory with its arguments.
    - `grad_enabled` is the mode of a region such as `no_grad`, and None outside any.
    - `origin` is the model's own op, if this is one of those that it was expanded to.
    """

    op: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    results: tuple[Value | Number | None, ...]
    location: Location | None = None
    is_fresh: bool = False
    grad_enabled: bool | None = None
    origin: str = ""

    @functools.cached_property
    def operands(self) -> list[Value]:
        """The tensors that the node reads or writes."""
        return values_in((*self.args, *self.kwargs.values()))


class Arrangement(NamedTuple):
    """How PyTorch lays out a tensor whose place in memory can be seen.

    `order` has its axes from the longest stride to the shortest, or is None if its strides leave gaps or overlap.
    """

    order: tuple[int, ...] | None
    is_written: bool


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in the order in which they run. They may write to tensors, as in PyTorch.

    `names` are what errors call the inputs. An input that is None is not used.
    """

    inputs: tuple[Value | Number | None, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Any, ...]
    names: tuple[str, ...] = ()
    arrangements: Mapping[Value, Arrangement] = field(default_factory=dict)

    @functools.cached_property
    def last_readers(self) -> dict[Value, Node | None]:
        """For each tensor that is used, the node after which it can be freed, or None for an output."""
        readers: dict[Value, Node | None] = {value: node for node in self.nodes for value in node.operands}
        return readers | dict.fromkeys(values_in(self.outputs))
