"""Sends many tensors in a few collectives.

A bucket is their concatenation. Compiled, that takes no copy: the kernel that computes a tensor stores it at its place
in the bucket, and the collective works in place.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import read, wrap
from gradkiln._tensor import Tensor
from gradkiln.ir.types import DType


def _grouped(tensors: Sequence[Tensor], most_bytes: float) -> Iterator[list[int]]:
    """Yield the numbers of tensors of one element type. A bucket closes once it has reached the limit."""
    open_ones: dict[DType, tuple[list[int], int]] = {}
    for number, tensor in enumerate(tensors):
        members, size = open_ones.pop(tensor.dtype, ([], 0))
        members.append(number)
        size += tensor.numel() * tensor.element_size()
        if size >= most_bytes:
            yield members
        else:
            open_ones[tensor.dtype] = members, size
    yield from (members for members, _ in open_ones.values())


def in_buckets(
    tensors: Sequence[Tensor], most_bytes: float, send: Callable[[Operand, list[int]], Operand], factor: float = 1
) -> Iterator[tuple[int, Tensor]]:
    """Send the tensors times `factor`, and yield the number of each with its result, which views its bucket.

    `send` is given a bucket, and the numbers of the tensors in it.
    """
    for members in _grouped(tensors, most_bytes):
        sizes = [tensors[number].numel() for number in members]
        parts = (read(tensors[number]) for number in members)
        first, *rest = ((part if factor == 1 else part * factor).reshape((part.type.numel,)) for part in parts)
        bucket = wrap(send(first.apply("concat", *rest, axis=0), members))
        for number, piece in zip(members, bucket.split(sizes), strict=True):
            yield number, piece.view(tensors[number].shape).detach()
