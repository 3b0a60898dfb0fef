"""Tensors that a module trains."""

from __future__ import annotations

from gradkiln._core.tensors import detached
from gradkiln._ops.creation import empty
from gradkiln._tensor import Tensor

__all__ = ["Parameter"]


class Parameter(Tensor):
    """A leaf that shares the memory of `data`, and that a module lists once it is assigned as an attribute."""

    __slots__ = ()

    # A trace takes its sizes as fixed.
    _is_parameter = True

    def __init__(self, data: Tensor | None = None, requires_grad: bool = True) -> None:
        self._impl = detached(empty(0) if data is None else data)._impl
        self.requires_grad_(requires_grad)

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"
