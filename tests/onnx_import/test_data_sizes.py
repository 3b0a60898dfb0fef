"""Sizes that come from data: one compiled program, against ONNX Runtime."""

import contextlib
import itertools

import numpy as np
import pytest
from comparing import assert_same
from hardening import interpreted
from onnx_models import assert_serves_all, by_onnxruntime, loaded, normal, parsed

import gradkiln as gk

CONSTANTS = {
    "zero": 0, "one": 1, "down": -2, "first": [0], "second": [1], "rest": [-1], "nought": np.float32(0),
    "half": np.float32(0.5), "w": normal(3, 3),
}  # fmt: skip
# `k` counts the positive elements, and `p` marks them.
COUNT = "p = Greater(x, nought) ones = Cast<to=7>(p) k = ReduceSum<keepdims=0>(ones) ks = Unsqueeze(k, first)"
INPUTS = [[normal(4, 3)], [-normal(4, 3)], [-abs(normal(2, 3))], [abs(normal(9, 3))], [np.float32([[1, 0, 0]])]]
PROGRAMS = {
    "indices": "y = NonZero(p)",
    "an assignment through a mask": """a = NonZero(p) at = Transpose(a) v = GatherND(x, at) e = Exp(v) s = Shape(x)
        q = Expand(p, s) b = NonZero(q) to = Transpose(b) count = Shape<end=1>(to) part = Slice(e, first, count)
        y = ScatterND(x, to, part)""",
    "rows": "column = Gather<axis=1>(p, zero) rows = Compress<axis=0>(x, column) y = MatMul(rows, w)",
    "indices of sizes": "s = Shape(x) n = Gather(s, zero) r = Range(zero, n, one) y = NonZero(r)",
    "a range": "y = Range(zero, k, one)",
    "a range that descends": "end = Neg(k) y = Range(one, end, down)",
    "a range of floats": "end = ReduceSum<keepdims=0>(x) y = Range(half, end, half)",
    "a shape": "s = Shape(x) to = Concat<axis=0>(ks, s) y = Expand(x, to)",
    "a shape with a free size": """more = Add(ks, second) r = Concat<axis=0>(more, second) t = Tile(x, r)
        to = Concat<axis=0>(rest, more) y = Reshape(t, to)""",
    "a slice": "v = Reshape(x, rest) y = Slice(v, ks, rest)",
    "the last rows": "back = Neg(ks) y = Slice(x, back, rest)",
    "rows backwards": "back = Neg(ks) y = Slice(x, ks, back, first, rest)",
    "the best": "v = Reshape(x, rest) y, i = TopK(v, ks)",
}


def graph(nodes, outputs="y"):
    return parsed(f"g (float[n,3] x) => ({outputs}) {{ {COUNT} {nodes} }}", 17, CONSTANTS)


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_program_serves_all_data(name):
    with interpreted():
        assert_serves_all(graph(PROGRAMS[name]), *INPUTS)


@pytest.mark.parametrize("options", ["", "<sorted=0>", "<axis=0, sorted=0>"])
def test_unique(options):
    with interpreted():
        assert_serves_all(graph(f"r = Round(x) a, b, c, d = Unique{options}(r)", "a, b, c, d"), *INPUTS[:4])


def test_a_size_from_data_cannot_be_negative():
    compiled = gk.compile(loaded(graph("less = Sub(ks, second) y = ConstantOfShape(less)")))
    assert compiled(gk.ones(2, 3)).shape == (5,)
    with pytest.raises(RuntimeError, match="the size in 'less' is -1, and cannot be negative"):
        compiled(-gk.ones(2, 3))


def suppression(names, is_centred):
    text = f"""g (float[b,n,4] boxes, float[b,c,n] scores, int64[1] most, float[1] overlap, float[1] least) => (y) {{
        y = NonMaxSuppression<center_point_box={is_centred}>(boxes, scores{names}) }}"""
    return parsed(text)


def detections(samples, classes, count):
    # Scores tie, and some boxes have no area or have their corners swapped.
    return np.round(normal(samples, count, 4) * 2), np.round(normal(samples, classes, count), 1)


