"""ONNX's Backend interface, and the node tests of the onnx package through it."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from comparing import assert_same
from onnx import helper
from onnx_models import normal, parsed
from onnx_nodes import cases, quarters, tally

import gradkiln as gk
from gradkiln.onnx import backend
from gradkiln.onnx._operators import DEFINED_BY_ONNX, OPERATORS

# How many pass in each quarter of this version's tests. Other versions have other tests.
COUNTED_VERSION, PASSED = "1.24.0", (472, 476, 470, 483)


@pytest.mark.parametrize("part", range(len(PASSED)))
def test_each_node_test_passes_or_is_refused(part):
    passed, _, failures = tally(quarters()[part])
    assert failures == {} and len(passed) >= 400
    assert len(passed) == PASSED[part] or onnx.__version__ != COUNTED_VERSION


def test_the_node_tests_with_4_bits_pass_once_those_are_within_the_graph():
    chosen = [case for case in cases() if case.name.endswith(("quantizelinear_int4", "quantizelinear_uint4"))]
    for case in chosen:
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        graph, (inputs, (expected,)) = model.graph, case.data_sets[0]
        for declared, x in zip(graph.input, inputs, strict=True):
            graph.initializer.append(x if isinstance(x, onnx.TensorProto) else onnx.numpy_helper.from_array(x))
            graph.initializer[-1].name = declared.name
        graph.node.append(helper.make_node("Cast", [graph.output[0].name], ["wide"], to=onnx.TensorProto.FLOAT))
        graph.output[0].CopyFrom(helper.make_empty_tensor_value_info("wide"))
        expected = onnx.numpy_helper.to_array(expected) if isinstance(expected, onnx.TensorProto) else expected
        assert_same(backend.prepare(model).run([])[0], expected.astype(np.float32), exact=True, where=case.name)
    assert len(chosen) == 4


def test_the_manual_lists_the_operators():
    page = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text(encoding="utf-8")
    others, standard = (re.findall(r"\w+", x) for x in re.findall(r"(?ms)(?<=\n\n)(?:Abs|Attention), .*?\n\n", page))
    assert standard + [f"com.microsoft.{name}" for name in others] == sorted([*OPERATORS, *DEFINED_BY_ONNX])


def test_it_specialises_on_inputs_that_decide_a_shape_and_on_no_other():
    prepared = backend.prepare(parsed("g (float[6] x, int64[2] shape) => (float[?,?] y) { y = Reshape(x, shape) }"))
    before = gk.debug.counters()["traces"]
    for seed, shape in enumerate([(2, 3), (3, 2), (2, 3), (3, 2)]):
        x = normal(6) + seed
        np.testing.assert_array_equal(
            prepared.run({"shape": np.array(shape), "x": x})["y"], x.reshape(shape), strict=True
        )
    assert gk.debug.counters()["traces"] - before == 2


def test_results_belong_to_the_caller_and_the_model_is_left_alone():
    model = parsed(
        "g (float[2] x) => (float[2] y, float[2] z) { y = Identity(w) z = Identity(x) }", 17, {"w": normal(2)}
    )
    prepared, before, x = backend.prepare(model), model.SerializeToString(), np.ones(2, np.float32)
    for result in prepared.run(x):
        result[:] = 7
    assert [r.tolist() for r in prepared.run([x])] == [
        normal(2).tolist(),
        [1, 1],
    ] and model.SerializeToString() == before


def test_the_rest_of_the_interface():
    node, x = helper.make_node("Softmax", ["x"], ["y"], axis=0), np.zeros((2, 2), np.float32)
    assert backend.run_node(node, [x])[0][0, 0] == 0.5 and backend.run_node(node, [x], opset_version=11).y[0, 0] == 0.25
    known, unknown = (parsed(f"g (float[2,2] x) => (float[2,2] y) {{ y = {op}(x) }}") for op in ("Exp", "acme.Exp"))
    assert backend.is_compatible(known) and not backend.is_compatible(unknown) and backend.run_model(known, [x]).y.all()
    assert backend.supports_device("CPU") and not backend.supports_device("TPU")
    with pytest.raises(TypeError, match="no option threads"):
        backend.prepare(known, threads=2)
