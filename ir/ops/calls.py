"""Ops that own subgraphs. A subgraph is an attribute, and sees nothing but its own inputs.

A type rule is given the graph itself. A NumPy meaning is given a function that runs it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradkiln.ir.op import Op, require
from gradkiln.ir.traits import Kind
from gradkiln.ir.types import Array, TensorType


def _call_type(*operands: TensorType, body: Any, why: str = "") -> list[TensorType]:
    expected = tuple(value.type for value in body.inputs)
    require(operands == expected, f"the body takes ({', '.join(map(str, expected))})")
    return [value.type for value in body.outputs]


def _call(*operands: Array, body: Callable[..., tuple[Array, ...]], why: str = "") -> tuple[Array, ...]:
    return body(*operands)


RECORDS = (
    # Runs its body once. `inline` puts the body in its place.
    Op("call", Kind.COMPOSITE, _call_type, _call, stores=True),
)
