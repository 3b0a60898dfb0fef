"""Branches and loops. Operand i is input i of each body, which is an ordinary graph.

A body may write its first `carried` inputs, and the node's first `carried` results are their final values. The body's
outputs give the other results. An output needs only the right number of elements, so `shapes` says what they are.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradkiln.ir.op import Op, require
from gradkiln.ir.ops.calls import Body
from gradkiln.ir.sizes import Dim, provable
from gradkiln.ir.traits import Kind
from gradkiln.ir.types import BOOL, Array, Shape, TensorType

PREDICATE = TensorType(BOOL, ())


def _listed(types: Sequence[TensorType]) -> str:
    return f"({', '.join(map(str, types))})"


def _output_types(body: Any, inputs: Sequence[TensorType], carried: int, shapes: Sequence[Shape]) -> list[TensorType]:
    """Check a body against what it is given, and return the types of its outputs."""
    expected = [value.type for value in body.inputs]
    require(list(inputs) == expected, f"the body takes {_listed(expected)}")
    require(0 <= carried <= len(inputs), f"there cannot be {carried} carried values")
    require(set(body.writes) <= set(body.inputs[:carried]), "the body writes an input that is not carried")
    given = [value.type for value in body.outputs]
    counts = [type.numel for type in given]
    require(counts == list(map(math.prod, shapes)), f"the body gives {_listed(given)}, which does not fit `shapes`")
    return [TensorType(type.dtype, shape) for type, shape in zip(given, shapes, strict=True)]


def _cond_type(
    *operands: TensorType, carried: int, shapes: Sequence[Shape], then: Any, otherwise: Any
) -> list[TensorType]:
    *inputs, predicate = operands
    require(predicate == PREDICATE, f"expected the last operand to be a {PREDICATE}")
    one, other = (_output_types(body, inputs, carried, shapes) for body in (then, otherwise))
    require(one == other, f"one branch gives {_listed(one)}, and the other {_listed(other)}")
    return [*inputs[:carried], *one]


def _while_type(*operands: TensorType, carried: int, body: Any) -> list[TensorType]:
    require(carried > 0 and operands[0] == PREDICATE, f"expected the first carried value to be a {PREDICATE}")
    _output_types(body, operands, carried, ())
    return list(operands[:carried])


def _scan_type(
    *operands: TensorType, carried: int, sliced: int, length: Dim, reverse: bool, shapes: Sequence[Shape], body: Any
) -> list[TensorType]:
    require(min(carried, sliced) >= 0 and carried + sliced <= len(operands), "there are too few operands")
    require(provable(length >= 0), "the length may be negative")
    inputs = list(operands)
    for index in range(carried, carried + sliced):
        dtype, shape = operands[index].dtype, operands[index].shape
        require(shape[:1] == (length,), f"expected each sliced operand to have {length} rows")
        inputs[index] = TensorType(dtype, shape[1:])
    rows = _output_types(body, inputs, carried, shapes)
    return [*operands[:carried], *(TensorType(row.dtype, (length, *row.shape)) for row in rows)]


def _copies(arrays: Sequence[Array]) -> list[Array]:
    return [array.copy() for array in arrays]


def _cond(*operands: Array, carried: int, shapes: Sequence[Shape], then: Body, otherwise: Body) -> tuple[Array, ...]:
    state = _copies(operands[:carried])
    outputs = (then if operands[-1] else otherwise).run(*state, *operands[carried:-1])
    return *state, *(output.reshape(shape) for output, shape in zip(outputs, shapes, strict=True))


def _while_loop(*operands: Array, carried: int, body: Body) -> tuple[Array, ...]:
    state = _copies(operands[:carried])
    while state[0]:
        body.run(*state, *operands[carried:])
    return tuple(state)


def _scan(
    *operands: Array, carried: int, sliced: int, length: int, reverse: bool, shapes: Sequence[Shape], body: Body
) -> tuple[Array, ...]:
    state = _copies(operands[:carried])
    stacks = [np.empty((length, *shape), dtype.numpy) for shape, dtype in zip(shapes, body.dtypes, strict=True)]
    for trip in reversed(range(length)) if reverse else range(length):
        rows = [operand[trip, ...] for operand in operands[carried : carried + sliced]]
        for stack, row in zip(stacks, body.run(*state, *rows, *operands[carried + sliced :]), strict=True):
            stack[trip] = row.reshape(stack.shape[1:])
    return *state, *stacks


RECORDS = (
    # Runs `then` if its last operand, which no body takes, is true, and else `otherwise`.
    Op("cond", Kind.CONTROL, _cond_type, _cond),
    # Runs its body for as long as the first carried value is true.
    Op("while_loop", Kind.CONTROL, _while_type, _while_loop, may_hang=True),
    # Runs its body on each row of the `sliced` operands, which follow the carried ones, and stacks the outputs.
    Op("scan", Kind.CONTROL, _scan_type, _scan),
)
