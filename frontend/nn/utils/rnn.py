"""Batches of sequences that differ in length."""

from __future__ import annotations

from collections.abc import Iterable

from gradkiln._core.tensors import as_dim
from gradkiln._ops.rearranging import stack
from gradkiln._tensor import Tensor
from gradkiln.ir.sizes import Dim, maximum
from gradkiln.nn import functional

__all__ = ["pad_sequence"]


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
