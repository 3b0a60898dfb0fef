"""Sizes that reach each branch of the matmul and loop schedules, on every target that this machine can run."""

import random

import numpy as np
import pytest
from comparing import assert_same
from hardening import hardened

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln.runtime.targets import runnable_targets


@pytest.fixture(autouse=True, params=runnable_targets())
def target(request, monkeypatch):
    monkeypatch.setenv("GRADKILN_TARGET", request.param)


def integers(*shape, dtype="float32"):
    return gk.tensor(np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype))


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(2, 2, 2), (13, 17, 67), (6, 64, 128), (301, 9, 35), (1100, 3, 20), (15, 2100, 81)]
)
def test_products_in_every_layout_with_an_epilogue(rows, depth, columns):
    lefts = integers(rows, depth), integers(depth, rows).t(), integers(rows, 2 * depth)[:, ::2]
    rights = integers(depth, columns), integers(columns, depth).t(), integers(depth, 2 * columns)[:, ::2]
    bias = integers(columns)

    def products():
        return [(a @ b + bias).relu() for a, b in (*zip(lefts, rights, strict=True), (lefts[0], rights[1]))]

    with hardened():
        assert_same(gk.compile(products)(), products(), exact=True)


@pytest.mark.parametrize("shape", [(3, 100_003), (100_003, 3), (513, 257), (70, 4096)])
def test_long_rows_and_columns(shape):
    x = integers(*shape)

    def reductions():
        return x.sum(), x.sum(0), x.amax(1), (x * 0.1).softmax(1), x - x.mean(0), x.cumsum(1), x.argmax()

    with hardened():
        assert_same(gk.compile(reductions)(), reductions())


def test_transposes_strides_and_vectors_that_end_in_tails():
    a, b, v, m = integers(131, 77), integers(77, 131), integers(1031), integers(1031, 523)
    image, filters = integers(2, 5, 19, 37), integers(5, 1, 3, 2)

    def run():
        moved = a + b.t(), b.t().contiguous(), a[:, ::2] * 2, a[:, 1::3] - 1
        return *moved, v @ m, m.t() @ v, F.conv2d(image, filters, None, (2, 1), (1, 2), (1, 2), 5)

    with hardened():
        assert_same(gk.compile(run)(), run(), exact=True)


def test_frozen_and_shared_weights_in_panels():
    weights, x = [integers(columns, 40) for columns in (128, 96, 50, 7, 65, 130, 213)], integers(3, 9, 40)

    def run(x):
        return [F.linear(row, weight) for weight in weights for row in (*x, x[:, :2], x[0, :1])]

    with hardened():
        assert_same([gk.compile(run, freeze=freeze)(x) for freeze in (False, True)], [run(x)] * 2, exact=True)


def test_a_deep_product_does_not_drift():
    x = gk.full((300_007, 8), 0.1)
    np.testing.assert_allclose(gk.compile(lambda x: x.t() @ x)(x).numpy(), 300_007 * 0.01, rtol=5e-5)


def test_flat_rows_and_channels_normalise_to_zero(jit):
    x = (100 + 5000 * gk.rand(50, 1)).repeat(1, 768)
    rows, columns = jit(lambda x, y: (F.layer_norm(x, (768,)), F.batch_norm(y, None, None, training=True)))(x, x.t())
    assert not rows.any() and not columns.any()


def test_results_do_not_depend_on_the_number_of_threads():
    x, threads = gk.randn(300, 700), gk.get_num_threads()
    function, results = gk.compile(lambda: ((x @ x.t()).softmax(1), x.sum(), x.var(0))), []
    try:
        for count in (1, 2, 5):
            gk.set_num_threads(count)
            results.append(function())
    finally:
        gk.set_num_threads(threads)
    assert_same(results[1:], [results[0]] * 2, exact=True)


def test_choosing_among_many_elements_keeps_nan_and_signed_zeros():
    a, b = (gk.tensor(np.random.default_rng(n).choice([np.nan, -np.inf, -1, -0.0, 0.0, 2], 40_000)) for n in (0, 1))

    def run(a, b):
        return a.relu(), a.maximum(b), a.minimum(b), gk.where(a < b, a, -0.0), gk.where(a < 1, a < b, b < a)

    in_pieces = [gk.cat(parts) for parts in zip(*map(run, a.split(5000), b.split(5000)), strict=True)]
    assert_same([run(a, b), gk.compile(run)(a, b)], [in_pieces] * 2, exact=True, signs=True)


