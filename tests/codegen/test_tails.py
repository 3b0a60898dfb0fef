"""Every pair of element types and every length of a last vector, through each kind of schedule and on each target.

The whole sweep takes too long for every run, which checks a seeded share. GRADKILN_TEST_SWEEP=all checks the whole.
"""

import os
import random

import kernel_cases
import pytest
from comparing import assert_same
from fenced import Runner
from kernel_cases import ALL_SCHEDULES, SCHEDULES, Length, alike_strided, elementwise

import gradkiln as gk
from gradkiln.codegen.cpu.schedules import short_axis
from gradkiln.codegen.cpu.target import host_target, named_target
from gradkiln.ir.sizes import SizeSymbol
from gradkiln.ir.types import F32
from gradkiln.runtime.targets import runnable_targets

IS_WHOLE = os.environ.get("GRADKILN_TEST_SWEEP") == "all"
KERNELS_PER_MODULE = 250
# The share of each schedule on each target: so many cases of each sort, or one if there are only a few pairs.
SHARE = 6
TARGETS = list(dict.fromkeys(["host", *runnable_targets(), "aarch64"]))
# With a symbolic length, the targets take turns with the schedules.
SYMBOLIC = [
    (target, name)
    for place, target in enumerate(TARGETS)
    for name in (ALL_SCHEDULES if IS_WHOLE else list(ALL_SCHEDULES)[place :: len(TARGETS)])
]
WITHOUT_ANCHOR = [pair for pair in SYMBOLIC if not pair[1].endswith(("gemm", "attention", "gradient", "sort"))]


@pytest.fixture(scope="module", params=TARGETS)
def runner(request, tmp_path_factory):
    target = host_target() if request.param == "host" else named_target(request.param)
    return Runner(target, tmp_path_factory.mktemp("fenced"))


def share_of(points, lanes, rng):
    """Return some points of any sort, and as many that narrow their type and end in a single lane."""
    delicate = [(a, b, n) for a, b, n in points if b.itemsize < a.itemsize and n % lanes == 1]
    return rng.sample(points, SHARE) + rng.sample(delicate, SHARE) if delicate else [rng.choice(points)]


@pytest.mark.parametrize("name", ALL_SCHEDULES if IS_WHOLE else SCHEDULES)
@pytest.mark.table
def test_a_kernel_writes_its_elements_and_touches_no_others(runner, name, request, record_property):
    schedule, lanes, wrong = ALL_SCHEDULES[name], runner.target.vector_bytes // 4, []
    points = [(*pair, n) for pair in schedule.pairs for n in schedule.lengths(lanes)]
    if not IS_WHOLE:
        points = share_of(points, lanes, random.Random(request.node.name))
    for first in range(0, len(points), KERNELS_PER_MODULE):
        batch = points[first : first + KERNELS_PER_MODULE]
        problems = zip(batch, runner.problems([schedule.make(a, b, Length.fixed(n)) for a, b, n in batch]), strict=True)
        wrong += [f"{a.short} to {b.short}, length {n}: {problem}" for (a, b, n), problem in problems if problem]
    record_property("kernels", len(points))
    assert not wrong, f"{len(wrong)} of {len(points)} kernels are wrong:\n" + "\n".join(wrong)


@pytest.mark.parametrize(("runner", "name"), SYMBOLIC, indirect=["runner"])
@pytest.mark.table
def test_one_kernel_serves_every_length(runner, name, request):
    schedule, rng, wrong = ALL_SCHEDULES[name], random.Random(request.node.name), []
    lengths = sorted({0, 1, *schedule.lengths(runner.target.vector_bytes // 4)})
    for a, b in schedule.pairs if IS_WHOLE else [rng.choice(schedule.pairs)]:
        cases = [schedule.make(a, b, Length.symbolic(n)) for n in lengths]
        assert len({case.kernel for case in cases}) == 1
        problems = zip(lengths, runner.problems(cases), strict=True)
        wrong += [f"{a.short} to {b.short}, length {n}: {problem}" for n, problem in problems if problem]
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize(("runner", "name"), WITHOUT_ANCHOR, indirect=["runner"])
def test_a_kernel_with_a_version_for_a_short_hint_serves_that_and_other_lengths(runner, name, request, monkeypatch):
    schedule, rng, hints = ALL_SCHEDULES[name], random.Random(request.node.name), (1, 2, 3, 6, 9)
    monkeypatch.setattr(short_axis, "_MANY_ROWS", 0)
    for hint in hints if IS_WHOLE else [rng.choice(hints)]:
        monkeypatch.setattr(kernel_cases, "SYMBOL", SizeSymbol("n", 0, 2**40, hint))
        a, b = rng.choice(schedule.pairs)
        cases = [schedule.make(a, b, Length.symbolic(n)) for n in (hint - 1, hint, hint + 1, 37)]
        assert runner.problems(cases) == [None] * len(cases), f"{a.short} to {b.short}, with a hint of {hint}"


def test_strided_loads_with_one_mask_read_no_register_beyond_their_tail(runner):
    cases = [alike_strided(stride, F32, F32, Length.fixed(n)) for stride, n in ((2, 9), (3, 3), (4, 19))]
    assert runner.problems(cases) == [None] * len(cases)


def test_the_sweep_sees_each_kind_of_fault(runner):
    overwrites, overreads, miscopies, _ = cases = [elementwise(F32, F32, Length.fixed(5)) for _ in range(4)]
    result = overwrites.buffers[1]
    result.after[result.start + 4] = result.before[0]
    operand = overreads.buffers[0]
    overreads.buffers[0] = operand._replace(before=operand.before[:-1], after=operand.after[:-1])
    miscopies.buffers[0].before[0] += 1
    assert runner.problems(cases) == [
        "it wrote over guard bytes",
        "it touched a page beyond a buffer",
        "its values are wrong",
        None,
    ]


@pytest.mark.parametrize("dtype", [gk.float16, gk.bfloat16, gk.int8, gk.uint8, gk.int16], ids=str)
def test_a_write_to_a_slice_leaves_its_neighbours(dtype):
    out = gk.full((40,), 3, dtype=dtype)
    gk.compile(lambda out, x: out[:33].copy_(x))(out, gk.full((33,), 2.0))
    assert out.tolist() == [2] * 33 + [3] * 7


def test_scaling_in_place_stays_within_the_tensor():
    memory = gk.full((72,), 3, dtype=gk.float16)
    gk.compile(lambda t: t.mul_(2))(memory[:65])
    assert memory.tolist() == [6] * 65 + [3] * 7


def test_a_bfloat16_layer_with_one_column_over():
    layer, x = gk.nn.Linear(64, 257).bfloat16(), gk.empty(4, 64, dtype=gk.bfloat16)
    with gk.no_grad():
        for tensor in (*layer.parameters(), x):
            tensor.copy_(gk.randint(-2, 3, tensor.shape))
        assert_same(gk.compile(layer)(x), layer(x), exact=True)
