"""Sizes that come from data: one trace serves every count, and gives PyTorch's results, gradients and errors."""

import math
import os
import re

import pytest
from comparing import assert_same, outcome, tensors_in
from hardening import interpreted, size_reports
from lines import line_of
from program_generator import LARGE_VERSIONS, selecting_program
from programs import check_sized_program
from selection_table import MASKS, PROGRAMS, WITH_CONTROL_FLOW, arguments

import gradkiln as gk
from gradkiln._capture.entry import capture_call
from gradkiln.passes.pipeline import run_passes

ALL = PROGRAMS | WITH_CONTROL_FLOW
# One for each way in which a symbol is defined, refined or replaced. A sweep takes all.
LEAVING = [
    "mean", "mask of a selection", "assign three rows", "repeat_interleave", "slices", "broadcast two counts",
    "product of two counts", "first", "reshape", "reshape in threes", "pairs", "convolution", "checkpoint", "count",
    "hardest", *WITH_CONTROL_FLOW,
]  # fmt: skip


def loss_of(results):
    floats = [r for r in tensors_in(results) if getattr(r, "requires_grad", False)]
    return sum((r * r + r).sum() for r in floats) if floats else None


def with_gradients(program):
    def run(T, x, y, m, t):
        results = program(T, x, y, m, t)
        if (loss := loss_of(results)) is not None:
            loss.backward()
        return results, x.grad, y.grad

    return run


def observed(run, T, mask):
    return outcome(run, T, *arguments(T, mask, requires_grad=True))


@pytest.mark.parametrize("name", PROGRAMS)
def test_eager_mode_matches_pytorch(name, torch):
    run = with_gradients(PROGRAMS[name])
    for mask in MASKS:
        assert_same(observed(run, gk, mask), observed(run, torch, mask), where=mask)


@pytest.mark.table
@pytest.mark.parametrize("name", ALL)
def test_one_trace_serves_every_count(name):
    run = with_gradients(ALL[name])
    compiled = gk.compile(run)
    for mask in MASKS:
        assert_same(observed(compiled, gk, mask), observed(run, gk, mask), where=mask)
    assert len(gk.debug.explain(compiled).traces) == 1


@pytest.mark.table
@pytest.mark.parametrize("name", ALL if os.environ.get("GRADKILN_TEST_SWEEP") else LEAVING)
def test_gradients_leave_a_call_whose_own_sizes_vary_too(name):
    compiled = gk.compile(ALL[name], dynamic=True)
    for mask in (*MASKS, "0110", "110111011"):
        with interpreted():
            got, want = (observed(with_gradients(program), gk, mask) for program in (compiled, ALL[name]))
        assert_same(got, want, where=mask)
    assert [report.failure for report in size_reports(compiled) if report.failure] == []


def test_generated_programs_agree_at_every_count():
    first, count = int(os.environ.get("GRADKILN_TEST_SEED", "0")), int(os.environ.get("GRADKILN_TEST_EXAMPLES", "4"))
    compared = 0
    for seed in range(first, first + count):
        versions = selecting_program(seed)
        try:
            compared += all(check_sized_program(versions, dynamic=seed % 3 == 2).steps[:LARGE_VERSIONS])
        except Exception as error:
            if "the number of pieces must be known" not in str(error):
                error.add_note("\n".join([f"seed {seed}:", *versions[0].lines, versions[0].returns]))
                raise
    assert compared >= 0.7 * count


def defined(function, *args):
    return run_passes(capture_call(function, args).graph, "simplify").defined_symbols()


def test_equal_masks_share_a_size_until_one_is_written():
    def written(x):
        mask = x > 0
        before = x[mask]
        mask[0] = True
        return before, x[mask]

    assert len(defined(lambda x: (x[x > 0] + x.exp()[x > 0], (x > 0).nonzero()), gk.ones(5))) == 1
    assert len(defined(written, gk.ones(5))) == 2
    with interpreted():
        assert [part.tolist() for part in gk.compile(written)(gk.tensor([-1, 2, -3]))] == [[2], [-1, 2]]


def test_a_loop_that_writes_a_mask_selects_anew():
    def function(x):
        mask, total = x > 0, x[x > 0].sum()

        def trip(total, row):
            total = total + x[mask].sum()
            mask.logical_not_()
            return total, ()

        return gk.scan(trip, total, x)[0]

    with interpreted():
        assert gk.compile(function)(gk.tensor([1, -10, 100])).item() == 3 * 101 - 10


