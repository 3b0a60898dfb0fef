"""Sizes that come from data: one trace serves every count, and gives PyTorch's results, gradients and errors."""

import pytest
from comparing import assert_same, outcome, tensors_in
from hardening import size_reports
from selection_table import MASKS, PROGRAMS, WITH_CONTROL_FLOW, arguments

import gradkiln as gk

ALL = PROGRAMS | WITH_CONTROL_FLOW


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
@pytest.mark.parametrize("name", ALL)
def test_gradients_leave_a_call_whose_own_sizes_vary_too(name):
    compiled = gk.compile(ALL[name], dynamic=True)
    for mask in (*MASKS, "0110", "110111011"):
        got, want = (observed(with_gradients(program), gk, mask) for program in (compiled, ALL[name]))
        assert_same(got, want, where=mask)
    assert [report.failure for report in size_reports(compiled) if report.failure] == []
