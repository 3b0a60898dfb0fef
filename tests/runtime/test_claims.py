"""A thread waits for what the trace of another has claimed, loses no write, and never deadlocks."""

import contextlib
import functools
import io
import logging
import os
import random
import signal
import sys
import threading
import types
import warnings
from unittest import mock

import numpy as np
import pytest
from comparing import assert_same
from threads import PATIENCE, Pause, Training, X, started, together, traces, waits

import gradkiln as gk
from gradkiln._capture import compiled
from gradkiln._capture.guarding.watching import events


@pytest.mark.parametrize("is_known", [False, True], ids=["its guards fail", "another of its traces fits"])
def test_a_step_never_sees_a_mode_that_a_trace_has_set(pause, is_known):
    model, total = gk.nn.Dropout(), gk.zeros(())
    step = gk.compile(lambda: total.add_(1 if model.training else 100))
    if is_known:
        model.eval(), step(), model.train(), total.zero_()
    step()
    before = traces()
    with pause.during(gk.compile(lambda: (model.eval(), pause.in_trace(), model.train(), None)[-1])):
        call = started(step)
        assert waits(call)
    assert call.result(PATIENCE).item() == 2 and traces() == before + 1


def test_a_step_does_not_act_on_a_mode_that_a_trace_restores_during_its_guards(pause, monkeypatch):
    model, total, in_guards, in_passes = gk.nn.Dropout(), gk.zeros(()), Pause(), threading.Event()
    step = gk.compile(lambda: (total.add_(1 if model.training else 100), in_guards.in_trace()))
    model.eval(), step(), model.train(), step(), total.zero_()
    evaluate = gk.compile(lambda: (model.eval(), pause.in_trace(), model.train(), None)[-1])
    monkeypatch.setattr(compiled, "graph_listeners", [lambda *_: in_passes.set()])
    with pause.during(evaluate), in_guards.during(step):
        pause.resume()
        assert in_passes.wait(PATIENCE)
    assert total.item() == 1


def test_a_step_waits_for_an_object_that_only_resembles_the_one_it_was_traced_with(pause):
    log = []
    step = gk.compile(lambda log: log.append("step"))
    step([])
    with pause.during(gk.compile(lambda: (log.append("trace"), pause.in_trace()))):
        step([])
        call = started(lambda: step(log))
        assert waits(call)
    call.result(PATIENCE)
    assert sorted(log) == ["step", "trace"]


def test_a_step_waits_to_replace_what_a_trace_has_read(pause):
    state = types.SimpleNamespace(hidden=gk.zeros(2))
    step = gk.compile(lambda: setattr(state, "hidden", state.hidden + 1))
    step()
    difference = gk.compile(lambda: (state.hidden, pause.in_trace())[0] - state.hidden)
    with pause.during(difference) as result:
        call = started(step)
        assert waits(call)
    call.result(PATIENCE)
    assert result.result().tolist() == [0, 0] and state.hidden.tolist() == [2, 2]
    assert gk.debug.retrace_reasons(difference) == []


def test_a_step_waits_to_replace_a_gradient_that_a_trace_has_read(pause):
    training = Training()
    training.step(X)
    gradient = gk.compile(lambda: (training.model.bias.grad * 1, pause.in_trace())[0])
    with pause.during(gradient):
        call = started(lambda: training.step(X))
        assert waits(call)
    call.result(PATIENCE)
    training.step(X)
    assert_same(gradient(), training.model.bias.grad)
    assert gk.debug.retrace_reasons(gradient) == []


def test_a_trace_waits_to_read_what_another_has_written(pause):
    state = types.SimpleNamespace(scale=2)
    scaled = gk.compile(lambda x: x * state.scale)
    with pause.during(gk.compile(lambda: (setattr(state, "scale", 3), pause.in_trace(), setattr(state, "scale", 2)))):
        call = started(lambda: scaled(X))
        assert waits(call)
    assert call.result(PATIENCE).tolist() == [2, 2]


def test_two_traces_that_have_read_what_both_write_do_not_deadlock(pause):
    state = types.SimpleNamespace(hidden=gk.zeros(2))
    slow = gk.compile(lambda: setattr(state, "hidden", (state.hidden + 1, pause.in_trace())[0]))
    with pause.during(slow):
        call = started(gk.compile(lambda: setattr(state, "hidden", state.hidden + 10)))
        assert waits(call)
    call.result(PATIENCE)
    assert state.hidden.tolist() == [11, 11]


