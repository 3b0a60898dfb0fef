"""Operators against ONNX Runtime, with the old opsets and the mixed attributes that the node tests lack.

A share of the cases is also compiled with symbolic sizes, and run at two. `GRADKILN_TEST_SWEEP=all` does so with all.
"""

import itertools
import os
import random
import zlib

import numpy as np
import pytest
from comparing import assert_same
from onnx_models import assert_serves_all, by_onnxruntime, loaded, normal, one_node, parsed

import gradkiln as gk

LAST = np.iinfo(np.int64).max
ONE_IN = 1 if os.environ.get("GRADKILN_TEST_SWEEP") == "all" else 16
# The axes of the first input that other inputs and attributes leave free, if that is not all of them.
FREE_AXES = {
    "Attention": [2], "Conv": [0, 2, -1], "ConvTranspose": [0, 2, -1], "Div": [0], "GRU": [], "GridSample": [1, 2, 3],
    "GroupNormalization": [0, 2], "Hardmax": [0], "LSTM": [], "MatMulInteger": [0], "Mod": [0], "RNN": [],
    "Col2Im": [0], "DFT": [0], "DeformConv": [], "ReverseSequence": [], "RoiAlign": [0, 2, 3], "STFT": [0, 1],
    "Resize": [-1], "Split": [0], "Squeeze": [0, 2],
}  # fmt: skip


def grown(x, axes):
    for axis in axes:
        x = x.take(np.arange(x.shape[axis] + 3) % x.shape[axis], axis)
    return x


def check(op, inputs, opset=19, outputs=1, **attributes):
    model = one_node(op, inputs, opset, outputs, **attributes)
    results = loaded(model)(inputs[0])
    where = f"{op} {attributes} {[x for x in inputs[1:] if np.size(x) < 9]}"
    assert_same(results if outputs > 1 else [results], by_onnxruntime(model, inputs[0]), where=where)
    if zlib.crc32(where.encode()) % ONE_IN == 0:
        assert_serves_all(model, [inputs[0]], [grown(inputs[0], FREE_AXES.get(op, range(inputs[0].ndim)))])


def sampled(count, **options):
    combinations = list(itertools.product(*options.values()))
    return [dict(zip(options, chosen, strict=True)) for chosen in random.Random(0).sample(combinations, count)]


def test_attributes_that_later_became_inputs():
    x = normal(2, 1, 6)
    check("Squeeze", [x], 11, axes=[-2])
    check("Unsqueeze", [x], 11, axes=[4, 0])
    check("Split", [x], 11, 2, axis=-1, split=[2, 4])
    check("Split", [x], 11, 3, axis=2)
    check("Dropout", [x], 11, ratio=0.3)
    for op in ("Softmax", "LogSoftmax", "Hardmax"):
        check(op, [normal(2, 3, 4)], 11)
    for op in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp"):
        check(f"Reduce{op}", [x], 11, axes=[0, -1], keepdims=0)
        check(f"Reduce{op}", [(x * 3).astype(np.int32) if op != "LogSumExp" else x], 13)
    check("GroupNormalization", [normal(2, 4, 3), normal(4), normal(4) * 2], 21, num_groups=2)


def test_slices():
    bounds = -LAST, -9, -5, -2, 0, 3, 5, 9
    for o in sampled(80, start=bounds, end=bounds, step=(-LAST, -2, -1, 1, 3, LAST)):
        check("Slice", [normal(2, 5), [o["start"]], [o["end"]], [-1], [o["step"]]])


def test_padding():
    for o in sampled(30, mode=("constant", "edge", "reflect", "wrap"), before=(0, 1, 2), after=(0, 1, 2)):
        check("Pad", [normal(3, 4), [1, o["before"], 0, o["after"]], np.float32(2.5)], mode=o["mode"])
    check("Pad", [normal(3, 4), [1, -1, -2, 1]])


