"""Sequences and optionals. They exist only while tracing, and leave tensors behind."""

from __future__ import annotations

import operator
from typing import Annotated

import numpy as np

from gradkiln._core.modes import modes
from gradkiln._core.tensors import as_dim, shape_of
from gradkiln._ops.arguments import wrap_dim
from gradkiln._ops.rearranging import cat, stack
from gradkiln._tensor import Tensor
from gradkiln.ir.sizes import is_from_data
from gradkiln.ir.types import Array, DType
from gradkiln.onnx._graph import Use
from gradkiln.onnx._operators.record import Decision, Known, Sizes, Subgraph, Translations
from gradkiln.onnx._size_arrays import SizeArray, array_of_sizes, numbers_of
from gradkiln.onnx._values import TensorSequence, Value, as_tensor

Raw = Annotated[Value, Use.VALUE]


def _checked(value: Value) -> TensorSequence:
    if not isinstance(value, TensorSequence):
        raise TypeError("expected a sequence")
    return value


def _place(position: int, count: int, *, may_be_end: bool = False) -> int:
    if not -count <= position < count + may_be_end:
        raise IndexError(f"there is no position {position} in a sequence of {count}")
    return position + count if position < 0 else position


def _identity(x: Raw) -> list[Value]:
    return [x]


def _empty(*, dtype: DType | None = None) -> TensorSequence:
    return TensorSequence(())


def _construct(*elements: Raw) -> TensorSequence:
    return TensorSequence(elements)


def _length(sequence: Raw) -> SizeArray | Array:
    held = _checked(sequence).held
    return array_of_sizes([shape_of(held)[0] if isinstance(held, Tensor) else len(held)], ())


def _at(sequence: Raw, position: Decision) -> list[Value]:
    whole = _checked(sequence)
    if isinstance(position, Tensor) and modes.trace:
        return [whole.rows()[position.reshape(1).long()][0]]
    (number,) = [position.item()] if isinstance(position, Tensor) else numbers_of(position)
    if isinstance(whole.held, Tensor) or is_from_data(as_dim(number)):
        return [whole.rows()[number]]
    return [whole.held[_place(operator.index(number), len(whole.held))]]


def _insert(sequence: Raw, element: Raw, position: Known | None = None) -> TensorSequence:
    elements = _checked(sequence).elements()
    place = len(elements) if position is None else _place(position.item(), len(elements), may_be_end=True)
    return TensorSequence((*elements[:place], element, *elements[place:]))


def _erase(sequence: Raw, position: Known | None = None) -> TensorSequence:
    elements = _checked(sequence).elements()
    place = _place(-1 if position is None else position.item(), len(elements))
    return TensorSequence(elements[:place] + elements[place + 1 :])


def _split(x: Tensor, split: Sizes | None = None, *, axis: int = 0, keepdims: int = 1) -> TensorSequence:
    axis, sizes = wrap_dim(axis, x.ndim), [1] if split is None else numbers_of(split)
    if split is not None and split.shape:
        return TensorSequence(x.split(sizes, axis))
    if sizes != [1]:
        return TensorSequence(x.split(sizes[0], axis) if x.size(axis) else ())
    rows = x.movedim(axis, 0)
    return TensorSequence(rows.unsqueeze(axis + 1) if keepdims or split is not None else rows)


def _concat(sequence: Raw, *, axis: int, new_axis: int = 0) -> Tensor:
    held = _checked(sequence).held
    if not isinstance(held, Tensor):
        return (stack if new_axis else cat)(list(map(as_tensor, held)), axis)
    axis = wrap_dim(axis, held.ndim if new_axis else held.ndim - 1)
    return held.movedim(0, axis) if new_axis else held.movedim(0, axis).flatten(axis, axis + 1)


def _map(first: Raw, *others: Raw, body: Subgraph) -> list[TensorSequence]:
    count = len(_checked(first).elements())
    columns = [x.elements() if isinstance(x, TensorSequence) else [x] * count for x in (first, *others)]
    results = [body(*row) for row in zip(*columns, strict=True)]
    return [TensorSequence(tuple(row[place] for row in results)) for place in range(len(body.graph.outputs))]


def _optional(element: Raw = None, *, type: object = None) -> list[Value]:
    return [element]


def _has_element(optional: Raw = None) -> Array:
    return np.array(optional is not None)


def _get_element(optional: Raw) -> list[Value]:
    if optional is None:
        raise RuntimeError("the optional is empty")
    return [optional]


TRANSLATIONS: Translations = {
    "ConcatFromSequence": _concat,
    "Identity": _identity,
    "Optional": _optional,
    "OptionalGetElement": _get_element,
    "OptionalHasElement": _has_element,
    "SequenceAt": _at,
    "SequenceConstruct": _construct,
    "SequenceEmpty": _empty,
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": _length,
    "SequenceMap": _map,
    "SplitToSequence": _split,
}
