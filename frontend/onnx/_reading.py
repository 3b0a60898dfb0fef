"""From a file or a `ModelProto` to a graph. The onnx package parses, checks, inlines and reads external data."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import onnx
from google.protobuf.message import DecodeError
from onnx import checker, defs, external_data_helper, helper, inliner, numpy_helper, shape_inference

from gradkiln.ir.types import Array
from gradkiln.onnx._deciding import ALL, deciding_values
from gradkiln.onnx._errors import ModelError
from gradkiln.onnx._graph import Body, Graph, Input, Node
from gradkiln.onnx._nibbles import in_bytes, nibble_values, with_nibbles
from gradkiln.onnx._old_opsets import GIVEN_FLOATS, update_opset
from gradkiln.onnx._operators import DEFINED_BY_ONNX, OPERATORS, TRANSLATED_OPSET
from gradkiln.onnx._support import (
    STANDARD_DOMAINS,
    check_support,
    element_type,
    name_of,
    op_of,
    opset_of,
    plain_value,
    tensor_within,
)
from gradkiln.onnx._unsigned import retype_unsigned, shift_unsigned
from gradkiln.onnx._weights import always_weights, untied, weights_of

_T = TypeVar("_T")
_DAMAGE = (
    *(DecodeError, checker.ValidationError, shape_inference.InferenceError),
    *(ValueError, TypeError, LookupError, ArithmeticError, RuntimeError, OSError),
)


@contextlib.contextmanager
def _reporting(problem: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except _DAMAGE as error:
        raise ModelError(f"{problem}: {' '.join(str(error).split())}") from None


def _size(dimension: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dimension.HasField("dim_value") and dimension.dim_value >= 0:
        return dimension.dim_value
    return dimension.dim_param or None


def _input(value: onnx.ValueInfoProto) -> Input:
    declared, containers = tensor_within(value.type)
    shape = tuple(map(_size, declared.tensor_type.shape.dim)) if declared.tensor_type.HasField("shape") else None
    dtype = element_type(declared.tensor_type.elem_type)
    return Input(value.name, dtype, shape, "sequence_type" in containers, "optional_type" in containers)


def _attribute(attribute: onnx.AttributeProto, is_type: bool, opset: int) -> Any:
    value = plain_value(attribute)
    if isinstance(value, onnx.GraphProto):
        return _body(value, opset)
    if isinstance(value, onnx.TypeProto):
        return None
    if isinstance(value, onnx.TensorProto):
        return in_bytes(numpy_helper.to_array(value))
    if is_type:
        return element_type(value) if value else None
    return value


def _for_each(items: Sequence[_T], names: Sequence[str]) -> tuple[_T, ...]:
    """Return an item for each name. The last is repeated, as for a variadic input."""
    return tuple(items[min(place, len(items) - 1)] for place in range(len(names)))


def _check_signature(node: Node) -> Node:
    """Do for a node of another domain what onnx's checker does for a standard one."""
    operator, inputs = OPERATORS[node.op], dict(enumerate(node.inputs))
    missing = [name for place, name in operator.required_inputs.items() if not inputs.get(place)]
    missing += sorted(operator.required_attributes.difference(node.attributes))
    if missing:
        raise ValueError(f"{node} lacks its {', '.join(missing)}")
    if len(inputs) > operator.most_inputs or not (
        len(node.outputs) == 1 or (node.outputs and "outputs" in operator.context)
    ):
        raise ValueError(f"{node} cannot have {len(inputs)} inputs and {len(node.outputs)} outputs")
    return node


def _node(node: onnx.NodeProto, opset: int) -> Node:
    operator = OPERATORS[op_of(node)]
    inputs, outputs = list(node.input), list(node.output)
    for names in (inputs, outputs):
        while names and not names[-1]:
            names.pop()
    attributes = {a.name: _attribute(a, a.name in operator.element_types, opset) for a in node.attribute}
    attributes |= {key: x for key, x in (("opset", opset), ("outputs", len(outputs))) if key in operator.context}
    uses, untyped = _for_each(operator.uses, inputs), (frozenset[int](), frozenset[int]())
    plain = Node(op_of(node), name_of(node), tuple(inputs), uses, tuple(outputs), attributes, untyped)
    if node.domain not in STANDARD_DOMAINS:
        return _check_signature(plain)
    if opset < TRANSLATED_OPSET and node.op_type in GIVEN_FLOATS:
        return plain._replace(same_type=(frozenset({0}), frozenset({0})))
    schema = defs.get_schema(node.op_type, max(opset, TRANSLATED_OPSET))

    def same_type(formal: Sequence[defs.OpSchema.FormalParameter], names: list[str]) -> frozenset[int]:
        return frozenset(n for n, x in enumerate(_for_each(formal, names)) if x.type_str == schema.outputs[0].type_str)

    return plain._replace(same_type=(same_type(schema.inputs, inputs), same_type(schema.outputs, outputs)))


def _body(graph: onnx.GraphProto, opset: int) -> Body:
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    inputs = tuple(value.name for value in graph.input if value.name not in constants)
    return Body([_node(node, opset) for node in graph.node], constants, tuple(x.name for x in graph.output), inputs)


