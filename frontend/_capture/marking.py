"""`mark_dynamic`."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gradkiln._core.modes import modes
from gradkiln._core.tensors import impl_of
from gradkiln._ops.arguments import wrap_dim
from gradkiln.ir.sizes import UNBOUNDED

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor


def mark_dynamic(t: Tensor, dim: int | Sequence[int], *, min: int | None = None, max: int | None = None) -> None:
    """Have a trace that meets `t` take its size along `dim` as a symbol, which may be anything from `min` to `max`."""
    if modes.trace is not None:
        modes.trace.refuse("mark_dynamic() comes too late inside a compiled function; call it on the argument before")
    impl = impl_of(t)
    shape = impl.layout.shape
    if not shape:
        raise IndexError("a 0-d tensor has no dimension to mark")
    lowest, highest = 0 if min is None else operator.index(min), UNBOUNDED if max is None else operator.index(max)
    if not 0 <= lowest <= highest:
        raise ValueError(f"mark_dynamic needs 0 <= min <= max, but got min={min} and max={max}")
    axes = [wrap_dim(one, len(shape)) for one in (dim if isinstance(dim, Sequence) else [dim])]
    for axis in axes:
        if not lowest <= shape[axis] <= highest:
            bound = f"below min={min}" if shape[axis] < lowest else f"above max={max}"
            raise ValueError(f"dimension {axis} has size {shape[axis]}, which is {bound}")
    bounds = lowest, highest if highest < UNBOUNDED else UNBOUNDED
    impl.dynamic_axes = {**getattr(impl, "dynamic_axes", {}), **dict.fromkeys(axes, bounds)}
