"""The shapes and the strides that a graph's tensors have in one call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gradkiln._pytorch.formulas import value_of
from gradkiln._pytorch.graph import Number, Symbol, Value
from gradkiln._pytorch.reading.plain import TORCH_DTYPE


class Geometry(NamedTuple):
    """How a tensor lies in a storage of `nbytes`, which ends with its last element."""

    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    nbytes: int


def span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """Return how many elements lie from the first of a tensor to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


class Geometries:
    """Evaluates those of some tensors. Few of a model's differ, and each formula and each kind is evaluated once."""

    def __init__(self, tensors: Sequence[Value]) -> None:
        numbers: dict[Number, int] = {}
        kinds: dict[tuple[Any, ...], int] = {}

        def places(formulas: Sequence[Number]) -> tuple[int, ...]:
            return tuple(numbers.setdefault(formula, len(numbers)) for formula in formulas)

        described = [(TORCH_DTYPE[x.dtype], places(x.shape), places(x.strides), *places([x.offset])) for x in tensors]
        self._kind_of_each = [kinds.setdefault(kind, len(kinds)) for kind in described]
        self._numbers, self._kinds = list(numbers), list(kinds)

    def at(self, symbols: Mapping[Symbol, Any]) -> list[Geometry]:
        """Return the geometry of each tensor."""
        number = [value_of(formula, symbols) for formula in self._numbers].__getitem__
        kinds = []
        for dtype, sizes, steps, start in self._kinds:
            shape, strides, offset = tuple(map(number, sizes)), tuple(map(number, steps)), number(start)
            kinds.append(Geometry(dtype, shape, strides, offset, (offset + span(shape, strides)) * dtype.itemsize))
        return [kinds[kind] for kind in self._kind_of_each]