def test_two_traces_that_take_one_lock_do_not_deadlock(pause):
    lock, first, second = threading.Lock(), [], []

    @gk.compile
    def locking_first():
        with lock:
            pause.in_trace()
            first.append(1)

    @gk.compile
    def writing_first():
        second.append(1)
        with lock:
            second.append(2)

    with pause.during(locking_first):
        call = started(writing_first)
        assert waits(call)
    call.result(PATIENCE)
    assert first == [1] and second == [1, 2]


def test_two_traces_that_log_to_one_handler_do_not_deadlock(pause):
    class Shown:
        scale = 1

        def __str__(self):
            return f"scale {self.scale}"

    shown, stream, logger = Shown(), io.StringIO(), logging.Logger("steps")
    logger.addHandler(logging.StreamHandler(stream))

    @gk.compile
    def rescale():
        shown.scale = 2
        pause.in_trace()
        logger.info("rescaled")

    @gk.compile
    def show():
        # The handler formats this while it holds its lock.
        logger.info("%s", shown)

    with pause.during(rescale):
        call = started(show)
        assert waits(call)
    call.result(PATIENCE)
    assert stream.getvalue().startswith("rescaled\nscale ")


def test_two_traces_that_fill_one_cached_property_do_not_deadlock(pause):
    class Table:
        rows = functools.cached_property(lambda self: log.append("filled"))

    first, second, log = Table(), Table(), []
    with pause.during(gk.compile(lambda: (log.append("started"), pause.in_trace(), first.rows))):
        call = started(gk.compile(lambda: second.rows))
        assert waits(call)
    call.result(PATIENCE)
    assert log.count("filled") == 2


def test_two_traces_of_one_backward_keep_their_own_hooks(pause):
    @gk.compile
    def forward(x, scale):
        first = x * 2
        first.register_hook(lambda grad: grad * scale)
        second = first * 1
        second.register_hook(lambda grad: pause.in_trace())
        return second.square().sum(), second.sum()

    x, y = gk.ones(1, requires_grad=True), gk.ones(1, requires_grad=True)
    squares, total = forward(x, gk.tensor(2.0))[0], forward(y, gk.tensor(5.0))[1]
    # Within a trace, a first call does not wait for the others of its kind.
    backward = functools.cache(lambda: total.backward())
    with pause.during(squares.backward):
        call = started(gk.compile(lambda: backward()))
        assert waits(call)
    call.result(PATIENCE)
    assert x.grad.item() == 16 and y.grad.item() == 10


def test_a_trace_that_was_overtaken_can_still_make_first_calls(pause):
    state, log = types.SimpleNamespace(hidden=gk.zeros(2)), []
    step = gk.compile(lambda: setattr(state, "hidden", state.hidden + 1))
    step()
    stepping, table = functools.cache(lambda: step()), functools.cache(lambda: gk.compile(lambda: X * 2)())
    reading = Pause()
    overtaken = gk.compile(lambda: (state.hidden * 1, reading.in_trace(), log.append(1), table()))
    writing = gk.compile(lambda: (log.append(0), pause.in_trace(), stepping()))
    with pause.during(writing), reading.during(overtaken) as call:
        reading.resume()
        assert waits(call)
        pause.resume()
    assert [tensor.tolist() for tensor in call.result()[::3]] == [[2, 2], [2, 2]]


@pytest.mark.skipif(threading.current_thread() is not threading.main_thread(), reason="needs the main thread")
def test_a_handler_within_a_step_does_not_wait_for_a_trace_that_waits_for_the_step(pause):
    log, total, count, signals = [], gk.zeros(()), gk.zeros(()), []
    in_guards = functools.lru_cache(maxsize=0)(lambda: signals.pop()() if signals else None)
    step, counting = gk.compile(lambda: (total.add_(1), in_guards())), gk.compile(lambda: count.add_(1))
    step(), counting()
    count_once = functools.cache(lambda: counting())
    signals.append(lambda: (pause.resume(), signal.raise_signal(signal.SIGUSR1))[-1])
    before = signal.signal(signal.SIGUSR1, lambda *_: gk.compile(lambda: log.append("handler"))())
    try:
        with pause.during(gk.compile(lambda: (log.append("trace"), pause.in_trace(), count_once()))):
            step()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert sorted(log) == ["handler", "trace"] and total.item() == count.item() == 2


def test_a_step_that_another_overtakes_is_traced_again(in_passes):
    state, total = types.SimpleNamespace(scale=1), gk.zeros(())

    @gk.compile
    def rescale():
        total.mul_(10)
        state.scale = 2

    total.fill_(1)
    with in_passes.during(gk.compile(lambda: total.add_(state.scale))):
        rescale()
    # 11 would have added the scale from before the other step to the total from after it.
    assert total.item() == 12


