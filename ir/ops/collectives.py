"""Ops that every rank of a job applies together.

Their NumPy meaning here is what they give if every rank has the same operand. It lets one rank be interpreted alone.
A `label` says what the operand holds, so that ranks which send different things of one type can be told so.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from gradkiln.ir.op import Op, require
from gradkiln.ir.traits import Kind
from gradkiln.ir.types import BOOL, Array, TensorType

_MOST_RANKS = 1 << 24
_COMBINE: dict[str, Any] = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}


def _sent(x: TensorType, ranks: int) -> TensorType:
    require(x.numel and 0 < ranks <= _MOST_RANKS, "expected some elements and some ranks")
    return x


def _reduce_type(x: TensorType, *, combine: str, ranks: int, label: str = "") -> TensorType:
    require(combine in _COMBINE, f"expected one of {', '.join(_COMBINE)}")
    require(x.dtype is not BOOL or combine in ("min", "max"), "the element type is not supported")
    return _sent(x, ranks)


def _reduce(x: Array, *, combine: str, ranks: int, label: str = "") -> Any:
    return functools.reduce(_COMBINE[combine], [x] * (ranks - 1), x.copy())


def _broadcast_type(x: TensorType, *, root: int, ranks: int) -> TensorType:
    require(0 <= root < ranks, "there is no such rank")
    return _sent(x, ranks)


def _gather_type(x: TensorType, *, ranks: int) -> TensorType:
    return TensorType(x.dtype, (ranks, *_sent(x, ranks).shape))


RECORDS = (
    Op("all_reduce", Kind.COLLECTIVE, _reduce_type, _reduce),
    Op("broadcast", Kind.COLLECTIVE, _broadcast_type, lambda x, root, ranks: x.copy()),
    Op("all_gather", Kind.COLLECTIVE, _gather_type, lambda x, ranks: np.stack([x] * ranks)),
    # It passes a token on, since all work has an operand.
    Op("barrier", Kind.COLLECTIVE, _sent, lambda x, ranks: x.copy()),
)
