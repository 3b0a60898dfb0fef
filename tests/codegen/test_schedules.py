"""Sizes that reach each branch of the matmul and loop schedules, on every target that this machine can run."""

import numpy as np
import pytest
from comparing import assert_same
from hardening import hardened

import gradkiln as gk
from gradkiln.codegen.cpu.target import runnable_targets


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
