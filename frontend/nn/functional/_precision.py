"""Lets a composition of `Tensor` methods round its result once."""

from __future__ import annotations

from gradkiln._tensor import Tensor


def widened(input: Tensor) -> Tensor:
    """Return float16 and bfloat16 as float32, and any other tensor as it is."""
    return input.float() if input.dtype.is_floating_point and input.dtype.itemsize < 4 else input
