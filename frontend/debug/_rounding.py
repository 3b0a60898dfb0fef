"""Tells a wrong result from one that is only rounded differently.

No fixed tolerance can: Adam turns a gradient that is pure rounding error into a whole step. So the reference is run
again with every op rounded worse, and how far that moves each result shows how far it may differ.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from gradkiln.ir.graph import Node
from gradkiln.ir.interpreter import Evaluator, evaluate_node
from gradkiln.ir.op import Kind
from gradkiln.ir.types import Array, dtype_of

_INEXACT = (Kind.ELEMENTWISE, Kind.REDUCTION, Kind.SCAN, Kind.CONTRACTION, Kind.ATTENTION, Kind.COMPOSITE)
_EXACT = ("copy", "where", "max", "min", "maximum", "minimum", "neg", "abs", "relu", "concat", "split")
# Results move by up to 16 units in the last place, by the top bits of their own bits times an odd number.
_BITS, _MIXERS = 5, (0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F)
_MARGIN = 8
# By the size of an element, the error that is always allowed, relative to the largest element.
_TOLERANCE = {2: 1e-2, 4: 1e-4, 8: 1e-9}


def _shaking(mixer: int) -> Evaluator:
    def shaken(array: Array) -> Array:
        if array.dtype not in (np.float32, np.float64):
            return array
        # Equal elements move alike, which keeps ties, and whole numbers stay, since they may be counts.
        hashed = array.view(f"u{array.itemsize}").astype(np.uint64) * np.uint64(mixer) >> np.uint64(64 - _BITS)
        units = (hashed.astype(array.dtype) - (1 << _BITS - 1)) * (array != np.floor(array))
        return np.asarray(array * (1 + units * np.finfo(array.dtype).eps), array.dtype)

    @np.errstate(all="ignore")
    def apply(node: Node, operands: Sequence[Array]) -> Sequence[Array]:
        if node.op.kind not in _INEXACT or node.op.name in _EXACT:
            return evaluate_node(node, operands)
        # The error of a sum goes with its terms, which may cancel.
        terms = operands if node.op.kind is Kind.ELEMENTWISE else list(map(shaken, operands))
        return list(map(shaken, evaluate_node(node, terms)))

    return apply


class Expected:
    """What `run` gives with the plain evaluator, and how far other roundings take each array from that."""

    def __init__(self, run: Callable[[Evaluator], Sequence[Array]]) -> None:
        self._run = run
        self.arrays = run(evaluate_node)
        self._spreads: list[float] | None = None

    def _spread(self, index: int) -> float:
        if self._spreads is None:
            others = [self._run(_shaking(mixer)) for mixer in _MIXERS]
            self._spreads = [
                max(float(np.nan_to_num(_distances(other[i], array), posinf=0).max(initial=0)) for other in others)
                for i, array in enumerate(self.arrays)
            ]
        return self._spreads[index]

    def departure(self, index: int, found: Array) -> str:
        """Say how an array differs from the expected one, if rounding cannot explain that."""
        wanted = self.arrays[index]
        if (found.size, found.dtype) != (wanted.size, wanted.dtype):
            return f"is {found.dtype}{list(found.shape)} instead of {wanted.dtype}{list(wanted.shape)}"
        found, wanted = found.ravel(), wanted.ravel()
        distances, allowed = _distances(found, wanted), 0.0
        if dtype_of(wanted.dtype).is_floating_point:
            allowed = _TOLERANCE[wanted.itemsize] * float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
        if not (distances > allowed).any() or not (wrong := distances > allowed + _MARGIN * self._spread(index)).any():
            return ""
        worst = int(distances.argmax())
        example = f"element {worst} is {found[worst]} instead of {wanted[worst]}"
        return f"differs in {wrong.sum()} of {wrong.size} elements: {example}"


@np.errstate(all="ignore")
def _distances(a: Array, b: Array) -> Array:
    """Return how far each element is off: not at all for two NaNs, and infinitely for one."""
    a, b = a.ravel(), b.ravel()
    apart = np.abs(a.astype(np.float64) - b.astype(np.float64))
    apart = apart if dtype_of(a.dtype).is_floating_point else np.maximum(apart, 1)
    return np.where((a == b) | ((a != a) & (b != b)), 0, np.where(apart != apart, np.inf, apart))
