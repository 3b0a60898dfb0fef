"""Lets a composition of `Tensor` methods round its result once."""

from __future__ import annotations

from gradkiln._core.tensors import element_type
from gradkiln._ops.encodings import unrounded
from gradkiln._tensor import Tensor


def widened(input: Tensor) -> Tensor:
    """Return float16 and bfloat16 as float32, and any other tensor as it is."""
    if not element_type(input).is_narrow:
        return input
    weight = unrounded(input)
    return input.float() if weight is None else weight
