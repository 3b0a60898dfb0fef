"""While one thread traces and compiles, another waits only if it shares what the trace has claimed."""

import contextlib
import functools
import gc
import io
import logging
import os
import random
import signal
import sys
import threading
import types
import warnings
import weakref
from unittest import mock

import llvmlite.binding as llvm
import numpy as np
import pytest
from comparing import assert_same, plain
from scripts import run_script
from threads import PATIENCE, Pause, started, together, waits

import gradkiln as gk
from gradkiln._capture import compiled
from gradkiln._capture.guarding.watching import events
from gradkiln.runtime import claims, loader

X = gk.ones(2)
SUPPORT = os.path.dirname(sys.modules[Pause.__module__].__file__)


def traces():
    return gk.debug.counters()["traces"]


class Training:
    def __init__(self, jit=gk.compile, pause=lambda: None):
        gk.manual_seed(1)
        self.model = gk.nn.Linear(2, 2)
        self.optimizer = gk.optim.Adam(self.model.parameters(), 0.01)
        self.pause = pause
        self.step = jit(self.eager_step)

    def eager_step(self, x):
        self.optimizer.zero_grad()
        self.model(x).square().mean().backward()
        self.optimizer.step()
        self.pause()

    @property
    def steps(self):
        return self.optimizer.state[self.model.bias]["step"].item()

    def assert_as_after(self, steps):
        twin = Training(lambda function: function)
        for _ in range(steps):
            twin.step(X)
        assert self.steps == steps
        assert_same(plain(self.model.weight), plain(twin.model.weight))


@pytest.fixture
def pause():
    return Pause()


@pytest.fixture
def in_passes(monkeypatch):
    """A pause between a trace and its passes."""
    pause = Pause()
    monkeypatch.setattr(compiled, "graph_listeners", [pause.here])
    return pause


# Threads that share nothing which is written.


def test_steps_and_first_calls_go_on_during_a_trace(pause):
    training, other = Training(), Training()
    training.step(X)
    with pause.during(lambda: gk.compile(lambda x: (other.model(x), pause.in_trace()))(X)):
        training.step(X)
        other.step(X)
    training.assert_as_after(2)


def test_steps_go_on_during_a_trace_that_has_written_other_objects(pause):
    training, other, log = Training(), Training(pause=pause.in_trace), []
    training.step(X)
    with pause.during(lambda: gk.compile(lambda: (log.append(1), other.model.eval(), other.step(X)))()):
        training.step(X)
        assert gk.compile(lambda x: x + 1)(X).tolist() == [2, 2]
    training.assert_as_after(2)
    assert log == [1] and not other.model.training


def test_steps_and_first_calls_go_on_during_the_passes(in_passes):
    training, other = Training(), Training()
    with in_passes.during(lambda: other.step(X)):
        training.step(X), training.step(X)
    training.assert_as_after(2)
    other.assert_as_after(1)


def test_a_model_trains_while_its_evaluation_is_traced(pause):
    training = Training()
    training.step(X)
    evaluate = gk.compile(gk.no_grad(lambda x: (training.model(x), pause.in_trace())[0]))
    with pause.during(lambda: evaluate(X)) as result:
        training.step(X)
    assert_same(result.result(), training.model(X).detach())
    assert gk.debug.retrace_reasons(evaluate) == []


def test_a_step_goes_on_while_a_new_shape_of_it_is_traced(pause):
    training = Training(pause=pause.in_trace)
    training.step(X)
    before = traces()
    with pause.during(lambda: training.step(gk.ones(3, 2))):
        training.step(X), training.step(X)
    training.assert_as_after(4)
    assert traces() == before + 1


def test_a_model_trains_while_it_is_exported(pause, tmp_path):
    training, path = Training(), tmp_path / "model.gk"
    training.step(X)
    with pause.during(lambda: gk.aot.export(lambda x: (training.model(x), pause.in_trace())[0], (X,), path)):
        training.step(X)
    assert_same(gk.aot.load(path)(X), training.model(X).detach())


