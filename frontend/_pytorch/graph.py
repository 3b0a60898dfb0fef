"""A graph of ATen ops as plain data, which can be run, copied and pickled without PyTorch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gradkiln.ir.graph import Location
from gradkiln.ir.types import DType


@dataclass(frozen=True)
class Symbol:
    """A number that each call gives, most often as a size of an input."""

    name: str


@dataclass(frozen=True)
class Formula:
    """A number that follows from symbols. `function` is a key of `formulas.FUNCTIONS`."""

    function: str
    operands: tuple[Number, ...]


Number = bool | int | float | Symbol | Formula


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor, as PyTorch has inferred it."""

    dtype: DType
    shape: tuple[Number, ...]
    strides: tuple[Number, ...]

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)


@dataclass(frozen=True, eq=False)
class Node:
    """A call of the overload `op`, such as `add.Tensor`, with every argument of its schema.

    An argument is a `Value`, a `Number`, a constant or a list of those. `results` are flat, and None where there is no
    tensor.
    """

    op: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    results: tuple[Value | None, ...]
    location: Location | None = None


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in the order in which they run. They may write to tensors, as in PyTorch."""

    inputs: tuple[Value | Number | None, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Any, ...]
