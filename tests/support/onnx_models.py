"""Small ONNX models from text, and ONNX Runtime as their oracle."""

import numpy as np
import onnx
import onnxruntime
from comparing import assert_same
from onnx import helper, numpy_helper

import gradkiln as gk

onnxruntime.set_default_logger_severity(4)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def parsed(text, opset=17, weights=None):
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}, "acme" : 1, "com.microsoft" : 1]>\n{text}'
    )
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in (weights or {}).items())
    return model


def loaded(model):
    onnx.save(model, "model.onnx")
    return gk.onnx.load("model.onnx")


def one_node(op, inputs, opset, outputs=1, **attributes):
    """Return a model whose first input is given, and whose others are initializers, or None to leave one out."""
    names = ["" if x is None else f"x{place}" for place, x in enumerate(inputs)]
    results = [f"y{place}" for place in range(outputs)]
    given = helper.make_tensor_value_info(
        "x0", helper.np_dtype_to_tensor_dtype(inputs[0].dtype), [None] * inputs[0].ndim
    )
    fixed = [
        numpy_helper.from_array(np.asarray(x), name) for name, x in zip(names[1:], inputs[1:], strict=True) if name
    ]
    domain, _, op = op.rpartition(".")
    node = helper.make_node(op, names, results, domain=domain, **attributes)
    graph = helper.make_graph([node], "one", [given], list(map(helper.make_empty_tensor_value_info, results)), fixed)
    opsets = [helper.make_opsetid(*entry) for entry in {domain: 1, "": opset}.items()]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def by_onnxruntime(model, *inputs):
    session = onnxruntime.InferenceSession(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model)
    return session.run(None, {given.name: x for given, x in zip(session.get_inputs(), inputs, strict=True)})


def assert_serves_all(model, *calls):
    """Require that one program gives ONNX Runtime's results for each list of inputs. Return its trace's facts."""
    compiled = gk.compile(loaded(model), dynamic=True)
    for inputs in calls:
        with gk.no_grad():
            results = compiled(*map(gk.tensor, inputs))
        where = f"{onnx.printer.to_text(model.graph.node[-1])} on {[x.shape for x in inputs]}"
        assert_same(results if isinstance(results, tuple) else [results], by_onnxruntime(model, *inputs), where=where)
        trace, *others = gk.debug.explain(compiled).traces
        assert not others and not trace.failure, f"{where}: {gk.debug.explain(compiled)}"
    return [fact for fact, _ in trace.facts]


def relative_error(ours, theirs):
    return np.linalg.norm(np.asarray(ours) - theirs) / np.linalg.norm(theirs)
