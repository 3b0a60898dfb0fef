"""Each GEMM with symbolic sizes is compiled once, and run between guard bytes at sizes that reach all its branches.

A case gets one element type and one target, in turn. With `GRADKILN_TEST_SWEEP=all` it gets every pair.
"""

import itertools
import math
import os

import numpy as np
import pytest
from hardening import GuardedProgram, hardened
from symbolic_graphs import built

import gradkiln as gk
from gradkiln.codegen.cpu.backend import emit_module
from gradkiln.codegen.cpu.target import named_target
from gradkiln.codegen.loops.lowering import lower
from gradkiln.ir.interpreter import interpret
from gradkiln.ir.layout import Layout
from gradkiln.ir.sizes import SizeSymbol, size_of, value_at
from gradkiln.ir.specialisation import bindings_of
from gradkiln.ir.types import F32, F64, I8, I32, I64, TensorType
from gradkiln.passes.backward import backward
from gradkiln.passes.pipeline import run_passes
from gradkiln.runtime.targets import runnable_targets

SWEEPS = os.environ.get("GRADKILN_TEST_SWEEP") == "all"
B, K, M, N = (size_of(SizeSymbol(name, 0, 1 << 40, 2)) for name in "bkmn")
H, W = (size_of(SizeSymbol(name, 1, 1 << 40, 9)) for name in "hw")
# Every tail of a tile or a vector, the edges of blocks, and several blocks.
LENGTHS = {
    "b": [0, 1, 2, 3],
    "m": [*range(35), 257, 390, 397, 1030],
    "n": [*range(35), 47, 48, 63, 64, 65, 80, 97, 130],
    "k": [*range(19), 33, 1024, 1025, 2100],
    "h": range(1, 20),
    "w": [*range(1, 20), 70],
}


def linear(x, weight, bias):
    return (x @ weight.transposed() + bias).zip("maximum", 0)


def frozen(columns):
    def product(x):
        type = TensorType(x.dtype, (columns, x.shape[1]))
        return x @ x.create("constant", type, value=whole_numbers(type, 0)).transposed()

    return product


