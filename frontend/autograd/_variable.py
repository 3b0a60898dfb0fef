"""The wrapper that programs from before PyTorch 0.4 put around tensors."""

from __future__ import annotations

from typing import Any

from gradkiln._core.pytorch import kind_of
from gradkiln._tensor import Tensor


class _EveryTensor(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor)


class Variable(metaclass=_EveryTensor):
    """Gives a tensor that shares the memory of `data`, and has no history. `volatile` is ignored."""

    def __new__(cls, data: Tensor, requires_grad: bool = False, volatile: bool = False) -> Any:
        """Return the tensor."""
        if not isinstance(data, Tensor):
            raise TypeError(f"a Variable is made from a Tensor, but got {kind_of(data)}")
        return data.detach().requires_grad_(requires_grad)
