"""The garbage collector may run on any thread while another traces or compiles."""

import functools
import gc
import threading
import types
import weakref

import llvmlite.binding as llvm
from scripts import run_script
from threads import PATIENCE, X, started

import gradkiln as gk
from gradkiln._capture import compiled
from gradkiln.runtime import claims, loader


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
