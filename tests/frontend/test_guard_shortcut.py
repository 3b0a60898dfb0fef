"""Steady calls skip the guards on state that stays the same, and no change gets past the table that stands for them."""

import copy
import functools
import gc
import os
import sys
import threading
import types
import weakref
from importlib import resources

import pytest
from comparing import assert_same
from following import X
from toolchains import gcc, host_architecture

import gradkiln as gk
from gradkiln import nn
from gradkiln._capture.guarding.shortcut import layouts, steady, words
from gradkiln._core import impl
from gradkiln.runtime.executable import Executable

SCALE = 2


class Scaled(nn.Module):
    offset = 1

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        self.factors, self.options = [1, 2], {"power": 1}
        self.register_buffer("mean", gk.zeros(2))

    def forward(self, x, shift=0):
        y = self.layers(x - self.mean) * sum(self.factors) ** self.options["power"]
        return y * SCALE + self.offset + self.options.get("bias", 0) + shift


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def settled(in_full, function, *args):
    """Call until a call takes the shortcut, and return its result."""
    for _ in range(12):
        count, result = len(in_full), function(*args)
        if len(in_full) == count:
            return result
    raise AssertionError("every call has needed all the guards")


CHANGES = [
    "vars(m)['factors'] = [5]",
    "object.__setattr__(m, 'offset', 7)",
    "m.__dict__ = {**vars(m), 'factors': [4]}",
    "m.factors.append(3)",
    "m.factors[0] = 9",
    "m.factors[:] = [*range(100)]; m.factors[2:] = []",
    "m.options['power'] = 2",
    "m.options['bias'] = 2",
    "m.options.clear(); m.options.update(power=3)",
    "del m.options['power']; m.options.update(other=1, power=3)",
    "m.options.update({n: n for n in range(50)}, power=2)",
    "first._parameters['bias'] = nn.Parameter(gk.ones(2))",
    "first._parameters['bias'] = None",
    "first.register_forward_hook(lambda module, args, result: -result)",
    "first.forward = lambda x: x",
    "first.__class__ = Doubled",
    "first.weight.data = gk.ones(2, 2)",
    "first.weight.data = first.weight.data.T",
    "first.weight.data.add_(1)",
    "m.mean.add_(1)",
    "m.mean = gk.ones(2)",
    "m.layers.append(nn.Tanh())",
    "m.layers._modules['0'] = m.layers._modules.pop('0')",
    "m.layers[1].weight = first.weight",
    "patch.setattr(Scaled, 'offset', 3)",
    "patch.setattr(Scaled, 'factors', property(lambda self: [8]), raising=False)",
    "patch.setattr(nn.Linear, 'forward', lambda self, x: -x)",
    "patch.setattr(Scaled.forward, '__defaults__', (4,))",
    "patch.setattr(Scaled.forward, '__code__', (lambda self, x, shift: x).__code__)",
    "patch.setitem(globals(), 'SCALE', 3)",
    "patch.setitem(globals(), 'sum', max)",
]


@pytest.mark.table
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_model_is_seen(change, prompt_shortcuts, monkeypatch):
    model = Scaled()
    function = gk.compile(gk.no_grad(lambda model, x: model(x)), freeze=CHANGES.index(change) % 2 == 0)
    before = settled(prompt_shortcuts, function, model, X)
    exec(change, globals(), {"m": model, "first": model.layers[0], "patch": monkeypatch})
    expected = model(X).detach()
    assert not gk.equal(before, expected)
    assert_same(function(model, X), expected)
    assert_same(settled(prompt_shortcuts, function, model, X), expected)


def test_python_does_as_little_for_a_large_model_as_for_a_small_one():
    def lines_run(depth):
        function = gk.compile(nn.Sequential(*(nn.Linear(2, 2) for _ in range(depth))), freeze=True)
        lines = []

        def tracer(frame, event, _):
            lines.append(event)
            return tracer

        for _ in range(20):
            function(gk.ones(2))
        x, outer = gk.ones(2), sys.gettrace()
        sys.settrace(tracer)
        try:
            function(x)
        finally:
            sys.settrace(outer)
        return len(lines)

    with gk.no_grad():
        assert lines_run(30) == lines_run(3)


def test_training_follows_its_settings_hooks_and_frozen_parameters(prompt_shortcuts):
    def step(model, optimizer, x):
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()

    def train(step, model):
        optimizer = gk.optim.Adam(model.parameters(), 0.1)
        changes = {5: lambda: model.weight.register_hook(gk.neg), 10: lambda: model.bias.requires_grad_(False)}
        for number in range(15):
            changes.get(number, lambda: None)()
            optimizer.param_groups[0]["lr"] *= 0.9
            step(model, optimizer, X * number)
        return list(model.parameters())

    model = nn.Linear(2, 2)
    assert_same(train(gk.compile(step), copy.deepcopy(model)), train(step, model))
    assert len(prompt_shortcuts) == 6


def test_state_that_changes_in_each_call_is_left_to_the_guards(prompt_shortcuts):
    state, layer = types.SimpleNamespace(hidden=gk.zeros(2)), nn.Linear(2, 2).requires_grad_(False)

    @gk.compile
    def step(batch):
        state.hidden = layer(state.hidden + batch["x"])

    expected = gk.zeros(2)
    for number in range(10):
        step({"x": X * number})
        expected = layer(expected + number)
    assert_same(state.hidden, expected)
    assert len(prompt_shortcuts) == 2


