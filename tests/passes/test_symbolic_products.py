"""Graphs with symbolic sizes get the products, the splits and the whole ops that fixed ones get, whatever the hints."""

import math

import numpy as np
import pytest
from ir_text import kernels, ops
from symbolic_graphs import built, check_passes

from gradkiln.ir.interpreter import interpret
from gradkiln.ir.layout import Layout, dense
from gradkiln.ir.sizes import SizeSymbol, size_of
from gradkiln.ir.types import BOOL, F32, F64, TensorType
from gradkiln.passes.pipeline import run_passes


def symbol(name, hint, lowest=0, highest=1 << 40):
    return size_of(SizeSymbol(name, lowest, highest, hint))


@pytest.mark.parametrize("hint", [0, 1, 2, 500])
def test_a_product_of_symbolic_rows_is_a_gemm_over_panels(hint):
    def linear(x):
        return x @ x.create("constant", TensorType(F32, (201, 40)), value=np.ones((201, 40), np.float32)).transposed()

    rows = symbol("m", hint)
    simplified = run_passes(built(linear, (rows, 40), dtype=F32), "simplify")
    assert [n.types[0].shape for n in simplified.nodes if n.op.name == "contract"] == [(rows, 3, 64), (rows, 9)]


@pytest.mark.parametrize(("op", "columns", "hint"), [("sum", 3, 20_000), ("max", 1, 40_000), ("sum", 600, 1000)])
def test_a_long_reduction_is_peeled_and_split_with_its_terms(op, columns, hint):
    graph = built(lambda x: (x * x).reduce(op, [0]), (symbol("n", hint, lowest=int(op == "max")), columns))
    stages = check_passes(graph, [(int(op == "max"),), (1,), (15,), (16,), (49,)])
    assert ops(stages["simplify"]).count(op) == 3 and all(op in kernel for kernel in kernels(stages["memory"]))


@pytest.mark.parametrize("is_flat", [False, True])
def test_a_reduction_over_samples_is_split_by_sample(is_flat):
    b, t = symbol("b", 1), symbol("t", 2)

    def total(x, position):
        terms = x * position
        return terms.reshape((b * t, 40)).sum([0]) if is_flat else terms.sum([0, 1])

    stages = check_passes(built(total, (b, t, 40), (t, 40)), [(0, 3), (3, 0), (1, 1), (5, 7)])
    assert kernels(stages["memory"]) == ["mul sum", "sum"]


def test_a_long_contraction_is_split_at_any_length():
    n = symbol("n", 5000)
    stages = check_passes(built(lambda a, b: a.transposed() @ b, (n, 3), (n, 5)), [(0,), (1,), (15,), (16,), (35,)])
    assert [node.types[0].shape for node in stages["simplify"].nodes if node.op.name == "contract"] == [
        (16, 3, 5),
        (3, 5),
    ]


def test_the_gradient_of_filters_is_split_by_sample():
    b, n = symbol("b", 1), symbol("n", 6, lowest=1)
    settings = {"size": (3, 3), "stride": (1, 1), "padding": (1, 1), "dilation": (1, 1), "groups": 1}
    graph = built(lambda x, g: x.apply("conv_filters", g, **settings), (b, 2, n, n), (b, 4, n, n))
    simplified = check_passes(graph, [(0, 2), (1, 1), (3, 33)])["simplify"]
    assert [node.types[0].shape[0] for node in simplified.nodes if node.op.name == "contract"] == [b]


def test_winograd_serves_an_empty_batch_and_every_ragged_image():
    b, h, w = symbol("b", 8), symbol("h", 8, lowest=1), symbol("w", 8, lowest=1)
    settings = {"size": (h, w), "stride": (1, 1), "padding": (1, 1), "dilation": (1, 1), "groups": 1}
    graph = built(lambda x, f: x.apply("conv", f, **settings) / 200, (b, 64, h, w), (64, 64, 3, 3), dtype=F32)
    stages = check_passes(graph, [(0, 3, 3), (1, 1, 1), (2, 5, 6), (1, 7, 4)])
    assert ops(stages["simplify"]).count("separable_contract") == 3


