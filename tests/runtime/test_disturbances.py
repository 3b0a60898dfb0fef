"""Other threads, signals, `fork`, debuggers and the collector, around a trace and around a call."""

import contextlib
import copy
import functools
import gc
import itertools
import os
import pickle
import signal
import sys
import threading
import types
import weakref
from unittest import mock

import pytest
from comparing import assert_same, plain
from scripts import run_script

import gradkiln as gk
from gradkiln._capture.entry import capture_call
from gradkiln._capture.guarding.watching.watcher import Watcher
from gradkiln.runtime import signals

X = gk.ones(2)
# Signals need the main thread, which the workers of pytest-xdist may not give to tests.
on_the_main_thread = pytest.mark.skipif(
    threading.current_thread() is not threading.main_thread(), reason="signals reach only the main thread"
)


class Meanwhile:
    """Has another thread do something in the middle of the first trace, when that calls `now`."""

    def __init__(self, work):
        asked, done = threading.Event(), threading.Event()
        threading.Thread(target=lambda: (asked.wait(60), work(), done.set()), daemon=True).start()

        @functools.cache
        def now():
            asked.set()
            done.wait(60)

        self.now = now


def test_what_another_thread_writes_during_a_trace_stays_and_is_not_repeated():
    jobs, table, state = [0], {"read": 2}, types.SimpleNamespace(stop=False, scale=3)

    def work():
        jobs.append(1)
        table["theirs"], state.stop = 1, True

    other = Meanwhile(work)

    @gk.compile
    def function(x):
        y = x * table["read"] * state.scale * (1 if jobs else 0)
        table["ours"], state.last = y, y
        jobs.append("ours")
        other.now()
        return y

    assert function(X).tolist() == [6, 6]
    assert jobs == [0, 1, "ours"] and table["theirs"] == 1 and state.stop and state.last is table["ours"]
    state.stop = False
    function(X)
    assert jobs == [0, 1, "ours", "ours"] and not state.stop


def test_a_value_that_changes_during_a_trace_serves_that_call_alone():
    state = types.SimpleNamespace(scale=2)
    other = Meanwhile(lambda: setattr(state, "scale", 3))

    @gk.compile
    def function(x):
        first = state.scale
        other.now()
        return x * first * state.scale

    assert function(X).tolist() == [6, 6] and state.scale == 3
    state.scale = 2
    assert function(X).tolist() == [4, 4]


def test_a_count_that_two_threads_raise_loses_neither():
    state = types.SimpleNamespace(count=0)
    other = Meanwhile(lambda: setattr(state, "count", state.count + 10))

    @gk.compile
    def function():
        state.count += 1
        other.now()

    function()
    assert state.count == 11


def test_a_list_that_two_threads_change_loses_nothing():
    jobs = [1, 2]
    other = Meanwhile(lambda: jobs.append(3))

    @gk.compile
    def function():
        job = jobs.pop(0)
        other.now()
        return job

    assert function() == 1 and jobs == [2, 3]


@pytest.fixture
def handle():
    """Installs a handler of the signal that `ITIMER_VIRTUAL` sends."""
    previous = signal.getsignal(signal.SIGVTALRM)
    yield lambda handler: signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, previous)


@on_the_main_thread
def test_a_handler_that_fires_during_a_trace_runs_once_and_on_real_tensors(handle):
    state, total = types.SimpleNamespace(saves=0, scale=2), gk.zeros(())

    def handler(*_):
        state.saves += 1
        state.seen = total.add_(1).item()

    def slowly(x):
        for _ in range(300):
            x = x * state.scale / 2
        return x

    handle(handler)
    for number, delay in enumerate((0.004, 0.008, 0.012, 0.016), 1):
        function = gk.compile(slowly)
        signal.setitimer(signal.ITIMER_VIRTUAL, delay)
        while state.saves < number:
            function(X)
        assert function(X).tolist() == [1, 1] and state.saves == state.seen == number
    assert signal.getsignal(signal.SIGVTALRM) is handler


@on_the_main_thread
def test_a_handler_waits_for_a_trace_that_has_written(handle):
    state, seen = types.SimpleNamespace(hidden=gk.zeros(2)), []
    handle(lambda *_: seen.append(state.hidden.tolist()))

    @gk.compile
    def step(x):
        state.hidden = state.hidden + x
        signal.raise_signal(signal.SIGVTALRM)

    step(X)
    assert seen == [[0, 0]] and state.hidden.tolist() == [1, 1]


