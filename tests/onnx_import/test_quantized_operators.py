"""Quantised operators against ONNX Runtime, eagerly, and for a share of the cases compiled with symbolic sizes.

`GRADKILN_TEST_SWEEP=all` compiles all. Signed weights keep to 7 bits, since ONNX Runtime's sums saturate on AVX2.
"""

import itertools
import os
import zlib

import numpy as np
import onnx
import pytest
from comparing import assert_same
from ml_dtypes import iinfo, int4, uint4
from onnx.reference import ReferenceEvaluator
from onnx_models import by_onnxruntime, loaded, normal, one_node, parsed

import gradkiln as gk
from gradkiln.onnx import ModelError, UnsupportedError

ONE_IN = 1 if os.environ.get("GRADKILN_TEST_SWEEP") == "all" else 20
MS = "com.microsoft."
BYTES = np.uint8, np.int8
# The signs of activations and weights for which ONNX Runtime has kernels.
SIGNS = (np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8)
f32 = np.float32


def codes(dtype, *shape, seed=0):
    limits = iinfo(dtype)
    return np.asarray(np.random.default_rng([seed, *shape]).integers(limits.min, limits.max + 1, shape)).astype(dtype)


def weights(dtype, *shape):
    return codes(dtype, *shape) // (2 if dtype is np.int8 else 1)


def scales(*shape):
    return np.asarray(np.random.default_rng(shape).uniform(0.01, 0.03, shape), f32)


def point(dtype, offset):
    return dtype(offset + (128 if dtype is np.uint8 else 0))


def assert_alike(got, want, where):
    """Sums that are rounded in another order may put a code on the other side of a tie."""
    if want.dtype.itemsize == 1 and got.shape == want.shape:
        assert got.dtype == want.dtype and len(np.unique(want)) > 3, where
        assert np.abs(got.astype(int) - want).max() <= 1 and (got != want).mean() < 0.02, where
    else:
        assert_same(got, want, where=where)


def check_model(model, x, where, free=0, oracle=None):
    """The axis `free` of the input may have any size."""
    ours = loaded(model)
    runs = [(ours, x)]
    if zlib.crc32(where.encode()) % ONE_IN == 0:
        compiled = gk.compile(ours, dynamic=free is not None, freeze=True)
        runs += [(compiled, x)] + ([] if free is None else [(compiled, np.concatenate([x, np.flip(x)], free))])
    for function, given in runs:
        with gk.no_grad():
            results = function(gk.tensor(given))
        expected = oracle(given) if oracle else by_onnxruntime(model, given)
        for got, want in zip(results if isinstance(results, tuple) else [results], expected, strict=True):
            assert_alike(got.numpy(), want, where)
    assert len(runs) < 3 or len(gk.debug.explain(compiled).traces) == 1, where


def check(op, inputs, opset=21, free=0, **attributes):
    where = f"{op} {attributes} {[x if x is None else f'{x.dtype}{x.shape}' for x in inputs]}"
    check_model(one_node(op, inputs, opset, **attributes), inputs[0], where, free)


# The shape of a tensor, that of its scales, and the attributes that relate them.
GRANULARITIES = [
    ((4, 6), (), {}),
    ((4, 6), (6,), {}),
    ((4, 6), (4,), {"axis": 0}),
    ((4, 5), (5,), {"axis": -1}),
    ((3, 5), (3,), {"axis": 0}),
    ((4, 2, 3, 3), (4,), {"axis": 0}),
    ((4, 3, 3, 3), (4,), {"axis": 0}),
    ((4, 8), (4, 2), {"block_size": 4}),
    ((4, 10), (4, 3), {"block_size": 4}),
    ((4, 7), (4, 2), {"block_size": 4}),
    ((4, 6), (4, 2), {"block_size": 3}),
    ((4, 6), (4, 1), {"block_size": 16}),
    ((8, 6), (2, 6), {"block_size": 4, "axis": 0}),
    ((80, 2), (3, 2), {"block_size": 32, "axis": 0}),
    ((10, 3), (3, 3), {"block_size": 4, "axis": 0}),
    ((2, 7, 4), (2, 2, 4), {"block_size": 4, "axis": -2}),
]


