"""Cuts an operand of a contraction into panels, for products of floats and of words alike."""

from __future__ import annotations

import math

from gradkiln.ir.graph import Symbol
from gradkiln.ir.sizes import Dim, possible


def cut_into_panels(x: Symbol, other: Symbol, own: range, width: Dim) -> tuple[Symbol, Symbol, range]:
    """Reshape the `own` axes of `x` into panels of a `width`. Return both operands, and the axes within a panel."""
    size = math.prod(x.shape[own.start : own.stop])
    if possible(size != width):
        x = x.reshape((*x.shape[: own.start], size // width, width, *x.shape[own.stop :]))
        other = other.reshape((*other.shape[: own.start], 1, 1, *other.shape[own.stop :]))
        own = range(own.start + 1, own.start + 2)
    return x, other, own