def test_a_handler_that_is_replaced_may_take_compiled_code_with_it():
    run_script("""
        import gc, signal

        x, double = gk.ones(2), gk.compile(lambda x: x.mul_(2))
        for number in range(5):
            function = gk.compile(lambda x: x.add_(number))
            signal.signal(signal.SIGUSR1, lambda *_, function=function: function(x))
            function(x), double(x)
            gc.collect()
        assert x.tolist() == [84, 84]
    """)


def test_a_handler_can_make_a_compiled_call_while_the_pool_is_loaded():
    run_script("""
        import faulthandler, signal
        from gradkiln.runtime.executable import Executable

        def load(self, real=Executable._load_pool):
            Executable._load_pool = real
            signal.raise_signal(signal.SIGUSR1)
            return real(self)

        faulthandler.dump_traceback_later(50, exit=True)
        double, seen, Executable._load_pool = gk.compile(lambda x: x * 2), [], load
        signal.signal(signal.SIGUSR1, lambda *_: seen.append(double(gk.ones(1)).item()))
        assert double(gk.ones(1)).item() == 2 and seen == [2]
    """)


@on_the_main_thread
def test_an_interrupt_at_any_instruction_of_a_trace_changes_nothing():
    log, table, interruptions = ["step"], {"a": 1}, 0

    def step():
        log.append("step")
        table["b"] = table.pop("a")

    # A handler may run within the tracer, after it has noted an instruction and before that has happened.
    def interrupting(*_):
        nonlocal left
        if (left := left - 1) == 0:
            signal.raise_signal(signal.SIGINT)

    for method in ("on_start", "on_instruction", "on_return"):
        real = getattr(Watcher, method)
        for left in itertools.count(1):  # noqa: B007
            with mock.patch.object(Watcher, method, lambda *a, real=real: (real(*a), interrupting())[0]):
                try:
                    capture_call(step, ())
                    break
                except KeyboardInterrupt:
                    interruptions += 1
                finally:
                    assert log == ["step"] and table == {"a": 1}
    assert interruptions > 20 and gc.isenabled()
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


@on_the_main_thread
def test_an_interrupted_step_is_whole_or_absent():
    model = gk.nn.Linear(2, 2)
    optimizer, state = gk.optim.Adam(model.parameters()), types.SimpleNamespace(count=gk.zeros(()))
    written, log = gk.zeros(()), [None]

    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()
        written.add_(1)
        state.count = state.count + 1
        log.append(None)

    def interrupt(*_):
        raise KeyboardInterrupt

    previous, interruptions = signal.signal(signal.SIGALRM, interrupt), 0
    try:
        # The first calls are cut short while they trace, compile or run, and the rest at every point of a call.
        growing = itertools.takewhile(lambda _: len(log) == 1, (0.002 * 1.5**n for n in itertools.count()))
        for delay in itertools.chain(growing, (1e-5 * (1 + n % 50) for n in range(500))):
            if delay > 1e-3:
                function = gk.compile(step)
            try:
                # It repeats, since Python swallows an interrupt that falls into a finaliser.
                signal.setitimer(signal.ITIMER_REAL, delay, 10)
                while True:
                    function(X)
            except KeyboardInterrupt:
                signal.setitimer(signal.ITIMER_REAL, 0)
                interruptions += 1
            steps = optimizer.state[model.bias]["step"].item() if optimizer.state else 0
            assert written.item() == state.count.item() == len(log) - 1 == steps
            assert gc.isenabled() and gk.is_grad_enabled() and signal.getsignal(signal.SIGALRM) is interrupt
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert interruptions > 501 and len(log) > 500


@pytest.mark.parametrize("how", ["gk.compile(slow)", "gk.aot.export(slow, (x,), path) or gk.aot.load(path)"])
def test_ctrl_c_is_answered_between_kernels_before_any_write(how, tmp_path):
    run_script(f"""
        import signal
        from gradkiln.runtime import executable
        executable._PAUSE_SECONDS = 0
        x, total, path = gk.eye(512), gk.zeros(()), {str(tmp_path / "slow.gk")!r}

        def slow(x):
            y = x
            for _ in range(300):
                y = y @ x
            return total.add_(y.sum()) * 1

        function = {how}
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        assert function(x).item() == 512
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        try:
            function(x)
        except KeyboardInterrupt:
            assert function(x).item() == 1024
        else:
            raise AssertionError("the call was not interrupted")
    """)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_that_is_forked_while_another_thread_compiles_works():
    run_script("""
        import gc, itertools, signal, threading, time
        stop = threading.Event()

        def compile_for_ever():
            for size in itertools.takewhile(lambda _: not stop.is_set(), itertools.count(20)):
                gk.compile(lambda x: (x * x).softmax(-1).sum(0))(gk.ones(size, size + 7))

        (thread := threading.Thread(target=compile_for_ever)).start()
        statuses = []
        for _ in range(6):
            time.sleep(0.05)
            if not (child := os.fork()):
                signal.alarm(20)
                gc.collect()
                os._exit(0 if gc.isenabled() and gk.compile(lambda x: x + 1)(gk.ones(1)).item() == 2 else 1)
            statuses.append(os.waitpid(child, 0)[1])
        stop.set()
        thread.join()
        assert statuses == [0] * 6, statuses
    """)