def test_a_failed_check_names_its_line_and_changes_no_state():
    calls = gk.zeros(())

    @gk.compile
    def third(x):
        calls.add_(1)
        return x[x > 0][2]

    assert third(gk.arange(5)).item() == 3
    where = re.escape(str(line_of(third.__wrapped__, "return")))
    with pytest.raises(IndexError, match=f"needs u0 > 2, .* the number of selected elements is 1.*{where}"):
        third(gk.tensor([0, 0, 7, 0, 0]))
    assert calls.item() == 1


def test_a_view_of_an_argument_leaves_the_call_as_a_view():
    head, x = gk.compile(lambda x, t: x[1:t]), gk.zeros(6)[1:]
    with interpreted():
        for end in (3, 0, -1):
            head(x, gk.tensor(end)).add_(1)
    assert x.tolist() == [0, 2, 2, 1, 0]


def test_a_symbol_is_printed_by_its_name(capsys):
    def function(x):
        print(x[x > 0].shape, len(x[x > 0]) + 1)

    with interpreted():
        gk.compile(function)(gk.ones(3))
    assert capsys.readouterr().out == "gradkiln.Size([u0]) u0+1\n"


REFUSED = {
    "if": (lambda x, y: y if len(y) > 2 else x, "whether u0 > 2 is not known .* cond"),
    "equal shapes": (lambda x, y: x if x.shape == y.shape else y, "whether .* is not known .* cond"),
    "range": (lambda x, y: [x for _ in range(len(y))], "needs the size u0 as a fixed number"),
    "text": (lambda x, y: f"{y.shape} left", "needs the size u0 as a fixed number"),
    "iterating": (lambda x, y: list(y), "needs the size u0 as a fixed number"),
    "squeeze": (lambda x, y: y.nonzero().squeeze(), "name the dimensions to squeeze"),
    "split": (lambda x, y: y.split(2), "give split.. a list of sizes"),
    "chunk": (lambda x, y: y.chunk(2), "give split.. a list of sizes"),
    "is_contiguous": (lambda x, y: gk.stack([y, y]).T.is_contiguous(), "decides whether the elements are contiguous"),
    "a decision on a float": (lambda x, y: x if len(y) * 0.3 > 1 else y, "a number that follows from a size from data"),
    "a float as a result": (lambda x, y: len(y) / 2, "cannot leave the function; return a tensor"),
    "out of a loop": (lambda x, y: gk.scan(lambda c, row: (c, x[x > row]), (), x), "reduce it, or pad it"),
    "in a branch": (lambda x, y: gk.cond(x[0] > 0, lambda: y[0], lambda: x[0]), "only the branch or the loop"),
}


@pytest.mark.parametrize(("function", "advice"), REFUSED.values(), ids=REFUSED)
def test_what_needs_the_value_while_tracing_is_refused(function, advice):
    with pytest.raises(gk.CompileError, match=advice):
        gk.compile(lambda x: function(x, x[x > 0]))(gk.ones(5))


def test_a_division_by_a_count_of_zero_raises():
    scaled = gk.compile(lambda x: x * (1 / len(x[x > 0])))
    with interpreted():
        assert scaled(gk.ones(2)).tolist() == [0.5, 0.5]
        with pytest.raises(RuntimeError, match="has no finite result"):
            scaled(gk.zeros(2))


def test_unique_keeps_each_nan_and_has_no_derivative():
    x = gk.tensor([2, math.nan, 1, math.nan, 2], requires_grad=True)
    values, counts = x.unique(return_counts=True)
    assert_same((values, counts), (gk.tensor([1, 2, math.nan, math.nan]), gk.tensor([1, 2, 1, 1])))
    with pytest.raises(NotImplementedError, match="no derivative"):
        values.sum().backward()


@pytest.mark.parametrize(
    ("function", "numbers", "problem"),
    [
        (gk.bincount, [1, 2**63 - 1], "overflows"),
        (gk.repeat_interleave, [2**63 - 1, 2**63 - 1, 4], "overflows"),
        (lambda ends: gk.arange(ends[0], ends[1]), [2**63 - 1, 1 - 2**63], "cannot go"),
    ],
)
def test_a_size_that_wraps_around_raises(function, numbers, problem):
    for run in (function, gk.compile(function)):
        with interpreted(), pytest.raises(RuntimeError, match=problem):
            run(gk.tensor(numbers))