@pytest.mark.parametrize("dtype", [*BYTES, np.int16, np.uint16, int4, uint4], ids=lambda dtype: dtype.__name__)
def test_weights_and_activations_at_each_granularity(dtype):
    for number, (shape, counts, attributes) in enumerate(GRANULARITIES):
        given = "<" + ", ".join(f"{key}={value}" for key, value in attributes.items()) + ">" if attributes else ""
        sizes, zero = ",".join("?" * len(shape)), ", z" if number % 3 or dtype is np.uint16 else ""
        text = f"""g (float[{sizes}] x) => (float[{sizes}] weight, float[{sizes}] rounded) {{
            weight = DequantizeLinear{given}(w, s{zero})
            q = QuantizeLinear{given}(x, s, z) rounded = DequantizeLinear{given}(q, s, z) }}"""
        arrays = {"w": codes(dtype, *shape), "s": scales(*counts), "z": codes(dtype, *counts, seed=1)}
        x = normal(*shape) * f32(iinfo(dtype).max / 50)
        check_model(parsed(text, 21, arrays), x, f"{dtype.__name__} {shape} {attributes}", None if counts else 0)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = DequantizeLinear(w, s)",
        "q = QuantizeLinear(x, s, z) y = Cast<to=1>(q)",
        "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s)",
        "y = If(c) <then_branch = t () => (i) { i = Cast<to=1>(w) }, else_branch = e () => (x) {}>",
    ],
)
def test_unsigned_codes_of_16_bits_are_refused_where_their_shift_would_show(nodes):
    arrays = {"w": codes(np.uint16, 2), "s": f32(1), "z": np.uint16(7), "c": np.True_}
    with pytest.raises(UnsupportedError, match="element type uint16"):
        loaded(parsed(f"g (float[2] x) => (float[2] y) {{ {nodes} }}", 21, arrays))


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_resizing_rounds_codes_and_saturates(mode):
    for dtype in BYTES:
        model = one_node("Resize", [x := codes(dtype, 2, 1, 5, 4), None, f32([1, 1, 1.7, 1.75])], 19, mode=mode)
        # ONNX Runtime truncates.
        check_model(model, x, f"{mode} {x.dtype}", oracle=lambda x, m=model: ReferenceEvaluator(m).run(None, {"x0": x}))


def test_blocks_of_an_input_with_symbolic_sizes():
    text = "g (int8[?,?] x, float[?,?] s) => (float[?,?] y) { y = DequantizeLinear<block_size=4>(x, s) }"
    compiled = gk.compile(loaded(model := parsed(text, 21)), dynamic=True)
    for rows, length in (3, 10), (5, 16), (2, 3):
        inputs = codes(np.int8, rows, length), scales(rows, -(-length // 4))
        assert_same([compiled(*map(gk.tensor, inputs))], by_onnxruntime(model, *inputs))


def test_4_bit_values_may_be_constants_and_be_moved(jit):
    text = """g (float[2,3] x) => (float[3,2] y, float[3,2] v) {
        q = QuantizeLinear<output_dtype=22>(x, s) t = Transpose(q) y = DequantizeLinear(t, s)
        u = Transpose(w) v = DequantizeLinear(u, s) }"""
    model, w = parsed(text, 21, {"s": f32(0.5)}), codes(uint4, 2, 3)
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=onnx.numpy_helper.from_array(w)))
    results = jit(loaded(model))(gk.tensor([[-9, -4, 0.25], [0.75, 3.5, 9]]))
    assert_same(results, [f32([[-4, 1], [-4, 3.5], [0, 3.5]]), w.T.astype(f32) / 2], exact=True)