def test_an_export_has_the_state_from_between_two_steps(in_passes, tmp_path):
    first, second, path = gk.zeros(2), gk.zeros(2), tmp_path / "model.gk"
    step = gk.compile(lambda: (first.add_(1), second.add_(1)))
    stepping = functools.cache(lambda: started(step).result(PATIENCE) and None)
    step()
    with in_passes.during(lambda: gk.aot.export(lambda x: (x + first + second, stepping())[0], (X,), path)):
        step()
    assert gk.aot.load(path)(X).tolist() == [5, 5]


def test_a_call_that_reads_another_place_of_a_written_object_goes_on(pause):
    state = types.SimpleNamespace(total=gk.zeros(2), last=None)
    step = gk.compile(lambda: state.total.add_(1))
    step()
    with pause.during(gk.compile(lambda: (setattr(state, "last", X + 1), pause.in_trace()))):
        step()
    assert state.total.tolist() == state.last.tolist() == [2, 2]


def test_a_model_trains_while_a_frozen_evaluation_of_it_is_compiled(monkeypatch):
    weights = gk.zeros(4)
    step = gk.compile(lambda: weights.add_(1))
    step()
    monkeypatch.setattr(compiled, "graph_listeners", [lambda *_: started(step).result(PATIENCE)])
    evaluate = gk.compile(lambda x: x * weights.sum(), freeze=True)
    # The first compile is overtaken by a step, and the second has the weights from before the next.
    assert evaluate(X).tolist() == [8, 8] and weights[0].item() == 3
    assert evaluate(X).tolist() == [12, 12] and weights[0].item() == 4


# Threads that share.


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


# The rest of the process.


def test_the_collector_runs_during_a_trace_and_its_passes(pause, in_passes):
    callbacks = list(gc.callbacks)
    with pause.during(gk.compile(lambda: pause.in_trace())):
        assert gc.isenabled()
    with in_passes.during(gk.compile(lambda: X * 3)):
        assert gc.isenabled() and gc.callbacks == callbacks


def test_the_collector_rests_during_the_passes_of_a_lone_thread():
    run_script("""
        import gc
        from gradkiln._capture.compiled import graph_listeners

        seen = []
        graph_listeners.append(lambda *_: seen.append(gc.isenabled()))
        gk.compile(gk.exp)(gk.ones(1))
        assert seen == [False] and gc.isenabled()
    """)


class Cycle:
    def __init__(self, finalise):
        self.itself = self
        weakref.finalize(self, finalise)


def test_a_finaliser_that_runs_during_a_trace_is_no_part_of_the_call():
    state, total, seen = types.SimpleNamespace(finalised=0), gk.zeros(()), []

    def finalise():
        state.finalised += 1
        total.add_(1)

    count = 2 * gc.get_threshold()[0]
    litter, look = functools.cache(lambda: Cycle(finalise) and None), functools.cache(lambda: seen.append(total.item()))
    function = gk.compile(lambda x: (litter(), len([[] for _ in range(count)]), look(), x + 1)[-1])
    gc.collect()
    assert [function(X).tolist() for _ in range(3)] == [[2, 2]] * 3
    assert seen == [1] and state.finalised == total.item() == 1 and gk.debug.retrace_reasons(function) == []


def test_a_trace_goes_on_after_a_collection_during_which_another_has_ended(pause, monkeypatch):
    has_traced, own = threading.Event(), threading.get_ident()
    monkeypatch.setattr(compiled, "graph_listeners", [lambda *_: has_traced.set()])

    def callback(phase, info):
        if phase == "stop" and threading.get_ident() == own and len(claims.board.holders) == 2:
            pause.resume()
            assert has_traced.wait(PATIENCE)

    count = gc.get_threshold()[0] + 10
    listen = functools.cache(lambda: (gc.collect(), gc.callbacks.append(callback))[-1])
    function = gk.compile(lambda x: (listen(), len([[] for _ in range(count)]), x * 2)[-1])
    try:
        with pause.during(gk.compile(lambda: pause.in_trace())):
            assert function(X).tolist() == [2, 2] and has_traced.is_set()
    finally:
        gc.callbacks.remove(callback)
    assert function(X * 3).tolist() == [6, 6]


