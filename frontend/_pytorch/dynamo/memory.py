"""The memory of PyTorch's tensors: that of a part's inputs, which must be as expected, and that of its results."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards

from gradkiln._pytorch.dynamo import nodes
from gradkiln._pytorch.dynamo.geometry import Geometry

# The allocator keeps smaller blocks itself. It may hand larger ones back to the system, whose new pages are slow.
_LARGE_BYTES = 1 << 17
# A result is usually still held when the next is made, so two alternate.
_RECYCLED = 2
_CPU = torch.device("cpu")


def through_real_views(run: Callable[..., list[Any]], graph: Any) -> Callable[..., list[Any]]:
    """Let a part, which has each complex tensor as its `view_as_real`, take and give those of its FX graph."""
    (output,) = graph.find_nodes(op="output")
    taken = [nodes.is_complex(node) for node in graph.find_nodes(op="placeholder") if nodes.is_tensor(node)]
    given = list(map(nodes.is_complex, output.args[0]))

    def converted(values: tuple[Any, ...], tensors: Sequence[Any]) -> list[Any]:
        pairs = zip(tensors, taken, strict=True)
        results = run(values, [torch.view_as_real(x.resolve_conj()) if is_complex else x for x, is_complex in pairs])
        pairs = zip(results, given, strict=True)
        # Autograd forbids writes to a view that is made within a Function, and does not take a detached one for that.
        return [torch.view_as_complex(x).detach() if is_complex else x for x, is_complex in pairs]

    return converted if any(taken + given) else run


class Inputs:
    """Checks that a part's tensors lie as its programs expect, at some values of the symbols.

    Dynamo's guards are not enough. They take an optimizer's tensors and the keys of a dict on trust, and say nothing of
    what a custom op or a hook has made.
    """

    def __init__(self, expected: Sequence[Geometry], names: Sequence[str]) -> None:
        self._expected, self._names = expected, names
        # It finds in one native call that tensors are like the last which needed no copy.
        self._guard: Any = None

    def copies(self, tensors: Sequence[Any], addresses: Sequence[int]) -> dict[int, Any]:
        """Return a copy, by its place, of each tensor that a program may not read at its address."""
        # A tensor without an address is empty, or stands for zeros, or has been freed.
        if self._guard and self._guard.check(*tensors) and 0 not in addresses:
            return {}
        copies = {}
        for place, (tensor, expected) in enumerate(zip(tensors, self._expected, strict=True)):
            is_exact = tensor.stride() == expected.strides and tensor.shape == expected.shape
            if (
                is_exact
                and tensor.dtype is expected.dtype
                and tensor.is_cpu
                and addresses[place]
                and not tensor.is_neg()
            ):
                continue
            if (copy := _conformed(tensor, expected, self._names[place])) is not tensor:
                copies[place] = copy
        if not copies:
            self._guard = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        return copies


def _conformed(tensor: Any, expected: Geometry, name: str) -> Any:
    """Return the tensor if it differs only in strides that do not matter, or else a copy that is as expected."""
    if tensor.dtype is not expected.dtype or tensor.shape != expected.shape or not tensor.is_cpu:
        raise RuntimeError(
            f"the graph was compiled for {name} as {expected.dtype}{list(expected.shape)} on the CPU, but that is "
            f"{tensor.dtype}{list(tensor.shape)} on {tensor.device}. If it has been converted since, call "
            "torch.compiler.reset(). If a custom op has made it, that op's fake kernel is wrong"
        )
    axes = zip(expected.shape, expected.strides, tensor.stride(), strict=True)
    is_in_place = all(ours == theirs or size == 1 for size, ours, theirs in axes)
    if not math.prod(expected.shape) or (is_in_place and not tensor.is_neg() and tensor.data_ptr()):
        return tensor
    if not tensor._is_zerotensor() and not tensor.data_ptr():
        raise RuntimeError(f"the storage of {name} has been freed")
    once = tuple(slice(None if stride else 1) for stride in expected.strides)
    copy = torch.empty_strided(expected.shape, expected.strides, dtype=expected.dtype, device=_CPU)
    copy[once].copy_(tensor.detach()[once])
    return copy


def _references(storage: Any) -> tuple[int, int, int]:
    """Count the tensors on a storage, which every view, array and DLPack capsule holds, and Python's references."""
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
        self._is_first = True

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
        # Dynamo's first graph often serves one call, before the sizes vary. It must not keep a model's activations.
        self._blocks, self._is_first = [] if self._is_first else blocks, False
        return tensor
