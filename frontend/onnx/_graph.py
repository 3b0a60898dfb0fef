"""An ONNX graph as plain data, with no protobuf in it."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradkiln.ir.types import Array, DType


class Use(enum.Enum):
    """What an operator needs of an input."""

    TENSOR = enum.auto()
    STATISTIC = enum.auto()  # a tensor that is not trained, such as a running mean
    EITHER = enum.auto()  # likewise, but passed as an array if it is one constant number
    KNOWN = enum.auto()  # an array, which must be constant while tracing
    INTS = enum.auto()  # likewise, as a list of integers, which may be symbolic or come from data
    TYPE = enum.auto()  # only the shape and the element type
    SIZES = enum.auto()  # as `KNOWN`, but the elements may be symbolic
    STORED = enum.auto()  # as `STATISTIC`, but narrow data that must stay so: it is not widened, nor its node folded
    TABLE = enum.auto()  # as `STATISTIC`, but passed as an array if it is constant
    DECISION = enum.auto()  # as `SIZES`, but passed as a tensor if it is data
    SELECTION = enum.auto()  # likewise, and also if it follows from symbolic sizes
    AXES = enum.auto()  # as `INTS`, but never from data
    BOUNDS = enum.auto()  # as `INTS`, but data is a list of tensors, and may be negative
    VALUE = enum.auto()  # as it is, which may be a sequence or an empty optional


class Node(NamedTuple):
    """One application of an operator. An input or an output that is left out has an empty name.

    A pickled `Model` holds these fields by position, so they must stay as they are.
    """

    op: str
    name: str
    inputs: tuple[str, ...]
    uses: tuple[Use, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    same_type: tuple[frozenset[int], frozenset[int]]

    @property
    def same_type_inputs(self) -> frozenset[int]:
        """The positions of the inputs that, by the operator's schema, have its first output's type."""
        return self.same_type[0]

    @property
    def same_type_outputs(self) -> frozenset[int]:
        """The positions of the outputs that have that type."""
        return self.same_type[1]

    @property
    def branches(self) -> list[Body]:
        """The graphs within this node."""
        return [value for value in self.attributes.values() if isinstance(value, Body)]

    def reads(self) -> Iterator[tuple[str, Use]]:
        """Yield each value that the node or its branches read."""
        yield from zip(self.inputs, self.uses, strict=True)
        for branch in self.branches:
            yield from branch.reads()

    def __str__(self) -> str:
        return f"the {self.op} node {self.name!r}"


class Body(NamedTuple):
    """Nodes in order, the constants that they read, the values that they are run for, and those that a loop gives."""

    nodes: Sequence[Node]
    constants: Mapping[str, Array]
    outputs: tuple[str, ...]
    inputs: tuple[str, ...] = ()

    def reads(self) -> Iterator[tuple[str, Use]]:
        """Yield each value that is read, and how."""
        for node in self.nodes:
            yield from node.reads()
        yield from ((name, Use.TENSOR) for name in self.outputs)

    def walk(self) -> Iterator[Node]:
        """Yield the nodes, with those of the graphs within them."""
        for node in self.nodes:
            yield node
            for branch in node.branches:
                yield from branch.walk()


class Input(NamedTuple):
    """An input as the model declares it. A size may be a symbol, or None if unknown. The shape may be None too."""

    name: str
    dtype: DType
    shape: tuple[int | str | None, ...] | None
    is_sequence: bool = False
    is_optional: bool = False

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if size is None else str(size) for size in self.shape]
        text = f"{self.dtype.name}[{', '.join(sizes)}]"
        text = f"list[{text}]" if self.is_sequence else text
        return f"{text} | None" if self.is_optional else text


class Weight(NamedTuple):
    """An initializer that the module holds, and its path there."""

    path: str
    dtype: DType
    is_trained: bool


# With slots, a compiled function's guards see one object and nothing within it.
@dataclass(frozen=True, slots=True, eq=False)
class Graph:
    """A whole model but for the elements of its weights. `deciding` names the inputs that decide a shape."""

    inputs: tuple[Input, ...]
    weights: Mapping[str, Weight]
    body: Body
    deciding: frozenset[str]
