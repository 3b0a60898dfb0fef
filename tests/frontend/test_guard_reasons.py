"""A guard that fails says what has changed, and what the call has found instead."""

import dataclasses
import functools
import gc
import random
import re
import types
import weakref

import numpy as np
import pytest
from following import X

import gradkiln as gk
from gradkiln._capture.entry import capture_call
from gradkiln._capture.guarding import guards, tensor_guards
from gradkiln._capture.guarding.finding import guard_answers
from gradkiln._capture.guarding.showing import show


def cause(function, first, second, change=lambda: None, **options):
    """Return the kind of guard that the second call fails, and the cause of its trace, without the line."""
    compiled = gk.compile(function, **options)
    compiled(*first)
    change()
    miss = compiled._cache.plans[0].call(function, second, {})
    text = miss.cause((function, second, {}))
    assert text.startswith(miss.reason)
    return type(miss.why), re.sub(r" \(see \S+\)", "", text)


def one():
    return 1


class Key:
    pass


class Row(list):
    pass


KEY, LIST = Key(), [1]
DATA = gk.zeros(8)
SHARED = "one object is now reached in two places that held different ones"
SIGNATURE = "a is no longer f32[2] with strides (1,), or a view has replaced a base; it is now"


def add_into(a, b):
    a.add_(b)


# The kind, a function, the arguments of two calls, and the cause.
BY_ARGUMENTS = [
    (guards.IsReadable, lambda a: len(a["k"]), [{"k": []}], [{}], "a['k'] is gone"),
    (guards.IsPresent, lambda a: "k" in a, [{"k": 1}], [{}], "a['k'] is gone"),
    (guards.IsAbsent, lambda a: KEY in a, [{}], [{KEY: 4}], "a[a Key] now exists; it is 4"),
    (guards.HasType, lambda a: len(a), [[1]], [{1: 2}], "a is no longer a list; it is now a dict of length 1"),
    (guards.HasValue, lambda a: a, [0.0], [-0.0], "a is no longer 0.0; it is now -0.0"),
    (guards.HasValue, lambda a: a["k"], [{"k": 1}], [{}], "a['k'] is no longer 1; it is now missing"),
    (guards.HasValue, lambda a: a, [None], [X], "a is no longer None; it is now a Tensor f32[2]"),
    (
        guards.IsObject,
        lambda a: a(1),
        [int],
        [str],
        "a is another object; it was the class int and is now the class str",
    ),
    (
        guards.IsAlias,
        lambda a, b: a + b,
        [LIST, LIST],
        [LIST, [2]],
        "b is no longer the same as a; it is now a list of length 1",
    ),
    (guards.AreDistinct, lambda a, b: a + b, [X, X + 1], [X, X], f"{SHARED}; it is a Tensor f32[2]"),
    (guards.AreDistinct, lambda a: sum(a), [Row([X, X + 1])], [Row([X, X])], f"{SHARED}; it is a Tensor f32[2]"),
    (guards.HasLength, lambda a: len(a), [[1]], [[1, 2]], "the length of a is no longer 1; it is now 2"),
    (guards.IsEmpty, lambda a: bool(a), [[]], [[1]], "a is no longer empty; its length is now 1"),
    (guards.IsNotEmpty, lambda a: bool(a), [[1]], [[]], "a is now empty"),
    (guards.LacksKeys, lambda a: [a.get(k) for k in "xy"], [{}], [{"y": 3}], "a['x'] or a['y'] now exists; 'y' is 3"),
    (
        guards.LacksKeys,
        lambda a: [a.get(k) for k in "wxyz"],
        [{}],
        [{"y": 3}],
        "a has a new entry that is looked for; 'y' is 3",
    ),
    (guards.HasElements, lambda a: sum(a), [[1, 2]], [[1, 2, 3]], "the length of a is no longer 2; it is now 3"),
    (
        guards.HasContents,
        lambda a: sum(a),
        [[1] * 9],
        [[1] * 8 + [2]],
        "the contents of a have changed; element 8 was 1 and is now 2",
    ),
    (
        guards.HasStrings,
        lambda a: list(a),
        [{"x": 1}],
        [{}],
        "the contents of a have changed; their number was 1 and is now 0",
    ),
    (
        guards.HasData,
        lambda a: a.sum(),
        [np.zeros(2)],
        [np.arange(2.0)],
        "the array a has changed; pass a tensor instead; element 1 was 0.0 and is now 1.0",
    ),
    (
        guards.HasData,
        lambda a: a.sum(),
        [np.zeros(2)],
        [np.zeros(3)],
        "the array a has changed; pass a tensor instead; it was float64[2] and is now float64[3]",
    ),
    (tensor_guards.HasSignature, lambda a: a + 1, [X], [gk.ones(3, 2)], f"{SIGNATURE} f32[3,2] with strides (2, 1)"),
    (tensor_guards.HasSignature, lambda a: a + 1, [X], [DATA[:2]], f"{SIGNATURE} f32[2] with strides (1,), a view"),
    (
        tensor_guards.HasRole,
        lambda a: a + 1,
        [X],
        [gk.ones(2, requires_grad=True)],
        "a.requires_grad or is_leaf has changed; it was without history and is now a leaf that requires grad",
    ),
    (
        tensor_guards.IsSameAddress,
        add_into,
        [DATA[:4], DATA[1:5]],
        [DATA[:4], DATA[3:7]],
        "b overlaps others in another way; it has moved by 8 bytes against them",
    ),
    (
        tensor_guards.AreApart,
        add_into,
        [DATA[:4], DATA[4:]],
        [DATA[:4], DATA[3:7]],
        "a tensor that is written now shares memory with another",
    ),
]


