"""Code that could tell a varying number's stand-in from the number, or would keep it, does as in eager mode."""

import contextlib
import io
import itertools
import json
import sched
import subprocess
import sys
import typing
from collections import OrderedDict, deque

import numpy as np
import pytest

import gradkiln as gk

NUMBERS = (1, 3, 2, 0, 1.5, 2.5, 0.5)
DEFAULT, PAIR = NUMBERS[-1], (2, 1)


def checked(function, numbers=NUMBERS, dynamic=None):
    compiled = gk.compile(function, dynamic=dynamic)
    for number in numbers:
        assert repr(compiled(number)) == repr(function(number)), number
    return gk.debug.explain(compiled).traces


def unless_raising(function, error=TypeError):
    def attempt(k):
        try:
            return function(k)
        except error:
            return "raised"

    return attempt


ASKING_THE_TYPE = {
    "hasattr": lambda k: [hasattr(k, name) for name in ("value", "dim", "__array__", "__index__", "__len__")],
    "getattr": lambda k: (getattr(k, "value", k), getattr(k, "dim", "none")),
    "attribute": unless_raising(lambda k: k.value, AttributeError),
    "protocol": lambda k: isinstance(k, typing.SupportsIndex),
    "iter": unless_raising(iter),
    "len": unless_raising(len),
    "loop": unless_raising(lambda k: [item + 1 for item in k]),
    "subscript": unless_raising(lambda k: k[0]),
    "groupby": lambda k: [kind for kind, _ in itertools.groupby([k, 1, 0.5], key=type)],
    "is None": lambda k: k is None,
}


@pytest.mark.parametrize("function", ASKING_THE_TYPE.values(), ids=ASKING_THE_TYPE)
def test_a_question_about_the_type_fixes_nothing(function):
    traces = checked(function, dynamic=True)
    assert [(trace.facts, trace.failure) for trace in traces] == [((), "")] * 2


def printed(k):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        print(k, f"{k}")
    return text.getvalue()


TELLING = {
    "is": lambda k: (k is DEFAULT, k is PAIR[0]),
    "methods of numbers": lambda k: ((1).__add__(k), (2.0).__lt__(k), type(k).__neg__(k)),
    "json": lambda k: json.dumps(OrderedDict(k=k), default=str),
    "redirected output": printed,
}


@pytest.mark.parametrize("function", TELLING.values(), ids=TELLING)
def test_what_could_tell_gets_the_number(function):
    assert not any(trace.failure for trace in checked(function))


def test_a_tuple_keeps_its_identity():
    checked(lambda pair: pair is PAIR, [(1, 5), PAIR, (3, 0)], dynamic=True)


class Position:
    def __init__(self, index):
        self.index = index

    def __index__(self):
        return self.index


REJECTING = {
    "deque": lambda k: deque("abc", maxlen=k).maxlen,
    "permutations": lambda k: len(list(itertools.permutations("abc", k))),
    "pow": lambda k: pow(2, k, 5),
    "__index__": lambda k: "abcd"[Position(k)],
}


@pytest.mark.parametrize("function", REJECTING.values(), ids=REJECTING)
def test_a_caught_rejection_of_a_stand_in_has_the_call_traced_again(function):
    assert "test_plain_numbers.py" in checked(unless_raising(function), (1, 3, 2))[-1].failure


def in_array(k):
    array = np.empty(1, object)
    array[0] = k
    return array


def in_event(k):
    scheduler = sched.scheduler()
    scheduler.enterabs(k, 0, print)
    return scheduler


KEEPING = {
    "array": (in_array, lambda array: array[0]),
    "exception": (lambda k: ValueError(k), lambda error: error.args[0]),
    "class": (lambda k: type("Options", (), {"k": k}), lambda cls: cls.k),
    "library's object": (in_event, lambda scheduler: scheduler.queue[0].time),
}


@pytest.mark.parametrize(("keep", "take"), KEEPING.values(), ids=KEEPING)
def test_no_stand_in_leaves_within_an_object(keep, take):
    compiled = gk.compile(keep)
    for number in (0.5, 1.5, 2.5):
        taken = take(compiled(number))
        assert (type(taken), taken) == (float, number)


def test_an_integer_too_long_to_print():
    checked(lambda k: k % 7, (10**5000, 10**5000 + 1, 3))
    checked(lambda k: k % 10**5000, (2, 3, 4))


def test_a_loop_that_keeps_asking_fixes_the_number():
    def total(n):
        result = count = 0
        while count < n:
            result, count = result + count * n, count + 1
        return result

    (trace,) = checked(total, [500], dynamic=True)
    assert len(trace.facts) < 40 and not trace.failure


def test_a_float32_trace_does_not_import_bfloat16():
    program = "import sys, numpy, gradkiln as gk; gk.compile(lambda a: gk.tensor(a) + 1, dynamic=True)"
    subprocess.run(
        [sys.executable, "-c", f"{program}(numpy.ones(3, 'f4')); assert 'ml_dtypes' not in sys.modules"], check=True
    )
