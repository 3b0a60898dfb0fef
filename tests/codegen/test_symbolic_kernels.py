"""Kernels whose sizes are symbolic and as good as unbounded, far from their hints."""

import numpy as np
import pytest
from comparing import assert_same
from hardening import GuardedProgram, PoisonedProgram, hardened
from ir_text import kernels, ops
from symbolic_graphs import built

import gradkiln as gk
from gradkiln.codegen.cpu.backend import emit_module
from gradkiln.codegen.cpu.target import host_target
from gradkiln.codegen.loops.lowering import lower
from gradkiln.ir.interpreter import interpret
from gradkiln.ir.layout import Layout
from gradkiln.ir.sizes import SizeSymbol, minimum, size_of, value_at
from gradkiln.ir.sizes.symbolic import as_polynomial
from gradkiln.ir.types import F32, I64, U8
from gradkiln.passes.pipeline import run_passes


def sizes(names, hint=1):
    return [size_of(SizeSymbol(name, 0, 2**40, hint)) for name in names]


def random_inputs(graph, point):
    rng = np.random.default_rng(point)
    types = value_at(tuple(value.type for value in graph.inputs), dict(zip(graph.symbols, point, strict=True)))
    return [rng.standard_normal(shape).astype(dtype.numpy) for dtype, shape in types]


def check_against_the_interpreter(graph, points):
    """Compile once, and return the planned graph."""
    program = GuardedProgram(planned := run_passes(graph))
    for point in points:
        arrays = random_inputs(graph, point)
        assert_same(program(arrays, point), interpret(graph, arrays, point), where=f"at {point}")
    return planned


@pytest.mark.parametrize("axis", [0, 1])
def test_a_float32_sum_is_accurate_at_any_length(axis):
    (n,) = sizes("n")
    shape = (3, n) if axis else (n, 3)
    program = PoisonedProgram(run_passes(built(lambda x: x.sum([axis]), shape, dtype=F32)))
    length = 2_000_003
    terms = np.full((3, length) if axis else (length, 3), 0.1, np.float32)
    (totals,) = program.on_arrays([terms], (length,))
    assert totals.tolist() == [np.float32(length * float(np.float32(0.1)))] * 3


def test_a_float32_sum_is_accurate_when_few_lanes_take_all_its_terms():
    m, n = sizes("mn")
    graph = built(lambda x: x.narrow(1, 0, n).sum([0, 1]), (m, n + 1), dtype=F32)
    (total,) = PoisonedProgram(run_passes(graph)).on_arrays([np.full((2000, 2), 0.1, np.float32)], (2000, 1))
    assert total == pytest.approx(2000 * float(np.float32(0.1)), rel=1e-6)


def test_indices_and_strides_beyond_32_bits():
    n = size_of(SizeSymbol("n", 1, 2**40, 1))

    def sparse(x):
        column = x.view(Layout((3,), (n,), n - 1)).cast(I64)
        flat = x.reshape((3 * n,))
        # The last is clamped.
        index = column.indices(0) * (2 * n - 1)
        last = flat.indices(0).narrow(0, 3 * n - 3, 3).sum([0])
        return column + flat.apply("gather", index, axis=0).cast(I64) * 10 + last * 100

    program = PoisonedProgram(run_passes(built(sparse, (3, n), dtype=U8)))
    length = 2**31 + 5
    # Only the pages that are touched take memory.
    x = np.zeros((3, length), np.uint8)
    x[:, -1] = 1, 2, 3
    (result,) = program.on_arrays([x], (length,))
    assert (result - 100 * (9 * length - 6)).tolist() == [1, 22, 33]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.apply("softmax", axis=1),
        lambda x: x.apply("softmax", axis=0),
        lambda x: x.apply("cumsum", axis=1),
        lambda x: x.apply("argsort", axis=1, descending=False),
        lambda x: x.reduce("max", [1]) + x.shape[1],
        lambda x: x.apply("gather", x.indices(1) - 1, axis=0),
        lambda x: x.scatter(x.indices(0), x, axis=1, accumulate=True),
    ],
    ids=["softmax", "softmax_down", "cumsum", "argsort", "max", "gather", "scatter"],
)
def test_an_axis_that_is_empty_or_has_one_element(function):
    m, n = sizes("mn")
    check_against_the_interpreter(built(function, (m, minimum(n, 1)), dtype=F32), [(3, 0), (3, 1), (0, 1), (70, 2)])


@pytest.mark.parametrize("axes", [(1,), (0,), (0, 1)], ids=str)
def test_a_product_takes_no_memory_for_factors_that_it_might_have(axes):
    graph = built(lambda x: (x * 0.01 + 1).apply("float_prod", axes=axes), tuple(sizes("mn")))
    planned = check_against_the_interpreter(graph, [(0, 2), (2, 0), (1, 1), (3, 513), (1100, 2)])
    assert PoisonedProgram(planned).layout((1000, 3))[1] < 20 * 8 * 3000