@pytest.mark.parametrize(("kind", "function", "first", "second", "expected"), BY_ARGUMENTS)
def test_other_arguments(kind, function, first, second, expected):
    assert cause(function, tuple(first), tuple(second)) == (kind, expected)


def test_a_mode():
    with gk.enable_grad():
        found = cause(one, (), (), lambda: gk.set_grad_enabled(False))
    assert found == (guards.HasMode, "the grad mode has changed; it was True and is now False")


def test_bulk_data():
    rows = [[1] for _ in range(1100)]

    def function(row):
        row[0] = 2
        return sum(other[0] for other in rows)

    assert cause(function, ([1],), (rows[5],)) == (guards.AreNoneOf, f"{SHARED}; it is a list of length 1")
    found = cause(function, ([1],), ([1],), rows[9].clear)
    assert found == (guards.InBulk, "the contents of rows have changed")


def test_a_generator():
    generator = random.Random(0)
    found = cause(lambda: generator.getstate()[1][-1], (), (), generator.random)
    assert found == (guards.IsUndrawn, "generator has been drawn from")


def test_a_cached_function_is_not_run_to_explain_a_miss():
    tables, runs = {1: [1], 2: [2]}, []

    @functools.lru_cache(maxsize=1)
    def table(key):
        runs.append(key)
        return tables[key]

    def change():
        tables[1] = [3]
        runs.clear()

    found = cause(lambda: table(1)[0] + table(2)[0], (), (), change)
    assert found == (guards.HasValue, "table(...)[0] is no longer 1")
    assert runs == [1, 2]  # the guards' own calls


@pytest.mark.parametrize(
    ("kind", "read", "rate", "expected"),
    [
        (guards.IsComputable, lambda rate: 1 / rate, 0, "arithmetic on group['lr'] now fails"),
        (guards.HasScalarType, abs, 0.5, "group['lr'] has another type; it is now 0.5"),
        (
            guards.HasScalarValue,
            lambda rate: len(str(rate)),
            3,
            "Python code depends on group['lr'], which has changed; what it saw was 2 and is now 3",
        ),
    ],
)
def test_a_setting(kind, read, rate, expected):
    group = gk.optim.SGD([gk.nn.Parameter(gk.ones(1))], lr=2).param_groups[0]
    assert cause(lambda: X * read(group["lr"]), (), (), lambda: group.update(lr=rate)) == (kind, expected)


def test_arithmetic_that_shares_its_operands_is_repeated_once_to_explain_a_miss():
    group = gk.optim.SGD([gk.nn.Parameter(gk.ones(1))], lr=4.0).param_groups[0]

    def newtons_root():
        root = group["lr"]
        for _ in range(50):
            root = (root + group["lr"] / root) / 2
        return X * float(str(root))

    _, text = cause(newtons_root, (), (), lambda: group.update(lr=9.0))
    assert text.endswith("what it saw was 2.0 and is now 3.0")


