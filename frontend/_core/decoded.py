"""What a quantised weight is once a module has decoded it: an ordinary tensor, whose storage has a note on it.

All views share the storage, so through any of them a write is refused, and a product rounds its other operand.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple, NoReturn

from gradkiln._core.recorder import Operand
from gradkiln.ir.graph import Value
from gradkiln.ir.layout import Layout
from gradkiln.ir.sizes import Dim, holds
from gradkiln.ir.types import F32, TensorType


class Decoded(NamedTuple):
    """The note. `group` is 0 if no activations are rounded.

    A narrow float is read from `unrounded`, if it has that storage in float32, since no kernel could absorb a decoding
    that is rounded once more.
    """

    name: str
    group: int
    unrounded: Any

    def refuse(self, what: str) -> NoReturn:
        """Raise for something that would only reach the decoded copy."""
        raise RuntimeError(
            f"cannot {what} the quantised weight {self.name!r}, which is decoded anew at each use; "
            "clone() it, assign a new Parameter in its place, or have quantize() skip it"
        )


def _rounded(x: Operand, axis: int, group: Dim) -> Operand:
    wide = x if x.dtype.is_narrow else x.cast(F32)
    return wide.apply("fake_quantize", axis=axis % len(x.shape), group=group).cast(x.dtype)


class RoundingWeight(Operand):
    """A weight, or a view of one, that has the other operand of a product rounded to int8 in groups of `group`."""

    __slots__ = ("group",)

    def __init__(self, data: Any, type: TensorType, edge: Value | None, group: int) -> None:
        super().__init__(data, type, edge)
        self.group = group

    def view(self, layout: Layout) -> RoundingWeight:
        """Return the elements at the positions of `layout`."""
        seen = super().view(layout)
        result = RoundingWeight(seen.data, seen.type, seen.edge, self.group)
        result.needs_cpu = seen.needs_cpu
        return result

    def _other(self, x: Operand, axis: int) -> Operand:
        if isinstance(x, RoundingWeight):
            return x
        return _rounded(x, axis, self.group if holds(x.shape[axis] % self.group == 0) else x.shape[axis])

    def __matmul__(self, other: Operand) -> Operand:  # type: ignore[override]
        return self.emit("matmul", (self, self._other(other, -2)), {})[0]

    # Python asks this before the left operand's own method, since that belongs to a base class.
    def __rmatmul__(self, other: Operand) -> Operand:
        return self._other(other, -1).apply("matmul", self)

    def images(self, x: Operand) -> Operand:
        """Round what these filters are applied to. Windows overlap, so each sample has one scale."""
        size = math.prod(x.shape[1:])
        return _rounded(x.reshape((x.shape[0], size)), 1, size).reshape(x.shape)
