"""Tells the elements of an attention mask at compile time, for every number of queries and keys at once.

That works where an element depends on its indices alone, and not on the sizes. A smaller mask is then a corner of a
larger one, so it is enough to look at the largest. If there is no largest, the mask must be made by comparing the index
of the query with that of the key. It is then constant along each diagonal, and changes only near the main one.
"""

from __future__ import annotations

import math

import numpy as np

from gradkiln.ir.interpreter import evaluate
from gradkiln.ir.layout import Layout
from gradkiln.ir.ops.movement import strided
from gradkiln.ir.sizes import is_symbolic, upper_bound
from gradkiln.ir.types import I64, Array
from gradkiln.passes.recognise.terms import Term

# A mask is evaluated through so many ops and up to so many elements.
_DEEPEST, _LARGEST = 12, 1 << 24
# So many diagonals on each side show all of a mask that compares indices.
_DIAGONALS = 8


def _affine(term: Term, depth: int = _DEEPEST) -> Array | None:
    """Return the factor of each index and then the constant, if the term is such a sum."""
    if term.root.type.dtype is not I64 or not depth:
        return None
    if (number := term.number()) is not None:
        return np.array([0] * len(term.shape) + [int(number)], object)
    if term.is_made_by("iota"):
        factors = (*_moving(term.layout).strides, term.layout.offset)
        return None if is_symbolic(factors) else np.array(factors, object)
    op = term.node.op.name if term.node else None
    if op not in ("add", "sub", "mul"):
        return None
    a, b = (_affine(operand, depth - 1) for operand in term.operands(op))
    if a is None or b is None or max(map(abs, (*a, *b))) > _LARGEST:
        return None
    if op != "mul":
        return a + b if op == "add" else a - b
    # One of the factors must be a constant.
    return next((np.asarray(x * y[-1]) for x, y in ((a, b), (b, a)) if not any(y[:-1])), None)


def _moving(layout: Layout) -> Layout:
    """Give the stride 0 to axes of size 1, where it means nothing."""
    axes = zip(layout.shape, layout.strides, strict=True)
    return layout._replace(strides=tuple(0 if size == 1 else stride for size, stride in axes))


class _Evaluation:
    """Evaluates terms on the largest mask, or if `by_diagonals`, on a corner of an endless one."""

    def __init__(self, by_diagonals: bool) -> None:
        self._by_diagonals = by_diagonals
        self._known: dict[Term, Array | None] = {}

    def elements(self, term: Term, depth: int = _DEEPEST) -> Array | None:
        """Return an array that broadcasts to the elements, if they follow cheaply from constants and indices."""
        if term not in self._known:
            self._known[term] = self._evaluate(term, depth) if depth else None
        return self._known[term]

    def _evaluate(self, term: Term, depth: int) -> Array | None:
        node = term.node
        if node is None:
            return None
        if node.op.is_fill:
            return np.full((1,) * len(term.shape), node.attrs.get("value", 0), term.root.type.dtype.numpy)
        if not node.op.is_elementwise:
            return None if self._by_diagonals else self._source(term)
        operands = term.operands(node.op.name)
        arrays = self._compared(operands) if self._by_diagonals and node.op.name in ("lt", "le", "eq") else None
        if arrays is None:
            found = [self.elements(operand, depth - 1) for operand in operands]
            arrays = [array for array in found if array is not None]
        if len(arrays) < len(operands) or math.prod(np.broadcast_shapes(*(a.shape for a in arrays))) > _LARGEST:
            return None
        return evaluate(node.op, np.broadcast_arrays(*arrays), node.attrs)[0]

    def _source(self, term: Term) -> Array | None:
        assert term.node is not None
        layout = _moving(term.layout).without_repeats()
        layout = layout._replace(shape=tuple(map(upper_bound, layout.shape)))
        if is_symbolic(layout) or layout.numel > _LARGEST:
            return None
        if term.is_made_by("iota"):
            indices = np.indices(layout.shape, np.int64, sparse=True)
            return np.asarray(layout.offset + sum(i * step for i, step in zip(indices, layout.strides, strict=True)))
        start, end = layout.span()
        if term.node.op.is_constant and start >= 0 and end <= term.root.type.numel:
            return strided(np.ascontiguousarray(term.node.attrs["value"]), layout)
        return None

    def _compared(self, operands: list[Term]) -> list[Array] | None:
        """Return two arrays that compare as the operands do, if their difference is that of the last two indices."""
        a, b = map(_affine, operands)
        if a is None or b is None or max(map(abs, (*a, *b))) >= _DIAGONALS - 1:
            return None
        *outer, query, key, constant = a - b
        if any(outer) or query != -key or abs(constant) >= _DIAGONALS - 1:
            return None
        indices = np.arange(_DIAGONALS, dtype=np.int64)
        return [query * (indices[:, None] - indices) + constant, np.zeros((1, 1), np.int64)]


def mask_elements(term: Term) -> Array | None:
    """Return a mask, with all of its last two axes, that has the pattern of the term at every size, if one is found."""
    largest = tuple(map(upper_bound, term.shape[-2:]))
    for by_diagonals, shape in ((True, tuple(min(size, _DIAGONALS) for size in largest)), (False, largest)):
        array = _Evaluation(by_diagonals).elements(term)
        if array is not None and math.prod(shape) <= _LARGEST:
            corner = array[..., : shape[0], : shape[1]]
            return np.broadcast_to(corner, (*corner.shape[:-2], *shape))
    return None
