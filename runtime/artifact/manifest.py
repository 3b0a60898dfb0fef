"""What an artifact says about its entry points and its state."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from gradkiln.ir.types import TensorType
from gradkiln.runtime.artifact.container import Size, Sizes, checked_type
from gradkiln.runtime.program import Step


class Tree(Struct, frozen=True, omit_defaults=True):
    """The structure of arguments or of a result. `text` is a value, or a named tuple's name, and `keys` are JSON."""

    kind: Literal["tensor", "value", "tuple", "list", "dict"]
    items: tuple[Tree, ...] = ()
    keys: tuple[str, ...] = ()
    text: str = ""


class Port(Struct, frozen=True):
    """A tensor that goes into a call or comes out."""

    name: str
    dtype: str
    shape: Sizes
    written: bool = False

    @property
    def type(self) -> TensorType:
        """The element type and shape."""
        return checked_type(self.dtype, self.shape)


class Binding(Struct, frozen=True):
    """Where an input of the graph lies: `offset` bytes into the argument, block of state or constant with `number`."""

    kind: Literal["argument", "state", "constant"]
    number: Size
    offset: Size
    nbytes: Size


class Entry(Struct, frozen=True):
    """An entry point. The ports follow the order of the tensors in the trees, and there are steps for each target."""

    name: str
    arguments: Tree
    inputs: tuple[Port, ...]
    result: Tree
    outputs: tuple[Port, ...]
    bindings: tuple[Binding, ...]
    writes_state: bool
    arena_bytes: Size = 0
    steps: dict[str, tuple[Step, ...]] = {}


class View(Struct, frozen=True):
    """A named tensor within a block of state. Strides and the offset count elements."""

    block: Size
    shape: Sizes
    strides: Sizes
    offset: Size


class Manifest(Struct, frozen=True):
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