def test_ctrl_c_during_a_collection_within_a_trace_is_not_lost():
    run_script("""
        import functools, gc, signal, weakref

        class Cycle:
            def __init__(self):
                self.itself = self
                weakref.finalize(self, signal.raise_signal, signal.SIGINT)

        litter, log = functools.cache(lambda: Cycle() and None), []
        try:
            gk.compile(lambda: (litter(), [[] for _ in range(30_000)], log.append(1)))()
        except KeyboardInterrupt:
            assert not log
        else:
            raise AssertionError("the trace was not interrupted")
    """)


def test_code_is_dropped_without_waiting_for_a_thread_that_is_in_llvm(pause):
    functions = [gk.compile(lambda x: x * 7)]
    functions[0](X)

    def in_llvm():
        with llvm.ffi.lib._lock:
            pause.here()

    with pause.during(in_llvm):
        started(lambda: (functions.clear(), gc.collect())).result(PATIENCE / 2)
        assert loader._unused
    gk.compile(lambda x: x * 8)(X)
    assert not loader._unused


def test_a_compile_leaves_no_object_of_llvms_for_another_thread_to_collect():
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        gk.compile(lambda x: (x * 0.123).exp().cumsum(0))(gk.ones(11))
        gc.collect()
        found = [obj for obj in gc.garbage if issubclass(type(obj), llvm.ffi.ObjectRef | llvm.ffi.OutputString)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert found == []


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("where", ["trace", "passes", "cached_property"])
def test_fork_does_not_wait_for_a_compile(where):
    run_script(f"""
        import functools, signal, sys
        sys.path.insert(0, {SUPPORT!r})
        from threads import Pause, started
        from gradkiln._capture.compiled import graph_listeners

        class Pass:
            result = functools.cached_property(lambda self: pause.here())

        pause, log = Pause(), []
        graph_listeners.append((lambda *_: Pass().result) if {where!r} == "cached_property" else pause.here)
        stop = pause.in_trace if {where!r} == "trace" else int
        function = gk.compile(lambda x: (stop(), log.append(1), x + 1)[-1])
        with pause.during(lambda: function(gk.ones(1))):
            if not (child := os.fork()):
                signal.alarm(50)
                Pass().result
                os._exit(0 if started(lambda: function(gk.ones(1))).result().item() == 2 and log == [1] else 1)
            assert os.waitpid(child, 0)[1] == 0
    """)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("begin", ["log.append(1)", "__import__('slow')"])
def test_fork_waits_for_a_trace_that_has_written_or_is_importing(begin, tmp_path):
    (tmp_path / "slow.py").write_text("import __main__\n__main__.pause.here()\nis_whole = True\n")
    run_script(f"""
        import sys, threading, time
        sys.path[:0] = {SUPPORT!r}, {str(tmp_path)!r}
        from threads import Pause, started
        from gradkiln._capture.compiled import graph_listeners
        from gradkiln.runtime import forking

        def fork():
            if not (child := os.fork()):
                is_whole = "slow" not in sys.modules or hasattr(sys.modules["slow"], "is_whole")
                os._exit(0 if is_whole and not log else 1)
            return os.waitpid(child, 0)[1]

        pause, log, is_put_off, has_forked = Pause(), [], threading.Event(), threading.Event()
        forking.time = type("Time", (), {{"sleep": lambda seconds: (is_put_off.set(), time.sleep(seconds))}})
        graph_listeners.append(lambda *_: has_forked.wait(50))
        with pause.during(gk.compile(lambda: ({begin}, pause.in_trace(), None)[-1])):
            (forked := started(fork)).add_done_callback(lambda _: has_forked.set())
            assert is_put_off.wait(50)
        assert forked.result() == 0
    """)
