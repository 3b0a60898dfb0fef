"""Each of the cases: compiled, under every check, against eager; and eager against PyTorch."""

import pytest
from cases import aliasing, edges, errors, gradients, numerics, ranges, state
from comparing import assert_same
from hardening import hardened

import gradkiln as gk

FAMILIES = aliasing, edges, errors, gradients, numerics, ranges, state
CASES = [case for family in FAMILIES for name, case in vars(family).items() if name.startswith("case_")]
pytestmark = pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__.removeprefix("case_"))


def eager(function):
    return function


@pytest.mark.table
def test_compiled_equals_eager(case):
    runs = gk.debug.counters()["runs"]
    with hardened():
        assert_same(case(gk, gk.compile), case(gk, eager))
    assert gk.debug.counters()["runs"] > runs


def test_eager_equals_pytorch(case):
    torch = pytest.importorskip("torch")
    assert_same(case(gk, eager), case(torch, eager))
