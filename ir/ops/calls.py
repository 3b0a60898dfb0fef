"""Ops that own subgraphs. A subgraph is an attribute, and sees nothing but its own inputs.

A type rule is given the graph itself. A NumPy meaning is given a `Body` that runs it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gradkiln.ir.op import Op, require
from gradkiln.ir.traits import Kind
from gradkiln.ir.types import Array, DType, TensorType


class Body(NamedTuple):
    """A subgraph as a function, which writes its inputs in place and returns outputs of these `dtypes`."""

    run: Callable[..., Sequence[Array]]
    dtypes: Sequence[DType]


def _call_type(*operands: TensorType, body: Any, why: str = "") -> list[TensorType]:
    expected = tuple(value.type for value in body.inputs)
    require(operands == expected, f"the body takes ({', '.join(map(str, expected))})")
    return [value.type for value in body.outputs]


def _call(*operands: Array, body: Body, why: str = "") -> tuple[Array, ...]:
    return tuple(body.run(*operands))


RECORDS = (
    # Runs its body once. `inline` puts the body in its place.
    Op("call", Kind.COMPOSITE, _call_type, _call, stores=True),
)
