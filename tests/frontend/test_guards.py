"""A compiled function never uses a stale value, and does not retrace for what it has not read."""

import argparse
import collections
import contextvars
import dataclasses
import enum
import functools
import gc
import math
import os
import sys
import threading
import types
import weakref

import numpy as np
import pytest
from comparing import assert_same
from following import X, assert_follows, setting

import gradkiln as gk

# A change must get past the shortcut first, and then be noticed by the guards.
pytestmark = pytest.mark.usefixtures("prompt_shortcuts")
SCALE = 2


def test_a_global_of_a_function_that_is_called(monkeypatch):
    def helper():
        return SCALE * abs(-1)

    changes = [("SCALE", 3), ("abs", lambda number: 5)]
    assert_follows(lambda x: x * helper(), *(functools.partial(monkeypatch.setitem, globals(), *c) for c in changes))


@dataclasses.dataclass
class Plain:
    value: float = 1


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float = 1


@pytest.mark.parametrize(
    "make", [Plain, Slotted, types.SimpleNamespace, argparse.Namespace, lambda value: types.ModuleType("m")]
)
@pytest.mark.parametrize(
    "read", [lambda o: o.value, lambda o: getattr(o, "value", 0), lambda o: getattr(o, "VALUE".lower())]
)
def test_an_attribute(make, read):
    holder = make(value=1)
    holder.value = 1
    nested = {"list": [(holder,)]}
    assert_follows(lambda x: x * read(nested["list"][0][0]), setting(holder, "value", 2.5))


def test_class_attributes_properties_and_methods():
    class Base:
        factor = 2

        @property
        def doubled(self):
            return self.factor * 2

        def scale(self, x):
            return x * self.doubled

    class Derived(Base):
        pass

    thing = Derived()
    assert_follows(
        lambda x: thing.scale(x),
        setting(Base, "factor", 3),
        setting(Derived, "factor", 4),
        setting(thing, "factor", 5),
        setting(Base, "scale", lambda self, x: -x),
        setting(thing, "scale", lambda x: x * 7),
    )


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, collections.UserDict, collections.Counter])
def test_the_contents_of_a_mapping(kind):
    table = kind({"a": 1})
    function = lambda x: x * table["a"] + table.get("b", 0)  # noqa: E731
    assert_follows(function, lambda: table.update({"a": 2}), lambda: table.update({"b": 3}), lambda: table.pop("b"))


@pytest.mark.parametrize("make", [list, collections.deque, np.array, bytearray])
@pytest.mark.parametrize("length", [2, 50])
def test_the_contents_of_a_sequence(make, length):
    numbers = make(range(length))
    assert_follows(lambda x: x * int(sum(numbers)), lambda: numbers.__setitem__(1, 9))


def test_a_set_an_enum_and_the_environment(monkeypatch):
    class Mode(enum.Enum):
        A, B = 1, 2

    members, config = {1}, Plain(Mode.A)
    assert_follows(
        lambda x: x * (2 in members) + config.value.value * 10 + int(os.environ.get("GRADKILN_TEST_VALUE", "0")),
        lambda: members.add(2),
        setting(config, "value", Mode.B),
        lambda: monkeypatch.setenv("GRADKILN_TEST_VALUE", "100"),
    )


def test_values_behind_decorators_partials_and_defaults():
    config = [1, 1]

    @gk.no_grad()
    def inner(x, table, default=config):
        return x * table[0] * default[1]

    partial = functools.partial(gk.compile(inner), table=config)
    assert_follows(lambda x: partial(x), lambda: config.__setitem__(0, 2), lambda: config.__setitem__(1, 3))


def test_values_that_the_standard_library_holds(monkeypatch):
    local, variable, target = threading.local(), contextvars.ContextVar("variable", default=1), Plain()
    local.value, reference = 1, weakref.ref(target)

    def function(x):
        return x * local.value * variable.get() * reference().value * int(os.getenv("GRADKILN_TEST_VALUE", "1"))

    assert_follows(
        function,
        setting(local, "value", 2),
        lambda: variable.set(3),
        setting(target, "value", 5),
        lambda: monkeypatch.setenv("GRADKILN_TEST_VALUE", "7"),
    )


