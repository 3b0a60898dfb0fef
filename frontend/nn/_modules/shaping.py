"""Layers that change at most the shape of their input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradkiln._ops.arguments import integers, wrap_dim
from gradkiln._tensor import Tensor
from gradkiln.nn._modules.configured import Configured
from gradkiln.nn._modules.module import Module


class Identity(Module):
    """Returns its input. Any arguments are ignored."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Tensor) -> Tensor:
        """Return `input`."""
        return input


class Flatten(Configured):
    """Merges a range of dimensions, by default all but the first."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim = start_dim
        self.end_dim = end_dim

    def forward(self, input: Tensor) -> Tensor:
        """Flatten `input`."""
        return input.flatten(self.start_dim, self.end_dim)


class Unflatten(Configured):
    """Splits one dimension into several, of which one size may be -1."""

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        super().__init__()
        if not isinstance(unflattened_size, Sequence):
            raise TypeError(f"unflattened_size must be a sequence of sizes, but got {unflattened_size!r}")
        self.dim = dim
        self.unflattened_size = integers([unflattened_size])

    def forward(self, input: Tensor) -> Tensor:
        """Return a view of `input`."""
        axis = wrap_dim(self.dim, input.ndim)
        return input.view(*input.shape[:axis], *self.unflattened_size, *input.shape[axis + 1 :])