def test_state_that_a_failed_first_call_has_created_is_not_taken_from_another(in_passes):
    training = Training()
    failing = gk.compile(lambda index: (X[index], training.eager_step(X)))

    def fail():
        with pytest.raises(IndexError):
            failing(gk.tensor([5]))

    with in_passes.during(fail):
        training.step(X)
    training.assert_as_after(1)


@pytest.mark.parametrize("through_a_view", [False, True])
def test_weights_that_keep_being_written_are_frozen_between_two_steps(through_a_view):
    weights, stop = gk.zeros(64, 64), threading.Event()
    written = weights[:] if through_a_view else weights
    step = gk.compile(lambda: written.add_(1))
    step()

    def train():
        while not stop.is_set():
            step()

    training = started(train)
    try:
        spread = gk.compile(lambda x: x.mul_(weights.amax() - weights.amin()), freeze=True)(gk.ones(2))
    finally:
        stop.set()
    training.result(PATIENCE)
    assert spread.tolist() == [0, 0]


def test_threads_that_make_one_first_call_compile_it_once(in_passes):
    training, before = Training(), traces()
    with in_passes.during(lambda: training.step(X)):
        calls = [started(lambda: training.step(X)) for _ in range(3)]
        assert waits(calls[0], threads=3)
    assert [call.result(PATIENCE) for call in calls] == [None] * 3 and traces() == before + 1
    training.assert_as_after(4)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="only sys.monitoring is shared between threads")
def test_two_traces_that_enter_one_function_at_once_lose_no_event(pause):
    log, entering, real = [], Pause(), events._Monitoring._interest_in

    def function():
        pause.in_trace()
        log.append(1)

    def slowly(self, code):
        interest = real(self, code)
        if code is function.__code__:
            entering.here()
        return interest

    # One thread finds that the function is not followed yet, and goes on only once the other is in the middle of it.
    with mock.patch.object(events._Monitoring, "_interest_in", slowly), contextlib.ExitStack() as first:
        first.enter_context(entering.during(gk.compile(function)))
        with pause.during(second := gk.compile(function)):
            first.close()
    second()
    assert log == [1, 1, 1] and gk.debug.retrace_reasons(second) == []


@pytest.fixture
def restless():
    """Has threads take over from each other at almost any instruction."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with warnings.catch_warnings(action="ignore", category=gk.RetraceWarning):
        yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("seed", range(int(os.environ.get("GRADKILN_TEST_EXAMPLES", "80")) // 20))
def test_steps_and_compiles_in_any_order_lose_nothing(seed, restless):
    training, flag = Training(), gk.nn.Dropout()
    state = types.SimpleNamespace(up=gk.zeros(()), down=gk.zeros(()), log=[], ring=[0, 0], count=0, parity=False)
    counted, odd = gk.zeros(()), gk.zeros(())

    def rebind(x):
        state.up = state.up + (1 if flag.training else 1000)
        state.log.append(None)
        state.down = state.down - 1
        state.ring.reverse()

    def count(x):
        # Each call needs a new trace, whose constants must be those of its turn.
        state.count += 1
        counted.add_(state.count)

    def toggle(x):
        state.parity = not state.parity
        odd.add_(int(state.parity))

    def evaluate(x):
        flag.eval()
        training.model(x)
        counted.add_(1000 * (state.up + state.down))
        flag.train()

    works = [training.eager_step, rebind, count, toggle, evaluate]
    shared, chance = [gk.compile(work) for work in works], random.Random(seed)
    choices = [chance.choices(range(5), [6, 6, 1, 6, 4], k=25) for _ in range(4)]

    def run(numbers, chance):
        for number in numbers:
            function = gk.compile(works[number]) if chance.random() < 0.15 else shared[number]
            function(gk.ones(chance.choice([1, 1, 1, 2]), 2))

    together(*(functools.partial(run, numbers, random.Random(chance.random())) for numbers in choices))
    steps, rebinds, counts, toggles, _ = np.bincount(np.concatenate(choices), minlength=5).tolist()
    training.assert_as_after(steps)
    assert state.up.item() == -state.down.item() == len(state.log) == rebinds and flag.training
    assert state.count == counts and counted.item() == counts * (counts + 1) / 2
    assert state.parity == toggles % 2 and odd.item() == (toggles + 1) // 2
