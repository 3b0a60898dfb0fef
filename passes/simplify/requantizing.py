"""Quantises what an integer product gave, in few instructions: a shallow product has no more in its sums.

Such a value differs from eager mode in rounding anyway. So the division by a constant scale becomes a multiplication,
which joins those by the scales before it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gradkiln.ir.graph import Symbol, Value
from gradkiln.ir.ops import OPS
from gradkiln.ir.ops.quantization import rounded_codes, rounded_steps
from gradkiln.ir.types import U8, DType
from gradkiln.passes.simplify.codes import with_sign
from gradkiln.passes.simplify.movement import source_of

# So many ops are followed back from a value.
_REACH = 12
# How a bound on the magnitude of a result follows from those of the operands, and one that is far from overflow.
_BOUNDS: dict[str, Callable[[list[float]], float]] = {"add": sum, "mul": math.prod, "cast": max, "where": max}
_FINITE = 1e36


def _magnitude(value: Value, reach: int) -> float:
    """Return a bound on the magnitude of a value that follows from integers and constants, or else infinity or NaN."""
    root = value.source()[0]
    node, dtype = root.node, root.type.dtype
    if not dtype.is_floating_point:
        return 256.0**dtype.itemsize
    if node and (node.op.is_fill or node.op.is_constant):
        return float(np.abs(node.attrs.get("value", 0)).max())
    if not node or not reach or node.op.name not in _BOUNDS or dtype.is_narrow:
        return math.inf
    bounds = [_magnitude(operand, reach - 1) for operand in node.inputs]
    return _BOUNDS[node.op.name](bounds) if all(bound < _FINITE for bound in bounds) else math.inf


def _within_constants(x: Symbol, factor: float, reach: int) -> Symbol | None:
    """Multiply a sum of constants, and of products with constants, by changing only those constants."""
    root, layout = source_of(x)
    node = root.value.node
    if root.value.traits.is_static:
        return (root * factor).view(layout)
    if not node or not reach or node.op not in (OPS["add"], OPS["mul"]):
        return None
    a, b = (Symbol(x.builder, value) for value in node.inputs)
    right = _within_constants(b, factor, reach - 1)
    left = a if node.op is OPS["mul"] else _within_constants(a, factor, reach - 1)
    return left.apply(node.op.name, right).view(layout) if left and right else None


class Requantized(NamedTuple):
    """A value in `steps` of its `scale`. `zeros` are its zero points, or those of its codes as unsigned ones."""

    steps: Symbol
    scale: float
    zeros: Symbol

    @staticmethod
    def of(x: Symbol, scale: float, zeros: Symbol) -> Requantized:
        """Prepare to quantise `x` with a scale that is of no extreme size."""
        plain = x * (1 / scale)
        steps = _within_constants(x, 1 / scale, _REACH) or plain
        if not _magnitude(steps.value, _REACH) < _FINITE:
            return Requantized(plain, scale, zeros)
        # Unsigned codes, which the next product wants, differ from signed ones only in what NaN becomes.
        return Requantized(steps, scale, with_sign(zeros, U8))

    def codes(self, dtype: DType) -> Symbol:
        """Return the codes."""
        return with_sign(rounded_codes(self.steps, self.zeros), dtype)

    def dequantized(self) -> Symbol:
        """Return the numbers that the codes stand for, without making those."""
        return rounded_steps(self.steps, self.zeros) * self.scale