def test_a_debugger_that_reads_every_frame_sees_the_users_lines_and_overwrites_no_result():
    state, lines = types.SimpleNamespace(scale=2), set()

    def debugger(frame, event, argument):
        lines.update([frame.f_lineno] if frame.f_locals.get("x") is not None and frame.f_code is code else [])
        return debugger

    def function(x):
        y = x * state.scale
        return y

    code, compiled, outer = function.__code__, gk.compile(function), sys.gettrace()
    sys.settrace(debugger)
    try:
        results = [compiled(X)]
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(outer)
    results += [compiled(X * number) for number in (2, 3, 4)]
    state.scale = 5
    assert [y[0].item() for y in (*results, compiled(X))] == [2, 4, 6, 8, 5]
    assert lines >= {code.co_firstlineno + 1, code.co_firstlineno + 2}


def test_a_breakpoint_inside_and_a_call_from_the_prompt_lose_no_read(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import gradkiln as gk\n"
        "scale, shift = [2], [0]\n"
        "@gk.compile\n"
        "def f(x):\n"
        "    if x.ndim:\n"
        "        breakpoint()\n"
        "    y = x * scale[0]\n"
        "    return y + shift[0]\n"
        "def main():\n"
        "    f(gk.ones(1))\n"
        "    breakpoint()\n"
        "    shift[0] = 1\n"
        "    print('results', f(gk.ones(())).item(), f(gk.ones(1)).item())\n"
        "main()\n"
    )
    typed = "next\nnext\np y\ncontinue\np f(gk.ones(()))\ncontinue\ncontinue\n"
    output = run_script(f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')", typed)
    assert "tensor(<traced f32[1]>)" in output and "tensor(2.)" in output and "results 3.0 3.0" in output


class Frozen(gk.nn.Linear):
    @gk.compile(freeze=True)
    def forward(self, x):
        return super().forward(x)


@pytest.mark.parametrize("make", [lambda: gk.compile(gk.nn.Linear(64, 64), freeze=True), lambda: Frozen(64, 64)])
def test_a_frozen_module_that_is_deleted_is_freed(make):
    model = make()
    with gk.no_grad():
        model(gk.ones(1, 64))
    memory = weakref.ref(model.weight._impl.storage.array)
    del model
    gc.collect(), gc.collect()
    assert memory() is None


def test_a_module_with_a_compiled_method_can_be_copied_after_a_call():
    model = gk.nn.Linear(2, 1)
    model.forward = gk.compile(model.forward)
    before = plain(model(X))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.bias.data += 1
        runs = gk.debug.counters()["runs"]
        assert_same([model(X), twin(X)], [before, before + 1])
        assert gk.debug.counters()["runs"] == runs + 2


def test_an_event_that_the_call_sets_is_set_each_time():
    done = threading.Event()
    function = gk.compile(lambda: done.set())
    for _ in range(3):
        done.clear()
        function()
        assert done.is_set()


@on_the_main_thread
@pytest.mark.parametrize("moment", ["deciding", "surrounding"])
def test_a_signal_that_comes_while_another_is_being_delivered(moment):
    handled, again, is_main = [], [signal.SIGUSR1], signals._is_main

    def disturbed(now, result):
        if now == moment and again:
            signal.raise_signal(again.pop())
        return result

    before = signal.signal(signal.SIGUSR1, lambda number, _: handled.append(number))
    try:
        with (
            signals.deferred(),
            signals.allowed(lambda: disturbed("surrounding", contextlib.nullcontext())),
            mock.patch.object(signals, "_is_main", lambda: disturbed("deciding", is_main())),
        ):
            signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert handled == [signal.SIGUSR1] * 2
