"""Finds everything in a model that gradkiln lacks."""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import Any

import onnx
from onnx import defs, helper

from gradkiln.ir.types import DType, dtype_of
from gradkiln.onnx._errors import UnsupportedError
from gradkiln.onnx._nibbles import BYTE_TYPES, nibble_values, takes_nibbles
from gradkiln.onnx._operators import DEFINED_BY_ONNX, NEWEST_OPSET, OLDEST_OPSET, OPERATORS, TRANSLATED_OPSET

STANDARD_DOMAINS = ("", "ai.onnx")
_MOST_NAMES = 20
# ONNX's names for the element types that gradkiln has.
_TYPES = ("BOOL", "UINT8", "INT8", "INT16", "INT32", "INT64", "FLOAT16", "BFLOAT16", "FLOAT", "DOUBLE")
_CODES = frozenset(map(onnx.TensorProto.DataType.Value, _TYPES))

# What is lacking, and who needs it.
_Lacks = Iterator[tuple[str, str]]


def element_type(code: int) -> DType:
    """Return the element type that ONNX numbers so, or for 4 bits the one that holds them."""
    return BYTE_TYPES.get(code) or dtype_of(helper.tensor_dtype_to_np_dtype(code))


def opset_of(model: onnx.ModelProto) -> int:
    """Return the model's version of the standard operators."""
    return max((entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS), default=0)


def op_of(node: onnx.NodeProto) -> str:
    """Return the name of a node's operator, after its domain unless that is the standard one."""
    return node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def name_of(node: onnx.NodeProto) -> str:
    """Return a node's name, or else that of its first output."""
    return node.name or next(filter(None, node.output), "")


def plain_value(attribute: onnx.AttributeProto) -> Any:
    """Return an attribute's value, with text as `str`."""
    value = helper.get_attribute_value(attribute)
    if attribute.type == attribute.STRINGS:
        return [item.decode(errors="replace") for item in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def tensor_within(type: onnx.TypeProto) -> tuple[onnx.TypeProto, list[str]]:
    """Return the type within an optional, a sequence or an optional sequence, and which of the two are around it."""
    containers = []
    for kind in ("optional_type", "sequence_type"):
        if type.HasField(kind):
            type = getattr(type, kind).elem_type
            containers.append(kind)
    return type, containers


def _type(code: int, user: str) -> _Lacks:
    if code not in _CODES:
        is_named = code in onnx.TensorProto.DataType.values()
        yield f"element type {onnx.TensorProto.DataType.Name(code).lower() if is_named else code}", user


def _version(op: str, opset: int) -> str | None:
    """Return why the operator, as the opset defines it, is not the one that is translated."""
    newest = defs.onnx_opset_version()
    if opset > newest:
        return f"opset {opset}, past the onnx package's {newest}"
    if not defs.has(op, opset):
        return f"operator {op} in opset {opset}"
    since = defs.get_schema(op, opset).since_version
    if opset < OLDEST_OPSET and since != defs.get_schema(op, TRANSLATED_OPSET).since_version:
        return f"operator {op} as it was before opset {OLDEST_OPSET} (onnx.version_converter updates a model)"
    return f"operator {op} as opset {since} changed it" if since > NEWEST_OPSET else None


def _inputs(node: onnx.NodeProto, nibbles: Container[str]) -> Iterator[str]:
    op = op_of(node)
    lacking = OPERATORS[op].lacking_inputs if op in OPERATORS else {}
    for place, name in enumerate(node.input):
        if name and place in lacking:
            yield f"input {lacking[place]} of {op}"
        elif name in nibbles and not takes_nibbles(node, place):
            yield f"a 4-bit input of {op}"


def _node(node: onnx.NodeProto, opset: int, is_expanded: bool, nibbles: Container[str], is_main: bool) -> _Lacks:
    op, user = op_of(node), f"node {name_of(node)!r}"
    operator = OPERATORS.get(op)
    if operator is None and (is_expanded or op not in DEFINED_BY_ONNX):
        yield f"operator {op}", user
    elif node.domain in STANDARD_DOMAINS and (problem := _version(op, opset)):
        yield problem, user
    yield from ((problem, user) for problem in _inputs(node, nibbles))
    if not is_main and any(name in nibbles for name in node.input):
        yield "a 4-bit value within a branch", user
    types = []
    for attribute in node.attribute:
        name, value = attribute.name, plain_value(attribute)
        if operator and name not in operator.attributes:
            yield f"attribute {name} of {op}", user
        elif operator and name in operator.element_types and isinstance(value, int):
            types += [value] if value else []
        elif operator and name in operator.choices:
            items = value if isinstance(value, list) else [value]
            yield from ((f"attribute {name}={x!r} of {op}", user) for x in items if x not in operator.choices[name])
        if isinstance(value, onnx.TensorProto):
            types.append(value.data_type)
        elif isinstance(value, onnx.GraphProto):
            yield from _graph(value, opset, is_expanded, nibbles, is_main=False)
    gives_nibbles = any(name in nibbles for name in node.output)
    yield from (lack for code in types if not (gives_nibbles and code in BYTE_TYPES) for lack in _type(code, user))


def _graph(graph: onnx.GraphProto, opset: int, is_expanded: bool, nibbles: Container[str], is_main: bool) -> _Lacks:
    readers = {name: node for node in reversed(graph.node) for name in (*node.input, *node.output)}

    def user(role: str, name: str) -> str:
        return f"{role} {name!r}" + (f" of node {name_of(readers[name])!r}" if name in readers else "")

    weights = {tensor.name for tensor in graph.initializer}
    for role, values in (("input", [x for x in graph.input if x.name not in weights]), ("output", graph.output)):
        for value in values:
            declared, _ = tensor_within(value.type)
            if (kind := declared.WhichOneof("value")) not in (None, "tensor_type"):
                yield f"a value of {kind.replace('_', ' ')}", user(role, value.name)
            elif (role == "input" and is_main) or declared.tensor_type.elem_type:
                yield from _type(declared.tensor_type.elem_type, user(role, value.name))
            if value.name in nibbles and value.type.tensor_type.elem_type not in BYTE_TYPES:
                yield "a 4-bit output", user(role, value.name)
    for tensor in graph.initializer:
        if tensor.name not in nibbles:
            yield from _type(tensor.data_type, user("initializer", tensor.name))
    yield from (("a sparse tensor", user("initializer", sparse.values.name)) for sparse in graph.sparse_initializer)
    for node in graph.node:
        yield from _node(node, opset, is_expanded, nibbles, is_main)


def check_support(model: onnx.ModelProto, source: str, *, is_expanded: bool = False) -> None:
    """Raise one error with all that is lacking. Until it `is_expanded`, it may have operators that ONNX defines."""
    users: dict[str, dict[str, None]] = {}
    for problem, user in _graph(model.graph, opset_of(model), is_expanded, nibble_values(model.graph), True):
        users.setdefault(problem, {})[user] = None
    lines = []
    for problem, names in users.items():
        more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
        lines.append(f"{problem}, for {', '.join(list(names)[:_MOST_NAMES])}{more}")
    if lines:
        raise UnsupportedError(f"{source} needs what gradkiln does not support:\n- " + ";\n- ".join(lines))