def test_a_border_on_both_sides_leaves_the_channels_last_for_pooling():
    b, n = symbol("b", 1), symbol("n", 20, lowest=1)
    settings = {"size": (n, n), "stride": (1, 1), "padding": (0, 0), "dilation": (1, 1), "groups": 1}

    def pooled(x, filters):
        y = x.apply("conv", filters, **settings).exp()
        framed = y.full(0, TensorType(y.dtype, (b, 16, n + 2, n + 2)))
        whole = dense(framed.shape)
        framed = framed.apply("update", y, layout=whole.sliced(2, 1, n).sliced(3, 1, n))
        windows = Layout((*y.shape, 3, 3), (*whole.strides, *whole.strides[2:]))
        return framed.view(windows).reduce("max", [4, 5]).reshape(y.shape).apply("conv", filters, **settings)

    stages = check_passes(built(pooled, (b, 16, n, n), (16, 16, 1, 1)), [(0, 2), (2, 1)])
    assert "contract exp update" in kernels(stages["memory"])


def test_layer_norm_over_a_symbolic_axis_is_recognised():
    def normalized(x, count):
        centred = x - x.sum([1]) / count
        return centred / ((centred * centred).sum([1]) / count + 1e-5).apply("sqrt")

    n = symbol("n", 9)
    stages = check_passes(built(lambda x: normalized(x, n), (3, n)), [(0,), (1,), (40,)])
    assert "normalize" in ops(stages["recognise"])
    assert "normalize" not in ops(run_passes(built(lambda x: normalized(x, n + 1), (3, n)), "recognise"))


def stored(pattern):
    def mask(scores):
        whole = scores.create("constant", TensorType(BOOL, pattern.shape), value=pattern)
        return whole.view(Layout(scores.shape, (len(pattern), 1)))

    return mask


def lower_triangle(scores):
    return scores.indices(1) <= scores.indices(0)


TRIANGLE = np.tri(48, dtype=bool)
# The greatest length, which keys a query sees, and whether that is causal at every length.
MASKS = {
    "compared": (1 << 40, lower_triangle, True),
    "subtracted": (1 << 40, lambda s: ~(s.indices(1) - s.indices(0) >= 1), True),
    "multiplied": (1 << 40, lambda s: s.indices(1) * 2 <= s.indices(0) * 2 + 1, True),
    "as_floats": (48, lambda s: s.indices(1).cast(F32) <= s.indices(0).cast(F32), True),
    "product": (1 << 40, lambda s: lower_triangle(s) & (s.indices(1) * s.indices(0) < 90), False),
    "stored": (48, stored(TRIANGLE), True),
    "one_ahead": (1 << 40, lambda s: s.indices(1) <= s.indices(0) + 1, False),
    "near_window": (1 << 40, lambda s: lower_triangle(s) & (s.indices(0) - s.indices(1) < 6), False),
    "far_window": (1 << 40, lambda s: lower_triangle(s) & (s.indices(0) - s.indices(1) < 30), False),
    "first_keys": (1 << 40, lambda s: lower_triangle(s) & (s.indices(1) < 20), False),
    "by_length": (48, lambda s: s.indices(1) <= s.indices(0) + s.shape[0] // 32, False),
    "stored_window": (48, stored(TRIANGLE & ~np.tri(48, k=-40, dtype=bool)), False),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_is_causal_only_if_it_is_at_every_length(name):
    highest, visible, is_causal = MASKS[name]

    def attend(q, k, v):
        scores = q @ k.transposed()
        return visible(scores).where(scores, -math.inf).apply("softmax", axis=1) @ v

    graph = built(attend, *[(symbol("n", 9, highest=highest), 4)] * 3, dtype=F64)
    recognised = run_passes(graph, "recognise")
    assert [node.attrs["causal"] for node in recognised.nodes if node.op.name == "attention"] == [is_causal]
    for length in (0, 1, 9, 48):
        arrays = list(np.random.default_rng(0).normal(size=(3, length, 4)))
        np.testing.assert_allclose(*(interpret(each, arrays, [length])[0] for each in (recognised, graph)))
