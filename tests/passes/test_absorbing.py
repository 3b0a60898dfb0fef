"""Products and gathers read narrow weights themselves, and no pass widens one. The oracle is the graph as written."""

from unittest import mock

import numpy as np
import pytest
from ir_text import ops
from symbolic_graphs import built, check_passes

from gradkiln.ir.sizes import SizeSymbol, size_of
from gradkiln.ir.types import BF16, F16, F32, I8, I64, U8, TensorType, dtype_of
from gradkiln.passes.pipeline import run_passes

ROWS = size_of(SizeSymbol("m", 0, 1 << 20, 2))
RNG = np.random.default_rng(0)


def constant(x, array):
    return x.create("constant", TensorType(dtype_of(array.dtype), array.shape), value=array)


def codes(x, shape, bits, blocks, dtype=I8, has_zeros=False):
    """Return a weight of `shape`, with so many `blocks` along each axis."""
    stored = RNG.integers(0, 256, (*shape[:-1], shape[-1] * bits // 8), np.uint8).view(dtype.numpy)
    scales = constant(x, (RNG.choice([-1, 1, 2], blocks) / 2.0 ** (bits + 4)).astype(BF16.numpy))
    zeros = x.full(3 * (dtype is U8), TensorType(dtype, (1,) * len(shape)))
    if has_zeros:
        zeros = constant(x, RNG.integers(0, 8, blocks).astype(dtype.numpy))
    return constant(x, stored).apply("dequantize", scales, zeros, bits=bits)


def floats(x, shape, dtype):
    return constant(x, (RNG.normal(size=shape) * (4 if dtype is I8 else 1 / 16)).astype(dtype.numpy)).cast(F32)


def rounded(x, group=32):
    return x.apply("fake_quantize", axis=len(x.shape) - 1, group=group)


def convolved(x, filters):
    """The filters lie channels last."""
    filters, ones = filters.reshape((32, 3, 3, 32)).permute((0, 3, 1, 2)), (1, 1)
    return x.apply("conv", filters, size=x.shape[2:], stride=ones, padding=ones, dilation=ones, groups=1)


def tied(x, weight):
    """Some indices lie beyond each end of the table."""
    rows = (x.narrow(1, 0, 1) * 150).cast(I64).broadcast((x.shape[0], weight.shape[1]))
    return (weight.apply("gather", rows, axis=0) * 2) @ weight.transposed()


def unpadded(x):
    return codes(x, (48, 128), 4, (48, 4), U8, True).narrow(1, 0, 108).transposed()


def whole_numbers(graph):
    rng = np.random.default_rng(0)
    return [rng.integers(-9, 9, value.type.shape).astype(value.type.dtype.numpy) for value in graph.inputs]


def constant_bytes(graph):
    return sum(node.types[0].nbytes for node in graph.nodes if node.op.is_constant)


LINE, IMAGE = (ROWS, 128), (2, 32, 5, 4)
ABSORBED = {
    "bf16": (lambda x: x @ floats(x, (96, 128), BF16).transposed(), LINE),
    "f16 by columns": (lambda x: x @ floats(x, (128, 64), F16), (3, 128)),
    "on the left": (lambda x: codes(x, (96, 128), 8, (96, 1)) @ x, (128, 5)),
    "one row": (lambda x: x @ codes(x, (96, 128), 4, (96, 4), U8, True).transposed(), (1, 128)),
    "4 bits by columns": (lambda x: x @ codes(x, (128, 64), 4, (4, 64), U8), (6, 128)),
    "one scale": (lambda x: x @ codes(x, (64, 1200), 8, (1, 1)).transposed(), (5, 1200)),
    "some rows": (lambda x: x @ codes(x, (128, 128), 4, (128, 2)).narrow(0, 64, 64).transposed(), (5, 128)),
    "groups of both": (lambda x: rounded(x) @ codes(x, (190, 128), 4, (190, 4)).transposed(), LINE),
    "finer rows": (lambda x: rounded(x, 16) @ codes(x, (64, 128), 8, (64, 2), U8, True).transposed(), (9, 128)),
    "coarser rows": (lambda x: rounded(x, 128) @ codes(x, (64, 128), 8, (64, 4)).transposed(), (2, 128)),
    "a batch": (
        lambda x: rounded(x) @ codes(x, (64, 128), 8, (64, 4)).transposed().broadcast((3, 128, 64)),
        (3, 4, 128),
    ),
    "a batch that varies": (
        lambda x: codes(x, (64, 128), 4, (64, 4)).broadcast((ROWS, 64, 128)) @ x,
        (ROWS, 128, 5),
    ),
    "a short last group": (lambda x: x @ unpadded(x), (5, 108)),
    "a short last group of both": (lambda x: rounded(x, 108) @ unpadded(x), (ROWS, 108)),
    "spelled out": (lambda x: x @ (floats(x, (64, 128), I8) * floats(x, (64, 1), F16)).transposed(), (5, 128)),
    "transposed rows": (lambda x: x.transposed() @ floats(x, (64, 128), BF16).transposed(), (128, 7)),
    "tied floats": (lambda x: tied(x, floats(x, (190, 128), BF16)), (9, 2)),
    "tied codes": (lambda x: tied(x, codes(x, (96, 128), 4, (96, 4), U8, True)), (ROWS, 2)),
    "filters": (lambda x: convolved(x, floats(x, (32, 32, 3, 3), F16).permute((0, 2, 3, 1))), IMAGE),
    "filters of codes": (lambda x: convolved(x, codes(x, (32, 3, 3, 32), 4, (32, 3, 3, 1))), IMAGE),
    "filters in a row": (lambda x: convolved(x, codes(x, (32, 288), 4, (32, 9))), IMAGE),
}
DECODED_WHOLE = {
    "groups across": (lambda x: x @ codes(x, (128, 64), 4, (128, 2)), (6, 128)),
    "no whole words": (lambda x: x @ codes(x, (64, 126), 8, (64, 1)).transposed(), (6, 126)),
    "few columns": (lambda x: x @ floats(x, (8, 1024), BF16).transposed(), (6, 1024)),
    "elementwise": (lambda x: x * codes(x, (64, 128), 4, (64, 4)), (64, 128)),
}


@pytest.mark.parametrize("name", ABSORBED | DECODED_WHOLE)
def test_a_weight_stays_narrow_and_is_kept_once(name):
    function, shape = (ABSORBED | DECODED_WHOLE)[name]
    graph = built(function, shape, dtype=F32)
    simplified = check_passes(graph, [(0,), (1,), (13,)] if graph.symbols else [])["simplify"]
    assert ("decoding_contract" in ops(simplified)) == (name in ABSORBED)
    # Panels may be padded, small scales widened, and a tied gather has a table of offsets.
    assert constant_bytes(simplified) <= 1.02 * constant_bytes(graph) + 1100


@pytest.mark.parametrize("bits", [4, 8])
def test_a_weight_that_is_an_input_is_read_where_it_lies(bits):
    def product(x, stored, scales):
        weight = stored.apply("dequantize", scales, stored.full(0, TensorType(I8, (1, 1))), bits=bits)
        return rounded(x) @ weight.transposed()

    graph = built(product, LINE, TensorType(I8, (70, 16 * bits)), (70, 4), dtype=F32)
    simplified = check_passes(graph, [(1,), (13,)])["simplify"]
    (node,) = (node for node in simplified.nodes if node.op.name == "decoding_contract")
    assert node.inputs[1].source()[0] is simplified.inputs[1]


@pytest.mark.parametrize("stored", [(1, 16, 4), (64, 1, 4)], ids=["columns", "words"])
def test_codes_that_repeat_keep_the_scales_of_their_columns(stored):
    def product(x, stored, scales, bias):
        zeros = stored.full(0, TensorType(I8, (1, 1, 1)))
        weight = stored.broadcast((64, 16, 4)).apply("dequantize", scales, zeros, bits=8).reshape((64, 64))
        return (x @ weight.transposed()).reshape((3, 4, 16)) + bias

    graph = built(product, (3, 64), TensorType(I8, stored), (64, 1, 1), (4, 1), dtype=F32)
    with mock.patch("symbolic_graphs._inputs", whole_numbers):
        assert "decoding_contract" in ops(check_passes(graph, [])["simplify"])


def test_zero_points_outlast_a_scale_of_one_and_a_later_factor():
    def product(x):
        stored, ones = constant(x, RNG.integers(0, 256, (64, 128), np.uint8)), (1, 1)
        centred = stored.apply(
            "dequantize", x.full(1, TensorType(F32, ones)), x.full(128, TensorType(U8, ones)), bits=8
        )
        return x / 64 @ (centred * floats(x, (64, 1), F16)).transposed()

    check_passes(built(product, (5, 128), dtype=F32), [])


def test_arithmetic_on_a_narrow_constant_is_folded_if_it_ends_narrow():
    graph = built(lambda x: x + (floats(x, (128, 64), BF16) * 3).cast(BF16).cast(F32), (128, 64), dtype=F32)
    assert "mul" not in ops(run_passes(graph, "simplify"))


def test_a_backward_pass_decodes_each_weight_when_it_needs_it():
    def both_ways(x):
        weights = [codes(x, (256, 256), 4, (256, 8)) for _ in range(6)]
        for weight in weights:
            x = x @ weight.transposed()
        for weight in reversed(weights):
            x = x @ weight
        return x

    # One weight and its unpacked codes, where all six would take 1.5 MiB.
    assert run_passes(built(both_ways, (8, 256), dtype=F32)).arena_bytes() < 3 * 256 * 256 * 4
