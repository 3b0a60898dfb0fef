"""A call checks what the trace has read, and no more."""

import collections
import inspect
import types

import numpy as np
import pytest
from following import X, assert_follows

import gradkiln as gk


def guard_lines(function):
    (plan,) = function._cache.plans
    return max(line or 0 for _, _, line in inspect.unwrap(plan.call).__code__.co_lines())


@pytest.mark.parametrize("pair", [tuple, list])
@pytest.mark.parametrize(
    "read", [len, lambda s: s[7][0] + s[-1][1], lambda s: len(s[:3]), bool, lambda s: len(gk.utils.data.DataLoader(s))]
)
def test_a_long_list_costs_what_is_read_of_it(pair, read):
    samples = [pair((n, n)) for n in range(300_000)]
    function = gk.compile(lambda x: x * read(samples))
    assert function(X)[0].item() == read(samples) and guard_lines(function) < 300
    samples[100] = None
    assert function(X)[0].item() == read(samples) and gk.debug.retrace_reasons(function) == []
    samples.append(pair((0, 1)))
    assert function(X)[0].item() == read(samples)


@pytest.mark.parametrize("pair", [tuple, list, lambda pair: dict(enumerate(pair))])
def test_a_long_list_that_is_read_whole_is_checked_by_a_loop(pair):
    samples = [pair((n, 1)) for n in range(2000)]
    function = lambda x: x * sum(sample[1] for sample in samples)  # noqa: E731
    changes = [lambda: samples.__setitem__(1500, pair((0, 5))), samples.pop]
    assert_follows(function, *changes, *([] if pair is tuple else [lambda: samples[900].__setitem__(1, 9)]))
    (compiled := gk.compile(function))(X)
    assert guard_lines(compiled) < 100


def test_a_call_has_variables_only_for_what_it_still_needs():
    function = gk.compile(gk.no_grad(gk.nn.Sequential(*(gk.nn.Linear(2, 2) for _ in range(60)))))
    function(X)
    # A layer needs one for itself, and for each parameter one for the tensor and one for its address.
    assert inspect.unwrap(function._cache.plans[0].call).__code__.co_nlocals < 7 * 60


def test_a_list_within_a_long_one_is_told_from_one_that_is_written():
    rows = [[1] for _ in range(2000)]

    @gk.compile
    def function(row):
        row[0] = 2
        return sum(other[0] for other in rows)

    assert [function([1]), function(rows[5])] == [2000, 2001]


def test_the_shape_of_a_huge_array_can_be_read_but_not_its_data():
    data = np.zeros((1 << 14, 1 << 13), np.uint8)
    assert gk.compile(lambda x: x * len(data) / data.shape[1])(X).tolist() == [2, 2]
    with pytest.raises(gk.CompileError, match="data is an array of over 64 MiB"):
        gk.compile(lambda x: x * data[0, 0])(X)


def test_zero_grad_does_not_depend_on_the_optimizers_state():
    model = gk.nn.Linear(2, 1)
    optimizer = gk.optim.SGD(model.parameters(), lr=0.1)

    @gk.compile
    def closure():
        optimizer.zero_grad()
        model(X).sum().backward()

    for _ in range(4):
        closure()
        optimizer.state[model.bias].setdefault("history", []).append(model.bias.grad.clone())
    assert gk.debug.retrace_reasons(closure) == []


def _forward(x, **ignored):
    return x * 2


@pytest.mark.parametrize(
    "read",
    [
        lambda batch: batch["x"] * 2,
        lambda batch: batch.pop("x") * 2,
        lambda batch: _forward(**batch),
        lambda batch: {k: v.float() for k, v in batch.items() if isinstance(v, gk.Tensor)}["x"] * 2,
        lambda batch: batch["x"] * 2 if "name" in batch and sorted(batch)[0] == "name" else None,
    ],
)
def test_unread_strings_in_a_batch_need_no_new_trace(read):
    function = gk.compile(read)
    for number in range(4):
        assert function({"x": X, "name": f"image{number}.png", "tags": [str(number)] * 3}).tolist() == [2, 2]
    assert gk.debug.retrace_reasons(function) == []


def test_a_string_that_is_returned_or_kept_is_this_calls():
    kept = types.SimpleNamespace()
    keep, give = gk.compile(lambda batch: setattr(kept, "name", batch["name"])), gk.compile(lambda name: [name])
    for name in ("first", "second"):
        keep({"name": name})
        assert kept.name == name and give(name) == [name]


@pytest.mark.parametrize("kind", [list, collections.deque])
def test_appending_needs_no_new_trace(kind):
    losses = kind()
    function = gk.compile(lambda x: losses.append(x.sum()))
    for number in range(4):
        function(X * number)
    assert [loss.item() for loss in losses] == [0, 2, 4, 6] and gk.debug.retrace_reasons(function) == []


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
def test_the_order_of_keys_is_as_eager_mode_leaves_it(kind, jit):
    table = kind(a=1, b=2, c=3)

    def function(fails):
        table["new"] = table.pop("b")
        table["b"], table["a"] = 5, table.pop("a")
        if fails:
            raise ValueError

    if jit is gk.compile:
        with pytest.raises(ValueError):
            jit(function)(True)
        assert list(table.items()) == [("a", 1), ("b", 2), ("c", 3)]
    jit(function)(False)
    assert list(table.items()) == [("c", 3), ("new", 2), ("b", 5), ("a", 1)]


def test_keys_that_were_there_when_traced_come_in_the_order_of_their_writes():
    table = {"a": 0, "b": 0}
    function = gk.compile(lambda: table.update(b=1, a=2))
    function()
    table.clear()
    function()
    assert list(table.items()) == [("b", 1), ("a", 2)]


def test_new_but_equal_rows_need_no_new_trace():
    function = gk.compile(lambda rows: gk.tensor(rows).sum())
    assert [function([[n, 1] for n in range(500)]).item() for _ in range(3)] == [125_250] * 3
    assert gk.debug.retrace_reasons(function) == []