def test_the_other_domain_quantises_alike_and_scales_may_be_narrow():
    for dtype in BYTES:
        check(MS + "QuantizeLinear", [normal(3, 8), scales(8), codes(dtype, 8) // 2], axis=1)
        check(MS + "DequantizeLinear", [codes(dtype, 3, 8), scales(), codes(dtype)])
        for opset in 19, 23:
            check("DequantizeLinear", [codes(dtype, 3, 8), scales(8).astype(np.float16), codes(dtype, 8)], opset)


def test_a_dequantised_constant_may_decide_a_shape(jit):
    text = "g (float[1,2] x) => (float[?,?] y) { factors = DequantizeLinear(w, s) y = Resize(x, , factors) }"
    model = loaded(parsed(text, 19, {"w": np.uint8([2, 4]), "s": f32(0.5)}))
    assert jit(model)(gk.tensor([[1.0, 2.0]])).tolist() == [[1, 1, 2, 2]]


def test_dynamic_quantisation(jit):
    model = one_node("DynamicQuantizeLinear", [normal(3, 7)], 11, 3)
    ours = jit(loaded(model))
    for x in normal(3, 7), abs(normal(3, 7)), -abs(normal(3, 7)), 0 * normal(3, 7), normal(0, 7):
        assert_same(ours(gk.tensor(x)), by_onnxruntime(model, x))


def test_no_gradient_passes_through_a_dynamic_scale():
    text = "g (float[3] x) => (float[3] y) { q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z) }"
    assert not loaded(parsed(text))(gk.randn(3, requires_grad=True)).requires_grad


WINDOWS = (
    {"pads": [1, 1, 1, 1]},
    {"pads": [0, 2, 1, 0], "strides": [2, 1], "dilations": [1, 2]},
    {"auto_pad": "SAME_LOWER", "strides": [2, 2], "group": 2},
    {"pads": [1, 1, 1, 1], "group": 6},
)


@pytest.mark.parametrize(("left", "right"), SIGNS)
def test_convolutions(left, right):
    for windows, per in itertools.product(WINDOWS, [(), (12,)]):
        x, w = codes(left, 2, 6, 7, 6), weights(right, 12, 6 // windows.get("group", 1), 3, 3)
        w_zero = np.full(per, point(right, 0 if right is np.int8 else 3))
        bias = [codes(np.int16, 12).astype(np.int32)] if per else []
        tables = [x, scales(), point(left, -9), w, scales(*per), w_zero, f32(0.3), point(left, 5)]
        check("QLinearConv", tables + bias, **windows)
        check("ConvInteger", [x, w, *([] if per else [point(left, -9), w_zero])], **windows)


def test_an_integer_convolution_with_a_zero_point_for_each_filter(jit):
    x, w, zeros = codes(np.int8, 1, 4, 5), codes(np.uint8, 3, 4, 2), codes(np.uint8, 3)
    patches = np.lib.stride_tricks.sliding_window_view(np.pad(x.astype(int) - 7, [(0, 0), (0, 0), (1, 0)]), 2, 2)
    expected = np.einsum("ncpk,fck->nfp", patches, w.astype(int) - zeros[:, None, None])
    model = loaded(one_node("ConvInteger", [x, w, np.int8(7), zeros], 11, pads=[1, 0]))
    assert_same(jit(model)(gk.tensor(x)), expected.astype(np.int32))


@pytest.mark.parametrize(("left", "right"), SIGNS)
def test_products(left, right):
    result = f32(0.3), point(left, 5)
    for rows, per in itertools.product([(5,), (2, 5)], [(), (18,)]):
        a, b, b_zero = codes(left, *rows, 22), weights(right, 22, 18), np.asarray(weights(right, *per), right)
        check("QLinearMatMul", [a, scales(), point(left, -9), b, scales(*per), b_zero, *result])
        check("MatMulInteger", [a, b, point(left, -9), b_zero])
    for transposed, per, ends in itertools.product((0, 1), [(), (18,)], (0, 1, 3)):
        a, b = codes(left, 5, 22), weights(right, 22, 18)
        a, b = (a.T, b.T) if transposed else (a, b)
        rest = [codes(np.int16, *[(5, 1), (18,)][transposed]).astype(np.int32), *result][:ends]
        inputs = [a, scales(), point(left, -9), b, scales(*per), np.full(per, point(right, 2)), *rest]
        check(MS + "QGemm", inputs, free=transposed or None, transA=transposed, transB=transposed, alpha=1 - ends / 4)


@pytest.mark.parametrize("dtype", BYTES)
def test_float_operators_on_codes(dtype):
    x, y = ([codes(dtype, *shape), scales(*shape).max(), point(dtype, len(shape))] for shape in [(2, 4, 7, 6), (7, 1)])
    result, fraction = [f32(0.0231), point(dtype, -20)], [f32(1 / 256), point(dtype, -128)]
    for op in "QLinearAdd", "QLinearMul":
        check(MS + op, x + y + result)
        # A zero point that is left out is 0. ONNX Runtime documents that, and refuses the node.
        bare, full = (one_node(MS + op, [*x[:2], z, *y[:2], z, f32(0.171), z], 21) for z in (None, dtype(0)))
        check_model(bare, x[0], op, oracle=lambda given, full=full: by_onnxruntime(full, given))
    check(MS + "QLinearLeakyRelu", x + result, alpha=0.3)
    check(MS + "QLinearSigmoid", x + fraction)
    for attributes in {"opset": 13}, {"opset": 13, "axis": 1}, {"opset": 11}, {"opset": 11, "axis": 2}:
        model = one_node(
            MS + "QLinearSoftmax", x + fraction, 17, **{k: v for k, v in attributes.items() if k == "axis"}
        )
        model.graph.node[0].attribute.append(onnx.helper.make_attribute("opset", attributes["opset"]))
        check_model(model, x[0], f"softmax {attributes}")
    for last in 0, 1:
        check(MS + "QLinearGlobalAveragePool", [*x, f32(0.004), result[1]], channels_last=last)
        for windows in {"count_include_pad": last, "pads": [1, 0, 1, 1]}, {"strides": [2, 2], "ceil_mode": 1}:
            check(MS + "QLinearAveragePool", x + result, channels_last=last, kernel_shape=[3, 2], **windows)
    check(MS + "QLinearWhere", [normal(3, 1, 1, 1, 1) > normal(3, 1, 1, 1, 1).mean(), *x, *y, *result])
    name, names = np.dtype(dtype).name, ["xs", "xz", "w", "ws", "wz", "s", "z"]
    text = (
        f"g ({name}[?,4,7,6] x) => ({name}[?,4,7,6] y) {{ y = {MS}QLinearConcat<axis=-4>(s, z, x, xs, xz, w, ws, wz) }}"
    )
    check_model(parsed(text, 17, dict(zip(names, [*x[1:], x[0], *result, *result], strict=True))), x[0], name)


def block_product(length, bits, zeros, dtype=f32, **attributes):
    """Return the arguments of `one_node` and `check` for 24 columns in blocks of 32."""
    blocks = -(-length // 32)
    points = {"codes": codes(np.uint8, 24, -(-blocks * bits // 8)), "floats": scales(24, blocks) * 400, None: None}
    stored = codes(np.uint8, 24, blocks, 4 * bits), scales(24, blocks).astype(dtype), points[zeros]
    inputs = [normal(2, 3, length).astype(dtype), *stored, None, normal(24).astype(dtype)]
    return (MS + "MatMulNBits", inputs, 21), {"K": length, "N": 24, "bits": bits, "block_size": 32, **attributes}


def test_products_with_weights_in_blocks():
    for length, bits, zeros in itertools.product((20, 96, 100), (4, 8), (None, "codes", "floats")):
        if (bits, zeros) != (8, "floats"):
            args, attributes = block_product(length, bits, zeros)
            check(*args, **attributes)
    args, attributes = block_product(64, 4, "codes", np.float16)
    check(*args, **attributes)


def test_a_product_in_blocks_takes_its_weight_as_inputs_and_passes_a_gradient(jit):
    (_, (x, *stored, _, _), _), attributes = block_product(96, 4, "codes")
    node = f"y = {MS}MatMulNBits<{', '.join(f'{key}={value}' for key, value in attributes.items())}>(x, w, s, z)"
    model = parsed(
        f"g (float[?,?,96] x, uint8[24,3,16] w, float[24,3] s, uint8[24,2] z) => (float[?,?,24] y) {{ {node} }}"
    )
    (weight,) = by_onnxruntime(model, np.eye(96, dtype=f32)[None], *stored)
    given = gk.tensor(x, requires_grad=True)
    y = jit(loaded(model))(given, *map(gk.tensor, stored))
    (y * gk.tensor(normal(2, 3, 24))).sum().backward()
    assert_same([y, given.grad], [x @ weight[0], normal(2, 3, 24) @ weight[0].T])


def test_the_lowest_accuracy_level_rounds_activations_as_onnxruntime_does(jit):
    args, attributes = block_product(100, 4, "codes", accuracy_level=4)
    x, model = args[1][0], one_node(*args, **attributes)
    (exact,) = by_onnxruntime(one_node(*args, **attributes | {"accuracy_level": 1}), x)
    ours = np.linalg.norm(jit(loaded(model))(gk.tensor(x)).detach().numpy() - exact)
    assert 1e-3 < ours / np.linalg.norm(exact) < 1e-2


@pytest.mark.parametrize(("dtype", "bits"), [(int4, 4), (uint4, 4), (np.uint8, 4), (np.uint8, 8)])
def test_gathering_from_a_table_in_blocks(dtype, bits):
    halved = 2 if dtype is np.uint8 and bits == 4 else 1
    arrays = {"w": codes(dtype, 9, 48 // halved), "s": scales(9, 3), "z": codes(dtype, 9, -(-3 // halved))}
    for zero in "", ", z":
        node = f"y = {MS}GatherBlockQuantized<block_size=16, bits={bits}>(w, x, s{zero})"
        model = parsed(f"g (int64[?,2] x) => (float[?,2,48] y) {{ {node} }}", 21, arrays)
        check_model(model, np.int64([[0, 8], [-2, 3], [3, 3]]), f"{dtype.__name__} {node}")


def test_what_is_lacking_is_named_on_loading():
    text = f"""g (float[2] x, int4[2] given) => (float[2] y, int4[2] q) {{
        [one] a = {MS}MatMulNBits<K=1, N=1, block_size=16, bits=2, weight_prepacked=1>(x, x, x, , x)
        [two] b = Concat<axis=0>(w, w) [three] c = Cast<to=22>(x) [four] q = QuantizeLinear(x, x, w)
        [five] d = DequantizeLinear<packed=[2]>(w, x) [six] e = {MS}QMoE(x)
        y = If(x) <then_branch = t () => (i) {{ [seven] i = DequantizeLinear(w, x) }},
            else_branch = e () => (x) {{}}> }}"""
    with pytest.raises(UnsupportedError) as caught:
        loaded(parsed(text, 21, {"w": codes(int4, 2)}))
    assert [line.removeprefix("- ").removesuffix(";") for line in str(caught.value).splitlines()[1:]] == [
        "element type int4, for input 'given', output 'q' of node 'four', node 'three'",
        f"input g_idx of {MS}MatMulNBits, for node 'one'",
        f"attribute bits=2 of {MS}MatMulNBits, for node 'one'",
        f"attribute weight_prepacked=1 of {MS}MatMulNBits, for node 'one'",
        "a 4-bit input of Concat, for node 'two'",
        "attribute packed of DequantizeLinear, for node 'five'",
        f"operator {MS}QMoE, for node 'six'",
        "a 4-bit value within a branch, for node 'seven'",
    ]


def test_malformed_nodes_are_refused():
    x, s, z = codes(np.uint8, 4, 6), scales(), np.uint8(1)
    for op, inputs, message in (
        ("QLinearAdd", [x, s, z, x, None, z], "lacks its b_scale, scale"),
        ("MatMulNBits", [normal(2), x, s], "lacks its K, N, block_size"),
        ("QLinearSigmoid", [x, s, z, s, z, z], "cannot have 6 inputs"),
    ):
        with pytest.raises(ModelError, match=message):
            loaded(one_node(MS + op, inputs, 21))
    for op, inputs, attributes, message in (
        ("DequantizeLinear", [x, scales(3)], {}, r"shape \[3\] do not fit \[4, 6\] along axis 1"),
        ("DequantizeLinear", [x, scales(4, 3)], {"block_size": 3}, "in blocks of 3"),
        ("QuantizeLinear", [normal(4, 6), scales(4, 1)], {"block_size": 3}, "in blocks of 3"),
        ("QLinearMatMul", [x, s, np.int8(1), x.T, s, z, s, z], {}, "but got uint8 and int8"),
        (MS + "MatMulNBits", [normal(16), x, scales(4)], {"K": 16, "N": 4, "block_size": 16}, "the codes have shape"),
    ):
        with pytest.raises(RuntimeError, match=message):
            loaded(one_node(op, inputs, 21, **attributes))(inputs[0])