PADDINGS = {"pads": [0, 0, 0, 0]}, {"pads": [1, 0, 1, 1]}, {"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}


def test_pooling():
    settings = {"kernel_shape": ([2, 2], [3, 2], [4, 3]), "strides": ([1, 1], [2, 1], [2, 2]), "ceil_mode": (0, 1)}
    for o in sampled(40, **settings, padding=PADDINGS, include=(0, 1)):
        include, padding, x = o.pop("include"), o.pop("padding"), normal(2, 2, 7, 6)
        check("AveragePool", [x], **o, **padding, count_include_pad=include)
        check("MaxPool", [x], 19, 2, **o, **padding, dilations=[1, 1 + include * ("pads" in padding)])
        check("LpPool", [x], **o, **padding, p=3)


def test_convolution():
    for o in sampled(30, strides=([1, 1], [2, 3]), dilations=([1, 1], [2, 1]), group=(1, 2), padding=PADDINGS):
        padding, x = o.pop("padding"), normal(2, 4, 7, 6)
        o |= padding | ({} if "pads" in padding else {"dilations": [1, 1]})
        check("Conv", [x, normal(6, 4 // o["group"], 3, 4), normal(6)], **o)
        extra = {"output_padding": [o["strides"][0] - 1, 0]} if "pads" in padding else {}
        check("ConvTranspose", [x, normal(4, 6 // o["group"], 3, 4), normal(6)], **o, **extra)
    check("Conv", [normal(1, 2, 4, 5, 3), normal(3, 2, 2, 3, 1)], pads=[1, 0, 0, 0, 1, 0])
    check("ConvTranspose", [normal(1, 2, 4), normal(2, 3, 3), normal(3)], strides=[2], pads=[0, 2])


def test_resizing():
    coordinates = "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"
    targets = [np.float32([1, 1, 0.7, 1.5])], [np.float32([1, 1, 2, 2])], [None, [1, 2, 7, 13]], [None, [1, 2, 25, 3]]
    settings = {"mode": ("nearest", "linear", "cubic"), "nearest_mode": ("round_prefer_floor", "floor", "ceil")}
    for o in sampled(80, **settings, coordinate_transformation_mode=coordinates, target=targets):
        check("Resize", [normal(1, 2, 10, 7), None, *o.pop("target")], **o)
    check("Resize", [normal(1, 2, 4, 4), np.float32([]), np.float32([]), [1, 2, 6, 3]], 11, mode="linear")
    check("Resize", [normal(1, 1, 4, 4), None, np.float32([1, 1, 1.2, 1.2])], mode="linear")
    check("Resize", [normal(14), None, None, [1]], nearest_mode="round_prefer_ceil")


def test_sampling():
    settings = {
        "mode": ("linear", "nearest"),
        "padding_mode": ("zeros", "border", "reflection"),
        "align_corners": (0, 1),
    }
    for o in sampled(12, **settings):
        check("GridSample", [normal(2, 3, 4, 5), normal(2, 6, 3, 2) * 2], 20, **o)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_sampling_on_and_between_pixels_far_outside_the_image(mode):
    grid = np.zeros((1, 1, 161, 2), np.float32)
    grid[..., 0] = np.arange(-80, 81) / 16
    for size, padding, corners in itertools.product((1, 2, 4, 5), ("zeros", "border", "reflection"), (0, 1)):
        check("GridSample", [normal(1, 1, 1, size), grid], 20, mode=mode, padding_mode=padding, align_corners=corners)


def test_shrinking():
    for lambd, bias in itertools.product((-1.0, 0.0, 1.5), (0.0, 0.5, -2.0)):
        for x in np.float32([-np.inf, -1.5, -1, 0, 0.5, 1, 1.5, 2, np.nan]), np.int8([-128, -1, 0, 1, 100]):
            check("Shrink", [x], lambd=lambd, bias=bias)
    x = np.int32([2**24 + 1, -(2**31)])
    assert loaded(one_node("Shrink", [x], 19))(x).tolist() == x.tolist()


def test_only_a_positive_softcap_caps_attention():
    for softcap in (-1.0, 1.0):
        check("Attention", [normal(1, 2, 3, 4), normal(1, 2, 5, 4), normal(1, 2, 5, 6)], 23, softcap=softcap)


def test_hardmax_of_no_classes():
    check("Hardmax", [normal(2, 0)])


def recurrence(op, lengths, steps=5):
    """Return the arguments of `one_node` and `check` for a layer in both directions, with initial states."""
    gates, states = {"RNN": 1, "GRU": 3, "LSTM": 4}[op], 2 if op == "LSTM" else 1
    weights = normal(2, 3 * gates, 4), normal(2, 3 * gates, 3), normal(2, 6 * gates)
    inputs = [normal(steps, 2, 4), *weights, lengths and np.int32(lengths), *[normal(2, 2, 3)] * states]
    options = {"linear_before_reset": 1} if op == "GRU" else {}
    return (op, inputs, 14, 1 + states), {"hidden_size": 3, "direction": "bidirectional", **options}


@pytest.mark.parametrize("lengths", [[3, 5], [0, 4], [0, 0]], ids=str)
@pytest.mark.parametrize("op", ["RNN", "GRU", "LSTM"])
def test_recurrence_in_both_directions_over_sequences_of_different_lengths(op, lengths):
    args, options = recurrence(op, lengths)
    check(*args, **options)


def test_one_trace_of_a_recurrence_with_lengths_serves_any_number_of_steps():
    args, options = recurrence("RNN", [2, 1])
    assert_serves_all(one_node(*args, **options), [normal(5, 2, 4)], [normal(3, 2, 4)])


def test_recurrence_over_no_steps():
    args, options = recurrence("RNN", None, steps=0)
    check(*args, **options)


@pytest.mark.parametrize("lengths", [[3, 1], [1, -1], [2]], ids=str)
def test_lengths_that_do_not_fit_a_sequence_are_refused(jit, lengths):
    args, options = recurrence("RNN", lengths, steps=2)
    with pytest.raises(RuntimeError, match="sequence_lens"):
        jit(loaded(one_node(*args, **options)))(gk.tensor(normal(2, 2, 4)))


def test_integers():
    x = np.int64([[-7, 7, 2**40], [5, -1, 0]])
    check("Div", [x, np.int64([2, -2, 3])])
    check("Mod", [x, np.int64([2, -2, 3])])
    check("Pow", [x[:, :2], np.int64(3)])
    check("Gather", [x, np.int64([[-1]])], axis=1)
    check(
        "MatMulInteger", [np.uint8([[200, 3], [0, 255]]), np.int8([[-100, 5], [7, 90]]), np.uint8(9), np.int8([1, -2])]
    )


def test_inverse_hyperbolic_functions_at_their_extremes():
    x = np.float32([-np.inf, -3e38, -1e10, -1, -1e-20, 0, 1e-20, 0.5, 1, 1.0001, 1e10, 3e38, np.inf, np.nan])
    for op in ("Asinh", "Acosh", "Atanh"):
        with np.errstate(all="ignore"):
            expected = getattr(np, f"arc{op[1:]}")(x)
        np.testing.assert_allclose(gk.compile(loaded(one_node(op, [x], 19)))(gk.tensor(x)), expected, rtol=1e-6)


def test_a_narrow_float_is_rounded_only_where_it_leaves_its_type(jit):
    nodes = "s = Mul(x, x) y = Div(s, x) wide = Cast<to=1>(s)"
    model = loaded(parsed(f"g (float16[1] x) => (float16[1] y, float[1] wide) {{ {nodes} }}"))
    assert_same(jit(model)(gk.tensor([300.0]).half()), [np.float16([300]), np.float32([np.inf])])


def test_scatters_that_reduce():
    x, indices = normal(4, 3), np.int64([[1], [-3], [3], [1]])
    for reduction in ("add", "mul", "max", "min"):
        check("ScatterND", [x, indices, normal(5, 3)[1:]], reduction=reduction)
        check("ScatterND", [x, np.int64([[[1, 2], [1, -1]]]), normal(1, 2)], reduction=reduction)
        check("ScatterElements", [x, indices, normal(4, 1)], reduction=reduction)


def test_reversing_sequences():
    check("ReverseSequence", [normal(4, 3, 2), [4, 0, 2]])
    check("ReverseSequence", [normal(3, 4), [1, 4, 3]], batch_axis=0, time_axis=1)
    with pytest.raises(RuntimeError, match="sequence_lens"):
        check("ReverseSequence", [normal(4, 1), [5]])


def test_fourier_transforms():
    for parts, length, axis, inverse in itertools.product((1, 2), (None, 4, 9), (0, -2), (0, 1)):
        x = normal(5, 3, 6, parts)
        model = one_node("DFT", [x, length, axis], 20, inverse=inverse)
        z = (np.fft.ifft if inverse else np.fft.fft)(x.astype(float) @ [1, 1j][:parts], length, max(axis, -1))
        assert_same(loaded(model)(x), np.stack([z.real, z.imag], -1).astype(np.float32))
    check("DFT", [normal(2, 8, 1)], 17, onesided=1)
    check("DFT", [normal(2, 5, 2)], 20, onesided=1, inverse=1)
    check("STFT", [normal(2, 40, 1), 3, normal(8)], 17)
    check("STFT", [normal(2, 40, 2), 5, None, 16], 17, onesided=0)
    assert_serves_all(one_node("STFT", [normal(1, 9), 2, normal(8), 8], 17), [normal(2, 30)], [normal(3, 47)])
    with pytest.raises(gk.onnx.UnsupportedError, match="5000 points"):
        check("DFT", [normal(1, 5000, 1)], 17)


def test_regions():
    boxes = np.float32([[0, 0, 9, 7], [-6, 2.5, 3, 30], [4, 4, 4, 4], [1.2, 3.4, 2.1, 3.9], [20, 20, 25, 25]])
    settings = {"mode": ("avg", "max"), "sampling_ratio": (0, 1, 2), "spatial_scale": (1.0, 0.5)}
    for o in sampled(12, **settings):
        inputs = [normal(2, 3, 6, 8), boxes, [1, 0, 0, 1, 0]]
        check("RoiAlign", inputs, 10, output_height=2, output_width=3, **o)
        check("RoiAlign", inputs, 16, output_height=3, **o)


def test_deformed_filters_and_overlapping_columns():
    inputs = [normal(2, 4, 5, 6), normal(6, 2, 2, 3), normal(2, 24, 3, 3) * 2, normal(6), normal(2, 12, 3, 3)]
    check("DeformConv", inputs, 22, group=2, offset_group=2, strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 1])
    check("Col2Im", [normal(2, 12, 9), [5, 6], [2, 3]], strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 1])


def test_random_numbers_are_drawn_anew_at_each_call(jit):
    text = """g (float[n] x) => (a, b, c, d, e, f) {
        a = RandomNormalLike<mean=3.0, scale=2.0>(x) b = RandomUniformLike<low=-1.0, high=5.0, dtype=11>(x)
        c = RandomNormal<shape=[4000], seed=1.0>() d = RandomUniform<shape=[4000]>()
        e = Bernoulli(chances) f = Multinomial<sample_size=4000>(logits) }"""
    constants = {"chances": np.full(4000, 0.25, np.float32), "logits": np.log(np.float32([[3, 1]]))}
    model = jit(loaded(parsed(text, 17, constants)))
    gk.manual_seed(0)
    first, second = model(gk.zeros(4000)), model(gk.zeros(4000))
    assert [x.dtype.name for x in first] == ["float32", "float64", "float32", "float32", "float32", "int32"]
    assert not any(map(gk.equal, first, second))
    moments = [(3, 2), (2, 3**0.5), (0, 1), (0.5, 12**-0.5), (0.25, 3**0.5 / 4), (0.25, 3**0.5 / 4)]
    for x, (mean, spread) in zip(first, moments, strict=True):
        assert abs(x.double().mean() - mean) < spread / 16 and abs(x.double().std() - spread) < spread / 16
