"""Tables that depend only on sizes and settings, such as the source of each pixel of a resized image.

One formula serves both cases: for fixed numbers it gives constants, and for symbolic ones the program computes it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from gradkiln._backend.devices import HOST
from gradkiln._core.recorder import Operand, create
from gradkiln.ir.expr import Expr
from gradkiln.ir.ops import OPS
from gradkiln.ir.sizes import Dim, refined
from gradkiln.ir.types import I64, Array, TensorType
from gradkiln.nn.functional._sizes import varies

Formula: TypeAlias = Callable[..., Sequence[Any]]
# Longer tables are cheap beside the work that reads them, and would fill the cache's memory.
_LONGEST_KEPT = 4096


class _Known(Expr):
    """A value that is computed at once, even while tracing."""

    __slots__ = ("array", "type")

    def __init__(self, array: Array, type: TensorType) -> None:
        self.array = array
        self.type = type

    def emit(self, op: str, operands: Sequence[_Known], attrs: Mapping[str, Any]) -> tuple[_Known, ...]:
        return _evaluated(op, operands, attrs)


def _evaluated(op: str, operands: Sequence[_Known], attrs: Mapping[str, Any]) -> tuple[_Known, ...]:
    types = OPS[op].result_types([operand.type for operand in operands], attrs)
    return tuple(map(_Known, HOST.evaluate(OPS[op], [operand.array for operand in operands], attrs), types))


def _computed(formula: Formula, length: int, settings: tuple[Any, ...]) -> Sequence[_Known]:
    return formula(*_evaluated("iota", (), {"type": TensorType(I64, (length,))}), *settings)


_kept = functools.lru_cache(256)(_computed)


def tables(formula: Formula, length: Dim, *settings: Any) -> Sequence[Operand]:
    """Return the values that `formula(index, *settings)` makes of the indices below `length`."""
    length, settings = refined((length, settings))
    if varies((length, settings)):
        return formula(create("iota", TensorType(I64, (length,))), *settings)
    known = (_kept if length <= _LONGEST_KEPT else _computed)(formula, length, settings)
    return [create("constant", table.type, value=table.array) for table in known]
