"""The arithmetic of cutting an axis into blocks."""

from __future__ import annotations

import math

from gradkiln.ir.sizes import Dim


def ceil_div(size: Dim, block: Dim) -> Dim:
    """Return how many blocks cover a size."""
    return (size + block - 1) // block


def round_up(size: Dim, block: Dim) -> Dim:
    """Return the least multiple of `block` that is not below a size."""
    return ceil_div(size, block) * block


def block_lengths(size: int, block: int) -> list[int]:
    """Return the lengths that the blocks of a size have, in rising order: a shorter last one's, and a whole one's."""
    return sorted({size % block, min(block, size)} - {0})


def next_power_of_two(number: float) -> int:
    """Return the least power of two that is not below a number."""
    whole = max(math.ceil(number), 1)
    return 1 << (whole - 1).bit_length()
