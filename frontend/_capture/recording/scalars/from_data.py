"""Python's arithmetic on sizes that come from data. No call can repeat it beforehand, so the graph computes it."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from gradkiln._capture.recording.scalars.formulas import GRAPH_OPS, sizes_in
from gradkiln._capture.recording.scalars.scalar import SymbolicScalar, value_of
from gradkiln._core.frames import Origin, frame_origin
from gradkiln._core.recorder import Operand, repeated
from gradkiln._ops.arguments import Size
from gradkiln.ir.sizes import SizeScope, is_from_data
from gradkiln.ir.types import F64, I64, TensorType

ROUNDINGS = (math.floor, math.ceil, math.trunc, int, round)
# Where these give infinity or NaN for finite operands, Python raises.
_PARTIAL = (operator.truediv, pow, math.pow, math.sqrt, math.log, math.exp)
_TRACER = "gradkiln._capture."


class Unknown(int):
    """What output shows for a number that is not known yet."""

    text: str

    def __repr__(self) -> str:
        return self.text

    def __format__(self, spec: str) -> str:
        return self.text


def comes_from_data(operand: Any) -> bool:
    """Whether a symbolic scalar was computed from such a size, whatever has since been required of that."""
    if type(operand) is not SymbolicScalar or (operand.dim is None and operand.formula is None):
        return False
    with SizeScope():
        return is_from_data(tuple(sizes_in([operand])))


def is_asked_by_user() -> bool:
    """Whether the code that is using a scalar is not gradkiln's own."""
    frame: FrameType | None = sys._getframe(1)
    # The text of a shape is made for whoever asks for it.
    while frame and (
        str(frame.f_globals.get("__name__")).startswith(_TRACER) or frame.f_code is Size.__repr__.__code__
    ):
        frame = frame.f_back
    return frame is None or frame_origin(frame) is not Origin.GRADKILN


def in_graph(number: Any) -> Operand:
    """Return a number as a float64 of the graph."""
    if not (comes_from_data(number) and number.formula):
        return repeated(number, TensorType(F64, ()))
    function, operands, _ = number.formula
    first, *others = map(in_graph, operands)
    op = GRAPH_OPS[function, len(operands)]
    return first if op == "cast" else first.apply(op, *others)


def check_defined(number: SymbolicScalar) -> None:
    """Have a call fail where Python would have, in computing a number."""
    assert number.formula is not None
    function, operands, _ = number.formula
    if function in _PARTIAL:
        is_met = in_graph(number).apply("abs") < math.inf
        for operand in map(in_graph, operands):
            is_met |= ~(operand.apply("abs") < math.inf)
        message = f"arithmetic on {number.subject} has no finite result, in {function.__name__}"
        is_met.emit("check", [is_met, is_met.cast(I64)], {"error": "RuntimeError", "message": message})


def has_integer_result(function: Callable[..., Any], operands: tuple[Any, ...]) -> bool:
    """Whether a function that a graph can compute may give an `int`."""
    if function in (min, max):
        return all(isinstance(value_of(operand), int) for operand in operands)
    keeps_type = function in (operator.add, operator.sub, operator.mul, operator.neg, operator.abs, pow)
    return function in ROUNDINGS or (keeps_type and all(isinstance(value_of(operand), int) for operand in operands))
