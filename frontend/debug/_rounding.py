"""Tells a wrong result from one that is only rounded differently.

No fixed tolerance can: Adam turns a gradient that is pure rounding error into a whole step. So the reference is run
again with each op's rounding perturbed, and how far that moves each result shows how far it may differ.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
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
# A perturbed run may take so many times the ops of the plain one, and some more for a branch that was not taken.
_PATIENCE, _SPARE_OPS = 4, 1000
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


def _clearing(node: Node, operands: Sequence[Array]) -> Sequence[Array]:
    """Give zeros where the interpreter gives poison, which shows the elements that are never written."""
    results = evaluate_node(node, operands)
    return list(map(np.zeros_like, results)) if node.op.is_undefined else results


class _Endless(Exception):
    """With other rounding, a loop that runs until it converges may never end."""


class Expected:
    """What `run` gives with the plain evaluator, and how far other roundings take each array from that.

    With `spares_undefined`, an element may be anything if nothing has been written to it, as in an internal buffer.
    """

    def __init__(self, run: Callable[[Evaluator], Sequence[Array]], *, spares_undefined: bool = True) -> None:
        self._run, self._spares_undefined = run, spares_undefined
        self.arrays, self._ops = self._counted(evaluate_node, math.inf)

    def _counted(self, apply: Evaluator, most: float) -> tuple[Sequence[Array], int]:
        """Return the arrays, and how many ops they took."""
        counter = itertools.count()

        def counting(node: Node, operands: Sequence[Array]) -> Sequence[Array]:
            if next(counter) > most:
                raise _Endless
            return apply(node, operands)

        return self._run(counting), next(counter)

    def _again(self, *evaluators: Evaluator) -> list[Sequence[Array]]:
        """A run that takes another way, and fails there or finds no end, tells nothing."""
        runs = []
        for apply in evaluators:
            with contextlib.suppress(_Endless, IndexError, RuntimeError, ValueError):
                runs.append(self._counted(apply, _PATIENCE * (self._ops + _SPARE_OPS))[0])
        return runs

    @functools.cached_property
    def _others(self) -> list[Sequence[Array]]:
        return self._again(*map(_perturbing, _MULTIPLIERS))

    @functools.cached_property
    def _cleared(self) -> list[Sequence[Array]]:
        return self._again(_clearing) if self._spares_undefined else []

    @np.errstate(all="ignore")
    def departure(self, index: int, found: Array, before: Array | None = None) -> str:
        """Say how an array differs from the expected one, if rounding cannot explain that.

        State is judged by how it changed from `before`, which may be far less than its size.
        """
        wanted = self.arrays[index]
        if (found.size, found.dtype) != (wanted.size, wanted.dtype):
            # Rounding may decide a size that comes from data.
            if found.dtype == wanted.dtype and any(other[index].size != wanted.size for other in self._others):
                return ""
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
            alike = (other[index] for other in self._others if other[index].size == wanted.size)
            spread = functools.reduce(np.maximum, (largest(_distances(other, wanted)) for other in alike), 0 * allowed)
            wrong = distances > allowed + _MARGIN * spread
            for cleared in (run[index] for run in self._cleared if run[index].size == wanted.size):
                wrong &= _distances(cleared, wanted) == 0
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
