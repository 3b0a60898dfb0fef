"""Files as ONNX Runtime's quantisers write them: their results, and that they run and are stored as integers."""

import os
import re

import numpy as np
import onnx
import pytest
from comparing import assert_same
from onnx_models import by_onnxruntime, normal, parsed, relative_error
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from toolchains import output, tool

import gradkiln as gk
from gradkiln.runtime.targets import runnable_targets

# A window of 9 elements has no mean that lies halfway between two codes, where any two runtimes may differ.
CONVNET = """g (float[batch,3,12,12] x) => (float[batch,32] y) {
    a = Conv<pads=[1,1,1,1]>(x, first, bias) b = Relu(a) c = MaxPool<kernel_shape=[2,2], strides=[2,2]>(b)
    d = Conv<pads=[1,1,1,1]>(c, second) e = Add(c, d) f = LeakyRelu<alpha=0.1>(e) g = Sigmoid(f) h = Mul(f, g)
    i = Concat<axis=1>(h, c) j = AveragePool<kernel_shape=[3,3]>(i) k = GlobalAveragePool(j) l = Flatten(k)
    m = Gemm<transB=1>(l, head, offsets) n = MatMul(m, last) y = Softmax(n) }"""
ENCODER = """g (int64[batch,5] x) => (float[batch,5,64] y) {
    a = Gather(table, x) b = MatMul(a, up) c = Add(b, bias) d = Relu(c) e = MatMul(d, down) y = Add(a, e) }"""
SHAPES = {
    CONVNET: {
        "first": (96, 3, 3, 3), "bias": (96,), "second": (96, 96, 3, 3), "head": (512, 192), "offsets": (512,),
        "last": (512, 32),
    },
    ENCODER: {"table": (1000, 64), "up": (64, 1024), "bias": (1024,), "down": (1024, 64)},
}  # fmt: skip


def samples(text, count):
    return normal(count, 3, 12, 12) if text is CONVNET else np.random.default_rng(count).integers(0, 1000, (count, 5))


def save_float_model(text):
    weights = {name: normal(*shape) / np.float32(12) for name, shape in SHAPES[text].items()}
    model = parsed(text, 21, weights)
    del model.opset_import[1:]
    for node in model.graph.node:
        node.name = node.output[0]
    onnx.save(model, "float.onnx")


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"x": samples(CONVNET, 8)}])

    def get_next(self):
        return next(self.batches, None)


def assert_agrees(function, text):
    for x in samples(text, 3), samples(text, 8):
        (exact,), (theirs,) = by_onnxruntime("float.onnx", x), by_onnxruntime("small.onnx", x)
        with gk.no_grad():
            # The two are much closer to each other than either is to float32.
            assert relative_error(function(x), theirs) < 0.35 * relative_error(theirs, exact)


def assert_runs_narrow(run, text, operators):
    """Check the file `small.onnx`, eagerly and as an artifact, and return the artifact's simplified graph."""
    assert operators <= {node.op_type for node in onnx.load("small.onnx").graph.node}
    options = "--dim", "batch=1..16", "--target", runnable_targets(extended=True)[-1]
    assert run("compile", "small.onnx", *options, "-o", "small.gk")[0] == 0
    assert_agrees(gk.onnx.load("small.onnx"), text)
    assert_agrees(gk.aot.load("small.gk"), text)
    graph = run("dump", "small.gk", "--after", "simplify")[1]
    widths = {"f32": 4, "i32": 4, "i64": 8, "f16": 2, "bf16": 2}
    constants = re.findall(r"input %constant\S*: (\w+)\[([\d,]+)\]", graph)
    stored = sum(widths.get(dtype, 1) * np.prod(list(map(int, shape.split(",")))) for dtype, shape in constants)
    assert 0.8 < stored / os.path.getsize("small.onnx") < 1.1
    return graph


def products(graph):
    """Return the element type of each product, or that it decodes its weight."""
    return sorted(
        "decoding" if kind else dtype for dtype, kind in re.findall(r": (\w+)\[.*\] = (decoding_)?contract", graph)
    )


@pytest.mark.parametrize(
    ("format", "activations", "per_channel"),
    [
        (QuantFormat.QDQ, QuantType.QInt8, True),
        (QuantFormat.QDQ, QuantType.QUInt8, False),
        (QuantFormat.QDQ, QuantType.QUInt16, False),
        (QuantFormat.QOperator, QuantType.QUInt8, True),
        (QuantFormat.QOperator, QuantType.QInt8, False),
    ],
)
def test_static_quantisation(run, format, activations, per_channel):
    save_float_model(CONVNET)
    # With all 8 bits of the weights, ONNX Runtime's sums would saturate on AVX2.
    options = {"activation_type": activations, "per_channel": per_channel, "reduce_range": True}
    quantization.quantize_static("float.onnx", "small.onnx", Calibration(), format, **options)
    names = {node.op_type for node in parsed(CONVNET).graph.node} - {"Relu", "MaxPool", "Flatten", "Gemm"}
    operators = {"QGemm", *(f"QLinear{name}" for name in names)} if format is QuantFormat.QOperator else names
    if per_channel:
        assert set(products(assert_runs_narrow(run, CONVNET, operators))) == {"i32"}
    else:
        assert_agrees(gk.onnx.load("small.onnx"), CONVNET)


