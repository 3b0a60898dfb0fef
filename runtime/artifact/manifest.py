"""What an artifact says about its entry points and its state."""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta, Struct

from gradkiln.ir.types import MAX_BYTES, TensorType
from gradkiln.runtime.artifact.container import Size, Sizes, checked_type
from gradkiln.runtime.flow import Flow
from gradkiln.runtime.program import Step
from gradkiln.runtime.size_program import SizeProgram


class Tree(Struct, frozen=True, omit_defaults=True):
    """The structure of arguments or of a result. `text` is a value, or a named tuple's name, and `keys` are JSON.

    A `number` is an integer that varies from call to call. Like a tensor, it has a port.
    """

    kind: Literal["tensor", "number", "value", "tuple", "list", "dict"]
    items: tuple[Tree, ...] = ()
    keys: tuple[str, ...] = ()
    text: str = ""


class Axis(Struct, frozen=True, omit_defaults=True):
    """The axis of a port with this `number` varies: from `lowest` to `highest`, by `step`. `name` is for people."""

    number: Size
    name: str
    lowest: Size
    highest: Size
    step: Annotated[int, Meta(ge=1, le=MAX_BYTES)]
    # What stands for it in the entry's size programs.
    size: int = 0
    # Only running the call tells the size of such an axis of an output. The port's `shape` has a guess.
    from_data: bool = False


class Port(Struct, frozen=True, omit_defaults=True):
    """A tensor that goes into a call or comes out. `shape` is that in the example call, and `axes` vary.

    An input that `is_number` is an integer. It has no elements, and the size of its one axis is its value.
    """

    name: str
    dtype: str
    shape: Sizes
    written: bool = False
    axes: tuple[Axis, ...] = ()
    is_number: bool = False

    @property
    def is_sized_by_data(self) -> bool:
        """Whether only running the call tells the shape."""
        return any(axis.from_data for axis in self.axes)

    @property
    def type(self) -> TensorType:
        """The element type and shape of the example's elements."""
        return checked_type(self.dtype, (*self.shape, 0) if self.is_number else self.shape)


class Source(Struct, frozen=True):
    """Where a call finds a symbol: the varying axis of an input, which is `step * symbol + constant`."""

    input: Size
    axis: Size
    constant: Annotated[int, Meta(ge=-MAX_BYTES, le=MAX_BYTES)]


class Binding(Struct, frozen=True):
    """Where an input of the graph lies: `offset` bytes into the argument, block of state or constant with `number`.

    An argument whose axes vary is bound whole, and its `nbytes` are the example's. Its last binding has its very type.
    """

    kind: Literal["argument", "state", "constant"]
    number: Size
    offset: Size
    nbytes: Size


class Entry(Struct, frozen=True, omit_defaults=True):
    """An entry point. The ports follow the order of the tensors in the trees, and there are steps for each target.

    If any size varies there is a size program for each too, to which the negative sizes in the other fields refer.
    With branches, loops or sizes from data, each has a flow.
    """

    name: str
    arguments: Tree
    inputs: tuple[Port, ...]
    result: Tree
    outputs: tuple[Port, ...]
    bindings: tuple[Binding, ...]
    writes_state: bool
    arena_bytes: int = 0
    steps: dict[str, tuple[Step, ...]] = {}
    symbols: tuple[Source, ...] = ()
    sizes: dict[str, SizeProgram] = {}
    work: dict[str, int] = {}
    # What the size programs require beyond the ranges of the axes, for people.
    requirements: tuple[str, ...] = ()
    flows: dict[str, Flow] = {}

    def binding_of(self, number: int) -> int | None:
        """Return the place of the last binding of an argument."""
        places = [place for place, b in enumerate(self.bindings) if (b.kind, b.number) == ("argument", number)]
        return places[-1] if places else None


class View(Struct, frozen=True):
    """A named tensor within a block of state. Strides and the offset count elements."""

    block: Size
    shape: Sizes
    strides: Sizes
    offset: Size


class Zeros(Struct, frozen=True):
    """A block of state whose bytes are all 0, and are left out of the file."""

    dtype: str
    shape: Sizes


class Manifest(Struct, frozen=True, omit_defaults=True):
    """`blocks` name the stored state, and `views` the tensors that users see in it."""

    producer: str
    targets: tuple[str, ...]
    entries: tuple[Entry, ...]
    blocks: tuple[str, ...]
    views: dict[str, View]
    frozen: tuple[str, ...]
    # The parameters and buffers that no entry point needs.
    unused: tuple[str, ...]
    # For each group of each optimizer, the view that is its learning rate, if there is one.
    rates: tuple[str | None, ...]
    constants: Size
    zeros: dict[str, Zeros] = {}