def test_a_setting_that_outgrows_a_float():
    group = gk.optim.SGD([gk.nn.Parameter(gk.ones(1))], lr=2).param_groups[0]
    found = cause(lambda: gk.nn.functional.leaky_relu(X, group["lr"]), (), (), lambda: group.update(lr=10**400))
    assert found == (guards.FitFloats, "a number no longer fits a float")


def test_a_hook():
    w = gk.ones(2, requires_grad=True)
    found = cause(lambda: gk.autograd.grad(w.sum(), w), (), (), lambda: w.register_hook(print))
    assert found == (tensor_guards.HasNoHooks, "w has a new hook")


def test_history_that_comes_to_lead_to_a_wanted_tensor():
    w, other = gk.ones(2, requires_grad=True), gk.ones(2, requires_grad=True)
    found = cause(lambda a: gk.autograd.grad((a * w).sum(), w), (other * 2,), (w * 2,))
    assert found == (tensor_guards.IsUnrelated, "the history of a has changed")


def test_another_view_of_a_tensor_that_gets_history():
    w = gk.ones(2, requires_grad=True)
    first, second, third = (gk.ones(4, requires_grad=True) * 1 for _ in range(3))
    found = cause(lambda a, b: a.mul_(w) + b, (first[:2], second[2:]), (third[:2], third[2:]))
    assert found == (tensor_guards.IsOnlyView, "another view of a is now used too")


def test_frozen_state():
    state = types.SimpleNamespace(w=gk.ones(2))
    for change, now in [
        (state.w.neg_, "it was written"),
        (lambda: setattr(state, "w", X), "it now lies in other memory"),
    ]:
        found = cause(lambda: state.w * 2, (), (), change, freeze=True)
        assert found == (tensor_guards.IsFrozen, f"the frozen state.w was written or replaced; {now}")


def test_a_question_is_not_asked_again_to_explain_a_miss():
    asked = []

    def question(number):
        asked.append(number)
        return len(asked) > 2

    # The watcher would undo the question's writes, so it is put to the trace from outside.
    capture = capture_call(one, ())
    capture.trace.ask(question, "the answer has changed")
    guard_answers(capture.guards)
    call = capture.link(lambda addresses, sizes: [])
    assert call(*capture.call) == 1
    assert call(*capture.call).cause(capture.call) == "the answer has changed" and len(asked) == 3


def test_a_miss_is_not_put_into_words_if_another_trace_fits(monkeypatch):
    function = gk.compile(lambda x, scale: x * scale)
    function(X, 1), function(X, 2)
    monkeypatch.delattr(guards, "show")
    assert [function(X, scale)[0].item() for scale in (1, 2, 1)] == [1, 2, 1]


def test_showing_a_value_runs_no_code_of_the_users():
    def refuse(*args):
        raise AssertionError

    entries = dict.fromkeys(("__repr__", "__str__", "__len__", "__iter__", "__getattribute__"), refuse)
    meta = type("Meta", (type,), {"__name__": property(refuse)})
    odd = [meta("Odd", (base,), entries)(*args) for base, *args in [(object,), (list,), (float,), (np.float64, 1)]]
    assert list(map(show, odd)) == ["an Odd", "an Odd of length 0", "an Odd", "an Odd"]
    assert show((1, odd[0])) == "a tuple of length 2" and show(10**5000) == "an int"
    assert len(show("x" * 1000)) < 40 and len(show(tuple(range(1000)))) < 40


def test_an_explanation_keeps_no_object_alive():
    @dataclasses.dataclass
    class Batch:
        x: object

    function = gk.compile(lambda batch: batch.x * 2)
    batches = [Batch(gk.ones(2)), Batch(gk.ones(3))]
    references = [weakref.ref(obj) for batch in batches for obj in (batch, batch.x)]
    while batches:
        function(batches.pop())
    gc.collect()
    assert "it is now f32[2]" in gk.debug.explain(function).traces[1].cause
    assert [reference() for reference in references] == [None] * 4