def test_values_that_are_named_by_text(monkeypatch):
    config = Plain()
    assert_follows(
        lambda x: x * globals()["scale".upper()] * float("{0.value}".format(config)),  # noqa: UP030, UP032
        lambda: monkeypatch.setitem(globals(), "SCALE", 3),
        setting(config, "value", 2),
    )


@pytest.mark.parametrize("collector", [gc.unfreeze, gc.freeze], ids=["plain", "frozen"])
def test_a_closure_that_only_a_library_holds(collector, request):
    factor = [1]
    scale = functools.singledispatch(lambda x: x)
    scale.register(gk.Tensor, lambda x: x * factor[0])
    request.addfinalizer(gc.unfreeze)
    collector()
    assert_follows(lambda x: scale(x), lambda: factor.__setitem__(0, 2))


def test_arguments_that_are_told_apart_by_id_or_name():
    a, b = gk.ones(1), gk.ones(1)
    table, by_name = {id(a): 2, id(b): 3}, gk.compile(lambda t: t.name)
    by_id = gk.compile(lambda t: t * table[id(t)])
    assert [by_id(t).item() for t in (a, b, a)] == [2, 3, 2]
    assert [by_name(t) for t in (a, b, a)] == [a.name, b.name, a.name]


def test_a_cached_function_runs_eagerly_once():
    table = functools.cache(lambda size: gk.arange(float(size)))
    assert gk.compile(lambda x: x + table(2))(X).tolist() == [1, 2]
    assert table(2).tolist() == [0, 1]


def test_a_plain_attribute_of_a_compiled_module():
    class Scale(gk.nn.Module):
        factor = 2

        def forward(self, x):
            return x * self.factor

    compiled = gk.compile(Scale())
    results = [compiled(X)[0].item()]
    for factor in (3, 4):
        compiled.factor = factor
        results.append(compiled(X)[0].item())
    assert results == [2, 3, 4]


def test_frozen_state_can_be_rebound():
    holder = Plain(gk.ones(2))
    function = gk.compile(lambda x: x * holder.value, freeze=True)
    function(X)
    holder.value = gk.full((2,), 3.0)
    assert function(X).tolist() == [3, 3]


def test_a_module_that_is_imported_inside(tmp_path, monkeypatch):
    (tmp_path / "late_settings.py").write_text("import gradkiln as gk\nscale = 2\nshift = gk.ones(2)\n")
    monkeypatch.syspath_prepend(tmp_path)

    @gk.compile
    def function(x):
        import late_settings

        return x * late_settings.scale + late_settings.shift

    assert function(X).tolist() == [3, 3]
    sys.modules["late_settings"].scale = 5
    assert function(X).tolist() == [6, 6]
    del sys.modules["late_settings"]


def test_zeros_of_every_kind_differ():
    describe, kinds = gk.compile(lambda value: repr(value)), (0, 0.0, -0.0, False, None, "0", np.float32(0), math.nan)
    assert [describe(value) for value in kinds * 2] == [repr(value) for value in kinds * 2]
    assert len(gk.debug.retrace_reasons(describe)) == len(kinds) - 1


def test_whether_two_places_hold_one_object():
    a, b = [], []
    same = gk.compile(lambda first, second: first is second)
    assert [same(a, b), same(a, a), same(b, a), same(b, b)] == [False, True, False, True]


def test_fresh_but_alike_arguments_and_unread_state_do_not_retrace():
    model = gk.nn.Linear(2, 2)
    function = gk.compile(lambda batch, activation: activation(model(batch["x"])) * batch["options"].value)
    for number in range(4):
        model.epoch, model.history = number, [0.5] * number
        function({"x": gk.randn(3, 2), "options": Plain(2)}, activation=lambda y: y.tanh())
    assert gk.debug.retrace_reasons(function) == []


def test_overlapping_slices_that_are_only_read_share_a_trace():
    data, function = gk.arange(20.0), gk.compile(lambda a, b: a * b)
    for start, shift in ((0, 1), (5, 2), (3, 10), (2, 0)):
        a, b = data[start : start + 4], data[start + shift : start + shift + 4]
        assert_same(function(a, b), a * b)
    assert gk.debug.retrace_reasons(function) == []


