"""Opsets 7 to 10, against ONNX Runtime on the file as it is."""

import numpy as np
import onnx
import pytest
from comparing import assert_same
from onnx_models import assert_serves_all, by_onnxruntime, loaded, normal, one_node, parsed

import gradkiln as gk

IMAGE = normal(1, 2, 5, 7)
UP, DOWN = np.float32([1, 1, 1.5, 3]), np.float32([1, 1, 0.6, 2.5])
CASES = [
    ("Upsample", 7, [IMAGE], {"scales": [1.0, 1.0, 2.0, 1.5]}),
    ("Upsample", 7, [IMAGE], {"scales": [1.0, 1.0, 2.0, 1.5], "mode": "linear"}),
    ("Upsample", 9, [IMAGE, UP], {}),
    ("Upsample", 9, [IMAGE, UP], {"mode": "linear"}),
    *(("Resize", 10, [IMAGE, scales], {"mode": mode}) for scales in (UP, DOWN) for mode in ("nearest", "linear")),
    ("Clip", 7, [IMAGE], {"min": -0.25}),
    ("Pad", 7, [IMAGE.astype(np.float64)], {"pads": [0, 0, 1, 0, 0, 0, 2, -1], "value": 1.5}),
    ("Pad", 10, [IMAGE], {"pads": [0, 0, 1, 0, 0, 0, 2, 1], "mode": "reflect"}),
    ("Slice", 9, [IMAGE], {"starts": [1, -4], "ends": [99, -1], "axes": [2, 3]}),
    ("Slice", 7, [IMAGE], {"starts": [0, 1], "ends": [1, 2]}),
    ("TopK", 9, [IMAGE], {"k": 2, "axis": 2, "outputs": 2}),
    ("TopK", 10, [IMAGE, [3]], {"outputs": 2}),
    ("Scatter", 9, [normal(3, 2), [[2, 0]], normal(1, 2)], {}),
    ("BatchNormalization", 7, [IMAGE, *[np.float32([1, 2])] * 4], {"spatial": 1}),
    ("Softmax", 7, [IMAGE], {"axis": 2}),
    ("Gemm", 7, [normal(2, 3), normal(4, 3), normal(4)], {"transB": 1}),
    ("AveragePool", 7, [IMAGE], {"kernel_shape": [2, 3], "pads": [1, 0, 0, 1]}),
    ("MaxPool", 8, [IMAGE], {"kernel_shape": [2, 3], "storage_order": 1, "outputs": 2}),
    ("ConvTranspose", 7, [IMAGE, normal(2, 1, 3, 3)], {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
    ("ConvTranspose", 7, [IMAGE, normal(2, 1, 3, 3)], {"strides": [2, 2], "output_shape": [10, 14]}),
]


@pytest.mark.parametrize(("op", "opset", "inputs", "attributes"), CASES, ids=[f"{c[0]}-{c[1]}" for c in CASES])
def test_an_old_operator_keeps_its_meaning(op, opset, inputs, attributes):
    model = one_node(op, inputs, opset, **attributes)
    results = loaded(model)(inputs[0])
    assert_same(results if isinstance(results, tuple) else [results], by_onnxruntime(model, inputs[0]))


def test_types_that_the_converter_gets_wrong():
    text = "g (double[2] x) => (double[2] y, double[2] m) { c = Clip<max=1.0>(x) y, m = Dropout(c) }"
    assert_same(loaded(parsed(text, 7))([-3, 2]), [np.float64([-3, 1]), np.float64([1, 1])])


def test_branches_external_data_and_shapes_that_are_declared_wrongly():
    text = """g (float[n,4] x) => (float[9,9] y) { a = Slice<starts=[1], ends=[3], axes=[1]>(x) b = Mul(a, w)
        y = If(yes) <then_branch = t () => (float[] c) { c = Pad<pads=[1,0,0,0]>(b) },
                     else_branch = e () => (float[] d) { d = Clip<min=0.0>(b) }> }"""
    model = parsed(text, 9, {"w": normal(2), "yes": True})
    assert_serves_all(model, [normal(3, 4)], [normal(5, 4)])
    (expected,) = by_onnxruntime(model, normal(3, 4))
    onnx.save(model, "m.onnx", save_as_external_data=True, size_threshold=0)
    assert_same(gk.onnx.load("m.onnx")(normal(3, 4)), expected)


def test_what_the_converter_cannot_do_is_listed_by_the_name_of_its_node():
    text = """g (float[1,2] x) => (float[1,2] y) { [norm] a = BatchNormalization<spatial=0>(x, x, x, x, x)
        [scan] y = Scan<num_scan_inputs=1, body = b (float i) => (float o) { o = Neg(i) }>("", a) }"""
    with pytest.raises(gk.onnx.UnsupportedError, match=r"(?s)spatial of BatchNormalization, for node 'norm'.*'scan'"):
        loaded(parsed(text, 8))
