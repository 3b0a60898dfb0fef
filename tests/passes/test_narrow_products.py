"""Products and convolutions of bytes and of bfloat16: that they stay narrow, and that they are exact.

All numbers are whole, and scales are powers of two, so the graph as it was written has no rounding to allow for.
"""

import os
import random

import numpy as np
import pytest
from hardening import GuardedProgram
from ir_text import ops
from plans import plan

import gradkiln as gk
from gradkiln import nn
from gradkiln.ir.graph import Builder, Graph, Symbol
from gradkiln.ir.interpreter import interpret
from gradkiln.ir.layout import Layout, dense, replaced
from gradkiln.ir.ops import OPS
from gradkiln.ir.parser import parse_graph
from gradkiln.ir.printer import format_graph
from gradkiln.ir.sizes import SizeSymbol, size_of, symbols_of, value_at
from gradkiln.ir.types import BF16, F32, I8, I32, I64, U8, TensorType
from gradkiln.ir.verifier import verify
from gradkiln.passes.pipeline import run_passes
from gradkiln.passes.simplify import split_k

EXAMPLES = int(os.environ.get("GRADKILN_TEST_EXAMPLES", "9"))
N = SizeSymbol("n", 0, 500, 9)


class Program:
    """A graph under construction, which knows how to fill each of its inputs."""

    def __init__(self, seed=0):
        self.builder, self.fillers, self.has_weight = Builder(Graph(symbols=(N,))), [], False
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)

    def tensor(self, dtype, shape, fill, *, frozen=False):
        type = TensorType(dtype, tuple(shape))
        if frozen and not symbols_of(type.shape):
            array = np.array(fill(type.shape)).astype(dtype.numpy)
            return self.builder.emit(OPS["constant"], (), {"type": type, "value": array})[0]
        self.fillers.append(fill)
        return Symbol(self.builder, self.builder.graph.add_input(type))

    def codes(self, dtype, shape, *, frozen=False):
        """Half of them are extreme."""
        low, high = np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max
        return self.tensor(
            dtype, shape, lambda s: self.rng.integers(low - 128, high + 128, s).clip(low, high), frozen=frozen
        )

    def scales(self, shape, *, frozen=True):
        return self.tensor(F32, shape, lambda s: 2.0 ** self.rng.integers(-3, 1, s), frozen=frozen)

    def numbers(self, shape, dtype=F32, *, frozen=False):
        return self.tensor(dtype, shape, lambda s: self.rng.integers(-9, 9, s).astype(np.float32), frozen=frozen)

    def part(self, make, shape):
        """Return a tensor that may be a slice of another, backwards or with gaps, or may repeat along an axis."""
        axis, form = self.random.randrange(len(shape)), self.random.randrange(8)
        size = shape[axis]
        if form > 3:
            return make(shape)
        whole = make(replaced(tuple(shape), axis, [size + 4, size + 1, 2 * size + 1, 1][form]))
        start, step = [(1, 1), (size, -1), (1, 2), (0, 0)][form]
        return whole.view(dense(whole.shape).sliced(axis, start, size, step))

    def operand(self, kind, shape, axis):
        """Return numbers that lie in any order, and whose scale and zero point may vary along `axis`.

        One operand at most is frozen, so that no product is folded away.
        """
        pick = self.random.choice
        order = self.random.sample(range(len(shape)), len(shape)) if pick([0, 1]) else range(len(shape))
        stored, frozen = [shape[a] for a in order], pick([False, not self.has_weight])
        self.has_weight |= frozen
        if kind == "bfloat16":
            x = self.part(lambda shape: self.numbers(shape, BF16, frozen=frozen), stored).cast(F32)
        else:
            tables = [pick([[1] * len(shape), [shape[a] if a == axis else 1 for a in order]]) for _ in range(2)]
            codes = self.part(lambda shape: self.codes(pick([U8, I8]), shape, frozen=frozen), stored)
            zeros = self.codes(codes.dtype, tables[0], frozen=pick([False, True]))
            zeros = pick([zeros, zeros, zeros.full(0), zeros.full(128)])
            x = codes.cast(I32) - zeros.cast(I32)
            if kind == "dequantize":
                x = codes.apply("dequantize", self.scales(tables[1], frozen=frozen), zeros, bits=8)
        return x.permute(np.argsort(order).tolist())

    def check(self, *results, sizes=(0, 1, 7, 50)):
        """Hold native code against the interpreter, and return the planned graph."""
        graph = self.builder.graph
        graph.outputs = [result.value for result in results]
        planned = run_passes(graph)
        verify(planned)
        native = GuardedProgram(planned)
        for n in sizes:
            types = [value_at(value.type, {N: n}) for value in graph.inputs]
            arrays = [
                np.array(fill(t.shape)).astype(t.dtype.numpy) for fill, t in zip(self.fillers, types, strict=True)
            ]
            for got, want in zip(native(arrays, (n,)), interpret(graph, arrays, (n,)), strict=True):
                np.testing.assert_array_equal(got.reshape(want.shape), want)
        return planned


