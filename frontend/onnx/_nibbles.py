"""ONNX's 4-bit integers, which no tensor has as its type.

A value holds one in each byte, and the nodes that must know are told. A weight that is only decoded holds two.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import numpy as np
import onnx

from gradkiln.ir.types import I8, U8, Array, DType
from gradkiln.onnx._graph import Body, Node

BYTE_TYPES: dict[int, DType] = {onnx.TensorProto.INT4: I8, onnx.TensorProto.UINT4: U8}
_MOVING = ("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
# The inputs of each operator that may have 4 bits. That of a quantisation is its zero point.
_INPUTS = {
    **dict.fromkeys((*_MOVING, "Cast", "Shape", "Size"), (0,)),
    "DequantizeLinear": (0, 2),
    "GatherBlockQuantized": (0, 3),
    "QuantizeLinear": (2,),
}


def takes_nibbles(node: onnx.NodeProto, place: int) -> bool:
    """Whether an input of a node may have 4 bits."""
    return place in _INPUTS.get(node.op_type, ())


def nibble_values(graph: onnx.GraphProto) -> set[str]:
    """Return the names of the 4-bit values that come from a graph's constants and quantisations."""
    found = {tensor.name for tensor in graph.initializer if tensor.data_type in BYTE_TYPES}
    for node in graph.node:
        if node.op_type in ("Constant", "QuantizeLinear", *_MOVING):
            types = (a.i if a.name == "output_dtype" else a.t.data_type for a in node.attribute)
            sources = (name for place, name in enumerate(node.input) if takes_nibbles(node, place))
            if not found.isdisjoint(sources) or any(code in BYTE_TYPES for code in types):
                found.update(node.output[:1])
    return found


def in_bytes(array: Array) -> Array:
    """Give each element of an array from the onnx package a byte, if it has 4 bits."""
    dtype = {"int4": np.int8, "uint4": np.uint8}.get(array.dtype.name)
    return array.astype(dtype) if dtype else array


def _decodes(node: Node) -> bool:
    return node.op.endswith(("DequantizeLinear", "GatherBlockQuantized"))


def with_nibbles(body: Body, arrays: dict[str, Array], nibbles: Container[str]) -> Body:
    """Pack the 4-bit initializers among `arrays` that are only decoded, and tell the nodes what they need to know."""
    read_whole = {name for node in body.nodes for name in node.inputs[1 if _decodes(node) else 0 :]}
    shapes = {
        name: array.shape
        for name, array in arrays.items()
        if name in nibbles and name not in read_whole and array.size and array.size % 2 == 0
    }
    for name in shapes:
        codes = arrays[name].ravel()
        arrays[name] = codes[::2] & 15 | codes[1::2] << 4

    def told(node: Node) -> Node:
        facts: dict[str, Any] = {}
        if _decodes(node) and node.inputs[0] in nibbles:
            facts = {"packed": shapes.get(node.inputs[0])} | ({"nibbles": True} if "Gather" in node.op else {})
        elif node.op.endswith("QuantizeLinear") and node.outputs[0] in nibbles:
            facts = {"nibbles": True}
        return node._replace(attributes={**node.attributes, **facts})

    return body._replace(nodes=[told(node) for node in body.nodes])
