"""Brings the nodes of opsets 7 to 10 into the form of opset 11, with onnx's converter.

Each node is converted alone. Given a whole model, the converter copies its weights, forgets the names of nodes, and
gives up at any shape that is declared wrongly. It also changes what `Resize` and the mask of `Dropout` mean, so their
translations are told the opset that the file has.
"""

from __future__ import annotations

import onnx
from onnx import defs, helper, version_converter

from gradkiln.onnx._operators import OLDEST_OPSET, TRANSLATED_OPSET

# Their inputs or attributes changed. But for `Scan`, the other operators only came to allow more.
_REFORMED = ("BatchNormalization", "Clip", "Pad", "Resize", "Scatter", "Slice", "TopK", "Upsample")
# The converter makes their attributes float32 inputs, whatever the type of the first input is.
GIVEN_FLOATS = ("Clip", "Pad")


def _declared(name: str, formal: defs.OpSchema.FormalParameter) -> onnx.ValueInfoProto:
    code = onnx.TensorProto.FLOAT if "tensor(float)" in formal.types else onnx.TensorProto.INT64
    return helper.make_tensor_value_info(name, code, None)


def _converted(node: onnx.NodeProto, opset: int) -> list[onnx.NodeProto]:
    """Return the nodes that take the place of one. If the converter gives up, that is the node, to be refused later."""
    bare = onnx.NodeProto(op_type=node.op_type, attribute=node.attribute)
    bare.input.extend(f"in{place}" for place in range(len(node.input)))
    bare.output.extend(f"out{place}" for place in range(len(node.output)))
    try:
        schema = defs.get_schema(node.op_type, opset)
        inputs, outputs = map(_declared, bare.input, schema.inputs), map(_declared, bare.output, schema.outputs)
        graph = helper.make_graph([bare], "node", list(inputs), list(outputs))
        alone = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
        graph = version_converter.convert_version(alone, TRANSLATED_OPSET).graph
    except (RuntimeError, defs.SchemaError, version_converter.ConvertError, onnx.shape_inference.InferenceError):
        return [node]
    nodes = [*(helper.make_node("Constant", [], [x.name], value=x) for x in graph.initializer), *graph.node]
    names = dict(zip([*bare.input, *(x.name for x in graph.output)], [*node.input, *node.output], strict=True))
    for new in nodes:
        new.name = node.name
        for values in (new.input, new.output):
            values[:] = [name and names.get(name, f"{node.output[0]}/opset{opset}{name}") for name in values]
    return nodes


def _update(graph: onnx.GraphProto, opset: int) -> None:
    nodes = []
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _update(attribute.g, opset)
        if node.op_type == "Scan" and opset == 8:
            # It has a batch axis, which the converter takes out of the declared shapes alone. This name is refused.
            node.op_type = "Scan of opset 8"
        nodes += _converted(node, opset) if not node.domain and node.op_type in _REFORMED else [node]
    updated = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(updated.node)


def update_opset(model: onnx.ModelProto, opset: int) -> None:
    """Change a model of an old opset, in place, into one of the opset that the translations follow."""
    if OLDEST_OPSET <= opset < TRANSLATED_OPSET:
        _update(model.graph, opset)
        for entry in model.opset_import:
            entry.version = entry.version if entry.domain else TRANSLATED_OPSET
