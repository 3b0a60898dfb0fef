"""Codes of uint16, which no tensor has as its type.

They become int16, less 32768. Their zero points move with them, so they stand for the same numbers.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import onnx

from gradkiln.ir.types import Array

_UNSIGNED, _SIGNED = onnx.TensorProto.UINT16, onnx.TensorProto.INT16
# The inputs that are codes.
_CODES = {"DequantizeLinear": (0, 2), "QuantizeLinear": (2,)}


def retype_unsigned(graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]) -> list[str]:
    """Declare the codes signed, unless anything else sees one. Return the initializers that `shift_unsigned` must move.

    `nodes` include those within branches.
    """
    stored = [tensor for tensor in graph.initializer if tensor.data_type == _UNSIGNED]
    names = {tensor.name for tensor in stored}
    coding = [node for node in nodes if node.op_type in _CODES and not names.isdisjoint(node.input[2:])]
    names.update(name for node in coding if node.op_type == "QuantizeLinear" for name in node.output)
    branches = (attribute.g for node in nodes for attribute in node.attribute)
    seen = {value.name for each in (graph, *branches) for value in each.output}
    for node in nodes:
        # A zero point that is left out could not move.
        places = _CODES.get(node.op_type, ()) if not names.isdisjoint(node.input[2:]) else ()
        seen.update(name for place, name in enumerate(node.input) if place not in places)
    if not names.isdisjoint(seen):
        return []
    for tensor in stored:
        tensor.data_type = _SIGNED
    for value in graph.value_info:
        if value.name in names:
            value.type.tensor_type.elem_type = _SIGNED
    return [tensor.name for tensor in stored]


def shift_unsigned(arrays: dict[str, Array], names: Iterable[str]) -> None:
    """Subtract 32768 from initializers whose bits were read as signed."""
    arrays.update({name: np.asarray(arrays[name] ^ np.int16(-32768)) for name in names})