def convolution(stride, padding, groups=1):
    def convolve(x, filters):
        size = tuple((n + 2 * padding - k) // stride + 1 for n, k in zip(x.shape[2:], filters.shape[2:], strict=True))
        settings = {"stride": (stride,) * 2, "padding": (padding,) * 2, "dilation": (1, 1), "groups": groups}
        return x.apply("conv", filters, size=size, **settings)

    return convolve


def every_other_column(a, b):
    return a @ b.view(Layout((b.shape[0], b.shape[1] // 2), (b.shape[1], 2)))


def of_three_axes(a, b):
    """No two axes of K can be merged."""
    return a.permute((1, 0, 2, 3)).reshape((3, 1, *a.shape[:1], *a.shape[2:])).contract(b.permute((3, 4, 2, 1, 0)), 3)


PRODUCTS = {
    "plain": (lambda a, b: a @ b, (M, K), (K, N)),
    "linear": (linear, (M, K), (N, K), (N,)),
    "fixed_weight": (linear, (M, 200), (70, 200), (70,)),
    "deep_weight": (linear, (M, 1100), (9, 1100), (9,)),
    "fixed_rows": (linear, (5, K), (N, K), (N,)),
    "in_place": (lambda a, b: a @ b, (M, 260), (260, 128)),
    "narrow": (lambda a, b: a @ b, (M, K), (K, 7)),
    "frozen": (frozen(192), (M, 180)),
    "frozen_and_ragged": (frozen(133), (M, 20)),
    "weight_gradient": (lambda a, b: a.transposed() @ b, (B * K, 13), (B * K, 128)),
    "batched": (lambda a, b, c: a @ b.transposed() + c, (B, M, 16), (B, N, 16), (M, 1)),
    "rows_of_two_axes": (lambda a, b, c: a.contract(b) + c, (B, M, 1, 5), (1, 1, 20, 5), (M, 20)),
    "strided": (every_other_column, (M, 3), (3, 2 * N)),
    "three_axes": (of_three_axes, (B, 3, K, N), (N, K, B, 1, 5)),
    "streamed_weight": (linear, (M, 1100), (70, 1100), (70,)),
}
CONVOLUTIONS = {
    "same": (convolution(1, 1), (B, 3, H, W), (20, 3, 3, 3)),
    "strided": (convolution(2, 1), (B, 32, H, W), (16, 32, 3, 3)),
    "pointwise": (convolution(2, 0), (B, 8, H, W), (40, 8, 1, 1)),
    "depthwise": (convolution(1, 1, groups=5), (B, 5, H, W), (5, 1, 3, 3)),
    "any_channels": (convolution(1, 0), (2, K, 4, 5), (N, K, 2, 3)),
}


def whole_numbers(type, seed):
    return np.random.default_rng(seed).integers(-2, 3, type.shape).astype(type.dtype.numpy)


def points(graph):
    """Yield sizes in which each symbol takes each of its lengths, and every combination of 0, 1 and more."""
    rng = np.random.default_rng(0)
    lengths = [LENGTHS[symbol.name] for symbol in graph.symbols]
    yield from itertools.product(*([own[0], own[1], own[3]] for own in lengths))
    for _ in range(5 if SWEEPS else 1):
        count = max(map(len, lengths))
        for point in zip(*(np.resize(rng.permutation(own), count).tolist() for own in lengths), strict=True):
            if math.prod(point) < 1 << 22:
                yield point


def check(graph, target, monkeypatch):
    monkeypatch.setenv("GRADKILN_TARGET", target)
    with hardened():
        program = GuardedProgram(run_passes(graph))
        for sizes in points(graph):
            types = value_at(tuple(value.type for value in graph.inputs), bindings_of(graph, sizes))
            arrays = [whole_numbers(type, seed) for seed, type in enumerate(types)]
            for got, expected in zip(program(arrays, sizes), interpret(graph, arrays, sizes), strict=True):
                np.testing.assert_array_equal(got.ravel(), expected.ravel(), err_msg=f"at {sizes}")


def cases(table, dtypes):
    pairs = list(itertools.product(dtypes, runnable_targets()))
    widest = F32, runnable_targets()[-1]
    for number, name in enumerate(table):
        in_turn = pairs[number * 7 // 2 % len(pairs)] if number % 2 else widest
        for dtype, target in pairs if SWEEPS else [in_turn]:
            yield pytest.param(*table[name][:1], table[name][1:], dtype, target, id=f"{name}-{dtype.name}-{target}")


@pytest.mark.parametrize(("function", "shapes", "dtype", "target"), list(cases(PRODUCTS, [F32, F64, I32, I64, I8])))
def test_products(function, shapes, dtype, target, monkeypatch):
    check(built(function, *shapes, dtype=dtype), target, monkeypatch)


@pytest.mark.parametrize(("function", "shapes", "dtype", "target"), list(cases(CONVOLUTIONS, [F32, F64])))
def test_convolutions_and_their_gradients(function, shapes, dtype, target, monkeypatch):
    check(backward(built(function, *shapes, dtype=dtype)), target, monkeypatch)


def test_results_do_not_depend_on_the_number_of_threads():
    program = GuardedProgram(run_passes(built(linear, (M, K), (N, K), (N,), dtype=F32)))
    rng, threads = np.random.default_rng(0), gk.get_num_threads()
    try:
        for k, m, n in [(1500, 1, 300), (700, 11, 200), (1100, 290, 67)]:
            arrays, results = [rng.standard_normal(shape, np.float32) for shape in ((m, k), (n, k), n)], set()
            for count in (1, 2, 5):
                gk.set_num_threads(count)
                results.add(program(arrays, (k, m, n))[0].tobytes())
            assert len(results) == 1
    finally:
        gk.set_num_threads(threads)


@pytest.mark.parametrize("target", ["x86-64-v4", "aarch64"])
def test_layers_of_different_widths_share_their_microkernels(target):
    def layers(x, *weights):
        for weight in weights:
            x = x @ weight.transposed()
        return x

    graph = built(layers, (M, 320), (384, 320), (768, 384), (1536, 768), dtype=F32)
    source, _ = emit_module(lower(run_passes(graph)), named_target(target))
    assert source.count("define internal void @multiply") == source.count("define internal void @dots") == 1