@pytest.mark.parametrize("is_centred", [0, 1])
def test_non_maximum_suppression(is_centred):
    settings = itertools.product([(2, 3, 16), (1, 1, 7)], (0, 3, 2**62), (0, 0.3), (-9, 0.5, 9))
    calls = [[*detections(*sizes), np.int64([a]), np.float32([b]), np.float32([c])] for sizes, a, b, c in settings]
    with interpreted() if is_centred else contextlib.nullcontext():
        assert_serves_all(suppression(", most, overlap, least", is_centred), *calls[is_centred::2])
    for names in ("", ", most", ", most, overlap"):
        model = suppression(names, is_centred)
        assert_same([loaded(model)(*calls[9])], by_onnxruntime(model, *calls[9]))


def test_regions_with_as_many_samples_as_their_sizes_need():
    text = "g (float[1,2,h,w] x, float[r,4] b, int64[r] i) => (y) { y = RoiAlign<output_height=2>(x, b, i) }"
    boxes = np.float32([[0, 0, 9, 7], [1, 1, 2, 3], [2, 0, 3, 5]])
    assert_serves_all(parsed(text), *([normal(1, 2, 8, 9), boxes[n:], np.zeros(3 - n, np.int64)] for n in (0, 1)))


# What a detector does to the rows that it has kept, of which there may be none or one.
ON_ROWS = """
    Concat<axis=0>(r, x); Concat<axis=1>(r, r); Reshape(r, rest); Flatten<axis=0>(r); Transpose(r); Unsqueeze(r, first);
    Reshape(r, column); Reshape(r, turned); Squeeze(wide, second); Expand(r, own); Expand(second, own); Tile(r, twice);
    Slice(r, first, second); Slice(r, second, endless); Slice(r, rest, before, first, rest); Slice(r, rest, endless);
    Slice(r, second, endless, second); Pad(r, margins); Gather<axis=1>(r, one); Gather(x, places); Where(big, r, half);
    GatherElements(r, order); ScatterND(x, listed, r); ScatterND<reduction="add">(x, listed, r); Add(r, w0);
    ScatterElements(x, order, r); ReduceSum(r, first); ReduceMax<axes=[1]>(r); ArgMax<axis=1>(r); Softmax(r);
    CumSum(r, zero); Gemm(r, w, w0); MatMul(wide, w); LayerNormalization(r, w0); Conv(wide, filter); NonZero(r);
    GlobalAveragePool(wide); OneHot(places, ten, levels); ConstantOfShape(own); Range(zero, count, one); Trilu(r);
    BatchNormalization(r, w0, w0, w0, ones3); Resize(wide, "", scales); MaxPool<kernel_shape=[2]>(wide); Hardmax(r);
    Identity(lower); Div(r, real); Split<axis=1>(r, three)
"""


def test_rows_from_data_may_be_none_or_one():
    nodes = {f"y{number}": node for number, node in enumerate(ON_ROWS.split(";"))}
    text = f"""g (float[n,3] x) => ({", ".join(nodes)}) {{ c = Gather<axis=1>(x, zero) keep = Greater(c, nought)
        r = Compress<axis=0>(x, keep) own = Shape(r) count = Gather(own, zero) real = Cast<to=1>(count)
        counts = Shape<end=1>(r) column = Concat<axis=0>(counts, three, second) turned = Concat<axis=0>(rest, three)
        wide = Unsqueeze(r, second) big = Greater(r, half) found = NonZero(keep) listed = Transpose(found)
        places = Squeeze(found, first) best, order = TopK<axis=0>(r, counts) few = Min(counts, second)
        lower, at = TopK<axis=0>(r, few) {" ".join(map(" = ".join, nodes.items()))} }}"""
    weights = {"three": [3], "twice": [2, 1], "endless": [2**63 - 1], "before": [-(2**63)], "margins": [1, 0, 2, 1]}
    weights |= {"w0": normal(3), "ones3": np.ones(3, np.float32), "filter": normal(2, 1, 2), "ten": 10}
    weights |= {"levels": np.float32([0, 1]), "scales": np.float32([1, 1, 2])}
    with interpreted():
        assert_serves_all(parsed(text, 17, CONSTANTS | weights), *INPUTS)
