"""The memory of PyTorch's tensors: that of a part's inputs, which must be as expected, and that of its results."""

from __future__ import annotations

import math
import sys
import weakref
from typing import Any

import torch

from gradkiln._pytorch.dynamo.geometry import Geometry

# The allocator keeps smaller blocks itself. It may hand larger ones back to the system, whose new pages are slow.
_LARGE_BYTES = 1 << 17
# A result is usually still held when the next is made, so two alternate.
_RECYCLED = 2
_CPU = torch.device("cpu")


def conformed(tensor: Any, expected: Geometry) -> Any:
    """Return the tensor if a program may read it at its address, or else a copy that it may."""
    if tensor.dtype is not expected.dtype or tensor.shape != expected.shape or not tensor.is_cpu:
        raise RuntimeError(
            f"PyTorch promised a tensor of {expected.dtype} and shape {list(expected.shape)} on the CPU, but gave one "
            f"of {tensor.dtype} and shape {list(tensor.shape)} on {tensor.device}; is an op's fake kernel wrong?"
        )
    axes = zip(expected.shape, expected.strides, tensor.stride(), strict=True)
    is_in_place = all(ours == theirs or size == 1 for size, ours, theirs in axes)
    if not math.prod(expected.shape) or (is_in_place and not tensor.is_neg() and tensor.data_ptr()):
        return tensor
    if not tensor._is_zerotensor() and not tensor.data_ptr():
        raise RuntimeError(f"the storage of a tensor of shape {list(tensor.shape)} has been freed")
    once = tuple(slice(None if stride else 1) for stride in expected.strides)
    copy = torch.empty_strided(expected.shape, expected.strides, dtype=expected.dtype, device=_CPU)
    copy[once].copy_(tensor.detach()[once])
    return copy


def _references(storage: Any) -> tuple[int, int, int]:
    return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage), weakref.getweakrefcount(storage)


class _Block:
    """A storage of PyTorch's, which a result has had or still has."""

    __slots__ = ("_address", "_when_free", "nbytes", "storage")

    def __init__(self, nbytes: int) -> None:
        self.storage = torch.UntypedStorage(nbytes, device=_CPU)
        self.nbytes = nbytes
        self._address = self.storage.data_ptr()
        self._when_free = _references(self.storage)

    def is_free(self) -> bool:
        """Whether nothing else refers to it, and nothing has resized it or shared it with another process."""
        if _references(self.storage) != self._when_free:
            return False
        return bool(self.storage.data_ptr() == self._address and self.storage.resizable())


class Results:
    """Makes the tensors for one result of a part. They are ordinary ones, whose large storages are used again.

    If the user never sees them, they `may_have_room` to spare, and so serve many sizes.
    """

    def __init__(self, *, may_have_room: bool) -> None:
        self._may_have_room = may_have_room
        self._blocks: list[_Block] = []

    def take(self, geometry: Geometry) -> Any:
        """Return a tensor whose memory nothing else refers to."""
        dtype, shape, strides, offset, nbytes = geometry
        if nbytes < _LARGE_BYTES and not offset:
            return torch.empty_strided(shape, strides, dtype=dtype, device=_CPU)
        # No other thread finds the blocks until one of them has its tensor.
        blocks, self._blocks = self._blocks, []
        most = 2 * nbytes if self._may_have_room else nbytes
        for block in blocks:
            if nbytes <= block.nbytes <= most and block.is_free():
                break
        else:
            block = _Block(nbytes)
            blocks = [block, *[old for old in blocks if old.nbytes >= nbytes][: _RECYCLED - 1]]
        tensor = torch.empty(0, dtype=dtype, device=_CPU).set_(block.storage, offset, shape, strides)
        self._blocks = blocks
        return tensor