def _data_folder(tensor: onnx.TensorProto, model: Path) -> Path:
    """Follow a link that leads to where the model itself really lies, as in Hugging Face's cache. onnx follows none."""
    for entry in tensor.external_data:
        if entry.key != "location":
            continue
        real = (model.parent / entry.value).resolve()
        if real.parent == model.resolve().parent:
            entry.value = real.name
            return real.parent
    return model.parent


def _take_initializers(model: onnx.ModelProto, source: str, path: Path | None) -> dict[str, Array]:
    """Turn the initializers into inputs, so that the model stays small however large they are."""
    graph = model.graph
    arrays = {}
    for tensor in graph.initializer:
        part = f"the initializer {tensor.name!r} of {source}"
        folder = Path()
        if external_data_helper.uses_external_data(tensor):
            file = next((entry.value for entry in tensor.external_data if entry.key == "location"), "")
            part = f"the external data of {part} from {file!r}, which belongs beside it"
            if path is None:
                raise ModelError(f"{source} lacks its external data in {file!r}; load that with the model")
            folder = _data_folder(tensor, path)
            if str(folder) != os.fsencode(folder).decode(errors="replace"):
                raise ModelError(f"cannot read {part}: onnx opens no folder whose path is not UTF-8; rename it")
        with _reporting(f"cannot read {part}"):
            arrays[tensor.name] = in_bytes(numpy_helper.to_array(tensor, str(folder)))
    inputs = [value for value in graph.input if value.name not in arrays]
    for name, array in arrays.items():
        inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape))
    del graph.initializer[:], graph.input[:]
    graph.input.extend(inputs)
    if path is not None:
        with _reporting(f"cannot read the external data of {source}"):
            external_data_helper.load_external_data_for_model(model, str(path.parent))
    return arrays


def _check(model: onnx.ModelProto) -> None:
    """Run onnx's checker, on a copy with the shapes and types filled in that it demands and runtimes do without."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for value in (*copy.graph.input, *copy.graph.output):
        value.type.tensor_type.elem_type = value.type.tensor_type.elem_type or onnx.TensorProto.FLOAT
        value.type.tensor_type.shape.SetInParent()
    checker.check_model(copy)


def _nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        yield from (inner for attribute in node.attribute if attribute.HasField("g") for inner in _nodes(attribute.g))


def _move_runtime_norms(model: onnx.ModelProto, opset: int) -> None:
    """ONNX Runtime writes two norms into the standard domain, where the opset may lack them. Put them into its own."""
    norms = [op for op in ("LayerNormalization", "SimplifiedLayerNormalization") if not defs.has(op, opset)]
    for node in _nodes(model.graph):
        if not node.domain and node.op_type in norms:
            node.domain = "com.microsoft"
    if all(entry.domain != "com.microsoft" for entry in model.opset_import):
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))


def read_model(model: onnx.ModelProto, source: str, path: Path | None) -> tuple[Graph, dict[str, Array]]:
    """Take a model apart, and return its graph and the elements of its weights. External data lies beside `path`."""
    with _reporting(f"{source} is damaged, or is no ONNX model"):
        if not model.graph.output or not model.opset_import:
            raise ValueError(f"it has no {'opset' if model.graph.output else 'graph with outputs'}")
        entries: list[Any] = [*model.opset_import, *_nodes(model.graph)]
        for entry in entries:
            entry.domain = "" if entry.domain in STANDARD_DOMAINS else entry.domain
        model = inliner.inline_local_functions(model, convert_version=True) if model.functions else model
        opset = opset_of(model)
        update_opset(model, opset)
        _move_runtime_norms(model, opset)
        unsigned = retype_unsigned(model.graph, list(_nodes(model.graph)))
        check_support(model, source)
        nibbles = nibble_values(model.graph)
        arrays = _take_initializers(model, source, path)
        shift_unsigned(arrays, unsigned)
        inputs = tuple(_input(value) for value in model.graph.input if value.name not in arrays)
        _check(model)
        if any(node.op_type in DEFINED_BY_ONNX for node in _nodes(model.graph)):
            functions = [("", op) for op in DEFINED_BY_ONNX]
            typed = shape_inference.infer_shapes(model)
            model = inliner.inline_selected_functions(typed, functions, inline_schema_functions=True)
            check_support(model, source, is_expanded=True)
        body = _body(model.graph, opset)._replace(inputs=())
    body = untied(body, arrays) if model.producer_name == "pytorch" else body
    body = with_nibbles(body, arrays, nibbles)
    deciding = deciding_values(body, always_weights(arrays), ALL)
    weights = weights_of(body, arrays, deciding)
    body = body._replace(constants={name: array for name, array in arrays.items() if name not in weights})
    return Graph(inputs, weights, body, frozenset(x.name for x in inputs) & deciding), arrays


def read_file(path: Path) -> tuple[Graph, dict[str, Array]]:
    """Return the graph of a model's file, and the elements of its weights."""
    with path.open("rb") as file, _reporting(f"{path} ({path.stat().st_size:,} bytes) is damaged, or is no ONNX model"):
        model = onnx.load(file, "protobuf", load_external_data=False)
    return read_model(model, str(path), path)
