"""Ways to look at sizes and numbers that may be symbolic, without fixing them."""

from __future__ import annotations

from typing import Any

from gradkiln._core.tensors import shape_of
from gradkiln._tensor import Tensor
from gradkiln.ir.sizes import hint, is_symbolic


def varies(value: Any) -> bool:
    """Whether a size or a number, or any in nested tuples, may be another in the next call of a compiled function."""
    if isinstance(value, tuple):
        return any(map(varies, value))
    # A symbolic scalar poses as the class of its value.
    return type(value) is not value.__class__ or is_symbolic(value)


def shown_shape(tensor: Tensor) -> list[int]:
    """Return the present sizes for a warning, whose text is no reason to fix them."""
    return list(map(hint, shape_of(tensor)))