def with_gradients(function, *tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    result = function(*leaves)
    return result.detach(), gk.autograd.grad(result, leaves, integers(*result.shape).to(result.dtype))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.table
def test_convolutions_and_their_gradients(seed):
    rng = random.Random(seed)
    rank, groups = rng.choice([1, 2, 2]), rng.choice([1, 1, 1, 2, 20])
    channels, features = (rng.choice([1, 2, 5] if groups > 2 else [1, 3, 16, 20, 70, 96]) * groups for _ in range(2))
    kernel, stride, dilation, padding = (
        [rng.choice(c) for _ in range(rank)] for c in ([1, 2, 3, 3, 5], [1, 1, 2, 3], [1, 1, 2], [0, 1, 3])
    )
    sizes = [(k - 1) * d + rng.randrange(1, 12) for k, d in zip(kernel, dilation, strict=True)]
    x, w = integers(rng.choice([1, 4]), channels, *sizes), integers(features, channels // groups, *kernel)
    convolve = getattr(F, f"conv{rank}d")

    def run():
        return with_gradients(lambda x, w: convolve(x.abs(), w, None, stride, padding, dilation, groups).relu(), x, w)

    with hardened(as_if_large=seed % 2):
        assert_same(gk.compile(run)(), run(), exact=True)


@pytest.mark.parametrize(("depth", "varies"), [(70, False), (300, True)])
def test_a_weight_gradient_updates_several_large_tensors_in_its_epilogue(depth, varies):
    """Their lines are listed for the microkernel to prefetch. At the lesser depth it has too few steps for them."""

    def update(x, g, *states):
        gradient = g.t() @ x
        for scale, state in enumerate(states, 1):
            state.add_(gradient, alpha=scale)

    x, g = integers(depth, 130), integers(depth, 256)
    ours, eager = ([integers(256, 130) + number for number in range(4)] for _ in range(2))
    if varies:
        gk.mark_dynamic(x, 0)
        gk.mark_dynamic(g, 0)
    with hardened():
        gk.compile(update)(x, g, *ours)
    update(x, g, *eager)
    assert_same(ours, eager)


@pytest.mark.parametrize(
    ("heads", "queries", "keys", "width", "value_width", "causal", "bias"),
    [
        ((2, 3), 64, 64, 32, 32, True, None),
        ((), 150, 301, 5, 70, False, (150, 301)),
        ((2, 1), 141, 77, 80, 3, True, (2, 1, 1, 77)),
        ((2,), 41, 130, 20, 36, False, (2, 41, 130)),
        ((2,), 90, 90, 16, 16, True, None),
        ((3,), 9, 200, 1, 17, True, (3, 9, 1)),
    ],
)
@pytest.mark.parametrize("dtype", [gk.float32, gk.float64])
@pytest.mark.table
def test_attention_and_its_gradients(heads, queries, keys, width, value_width, causal, bias, dtype):
    q, k = gk.randn(*heads, queries, width, dtype=dtype), gk.randn(*heads, width, keys, dtype=dtype).mT
    v, mask = gk.randn(*heads, keys, value_width, dtype=dtype), bias and gk.rand(bias) < 0.6

    def run():
        return with_gradients(lambda *qkv: F.scaled_dot_product_attention(*qkv, mask, is_causal=causal), q, k, v)

    with hardened():
        assert_same(gk.compile(run)(), run())


@pytest.mark.parametrize(
    ("queries", "keys", "causal", "mask_rows", "dtype"),
    [(70, 301, False, 70, gk.float32), (41, 141, True, 1, gk.float64), (20, 45, False, 20, gk.float64)],
)
@pytest.mark.table
def test_attention_whose_last_keys_are_hidden(queries, keys, causal, mask_rows, dtype):
    ends = gk.tensor([0, 1, 16, 17, 33, keys // 2, keys - 1, keys])
    # Only one query sees the last visible key, and with many queries the first block sees fewer than the second.
    limits = ends[:, None, None] - (gk.arange(mask_rows).flip(0)[:, None] * 7) % 40
    mask = gk.where(gk.arange(keys) < limits, gk.randn(len(ends), mask_rows, keys, dtype=dtype), -np.inf)
    mask = mask.mT.contiguous().mT if keys < 100 else mask
    q, k, v = (gk.randn(len(ends), rows, 24, dtype=dtype) for rows in (queries, keys, keys))

    def run():
        return with_gradients(lambda *qkv: F.scaled_dot_product_attention(*qkv, mask, is_causal=causal), q, k, v)

    with hardened():
        assert_same(gk.compile(run)(), run())
