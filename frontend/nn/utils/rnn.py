"""Batches of sequences that differ in length."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gradkiln._core.tensors import as_dim
from gradkiln._ops.creation import arange, as_tensor
from gradkiln._ops.indexing import require
from gradkiln._ops.rearranging import stack
from gradkiln._tensor import Tensor
from gradkiln.ir.sizes import Dim, maximum
from gradkiln.ir.types import I64
from gradkiln.nn import functional
from gradkiln.nn._packing import Grid, PackedSequence, invert_permutation
from gradkiln.runtime.storage import CPU

__all__ = [
    "PackedSequence",
    "invert_permutation",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
    "unpack_sequence",
    "unpad_sequence",
]


def _longest(lengths: list[Dim]) -> Dim:
    """Halving keeps the maximum of many symbolic lengths shallow."""
    half = len(lengths) // 2
    return maximum(_longest(lengths[:half]), _longest(lengths[half:])) if half else lengths[0]


def pad_sequence(
    sequences: Iterable[Tensor], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    """Pad each sequence to the longest, and stack them along dimension 1, or 0 if `batch_first`."""
    sequences = list(sequences)
    if not sequences:
        raise RuntimeError("pad_sequence needs at least one sequence")
    if padding_side not in ("left", "right"):
        raise RuntimeError(f"padding_side must be 'left' or 'right', but got {padding_side!r}")
    lengths = [as_dim(sequence.size(0)) for sequence in sequences]
    longest = _longest(lengths)
    padded = []
    for sequence, length in zip(sequences, lengths, strict=True):
        gap = longest - length
        amounts = (0, 0) * (sequence.ndim - 1) + ((gap, 0) if padding_side == "left" else (0, gap))
        padded.append(functional.pad(sequence.to(sequences[0].dtype), amounts, value=padding_value))
    return stack(padded, 0 if batch_first else 1)


def unpad_sequence(padded_sequences: Tensor, lengths: Tensor, batch_first: bool = False) -> list[Tensor]:
    """Undo `pad_sequence`: return the first `lengths[i]` steps of each sequence."""
    sequences = padded_sequences if batch_first else padded_sequences.transpose(0, 1)
    steps = arange(sequences.size(1), device=sequences.device)
    return [sequence[steps < length] for sequence, length in zip(sequences, lengths, strict=True)]


def pack_padded_sequence(
    input: Tensor, lengths: Tensor | Sequence[int], batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """Take the padding out of `(steps, samples, ...)`. With `enforce_sorted`, no length may exceed the one before."""
    x, lengths = input.transpose(0, 1) if batch_first else input, as_tensor(lengths).to(I64)
    if lengths.ndim != 1 or lengths.device.type != CPU or lengths.size(0) != x.size(1):
        given = f"shape {list(lengths.shape)} on {lengths.device}"
        raise RuntimeError(
            f"pack_padded_sequence needs a length on the CPU for each of {x.size(1)} samples: got {given}"
        )
    if not x.numel():
        raise RuntimeError(f"pack_padded_sequence cannot pack an empty tensor, of shape {list(input.shape)}")
    require((lengths > 0) & (lengths <= x.size(0)), "each length must be at least 1, and at most the number of steps")
    order = None
    if enforce_sorted:
        require(lengths[1:] <= lengths[:-1], "the lengths must be in decreasing order, or else enforce_sorted=False")
    else:
        lengths, order = lengths.sort(descending=True, stable=True)
        order = order.to(x.device)
        x = x.index_select(1, order)
    running = arange(x.size(0))[:, None] < lengths
    counts = running.sum(1)
    return PackedSequence(x[running.to(x.device)], counts[counts > 0], order)


def pad_packed_sequence(
    sequence: PackedSequence, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> tuple[Tensor, Tensor]:
    """Undo `pack_padded_sequence`. Return the batch, padded to the longest or to `total_length`, and the lengths."""
    grid = Grid(sequence, total_length)
    padded, lengths = grid.padded(padding_value), grid.running.sum(0)
    if (order := sequence.unsorted_indices) is not None:
        padded, lengths = padded.index_select(1, order), lengths.index_select(0, order)
    return padded.transpose(0, 1) if batch_first else padded, lengths.cpu()


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """Pack sequences that differ in length."""
    lengths = [sequence.size(0) for sequence in sequences]
    return pack_padded_sequence(pad_sequence(sequences), lengths, enforce_sorted=enforce_sorted)


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    """Undo `pack_sequence`."""
    return unpad_sequence(*pad_packed_sequence(packed_sequences))