@pytest.mark.parametrize(("text", "weights"), [(ENCODER, QuantType.QInt8), (CONVNET, QuantType.QUInt8)], ids=[0, 1])
def test_dynamic_quantisation(run, text, weights):
    save_float_model(text)
    options = {"weight_type": weights, "per_channel": text is ENCODER, "reduce_range": True}
    quantization.quantize_dynamic("float.onnx", "small.onnx", **options)
    operators = {"DynamicQuantizeLinear", "MatMulInteger", "Gather" if text is ENCODER else "ConvInteger"}
    assert set(products(assert_runs_narrow(run, text, operators))) == {"i32"}


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamically_quantised_embedding_norm_and_lstm(per_channel):
    text = """g (int32[3,5] x, int32[3,5] kinds) => (float[3,5,16] e, int32[3] n, float[3,2,5,8] y, float[2,5,8] c) {
        e, n = com.microsoft.EmbedLayerNormalization<epsilon=0.5>(x, kinds, words, places, parts, gain, shift, kinds)
        y, h, c = LSTM<hidden_size=8, direction="bidirectional">(e, w, r, b) }"""
    shapes = {"words": (9, 16), "places": (7, 16), "parts": (2, 16), "w": (2, 32, 16), "r": (2, 32, 8), "b": (2, 64)}
    weights = {name: normal(*shape) / np.float32(4) for name, shape in shapes.items()}
    onnx.save(parsed(text, 21, weights | {"gain": normal(2, 16)[0], "shift": normal(16)}), "float.onnx")
    quantization.quantize_dynamic("float.onnx", "small.onnx", per_channel=per_channel, reduce_range=True)
    operators = {node.op_type for node in onnx.load("small.onnx").graph.node}
    assert operators == {"QEmbedLayerNormalization", "DynamicQuantizeLSTM"}
    inputs, model = (
        np.random.default_rng(0).integers(0, [[[9]], [[2]]], (2, 3, 5), np.int32),
        gk.onnx.load("small.onnx"),
    )
    with gk.no_grad():
        ours = (gk.compile(model, freeze=True) if per_channel else model)(*map(gk.tensor, inputs))
    theirs = by_onnxruntime("small.onnx", *inputs)
    assert_same(ours[:2], theirs[:2])
    # ONNX Runtime also rounds the activations of the LSTM to 8 bits.
    assert all(relative_error(*pair) < 0.02 for pair in zip(ours[2:], theirs[2:], strict=True))


def test_a_file_may_leave_out_the_opset_of_the_other_domain():
    nbits = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer")
    save_float_model(ENCODER)
    quantizer = nbits.MatMulNBitsQuantizer("float.onnx", 4, 32, True, algo_config=nbits.RTNWeightOnlyQuantConfig())
    quantizer.process()
    onnx.save(quantizer.model.model, "small.onnx")
    assert_agrees(gk.onnx.load("small.onnx"), ENCODER)


def test_a_library_for_c(run):
    cc, x = tool("cc"), samples(ENCODER, 3)
    save_float_model(ENCODER)
    quantization.quantize_dynamic("float.onnx", "small.onnx", reduce_range=True)
    options = "--dim", "batch=1..16", "--target", runnable_targets(extended=True)[-1]
    assert run("compile", "small.onnx", *options, "--emit", "c", "-o", ".")[0] == 0
    assert os.path.getsize("model.safetensors") < 1.1 * os.path.getsize("small.onnx")
    x.tofile("x.bin")
    output(cc, "main.c", "model.o", "-lm", "-pthread", "-o", "main")
    first = np.float32(output("./main", "model.safetensors", "main", "3x5:x.bin").partition(":")[2].split())
    (exact,), (theirs,) = by_onnxruntime("float.onnx", x), by_onnxruntime("small.onnx", x)
    assert relative_error(first, theirs.flat[:8]) < 0.35 * relative_error(theirs, exact)


@pytest.mark.parametrize(
    ("format", "symmetric", "accuracy", "operators"),
    [
        (QuantFormat.QOperator, False, 0, {"MatMulNBits", "GatherBlockQuantized"}),
        (QuantFormat.QOperator, True, 4, {"MatMulNBits", "GatherBlockQuantized"}),
        (QuantFormat.QDQ, False, 0, {"DequantizeLinear", "MatMul"}),
    ],
)
def test_weights_of_4_bits(run, format, symmetric, accuracy, operators):
    nbits = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer")
    save_float_model(ENCODER)
    ops = ("MatMul", "Gather") if format is QuantFormat.QOperator else ("MatMul",)
    options = {"is_symmetric": symmetric, "accuracy_level": accuracy, "op_types_to_quantize": ops}
    quantizer = nbits.MatMulNBitsQuantizer("float.onnx", block_size=32, quant_format=format, **options)
    quantizer.process()
    quantizer.model.save_model_to_file("small.onnx")
    assert set(products(assert_runs_narrow(run, ENCODER, operators))) == {"decoding"}
