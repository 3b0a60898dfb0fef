"""Which guards a call gets, and that merging and writing them keeps their meaning."""

import collections
import inspect
import itertools
import types

import pytest
from following import X, assert_follows, setting

import gradkiln as gk
from gradkiln._capture.entry import capture_call
from gradkiln._capture.guarding import guards
from gradkiln._capture.guarding.merging import merge
from gradkiln._capture.guarding.miss import Miss
from gradkiln._capture.guarding.script import Script
from gradkiln._capture.guarding.sources import ARGS, Attribute, Constant, Element, Item
from gradkiln._capture.guarding.writing import guarded_function


def about(name, found):
    return [guard for guard in found if guard.path.startswith(name)]


def kinds(found):
    return [(type(guard).__name__, guard.path) for guard in found]


def test_the_guards_of_a_small_function():
    def function(x, config):
        return x * config["scale"] * len(config["layers"]) + config.get("shift", 0)

    capture = capture_call(function, (X, {"scale": 2.0, "layers": [1, 2], "unread": 3}))
    found = merge(capture.guards.all())
    assert kinds(about("x", found)) == [("HasType", "x"), ("HasSignature", "x"), ("HasRole", "x")]
    assert kinds(about("config", found)) == [
        ("HasType", "config"),
        ("LacksKeys", "config"),
        ("HasValue", "config['scale']"),
        ("IsReadable", "config['layers']"),
        ("HasType", "config['layers']"),
        ("HasLength", "config['layers']"),
    ]
    (scale,) = about("config['scale']", found)
    match scale.source:
        case Item(Element(root, 1), Constant("scale")):
            assert root is ARGS and scale.value == 2.0
        case other:
            pytest.fail(f"the source is {other}")
    assert scale.line[:2] == (__file__, function.__code__.co_firstlineno + 1)


def test_each_source_leads_to_what_the_trace_saw():
    model = gk.nn.Sequential(gk.nn.Linear(2, 2), gk.nn.ReLU())
    optimizer = gk.optim.Adam(model.parameters())

    def step(batch, *, weight):
        (model(batch["x"]).sum() * weight[0]).backward()
        optimizer.step()

    capture = capture_call(step, ({"x": X},), {"weight": collections.deque([2])})
    assert len(capture.guards.seen) > 30
    assert all(source.read(capture.call) is obj for source, obj in capture.guards.seen.items())


def test_a_model_looks_for_absent_attributes_once_in_each_layer():
    layer = gk.nn.Linear(2, 2)
    found = capture_call(lambda x: layer(x), (X,)).guards.all()
    before, (after,) = (
        [g for g in part if type(g) is guards.LacksKeys and g.path == "layer"] for part in (found, merge(found))
    )
    assert len(before) > 3 and after.keys == tuple(guard.keys[0] for guard in before)


def test_a_constant_that_is_handed_out_twice_is_checked_once():
    found = capture_call(lambda name, shape: [name, shape, shape], ("first", (2, 3))).guards.all()
    assert kinds(about("name", found)) == [("HasType", "name"), ("HasValue", "name")]
    assert kinds(about("name", merge(found))) == [("HasValue", "name")]
    assert [kinds(part).count(("HasValue", "shape")) for part in (found, merge(found))] == [2, 1]


TABLE = Element(ARGS, 0)
ENTRY = Item(TABLE, Constant("a"))
ON_A_TABLE = [
    guards.IsEmpty(TABLE, "table", None, None),
    guards.HasStrings(TABLE, "table", None, ("a",)),
    *(guards.LacksKeys(TABLE, "table", None, None, (key,), (key,), key == "b") for key in "abc"),
    guards.HasType(ENTRY, "entry", None, str),
    guards.HasValue(ENTRY, "entry", None, "one"),
    guards.HasValue(ENTRY, "entry", None, "two"),
    guards.HasValue(Constant("one"), "constant", None, "one"),
    guards.HasValue(Constant("one"), "constant", None, "two"),
]
TABLES = [{}, {"a": "one"}, {"a": "two"}, {"a": 1}, {"b": 1}, {"c": 1}, {"a": "one", "c": 1}]


def accepted(checked):
    unpack = guards.HasElements(ARGS, "the arguments", None, (TABLE,))
    call = guarded_function(Script(), [unpack, *checked], ["return None"])
    return [type(call(None, (table,), {})) is not Miss for table in TABLES]


def test_merged_guards_accept_the_same_calls():
    shortened = 0
    for checked in itertools.product(ON_A_TABLE, repeat=3):
        merged = merge(checked)
        assert accepted(merged) == accepted(checked), checked
        shortened += len(merged) < len(checked)
    assert shortened > 400


def test_bulk_data_has_ordinary_guards_and_few_loops():
    rows = [types.SimpleNamespace(size=n, tags={"a": [n]}) for n in range(1100)]

    def function(x):
        return x * sum(row.size + len(row.tags["a"]) + row.tags.get("b", 0) + getattr(row, "c", 0) for row in rows)

    (bulk,) = [guard for guard in capture_call(function, (X,)).guards.all() if type(guard) is guards.InBulk]
    assert {type(guard) for guard in bulk.guards} >= {guards.HasValue, guards.HasLength, guards.LacksKeys}
    assert max(line or 0 for *_, line in guarded_function(Script(), [bulk], []).__code__.co_lines()) < 25
    assert_follows(
        function,
        setting(rows[7], "size", -1),
        lambda: rows[500].tags["a"].append(0),
        lambda: rows[1099].tags.update(b=4),
        setting(rows[0], "c", 9),
        setting(rows[3], "tags", {"a": []}),
    )


def test_a_change_of_class_within_bulk_data_is_seen():
    class Row:
        size = 1

    class Other:
        size = 2

    rows = [Row() for _ in range(1100)]
    assert_follows(lambda x: x * sum(row.size for row in rows), setting(rows[5], "__class__", Other))


def test_no_name_of_the_users_becomes_code():
    class Slotted:
        __slots__ = ("users_slot",)

    holder = Slotted()
    holder.users_slot = types.SimpleNamespace(users_attribute={"users_key": 2})
    function = gk.compile(lambda x, **named: x * holder.users_slot.users_attribute["users_key"] * named["users_name"])
    assert function(X, users_name=3).tolist() == [6, 6]
    code = inspect.unwrap(function._cache.plans[0].call).__code__
    assert "users_" not in repr((code.co_names, code.co_consts, code.co_varnames))
    assert "exit" not in Script().reading(Attribute(ARGS, "x; exit()"))