def test_an_argument_that_is_or_overlaps_steady_state_is_seen(prompt_shortcuts):
    state, memory = gk.zeros(2), gk.zeros(4)
    written = memory[:2]

    def function(x):
        state.add_(1), written.add_(1)
        return x + (100 if x is state else 0)

    compiled = gk.compile(function)
    for special in (state, memory[1:3]):
        for _ in range(3):
            compiled(gk.ones(4)[:2] if special is not state else gk.ones(2))
        result = compiled(special)
        assert_same(result, special + (100 if special is state else 0))


def test_the_shortcut_keeps_nothing_alive_and_trusts_no_address(prompt_shortcuts):
    function = gk.compile(gk.no_grad(lambda model, x: model(x)))
    function(nn.Sequential(nn.Linear(2, 2)), X)
    gc.disable()
    try:
        # Each model is likely to lie where the last one did.
        for _ in range(6):
            model = nn.Sequential(nn.Linear(2, 2))
            assert_same(function(model, X), model(X).detach())
            settled(prompt_shortcuts, function, model, X)
            references = [weakref.ref(obj) for obj in (model, model[0], model[0].weight)]
            del model
            assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


def test_what_a_cached_function_changes_while_the_guards_call_it_is_seen(prompt_shortcuts):
    global LOADS
    LOADS = 0

    @functools.cache
    def load():
        global LOADS
        LOADS += 1
        return 1

    load()
    function = gk.compile(lambda x: x * load() * LOADS)
    settled(prompt_shortcuts, function, X)
    load.cache_clear()
    assert function(X).tolist() == [2, 2]


def test_another_thread_may_change_what_is_being_looked_at(prompt_shortcuts, monkeypatch):
    monkeypatch.setattr(steady, "_MOST_CHANGES", 10**9)
    table, is_done = {"weight": gk.ones(2)}, threading.Event()
    function = gk.compile(lambda x: x * table["weight"])
    function(X)

    def resize():
        while not is_done.is_set():
            table.update(dict.fromkeys(range(3000)))
            for key in range(3000):
                del table[key]

    interval, thread = sys.getswitchinterval(), threading.Thread(target=resize)
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        for number in range(150):
            table["weight"] = X * (number // 3)
            assert function(X).tolist() == [number // 3] * 2
    finally:
        is_done.set()
        thread.join()
        sys.setswitchinterval(interval)


def test_a_shortcut_keeps_its_native_code_when_another_thread_has_loaded_that_too(prompt_shortcuts):
    function = gk.compile(lambda x: x * SCALE)
    settled(prompt_shortcuts, function, X)
    library = weakref.ref(words.native().fetch.library)
    # Of two threads that fill a cache at once, the later replaces what the earlier is already using.
    words.native.cache_clear()
    assert library() is not None and settled(prompt_shortcuts, function, X).tolist() == [2, 2]


@pytest.mark.parametrize("calls", [1, 5])
def test_a_call_keeps_the_memory_that_another_thread_replaces(calls, prompt_shortcuts, monkeypatch):
    weight, old, run = gk.ones(2), [], Executable.run

    def run_after_swap(*args, **kwargs):
        if old:
            weight.data = gk.zeros(2)
            assert old[0]() is not None
        return run(*args, **kwargs)

    monkeypatch.setattr(Executable, "run", run_after_swap)
    function = gk.compile(lambda x: x * weight)
    for _ in range(calls):
        function(X)
    old.append(weakref.ref(weight._impl.storage.array))
    assert function(X).tolist() == [1, 1] and old.pop()() is None
    assert function(X).tolist() == [0, 0]


def test_data_that_is_set_while_a_tensor_is_first_bound_is_seen(monkeypatch):
    weight = gk.ones(2)
    function = gk.compile(lambda x: x * weight)
    function(X)
    weight.data = gk.ones(2)
    with monkeypatch.context() as patch:
        patch.setattr(impl, "_shared", lambda signature: setattr(weight, "data", gk.zeros(2)) or signature)
        assert function(X).tolist() == [1, 1]
    assert function(X).tolist() == [0, 0]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_sees_its_own_changes(prompt_shortcuts):
    options = {"scale": 2}
    function = gk.compile(lambda x: x * options["scale"])
    settled(prompt_shortcuts, function, X)
    if not (child := os.fork()):
        try:
            same = function(X).tolist()
            options["scale"] = 3
            os._exit([same, function(X).tolist()] != [[2, 2], [3, 3]])
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0 and function(X).tolist() == [2, 2]


def test_layouts_that_are_not_the_known_ones_leave_all_to_the_guards(prompt_shortcuts, monkeypatch):
    assert layouts.layouts()
    monkeypatch.setattr(layouts, "KEYS_COUNT", layouts.KEYS_COUNT - 8)
    monkeypatch.setattr(steady, "layouts", layouts.layouts.__wrapped__)
    function = gk.compile(lambda x: x * SCALE)
    assert [function(X).tolist() for _ in range(3)] == [[2, 2]] * 3
    assert steady.layouts() is None and not prompt_shortcuts


def test_gcc_takes_the_source(tmp_path):
    source = resources.files(layouts.__package__) / "words.c"
    gcc(host_architecture(), "-c", source, "-o", tmp_path / "words.o")
