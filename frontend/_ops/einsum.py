"""Einstein summation, as batched matrix products from left to right."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from gradkiln._core.modes import modes
from gradkiln._core.recorder import Operand
from gradkiln._core.tensors import read, wrap
from gradkiln._ops.arguments import promote_types
from gradkiln._ops.autocast import is_autocast, with_rounded_gradient
from gradkiln.ir.layout import Layout, broadcast_shapes, dense
from gradkiln.ir.types import BOOL, I64

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor

__all__ = ["einsum"]

_TERM = r"[A-Za-z]*(?:\.\.\.)?[A-Za-z]*"


class _Term(NamedTuple):
    """A value with a distinct label for each axis."""

    value: Operand
    labels: list[str]

    def arranged(self, *groups: Sequence[str]) -> Operand:
        """Return the value with one axis for each group of labels, summed over the labels in none."""
        kept = [label for group in groups for label in group]
        summed = [axis for axis, label in enumerate(self.labels) if label not in kept]
        sizes = dict(zip(self.labels, self.value.shape, strict=True))
        ordered = self.value.sum(summed).permute([*map(self.labels.index, kept), *summed])
        return ordered.reshape(tuple(math.prod(sizes[label] for label in group) for group in groups))


def _labels(text: str, rank: int) -> list[str]:
    """Spell out an ellipsis as labels that count from its right, so that they line up as broadcasting does."""
    before, dots, after = text.partition("...")
    elided = rank - len(before + after) if dots else 0
    return [*before, *(f".{n}" for n in reversed(range(elided))), *after]


def _term(value: Operand, labels: list[str], sizes: dict[str, int]) -> _Term:
    """Broadcast, and take the diagonal where a label repeats."""
    strides: dict[str, int] = {}
    for label, size, stride in zip(labels, value.shape, dense(value.shape).strides, strict=True):
        if size != (first := value.shape[labels.index(label)]):
            raise RuntimeError(f"einsum: label {label!r} has sizes {size} and {first}")
        strides[label] = strides.get(label, 0) + (0 if size == 1 else stride)
    return _Term(value.view(Layout(tuple(sizes[label] for label in strides), tuple(strides.values()))), list(strides))


def einsum(equation: str, *operands: Any) -> Tensor:
    """Multiply tensors, and sum over the labels that the result lacks, as in `"bij,bjk->bik"`."""
    tensors = operands[0] if isinstance(operands[0], list | tuple) else operands
    values, casts = list(map(read, tensors)), all(map(is_autocast, tensors))
    match = re.fullmatch(rf"({_TERM}(?:,{_TERM})*)(?:->({_TERM}))?", equation.replace(" ", ""))
    if not match or match[1].count(",") + 1 != len(values):
        raise RuntimeError(f"einsum: {equation!r} is no equation for {len(values)} operands")
    inputs = [_labels(text, len(value.shape)) for text, value in zip(match[1].split(","), values, strict=True)]
    dtype = values[0].dtype
    sizes: dict[str, int] = {}
    for labels, value in zip(inputs, values, strict=True):
        if len(labels) != len(value.shape) or (value.dtype is not dtype and not casts):
            raise RuntimeError(f"einsum: {equation!r} does not fit {', '.join(str(value.type) for value in values)}")
        for label, size in zip(labels, value.shape, strict=True):
            try:
                (sizes[label],) = broadcast_shapes((sizes.get(label, 1),), (size,))
            except RuntimeError:
                raise RuntimeError(f"einsum: label {label!r} has sizes {size} and {sizes[label]}") from None
    lone = sorted(label for label in sizes if match[1].count(label) == 1 and label.isalpha())
    text = "..." + "".join(lone) if match[2] is None else match[2]
    elided = [label for label in sizes if not label.isalpha()]
    output = _labels(text, len(text.replace("...", "")) + len(elided))
    if len(set(output)) != len(output) or not sizes.keys() >= set(output):
        raise RuntimeError(f"einsum: the result of {equation!r} repeats a label, or has one that no operand has")

    terms = [
        _term(v.cast(I64) if dtype is BOOL else v, labels, sizes) for v, labels in zip(values, inputs, strict=True)
    ]
    left = terms[0]
    for place, right in enumerate(terms[1:], 2):
        needed = {*output, *(label for term in terms[place:] for label in term.labels)}
        batch = [label for label in left.labels if label in right.labels and label in needed]
        inner = [label for label in left.labels if label in right.labels and label not in needed]
        rows, columns = ([label for label in t.labels if label in needed and label not in batch] for t in (left, right))
        a, b = left.arranged(batch, rows, inner), right.arranged(batch, inner, columns)
        if casts:
            # To PyTorch a step that sums is `bmm`, and any other is `mul`.
            dtype = modes.autocast.dtype if inner else promote_types(a.dtype, b.dtype)
            a, b = a.cast(dtype), b.cast(dtype)
        product = a @ b
        if casts and inner:
            product.edge = product.edge and with_rounded_gradient(product.edge)
        left = _Term(product.reshape(tuple(sizes[label] for label in batch + rows + columns)), batch + rows + columns)
    return wrap(left.arranged(*([label] for label in output)).cast(dtype))
