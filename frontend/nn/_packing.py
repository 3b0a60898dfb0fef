"""Packed sequences, and how their rows lie in a padded batch. Nothing here reads a tensor's data, so all compiles."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Self

from gradkiln._core.tensors import as_dim
from gradkiln._ops.creation import arange
from gradkiln._ops.indexing import require
from gradkiln._ops.pointwise import where
from gradkiln._tensor import Tensor
from gradkiln.ir.sizes import provable
from gradkiln.ir.types import F16, F32, F64, I8, I16, I32, I64, U8, DType
from gradkiln.runtime.storage import CPU


def invert_permutation(permutation: Tensor | None) -> Tensor | None:
    """Return the indices that undo a reordering, or None for None."""
    if permutation is None:
        return None
    positions = arange(permutation.numel(), dtype=permutation.dtype, device=permutation.device)
    inverse: Tensor = permutation.scatter(0, permutation, positions)
    return inverse


def _converting(dtype: DType) -> Callable[[PackedSequence], PackedSequence]:
    def convert(self: PackedSequence) -> PackedSequence:
        return self.to(dtype)

    convert.__doc__ = f"Convert the data to {dtype.name}."
    return convert


class _Fields(NamedTuple):
    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None
    unsorted_indices: Tensor | None


class PackedSequence(_Fields):
    """A batch of sequences without padding, as `pack_padded_sequence` makes it and the recurrent layers take it.

    `data` has the first step of each sequence, the longest first, then the second step of those that have one, and so
    on. `batch_sizes` counts the rows of each step. The two lists of indices lead to that order of sequences, and back.
    """

    __slots__ = ()

    def __new__(
        cls,
        data: Tensor,
        batch_sizes: Tensor,
        sorted_indices: Tensor | None = None,
        unsorted_indices: Tensor | None = None,
    ) -> Self:
        if batch_sizes.device.type != CPU:
            raise ValueError("the batch_sizes of a PackedSequence must be on the CPU")
        inverse = invert_permutation(sorted_indices) if unsorted_indices is None else unsorted_indices
        return super().__new__(cls, data, batch_sizes, sorted_indices, inverse)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Convert or move the data, as `Tensor.to` does. The indices follow it to its device."""
        data = self.data.to(*args, **kwargs)
        if data is self.data:
            return self
        indices = (x if x is None else x.to(data.device) for x in (self.sorted_indices, self.unsorted_indices))
        return type(self)(data, self.batch_sizes, *indices)

    def cuda(self) -> Self:
        """Move the data to the GPU."""
        return self.to("cuda")

    def cpu(self) -> Self:
        """Move the data to the CPU."""
        return self.to(CPU)

    @property
    def is_cuda(self) -> bool:
        """Whether the data is on the GPU."""
        return self.data.is_cuda

    double = _converting(F64)
    float = _converting(F32)
    half = _converting(F16)
    long = _converting(I64)
    int = _converting(I32)
    short = _converting(I16)
    char = _converting(I8)
    byte = _converting(U8)


def _lengthened(counts: Tensor, steps: int) -> Tensor:
    """Add steps without samples. In a trace, the present number of steps may be known only when the call runs."""
    problem = "total_length is less than the length of the longest sequence"
    if provable(as_dim(steps) < as_dim(counts.size(0))):
        raise ValueError(f"{problem}, which is {counts.size(0)}")
    longest, positions = counts.new_full((), counts.size(0)), arange(steps, device=counts.device)
    require(longest <= steps, problem)
    return where(positions < longest, counts[positions.minimum(longest - 1)], 0)


class Grid:
    """The steps and samples of a packed sequence, perhaps with more `steps`. `running` tells which are no padding."""

    def __init__(self, sequence: PackedSequence, steps: int | None = None) -> None:
        self._sequence = sequence
        counts, order = sequence.batch_sizes.to(sequence.data.device), sequence.sorted_indices
        if steps is not None:
            counts = _lengthened(counts, steps)
        samples = arange(counts[0] if order is None else order.size(0), device=counts.device)
        self.running: Tensor = samples < counts[:, None]
        self._rows = (counts.cumsum(0) - counts)[:, None] + samples

    def padded(self, padding: float = 0.0) -> Tensor:
        """Return the data as `(steps, samples, ...)`, with the longest sequence first."""
        rows = self._sequence.data[where(self.running, self._rows, 0)]
        return where(self.running[(..., *[None] * (rows.ndim - 2))], rows, rows.new_full((), padding))

    def packed(self, padded: Tensor) -> PackedSequence:
        """Pack another batch of the same steps and samples."""
        count = self._sequence.data.size(0)
        # All the padding goes to one more row.
        rows = where(self.running, self._rows, count).flatten()
        data = padded.new_zeros(count + 1, *padded.shape[2:]).index_copy(0, rows, padded.flatten(0, 1))
        return self._sequence._replace(data=data[:count])
