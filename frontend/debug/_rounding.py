"""Tells a wrong result from one that is only rounded differently.

No fixed tolerance can: Adam turns a gradient that is pure rounding error into a whole step. So the reference is run
again with each op's rounding perturbed, and how far that moves each result shows how far it may differ.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from gradkiln.ir.graph import Node
from gradkiln.ir.interpreter import Evaluator, evaluate_node
from gradkiln.ir.types import Array, dtype_of

# Results move by up to 16 units in the last place, chosen by a multiplicative hash of their own bits.
_BITS, _MULTIPLIERS = 5, (0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F)
_MARGIN = 8
# Elements from this size on, such as the -1e9 of a mask, are judged apart from the others.
_HUGE = 2.0**13
# By the size of an element, the error that is always allowed, relative to the largest element.
_TOLERANCE = {2: 1e-2, 4: 1e-4, 8: 1e-9}


def _perturbing(multiplier: int) -> Evaluator:
    def perturbed(array: Array) -> Array:
        if array.dtype not in (np.float32, np.float64):
            return array
        # Equal elements move alike, which keeps ties, and whole numbers stay, since they may be counts.
        hashed = array.view(f"u{array.itemsize}").astype(np.uint64) * np.uint64(multiplier) >> np.uint64(64 - _BITS)
        units = np.where(array == np.floor(array), 0, hashed.astype(array.dtype) - 2 ** (_BITS - 1))
        return np.asarray(array * (1 + units * np.finfo(array.dtype).eps), array.dtype)

    @np.errstate(all="ignore")
    def apply(node: Node, operands: Sequence[Array]) -> Sequence[Array]:
        if node.op.is_exact:
            return evaluate_node(node, operands)
        # The error of a sum goes with its terms, which may cancel.
        terms = operands if node.op.is_elementwise else list(map(perturbed, operands))
        return list(map(perturbed, evaluate_node(node, terms)))

    return apply


class Expected:
    """What `run` gives with the plain evaluator, and how far other roundings take each array from that."""

    def __init__(self, run: Callable[[Evaluator], Sequence[Array]]) -> None:
        self._run = run
        self.arrays = run(evaluate_node)

    @functools.cached_property
    def _others(self) -> list[Sequence[Array]]:
        return [self._run(_perturbing(multiplier)) for multiplier in _MULTIPLIERS]

    @np.errstate(all="ignore")
    def departure(self, index: int, found: Array, before: Array | None = None) -> str:
        """Say how an array differs from the expected one, if rounding cannot explain that.

        State is judged by how it changed from `before`, which may be far less than its size.
        """
        wanted = self.arrays[index]
        if (found.size, found.dtype) != (wanted.size, wanted.dtype):
            return f"is {found.dtype}{list(found.shape)} instead of {wanted.dtype}{list(wanted.shape)}"
        found, wanted = found.ravel(), wanted.ravel()
        distances = _distances(found, wanted)
        is_huge = np.abs(wanted.astype(np.float64)) >= _HUGE

        def largest(sizes: Array) -> Array:
            sizes = np.nan_to_num(sizes, posinf=0)
            return np.asarray(np.where(is_huge, sizes[is_huge].max(initial=0), sizes[~is_huge].max(initial=0)))

        allowed = np.zeros(wanted.size)
        if (dtype := dtype_of(wanted.dtype)).is_floating_point:
            start = np.zeros_like(wanted) if before is None or dtype.is_narrow else before
            allowed = _TOLERANCE[dtype.itemsize] * largest(_distances(wanted, start))
        if (wrong := distances > allowed).any():
            spread = np.maximum(*(largest(_distances(other[index], wanted)) for other in self._others))
            wrong = distances > allowed + _MARGIN * spread
        if not wrong.any():
            return ""
        worst = int(np.where(wrong, distances, 0).argmax())
        example = f"element {worst} is {found[worst]} instead of {wanted[worst]}"
        return f"differs in {wrong.sum()} of {wrong.size} elements: {example}"


@np.errstate(all="ignore")
def _distances(a: Array, b: Array) -> Array:
    """Return how far each element is off: not at all for two NaNs, and infinitely for one."""
    a, b = a.ravel(), b.ravel()
    apart = np.abs(a.astype(np.float64) - b.astype(np.float64))
    apart = apart if dtype_of(a.dtype).is_floating_point else np.maximum(apart, 1)
    return np.where((a == b) | ((a != a) & (b != b)), 0, np.where(apart != apart, np.inf, apart))