def attention_step(causal, has_bias, width=8):
    b, h, k, q = sizes("bhkq")

    def attend(*operands):
        *matrices, bias = operands
        biases = [bias.broadcast((b, h, q, k))] if has_bias else []
        y, statistics = matrices[0].emit("attention", [*matrices, *biases], attrs := {"scale": 0.3, "causal": causal})
        overlap = (y * y).sum([-1]).transposed()
        gradients = y.emit("attention_gradient", [*matrices, y, statistics, overlap, *biases], attrs)
        return y.apply("concat", *gradients, axis=2)

    return built(attend, *((b, h, rows, width) for rows in (q, k, k)), (b, 1, 1, k), dtype=F32)


@pytest.mark.parametrize(("causal", "has_bias"), [(True, False), (False, True)])
def test_attention_is_tiled_though_it_was_traced_on_one_query(causal, has_bias):
    points = [(2, 3, 0, 5), (2, 3, 5, 0), (0, 2, 3, 3), (2, 0, 3, 3), (1, 1, 1, 1), (2, 3, 200, 1), (2, 2, 131, 67)]
    points.append((1, 2, 50, 105))
    planned = check_against_the_interpreter(attention_step(causal, has_bias), points)
    assert {"attend", "attend_gradient"} <= set(ops(planned))


def test_the_gradient_of_few_queries_finds_the_same_huge_scores():
    graph = attention_step(causal=False, has_bias=False, width=72)
    program = GuardedProgram(run_passes(graph))
    for keys, queries in (3, 1), (100, 2), (301, 3), (102, 4), (100, 5), (100, 65):
        q, k, v, bias = random_inputs(graph, point := (1, 2, keys, queries))
        (result,) = program([q * 1e5, k * 1e5, v, bias], point)
        y, g_v = result[:, :, :queries], result[:, :, -keys:]
        assert_same(g_v.sum(2), y.sum(2), where=f"at {point}")


def has_two_versions(planned):
    source, functions = emit_module(lower(planned), host_target())
    return source.count("ret i32 0") > len(functions)


@pytest.mark.parametrize(
    ("rows", "columns", "expected"), [(1, 3, True), (4000, 10, True), (1, 10, False), (4000, 64, False)]
)
def test_only_a_short_last_axis_gets_a_version_of_its_own(rows, columns, expected):
    graph = built(lambda x: x.apply("softmax", axis=1), (*sizes("m", rows), *sizes("n", columns)), dtype=F32)
    points = [(m, n) for m in (0, 1, 2100) for n in (columns, columns + 1)]
    assert has_two_versions(check_against_the_interpreter(graph, points)) == expected


def test_a_short_axis_that_bounds_another_symbol_is_not_fixed():
    (n,) = sizes("n", 3)
    m = size_of(SizeSymbol("m", 0, 2**40, 4000, at_least=(as_polynomial(n),)))
    # With `n` fixed at 3, this would divide by zero where `m` is 2.
    graph = built(lambda x: (x + 1000 // (m - n + 1)).sum([1]), (m, n), dtype=F32)
    graph.symbols = tuple(sorted(graph.symbols, key=lambda symbol: len(symbol.depends_on)))
    planned = run_passes(graph)
    assert not has_two_versions(planned)
    assert GuardedProgram(planned)([np.ones((2, 1), np.float32)], (1, 2))[0].ravel().tolist() == [501, 501]


@pytest.mark.parametrize("hint", [0, 1, 500])
def test_a_tiny_hint_loses_no_fusion(hint):
    def layer(x):
        return (x - x.mean([1])).apply("tanh").apply("softmax", axis=1)

    graph = built(layer, (*sizes("m", hint), 20_000), dtype=F32)
    assert len(kernels(check_against_the_interpreter(graph, [(0,), (3,)]))) == 1


@pytest.mark.parametrize("point", [(67, 301), (9001, 2)], ids=str)
def test_results_do_not_depend_on_the_threads(point):
    m, n = sizes("mn", 2)
    graph = built(lambda x: x.apply("softmax", axis=2) + x.sum([0, 1]) + x.sum([0, 1, 2]), (3, m, n), dtype=F32)
    arrays, results = random_inputs(graph, point), []
    with hardened():
        program = PoisonedProgram(run_passes(graph))
        for threads in (1, 2, 3):
            gk.set_num_threads(threads)
            results.append(program.on_arrays(arrays, point)[0].tobytes())
    assert results[0] == results[1] == results[2]


def test_few_queries_over_a_cache_that_is_partly_filled():
    def attention(q, k, v, ends):
        return gk.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=gk.arange(300) < ends[:, None])

    k, v, compiled = gk.randn(2, 300, 8), gk.randn(2, 300, 8), gk.compile(attention, dynamic=True)
    for ends in ([5, 3, 17], [0], [0, 0], [16], [256, 1], [257], [1, 0, 300, 2]):
        arguments = gk.randn(2, len(ends), 8), k, v, gk.tensor(ends)
        assert_same(compiled(*arguments), attention(*arguments))
