"""Functions of `math` keep an optimizer's settings symbolic, and `math` itself is left alone."""

import functools
import math
import sys
from math import cos

import pytest

import gradkiln as gk
from gradkiln._capture.recording.scalars import _STAND_INS

FORMULAS = {
    "sqrt": lambda lr: math.sqrt(lr),
    "exp and log": lambda lr: math.exp(-lr) + math.log(lr) + math.log(lr, 2),
    "pow": lambda lr: math.pow(lr, 2) + math.pow(0.5, lr),
    "nested": lambda lr: math.sin(math.cos(lr)),
    "imported": lambda lr: cos(lr),
    "unpacked": lambda lr: math.pow(*[lr, 3]),
    "in a variable": lambda lr, function=math.exp: function(lr),
}


def group_of(lr):
    return gk.optim.SGD([gk.nn.Parameter(gk.ones(1))], lr).param_groups[0]


@pytest.mark.parametrize("name", FORMULAS)
def test_a_new_setting_needs_no_new_trace(name):
    group, formula = group_of(0.1), FORMULAS[name]
    function = gk.compile(lambda x: x * formula(group["lr"]))
    for group["lr"] in (0.1, 0.2, 0.7):
        assert function(gk.ones((), dtype=gk.float64)).item() == formula(group["lr"])
    assert gk.debug.retrace_reasons(function) == []


def test_any_other_use_fixes_the_setting():
    group = group_of(0.1)
    function = gk.compile(lambda x: x * (math.tan(group["lr"]) + sum(map(math.exp, [group["lr"]]))))
    for group["lr"] in (0.1, 0.2):
        assert function(gk.ones((), dtype=gk.float64)).item() == math.tan(group["lr"]) + math.exp(group["lr"])


def test_a_domain_error_is_raised_as_it_is_eagerly():
    group = group_of(0.1)
    with pytest.raises(ValueError, match=r"domain|nonnegative"):
        gk.compile(lambda: math.sqrt(-group["lr"]))()


def test_a_trace_does_not_patch_math():
    group, before, seen = group_of(0.1), dict(vars(math)), []
    look = functools.cache(lambda: seen.append(dict(vars(math))))
    gk.compile(lambda x: (x * math.sqrt(group["lr"]), look()))(gk.ones(1))
    assert seen == [before]


def test_calling_a_stand_in_keeps_reference_counts_exact():
    group, functions = group_of(0.1), (math.sqrt, _STAND_INS[id(math.sqrt)])

    def roots(sqrt=math.sqrt):
        for _ in range(200):
            math.sqrt(group["lr"]), sqrt(group["lr"]), sqrt(*[group["lr"]])

    function = gk.compile(roots)
    before = list(map(sys.getrefcount, functions))
    function()
    # The trace's guards hold a few.
    assert all(0 <= now - then < 20 for now, then in zip(map(sys.getrefcount, functions), before, strict=True))
