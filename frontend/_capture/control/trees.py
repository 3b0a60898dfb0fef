"""The nested containers that bodies take and give, as flat lists of tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from gradkiln._core.pytorch import kind_of
from gradkiln._core.pytree import children, is_container, tree_map
from gradkiln._core.tensors import impl_of
from gradkiln._ops.arguments import is_number
from gradkiln._ops.creation import tensor
from gradkiln._tensor import Tensor
from gradkiln.ir.layout import same_type
from gradkiln.ir.types import TensorType

# One trip of a scan: from the carried tensors and the rows, to the next carried tensors and the outputs.
Step = Callable[[list[Tensor], list[Tensor]], tuple[list[Tensor], list[Tensor]]]


def _agree(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if type(a) is _Leaf:
        return same_type(a.type, b.type) and a.device == b.device
    if not is_container(a):
        return bool(a == b)
    ours, theirs = children(a), children(b)
    return list(ours) == list(theirs) and all(map(_agree, ours.values(), theirs.values()))


class _Leaf:
    def __init__(self, type: TensorType, device: str) -> None:
        self.type, self.device = type, device

    def __repr__(self) -> str:
        return str(self.type) if self.device == "cpu" else f"{self.type} on {self.device}"


class Tree:
    """Some containers with the types of their tensors, which `flatten` has taken out."""

    def __init__(self, skeleton: Any) -> None:
        self._skeleton = skeleton

    def filled(self, tensors: Iterable[Tensor]) -> Any:
        """Return new containers that hold these tensors."""
        remaining = iter(tensors)
        return tree_map(lambda leaf: next(remaining) if type(leaf) is _Leaf else leaf, self._skeleton, copies_all=True)

    def agrees_with(self, other: Tree) -> bool:
        """Whether both have the same containers, types and constants. Sizes that are equal in this call are tied."""
        return _agree(self._skeleton, other._skeleton)

    def __str__(self) -> str:
        return repr(self._skeleton)


def flatten(obj: Any, what: str) -> tuple[list[Tensor], Tree]:
    """Take the tensors out of `what`. A number becomes a tensor, and None and strings stay."""
    tensors: list[Tensor] = []

    def take(leaf: Any) -> Any:
        if leaf is None or type(leaf) is str:
            return leaf
        if not isinstance(leaf, Tensor) and not is_number(leaf):
            raise TypeError(f"{what} may hold tensors, numbers, strings and None, but not {kind_of(leaf)}")
        tensors.append(leaf if isinstance(leaf, Tensor) else tensor(leaf))
        impl = impl_of(tensors[-1])
        return _Leaf(impl.type, impl.storage.device)

    tree = Tree(tree_map(take, obj, copies_all=True))
    return tensors, tree