def test_overlap_is_found_by_address_even_through_numpy():
    def function(a, b):
        a.add_(1)
        return b * 1

    compiled, array = gk.compile(function), np.zeros(6, np.float32)
    assert compiled(gk.from_numpy(array[:3]), gk.from_numpy(array[3:])).tolist() == [0, 0, 0]
    assert compiled(gk.from_numpy(array[:3]), gk.from_numpy(array[2:5])).tolist() == [2, 0, 0]


def test_the_reason_names_what_changed():
    model = gk.nn.Sequential(gk.nn.LeakyReLU(0.5))
    compiled = gk.compile(model)
    compiled(X)
    compiled(gk.ones(3))
    model[0].negative_slope = 0.25
    compiled(gk.ones(3))
    shape, slope = gk.debug.retrace_reasons(compiled)
    assert shape.startswith("input is no longer f32[2]") and slope == "self.0.negative_slope is no longer 0.5"


def test_a_counter_in_python_stays_right_and_warns():
    state = Plain(0)

    @gk.compile
    def count(x):
        state.value += 1
        return x * state.value

    with pytest.warns(gk.RetraceWarning, match=r"state.value is no longer \d+. Keep a value that changes in a tensor"):
        assert [count(X)[0].item() for _ in range(10)] == list(range(1, 11))


def test_a_hook_added_later_is_seen():
    w = gk.ones(2, requires_grad=True)
    gradient = gk.compile(lambda x: gk.autograd.grad((w * x).sum(), w)[0])
    assert gradient(X).tolist() == [1, 1]
    with w.register_hook(lambda grad: grad * 3):
        assert gradient(X).tolist() == [3, 3]
    assert gradient(X).tolist() == [1, 1]


def test_frozen_state_is_constant_until_gradkiln_writes_it():
    model = gk.nn.Linear(2, 2).requires_grad_(False)
    model.register_buffer("calls", gk.zeros(()))
    function = gk.compile(lambda x: model(x) * 2 + model.bias.exp() + model.calls.add_(1) * 0, freeze=True)
    for change in (lambda: None, lambda: model.bias.add_(1), lambda: model.load_state_dict(model.state_dict())):
        change()
        for x in (X, X * 3):
            assert_same(function(x), model(x) * 2 + model.bias.exp())
    assert len(reasons := gk.debug.retrace_reasons(function)) == 2 and "frozen" in reasons[0]
    assert model.calls.item() == 6


def test_a_long_deque_can_be_reached():
    recent = collections.deque([2.0], maxlen=1000)
    assert gk.compile(lambda x: x * recent[0])(gk.ones(1)).item() == 2


def test_modules_that_come_to_share_a_table_see_each_others_writes():
    a, b = gk.nn.Module(), gk.nn.Module()
    a.register_buffer("h", gk.zeros(1)), b.register_buffer("h", gk.zeros(1))

    @gk.compile
    def step():
        a.h = a.h + 1
        return b.h + 0

    assert step().item() == 0
    b._buffers = a._buffers
    assert step().item() == 2


def test_a_write_that_is_taken_back_shows_in_an_object_that_turns_out_to_be_the_same():
    @gk.compile
    def function(a, b):
        before, a.value = a.value, 5
        seen, a.value = b.value, before
        return seen

    assert [function(Plain(), Plain()), function(*[Plain()] * 2)] == [1, 5]


@pytest.mark.parametrize("value", ["same", (1, 2), ("same", (3,))])
def test_a_write_that_once_changed_nothing_is_made_when_it_would(value):
    function = gk.compile(lambda batch: batch.update(entry=value))
    for batch in ({"entry": value}, {"entry": value + value}):
        function(batch)
        assert batch == {"entry": value}


def test_a_tuple_that_is_only_passed_on_is_this_calls():
    second, literal = gk.compile(lambda a, b: b), gk.compile(lambda a: ())
    assert [second(pair := ([], []), pair), second(pair, (1, 2))] == [pair, (1, 2)]
    assert [literal(()), literal((1,))] == [(), ()]


def test_a_setting_that_the_call_replaces_is_not_taken_from_before_it():
    group = gk.optim.SGD([gk.nn.Parameter(gk.ones(1))], lr=1.0).param_groups[0]
    function = gk.compile(lambda x: (group.update([("lr", 0.5)]), x * group["lr"])[1])
    assert function(X).tolist() == [0.5, 0.5] and group["lr"] == 0.5