def factors(graph):
    return [{value.type.dtype for value in node.inputs} for node in graph.nodes if node.op is OPS["contract"]]


def stored(graph):
    """Return the element types of the large values that pass between kernels."""
    values = (value for node in graph.nodes if not node.op.is_free for value in node.outputs)
    return {v.type.dtype for v in values if v.buffer and v.type.numel > 500 and v not in graph.outputs}


def conv(image, filters, stride=1, padding=0, dilation=1, groups=1):
    sizes = zip(image.shape[2:], filters.shape[2:], strict=True)
    size = tuple((n + 2 * padding - (k - 1) * dilation - 1) // stride + 1 for n, k in sizes)
    stride, padding, dilation = ((x,) * len(size) for x in (stride, padding, dilation))
    return image.apply("conv", filters, size=size, stride=stride, padding=padding, dilation=dilation, groups=groups)


KINDS = {"dequantize": {U8, I8}, "int32": {U8, I8}, "bfloat16": {BF16}}


@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_a_matrix_product_of_narrow_operands_is_exact(seed):
    program, kind = Program(seed), list(KINDS)[seed % 3]
    pick = program.random.choice
    batch = pick([(), (), (3,)])
    sizes = [pick([1, 2, 7, 33, 64]), pick([1, 2, 3, 5, 16, 70, 128]), pick([1, 3, 5, 32, 70, 128])]
    if pick([False, True]):
        sizes[pick([0, 0, 1, 2])] = size_of(N)
    rows, terms, columns = sizes
    a = program.operand(kind, (*batch, rows, terms), len(batch))
    b = program.operand(kind, (*batch, terms, columns), len(batch) + 1)
    graph = program.check(pick([a @ b, (a @ b).transposed()]))
    if all(size not in (1, 2, 3) for size in sizes):
        assert factors(graph) and all(pair == KINDS[kind] for pair in factors(graph))


@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_a_convolution_of_narrow_operands_is_exact(seed):
    program, kind = Program(seed), list(KINDS)[seed % 3]
    pick = program.random.choice
    groups, channels, features = pick([1, 1, 1, 2]), pick([1, 3, 4, 6, 16]), pick([1, 5, 32])
    sides, kernel = [pick([7, 10]) for _ in range(pick([1, 2, 2]))], pick([1, 2, 3])
    batch = pick([1, 2, 3, size_of(N)])
    if batch == 1 and pick([False, True]):
        sides[-1] += size_of(N)
    image = program.operand(kind, (batch, groups * channels, *sides), 0)
    filters = program.operand(kind, (groups * features, channels, *[kernel] * len(sides)), 0)
    results = [conv(image, filters, pick([1, 2]), pick([0, 1, 2]), pick([1, 1, 2]), groups)]
    if kind == "bfloat16":
        response, settings = program.operand(kind, results[0].shape, 0), results[0].value.node.attrs
        results.append(filters.apply("conv_image", response, **settings | {"size": image.shape[2:]}))
        results.append(image.apply("conv_filters", response, **settings | {"size": filters.shape[2:]}))
    graph = program.check(*results, sizes=(0, 1, 6))
    if channels > 1 and features > 1 and (groups == 1 or kind != "bfloat16"):
        assert KINDS[kind] in factors(graph), format_graph(graph)


@pytest.mark.parametrize("kind", ["int32", "bfloat16"])
@pytest.mark.parametrize("terms", [4098, 16 * size_of(N) + 3], ids=str)
def test_a_long_sum_is_split(kind, terms, monkeypatch):
    monkeypatch.setattr(split_k, "_LONG_CONTRACTION", 64)
    program = Program(1)
    graph = program.check(program.operand(kind, (6, terms), 0) @ program.operand(kind, (terms, 8), 1), sizes=(0, 5))
    assert KINDS[kind] in factors(graph) and "sum" in ops(graph)


def test_the_weight_gradients_of_an_unrolled_loop_are_one_product():
    program = Program()
    steps = [[program.numbers((3, 32), BF16).cast(F32) for _ in range(2)] for _ in range(3)]
    first, second, third = (x.transposed() @ g for x, g in steps)
    assert factors(program.check(first + second + third, sizes=[0])) == [{BF16}]


@pytest.mark.parametrize("dtype", [U8, I8], ids=str)
def test_quantize_rounds_and_saturates_as_its_record_says(dtype):
    program = Program()
    numbers = np.concatenate(
        [np.arange(-600, 600) / 2, [np.nan, np.inf, -np.inf, 3e38, -3e38, 2**23, -0.0, 0.49999997]]
    )
    x = program.tensor(F32, (6, len(numbers)), lambda shape: np.broadcast_to(numbers, shape))
    zeros = [program.codes(dtype, shape) for shape in ((1, 1), (6, 1), (3, 2))]
    program.check(*(x.apply("quantize", program.scales((6, 1)), zero) for zero in zeros), sizes=[0] * 3)


def test_sums_in_int32_wrap_and_those_of_floats_do_not():
    program, terms = Program(), 40000
    a = program.tensor(U8, (2, terms), lambda shape: np.full(shape, 255))
    b = program.tensor(U8, (terms, 4), lambda shape: np.full(shape, 255))
    assert factors(program.check(a.cast(I32) @ b.cast(I32), sizes=[0])) == [{U8, I8}]
    one, zero = a.full(1, TensorType(F32, (1, 1))), a.full(0, TensorType(U8, (1, 1)))
    graph = program.builder.graph
    graph.outputs = [(a.apply("dequantize", one, zero, bits=8) @ b.apply("dequantize", one, zero, bits=8)).value]
    arrays = [np.full(x.shape, 255, np.uint8) for x in (a, b)]
    np.testing.assert_allclose(GuardedProgram(run_passes(graph))(arrays, (0,))[0], 255.0**2 * terms, rtol=1e-4)


@pytest.mark.parametrize("table", ["scales", "zeros"])
def test_scales_or_zero_points_that_vary_along_the_sum_stay_outside_an_integer_product(table):
    program = Program()
    scales, zeros = ((1, 16 if name == table else 1) for name in ("scales", "zeros"))
    a = program.codes(U8, (5, 16)).apply("dequantize", program.scales(scales), program.codes(U8, zeros), bits=8)
    assert {U8, I8} not in factors(program.check(a @ program.operand("dequantize", (16, 8), 1), sizes=[0]))


def test_a_zero_point_that_no_byte_holds_cannot_pad():
    program = Program()
    image, filters = program.codes(U8, (1, 4, 6, 6)).cast(I32), program.codes(I8, (8, 4, 3, 3)).cast(I32)
    signed_zero = program.codes(I8, (1, 1, 1, 1)).cast(I32)
    program.check(conv(image - 300, filters, padding=1), conv(image - signed_zero, filters, padding=1), sizes=[0] * 4)


def padded(x, fill):
    """Add a line above and a column on the left."""
    shape = (*x.shape[:2], x.shape[2] + 1, x.shape[3] + 1)
    box = dense(shape).sliced(2, 1, x.shape[2]).sliced(3, 1, x.shape[3])
    return x.full(fill, TensorType(x.dtype, shape)).apply("update", x, layout=box)


@pytest.mark.parametrize("dtype", [U8, I8], ids=str)
def test_activations_stay_bytes_through_padding_pooling_and_residual_connections(dtype):
    program = Program()
    ones = TensorType(F32, (1,) * 4)

    def rounded(x, scale):
        tables = x.full(scale, ones), x.full(7, ones._replace(dtype=dtype))
        return x.apply("quantize", *tables).apply("dequantize", *tables, bits=8)

    def layer(x, kernel, **settings):
        codes = program.codes(I8, (32, x.shape[1], kernel, kernel), frozen=True)
        zeros = codes.full(0, ones._replace(dtype=I8))
        filters = codes.apply("dequantize", program.scales((32, 1, 1, 1)), zeros, bits=8)
        return conv(x, filters, **settings) + program.numbers((32, 1, 1), frozen=True)

    x = rounded(layer(padded(rounded(program.numbers((2, 3, 25, 25)), 0.25), 0), 3), 16)
    x = padded(x, -np.inf)
    *outer, line, _ = dense(x.shape).strides
    x = x.view(Layout((2, 32, 12, 12, 3, 3), (*outer, 2 * line, 2, line, 1))).reduce("max", [4, 5])
    x = rounded(x.reshape((2, 32, 12, 12)).apply("relu"), 16)
    y = rounded(layer(x, 3, padding=1).zip("maximum", 0), 2**14)
    x, y = rounded(layer(x, 1), 2**14), rounded(layer(y, 1), 2**20)
    graph = program.check((x + y).apply("quantize", x.full(2**20, ones), x.full(0, ones._replace(dtype=U8))), sizes=[0])
    assert factors(graph) == [{U8, I8}] * 4 and stored(graph) <= {U8, I8}
    weights = [node.types[0] for node in graph.nodes if node.op.is_constant and node.types[0].numel > 500]
    assert sorted(type.nbytes for type in weights) == [32 * 32, 32 * 32, 32 * 9 * 4, 32 * 9 * 32]


@pytest.mark.parametrize(("dtype", "scale", "zero"), [(U8, 2, 7), (I8, 2, 7), (U8, 4, 7), (U8, 2, 9)], ids=str)
def test_a_sum_reads_what_is_quantised_for_it_alone_without_making_codes(dtype, scale, zero):
    """Only a `dequantize` with the scale and the zero point of the `quantize` undoes it."""
    program, ones = Program(), TensorType(F32, (1, 1))
    a, b = (program.tensor(I8, (9, 9), lambda shape: program.rng.integers(-19, 19, shape)) for _ in range(2))
    one, code = a.full(1, ones), a.full(0, ones._replace(dtype=dtype))
    x = a.apply("dequantize", one, code.cast(I8), bits=8) @ b.apply("dequantize", one, code.cast(I8), bits=8)
    x = x.apply("quantize", one * 2, code + 7).apply("dequantize", one * scale, code + zero, bits=8)
    graph = program.check(x + program.numbers((9, 9)), sizes=[0] * 3)
    assert ("bitcast" in ops(graph)) == ((scale, zero) != (2, 7))


def test_a_frozen_weight_is_padded_and_packed_once():
    program = Program()
    graph = program.check(program.codes(U8, (1, 1023)).cast(I32) @ program.codes(I8, (1023, 64), frozen=True).cast(I32))
    assert [node.types[0].nbytes for node in graph.nodes if node.op.is_constant] == [1024 * 64]
    assert factors(graph) == [{U8, I8}] and not stored(graph) - {U8}


@pytest.mark.parametrize("bias", [1.0, np.nan, np.inf])
def test_requantising_to_signed_codes_rounds_ties_to_even_and_gives_nan_the_code_zero(bias):
    program, ones = Program(), TensorType(F32, (1, 1))
    a, b = (program.tensor(I8, (9, 9), lambda shape: program.rng.integers(-9, 9, shape)) for _ in range(2))
    one, zero = a.full(1, ones), a.full(0, ones._replace(dtype=I8))
    x = a.apply("dequantize", one, zero, bits=8) @ b.apply("dequantize", one, zero, bits=8)
    program.check((x + bias).apply("quantize", one * 2, zero + 7), sizes=[0])


def test_a_row_that_is_not_finite_spoils_its_results_alone():
    program = Program()

    def rows(shape):
        array = np.tile(np.linspace(-127, 127, shape[1]).round(), (shape[0], 1))
        array[1, 2], array[2, 3] = np.nan, np.inf
        return array

    x = program.tensor(F32, (5, 16), rows).apply("fake_quantize", axis=1, group=16)
    assert factors(program.check(x @ program.operand("dequantize", (16, 8), 1), sizes=[0])) == [{U8, I8}]


@pytest.mark.parametrize(
    ("kind", "rows", "entries"),
    [("bfloat16", 5, 256), ("bfloat16", size_of(N), 250), ("dequantize", size_of(N), 250)],
    ids=str,
)
def test_a_product_in_words_shares_its_panels_with_an_embedding(kind, rows, entries):
    program = Program()
    if kind == "bfloat16":
        table = program.numbers((entries, 64), BF16, frozen=True).cast(F32)
    else:
        codes = program.codes(I8, (entries, 64), frozen=True)
        table = codes.apply("dequantize", program.scales((entries, 1)), codes.full(0, TensorType(I8, (1, 1))), bits=8)
    program.has_weight = True
    index = program.tensor(I64, (rows, 1), lambda shape: program.rng.integers(-9, entries + 9, shape))
    looked_up = table.apply("gather", index.broadcast((rows, 64)), axis=0)
    graph = program.check(looked_up, program.operand(kind, (rows, 64), 0) @ table.transposed())
    large = [node.types[0].numel for node in graph.nodes if node.op.is_constant and node.types[0].numel > entries * 32]
    assert factors(graph) == [KINDS[kind]] and large == [256 * 64]


@pytest.mark.parametrize(("scheme", "itemsize"), [("int8", 1), (None, 2)])
def test_a_weight_that_is_an_embedding_too_is_kept_once(scheme, itemsize):
    model = nn.Sequential(nn.Embedding(256, 64), nn.Linear(64, 256, bias=False))
    model[1].weight = model[0].weight
    small = gk.quantize(model, scheme, "int8", group_size=None) if scheme else model.bfloat16()
    with gk.no_grad():
        graph = plan(gk.compile(small, freeze=True), gk.arange(5))
    assert sum(node.types[0].nbytes for node in graph.nodes if node.op.is_constant) < 1.2 * 256 * 64 * itemsize


def test_simplifying_again_leaves_a_product_in_words():
    program = Program()
    graph = program.builder.graph
    graph.outputs = [(program.operand("int32", (9, 13), 0) @ program.operand("int32", (13, 64), 1)).value]
    once = parse_graph(format_graph(run_passes(graph, "simplify")))
    arrays = [
        fill(x.type.shape).astype(x.type.dtype.numpy) for fill, x in zip(program.fillers, graph.inputs, strict=True)
    ]
    again = run_passes(once)
    assert ops(again).count("contract") == 1
    np.testing.assert_array_equal(GuardedProgram(again)(arrays, (0,))[0], interpret(graph, arrays, (0,))[0])
