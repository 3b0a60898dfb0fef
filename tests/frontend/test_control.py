"""`cond`, `while_loop` and `scan`: compiled against eager, and eager against PyTorch."""

import functools

import pytest
from comparing import assert_same
from control_cases import CASES, run
from hardening import interpreted

import gradkiln as gk


@functools.cache
def eager(name):
    return run(CASES[name], lambda function: function)


@pytest.mark.parametrize("name", CASES)
def test_a_trace_does_what_eager_mode_does(name):
    with interpreted():
        assert_same(run(CASES[name], gk.compile), eager(name))
