"""The GEMM of bytes and of bfloat16 against exact arithmetic: on every target, with extreme codes and every tail.

A run checks a seeded share of the shapes. GRADKILN_TEST_SWEEP=all checks them all.
"""

import itertools
import os
import random
import re
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from fenced import DOT_TARGETS, Runner
from kernel_cases import GAP, Case, Length

from gradkiln.codegen.cpu.backend import emit_module
from gradkiln.codegen.cpu.schedules.gemm_plan import MAX_KC
from gradkiln.codegen.cpu.schedules.pipelined_gemm import PipelinedEmitter
from gradkiln.codegen.cpu.target import emit_assembly, named_target
from gradkiln.codegen.loops import kernel as loops
from gradkiln.codegen.loops.lowering import Launch
from gradkiln.ir.op import IRError
from gradkiln.ir.ops.products import accumulator_of
from gradkiln.ir.sizes import is_symbolic
from gradkiln.ir.types import BF16, I8, U8

IS_WHOLE = os.environ.get("GRADKILN_TEST_SWEEP") == "all"
SHARE = 2
PAIRS = [(U8, I8), (I8, U8), (BF16, BF16)]


@pytest.fixture(scope="module", params=DOT_TARGETS)
def runner(request, tmp_path_factory):
    return Runner(DOT_TARGETS[request.param], tmp_path_factory.mktemp("fenced"))


def _factors(case, dtype, *shape):
    """Bytes are mostly extreme, and the first two rows wholly so, since that is where 16 bits would saturate."""
    shape = case.fixed(shape)
    if dtype is BF16:
        return case.rng.integers(-31, 32, shape).astype(np.float32).astype(dtype.numpy)
    low, high = np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max
    codes = case.rng.integers(low - 256, high + 256, shape).clip(low, high)
    codes[:1], codes[1:2] = high, low
    return codes.astype(dtype.numpy)


def word_gemm(pair, is_packed, length, rows, words, columns):
    """B lies as a linear layer's weight does, or else with the words of its columns side by side."""
    case, unit = Case(length, (rows, columns)), 4 // pair[0].itemsize
    a, b = _factors(case, pair[0], rows, words, unit), _factors(case, pair[1], columns, words, unit)
    strides = (unit, columns * unit, 1) if is_packed else (words * unit, unit, 1)
    left = loops.Access(case.operand(a, (words * unit, unit, 1)), (words * unit, 0))
    right = loops.Access(case.operand(b, strides), (0, strides[0]))
    terms = ((words, unit), (unit, 1), strides[1:]) if is_packed else ((words * unit,), (1,), (1,))
    value = case.add(loops.Gemm(dtype := accumulator_of(*pair), left, right, *terms))
    exact = np.einsum("mwu,nwu->mn", *(x.astype(np.float32).astype(np.int64) for x in (a, b)))
    return case.store(value, dtype, exact, (columns + GAP, 1))


def test_every_tail_is_exact(runner, request):
    lanes, rng = runner.target.vector_bytes // 4, random.Random(request.node.name)
    shapes = [
        *((7, 3, columns) for columns in range(2, 5 * lanes + 2)),
        *((rows, 5, 2 * lanes + 1) for rows in range(2, 34)),
        *((rows, words, 6) for rows in (2, 30) for words in (*range(1, lanes + 2), *range(32, 33 + lanes))),
        *((rows, MAX_KC + more, 9) for rows in (3, 30) for more in (0, 1)),
    ]
    groups = [list(itertools.product([pair], (False, True), shapes)) for pair in PAIRS]
    for points in groups if IS_WHOLE else [[point for group in groups for point in rng.sample(group, SHARE)]]:
        cases = [word_gemm(pair, is_packed, Length.fixed(0), *shape) for pair, is_packed, shape in points]
        assert {point: problem for point, problem in zip(points, runner.problems(cases), strict=True) if problem} == {}


def with_residual(case, rows, columns):
    """Make a case add its product to bytes in place, which shows an element that is finished twice or never."""
    stored, (_, exact, start) = case.stores.pop(), case.buffers.pop()
    strides, before = stored.access.strides, case.numbers(U8, rows, columns)
    sums = exact[start + strides[0] * np.arange(rows)[:, None] + np.arange(columns)]
    access = loops.Access(case.result((sums + before).astype(np.uint8), strides, before), strides)
    operands = case.cast(stored.value, U8), case.add(loops.Load(U8, access))
    case.stores.append(loops.Store(access, case.add(loops.Apply(U8, "add", operands))))
    return case


@pytest.mark.skipif("x86-64-v4+vnni" not in DOT_TARGETS, reason="needs AVX-512 VNNI")
def test_an_epilogue_within_the_next_microkernel_finishes_each_element_once(tmp_path):
    runner = Runner(DOT_TARGETS["x86-64-v4+vnni"], tmp_path)
    shapes = itertools.product((17, 25, 30, 37, 391), (1, 2, 5, 12, 23, 24, 25, 320), (16, 32, 48, 64, 80, 128))
    points = list(itertools.product(PAIRS[:2], (False, True), shapes))
    points = points if IS_WHOLE else random.Random(0).sample(points, 4 * SHARE)
    cases = [
        with_residual(word_gemm(pair, is_packed, Length.fixed(0), rows, words, columns), rows, columns)
        for pair, is_packed, (rows, words, columns) in points
    ]
    with mock.patch.object(PipelinedEmitter, "emit", autospec=True, side_effect=PipelinedEmitter.emit) as emit:
        assert {point: problem for point, problem in zip(points, runner.problems(cases), strict=True) if problem} == {}
    assert emit.call_count > len(points) // 2


def test_one_kernel_serves_every_size(runner, request):
    forms = list(itertools.product(PAIRS, (False, True), range(3)))
    for pair, is_packed, axis in forms if IS_WHOLE else [random.Random(request.node.name).choice(forms)]:
        cases = []
        for length in map(Length.symbolic, (*range(70), MAX_KC + 1)):
            shape = [length.size if place == axis else size for place, size in enumerate((3, 37, 21))]
            cases.append(word_gemm(pair, is_packed, length, *shape))
        assert is_symbolic(length.size) and len({case.kernel for case in cases}) == 1
        assert runner.problems(cases) == [None] * len(cases), (pair, is_packed, axis)


def _source(case, name):
    return emit_module([Launch(case.kernel, [], [])], named_target(name))[0]


@pytest.mark.parametrize(
    ("name", "pair", "instruction"),
    [
        ("x86-64-v3+vnni", (U8, I8), r"\{vex\}\s+vpdpbusd"),
        ("x86-64-v4+vnni", (U8, I8), "vpdpbusd"),
        ("x86-64-v4+bf16", (BF16, BF16), "vdpbf16ps"),
        ("aarch64+dotprod", (U8, I8), "sdot"),
    ],
)
def test_a_target_uses_its_instruction(name, pair, instruction):
    source = _source(word_gemm(pair, True, Length.fixed(0), 2, 8, 16), name)
    assert re.search(instruction, emit_assembly(source, named_target(name)))


def test_operands_that_are_not_in_words_are_refused():
    case = word_gemm((U8, I8), False, Length.fixed(0), 2, 8, 16)
    case.values[0] = replace(case.values[0], k_sizes=(31,))
    with pytest.raises(IRError, match="in words"):
        _source(case, "x86-64-v2")
