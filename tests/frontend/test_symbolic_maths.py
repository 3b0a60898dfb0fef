"""Functions of `math` keep an optimizer's settings symbolic, and `math` itself is left alone."""

import contextlib
import functools
import itertools
import math
import operator
import sys
from math import cos

import pytest

import gradkiln as gk
from gradkiln._capture.recording.scalars.stand_ins import _STAND_INS

POWER_OF_TWO = functools.partial(math.pow, 2)
FORMULAS = {
    "sqrt": lambda lr: math.sqrt(lr),
    "exp and log": lambda lr: math.exp(-lr) + math.log(lr) + math.log(lr, 2),
    "pow": lambda lr: math.pow(lr, 2) + math.pow(0.5, lr),
    "nested": lambda lr: math.sin(math.cos(lr)),
    "imported": lambda lr: cos(lr),
    "unpacked": lambda lr: math.pow(*[lr, 3]),
    "in a variable": lambda lr, function=math.exp: function(lr),
    "from a generator": lambda lr: math.pow(*(x for x in (lr, 3))),
    "mapped": lambda lr: operator.add(*map(math.sqrt, [lr, 4])),
    "mapped by unpacking": lambda lr: next(map(*(math.sqrt, [lr]))),
    "partial": lambda lr: functools.partial(math.pow, 2)(lr) + functools.partial(math.pow, lr)(2),
    "a partial from outside, mapped": lambda lr: next(map(POWER_OF_TWO, [lr])),
    "reduced": lambda lr: functools.reduce(math.pow, [lr, 2, 3]),
    "starmap": lambda lr: next(itertools.starmap(math.pow, [(lr, 2)])),
    "accumulated": lambda lr: list(itertools.accumulate([lr, 2], math.pow))[1],
    "operator.call": lambda lr: operator.call(math.sqrt, lr),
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


@pytest.mark.parametrize("name", ["sqrt", "mapped", "partial"])
def test_an_artifact_follows_a_new_setting(name, tmp_path):
    optimizer = gk.optim.SGD([gk.nn.Parameter(gk.ones(1))], 0.1)
    formula, x = FORMULAS[name], gk.ones((), dtype=gk.float64)

    def step(x):
        optimizer.step()
        return x * formula(optimizer.param_groups[0]["lr"])

    gk.aot.export(step, (x,), tmp_path / "model.gk")
    program = gk.aot.load(tmp_path / "model.gk")
    program.set_learning_rate(0.7)
    assert program(x).item() == pytest.approx(formula(0.7), rel=1e-14)


def test_any_other_use_fixes_the_setting():
    group = group_of(0.1)
    function = gk.compile(lambda x: x * (math.tan(group["lr"]) + sum(map(math.erf, [group["lr"]]))))
    for group["lr"] in (0.1, 0.2):
        assert function(gk.ones((), dtype=gk.float64)).item() == math.tan(group["lr"]) + math.erf(group["lr"])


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
            math.sqrt(group["lr"]), sqrt(group["lr"]), sqrt(*[group["lr"]]), list(map(sqrt, [group["lr"], 2]))
            with contextlib.suppress(ValueError):
                sqrt(-group["lr"])

    function = gk.compile(roots)
    before = list(map(sys.getrefcount, functions))
    function()
    # The trace's guards hold a few.
    assert all(0 <= now - then < 20 for now, then in zip(map(sys.getrefcount, functions), before, strict=True))
