"""What a name in a graph stands for while the graph runs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from gradkiln._core.data_sizes import size_from
from gradkiln._core.tensors import read, shape_of
from gradkiln._ops.creation import full, tensor
from gradkiln._ops.rearranging import stack
from gradkiln._tensor import Tensor
from gradkiln.ir.types import Array, TensorType, dtype_of
from gradkiln.onnx._operators.record import Unrounded
from gradkiln.onnx._size_arrays import SizeArray, array_of_sizes


@dataclass(frozen=True, eq=False)
class TensorSequence:
    """ONNX's sequence. It holds its elements or, so that their number may vary, one tensor whose rows they are."""

    held: tuple[Value, ...] | Tensor

    def elements(self) -> tuple[Value, ...]:
        """Return the elements, which fixes their number."""
        return self.held.unbind(0) if isinstance(self.held, Tensor) else self.held

    def rows(self) -> Tensor:
        """Return the elements as one tensor. They must have one shape."""
        return self.held if isinstance(self.held, Tensor) else stack(list(map(as_tensor, self.held)))


# An optional is its element, or None.
Value: TypeAlias = Tensor | Array | SizeArray | Unrounded | TensorSequence | None


def _refusal(value: TensorSequence | None) -> TypeError:
    return TypeError(f"expected a tensor, but got {'an empty optional' if value is None else 'a sequence'}")


def type_of(value: Value) -> TensorType:
    """Return the type of a value that stands for a tensor."""
    if value is None or isinstance(value, TensorSequence):
        raise _refusal(value)
    if isinstance(value, Unrounded):
        return TensorType(value.dtype, shape_of(value.tensor))
    if isinstance(value, Tensor):
        return TensorType(value.dtype, shape_of(value))
    return TensorType(value.dtype if isinstance(value, SizeArray) else dtype_of(value.dtype), value.shape)


def as_tensor(value: Value) -> Tensor:
    """Return the tensor that a value stands for."""
    if value is None or isinstance(value, TensorSequence):
        raise _refusal(value)
    if isinstance(value, SizeArray):
        return value.tensor()
    if not isinstance(value, np.ndarray):
        return value if isinstance(value, Tensor) else value.tensor.to(value.dtype)
    # An axis that is only broadcast is stored once.
    once = value[(*(slice(None) if stride else slice(1) for stride in value.strides), ...)]
    if once.size == 1:
        return full((), once.item(), dtype=dtype_of(value.dtype)).expand(value.shape)
    return tensor(once).expand(value.shape)


def as_tree(value: Value) -> Any:
    """Return a value as the rest of gradkiln takes it: a tensor, a list of them, or None."""
    if isinstance(value, TensorSequence):
        return list(map(as_tensor, value.elements()))
    return None if value is None else as_tensor(value)


def from_tree(tree: Any) -> Value:
    """Undo `as_tree`."""
    value: Value = TensorSequence(tuple(tree)) if isinstance(tree, list) else tree
    return value


def sizes_from(x: Tensor, name: str) -> SizeArray | Array:
    """Return the elements of a small tensor of integers as sizes that come from data. None may be negative."""
    sizes = [size_from(read(element), f"the size in {name!r}") for element in x.flatten().unbind(0)]
    return array_of_sizes(sizes, shape_of(x), x.dtype)
