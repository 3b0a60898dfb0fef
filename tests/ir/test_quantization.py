"""The ops on codes and scales, interpreted and compiled, against their definitions written element by element."""

import numpy as np
import pytest
from hardening import GuardedProgram
from ir_text import graph_of

from gradkiln.ir.interpreter import interpret
from gradkiln.ir.op import IRError
from gradkiln.ir.parser import parse_graph
from gradkiln.ir.printer import format_graph
from gradkiln.ir.types import DTYPES, TensorType, dtype_of
from gradkiln.passes.pipeline import run_passes

RNG = np.random.default_rng(0)


def type_of(array):
    return TensorType(dtype_of(array.dtype), array.shape)


def assert_gives(expected, op, *arrays, attrs=""):
    inputs = "".join(f"input %x{n}: {type_of(array)}\n" for n, array in enumerate(arrays))
    operands = ", ".join(f"%x{n}" for n in range(len(arrays)))
    graph = graph_of(f"{inputs}%y: {type_of(expected)} = {op}({operands}{attrs})\nreturn %y")
    assert format_graph(parse_graph(text := format_graph(graph))) == text
    for (result,) in (interpret(graph, arrays), GuardedProgram(run_passes(graph))(list(arrays))):
        np.testing.assert_array_equal(result.reshape(expected.shape), expected, strict=True)


def spread(blocks, shape):
    for axis, size in enumerate(shape):
        blocks = blocks.repeat(size // blocks.shape[axis], axis)
    return blocks


@pytest.mark.parametrize(
    ("codes", "bits", "scales", "scale_shape", "zero_shape"),
    [
        ("i8", 8, "f32", (1, 1), (1, 1)),
        ("u8", 8, "bf16", (6, 1), (6, 1)),
        ("i8", 4, "f16", (6, 4), (1, 1)),
        ("u8", 4, "f32", (2, 3), (3, 4)),
        ("i32", 32, "f32", (1, 36), (1, 1)),
    ],
)
def test_dequantize(codes, bits, scales, scale_shape, zero_shape):
    dtype, shape = DTYPES[codes].numpy, (6, 36)
    lowest = -(2 ** (bits - 1)) if dtype.kind == "i" else 0
    numbers = RNG.integers(lowest, lowest + 2**bits, shape)
    numbers[0, :2] = lowest, lowest + 2**bits - 1
    zeros = RNG.integers(lowest, lowest + 2**bits, zero_shape) * (bits < 32)
    scales = RNG.normal(size=scale_shape).astype(DTYPES[scales].numpy)
    stored = numbers[:, ::2] % 16 + numbers[:, 1::2] % 16 * 16 if bits == 4 else numbers
    expected = (numbers - spread(zeros, shape)).astype(np.float32) * spread(scales, shape).astype(np.float32)
    assert_gives(expected, "dequantize", stored.astype(dtype), scales, zeros.astype(dtype), attrs=f", bits={bits}")


@pytest.mark.parametrize(
    ("dtype", "zero", "expected"),
    [(np.int8, -3, [-3, -1, -1, -5, 127, -128, 127, 0]), (np.uint8, 129, [129, 131, 131, 127, 255, 0, 255, 0])],
)
def test_quantize_rounds_half_to_even_and_then_adds_and_saturates(dtype, zero, expected):
    x = np.array([1, 3, 5, -3, 1e30, -np.inf, np.inf, np.nan], np.float32)
    assert_gives(np.array(expected, dtype), "quantize", x, np.full(2, 2, np.float16), np.array([zero], dtype))


@pytest.mark.parametrize("axis", [0, 1])
def test_fake_quantize_scales_each_group_and_hides_nothing_that_is_not_finite(axis):
    x = np.array([[127, 2.5, -0.4, 1, -254, 3], [0, 0, 0, 1, np.nan, 2], [1, -np.inf, 2, 1e-44, 0, 0]], np.float32)
    expected = np.array([[127, 2, 0, 0, -254, 4], [0, 0, 0, *[np.nan] * 3], [*[np.nan] * 3, 0, 0, 0]], np.float32)
    x, expected = (array if axis else array.T.copy() for array in (x, expected))
    assert_gives(expected, "fake_quantize", x, attrs=f", axis={axis}, group=3")


def test_sizes_may_be_symbolic():
    graph = graph_of("""
        symbol n(min=0, max=64, hint=8)
        input %x: f32[n,4*n]
        input %codes: i8[n,2*n]
        input %scales: f32[n,n]
        %zeros: i8[1,1] = full(value=1)
        %w: f32[n,4*n] = dequantize(%codes, %scales, %zeros, bits=4)
        %rows: f32[n,4*n] = fake_quantize(%x, axis=1, group=4*n)
        %groups: f32[n,4*n] = fake_quantize(%x, axis=1, group=4)
        return %w, %rows, %groups""")
    program = GuardedProgram(run_passes(graph))
    for n in (0, 1, 7):
        x, scales = (RNG.normal(size=shape).astype(np.float32) for shape in ((n, 4 * n), (n, n)))
        arrays = [x, RNG.integers(-128, 128, (n, 2 * n), np.int8), scales]
        for ours, expected in zip(program(arrays, [n]), interpret(graph, arrays), strict=True):
            np.testing.assert_array_equal(ours.reshape(expected.shape), expected)


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        ("dequantize(%codes, %x, %codes, bits=8)", "must divide"),
        ("dequantize(%codes, %x, %codes, bits=2)", "expected 4 bits"),
        ("dequantize(%codes, %x, %x, bits=4)", "zero points of the codes' element type"),
        ("quantize(%x, %codes, %codes)", "expected scales of f32"),
        ("fake_quantize(%x, axis=1, group=4)", "the group must divide"),
    ],
)
def test_type_rules(call, problem):
    with pytest.raises(IRError, match=problem):
        graph_of(f"input %x: f32[2,6]\ninput %codes: i8[2,3]\n%y: f32[2,6] = {call}\nreturn %y")
