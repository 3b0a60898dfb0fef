"""Branches, loops and sizes from data as native code: their results, their threads, their memory and their failures."""

import ctypes
import ctypes.util
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from control_graphs import random_graph
from flow_graphs import COUNTING, PREFIXES, RECURRENT, assert_as_interpreted, called, prefixes_inputs, recurrent_inputs
from hardening import checked_build, hardened
from ir_text import graph_of

import gradkiln as gk
from gradkiln._backend.devices import HOST
from gradkiln.codegen.cpu import backend
from gradkiln.ir.interpreter import interpret
from gradkiln.passes.pipeline import run_passes
from gradkiln.runtime import executable, pool, recycling, signals
from gradkiln.runtime.course import Course
from gradkiln.runtime.executable import Executable
from gradkiln.runtime.storage import address_of
from gradkiln.runtime.team import Team

SEEDS = range(int(os.environ.get("GRADKILN_TEST_EXAMPLES", 4)))


def loaded(text):
    """Every step that can be shared among threads is."""
    with mock.patch.object(backend, "_CYCLES_PER_PART", 1):
        return Executable(HOST.build(run_passes(graph_of(text))))


@pytest.fixture(scope="module")
def recurrent():
    return loaded(RECURRENT)


@pytest.fixture(scope="module")
def counting():
    return loaded(COUNTING)


@pytest.fixture(scope="module")
def prefixes():
    return loaded(PREFIXES)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_is_right_under_every_check(seed):
    graph, inputs = random_graph(seed)
    with hardened():
        assert_as_interpreted(checked_build(graph), graph, inputs)


def test_one_program_scans_any_number_of_rows_of_any_size():
    with hardened():
        run = checked_build(graph := graph_of(RECURRENT))
        for sizes in ((3, 2), (0, 2), (1, 1), (5, 0), (40, 19), (3, 2)):
            assert_as_interpreted(run, graph, recurrent_inputs(*sizes), sizes)


def test_sizes_come_from_data_outside_and_within_a_loop():
    with hardened():
        run = checked_build(graph := graph_of(PREFIXES))
        for count, counts in ((4, [1, 4, 2]), (0, [0, 0, 0]), (300, [0, 300, 7]), (2, [2, 1, 0])):
            assert_as_interpreted(run, graph, prefixes_inputs(count, counts))


def counted(program, limit, stop=-1):
    state = np.array(7)
    try:
        return called(program.run, [state, np.array(limit), np.array(stop)])[0].item(), state.item()
    except BaseException:
        assert state == 7
        raise


def test_a_long_loop_is_one_native_call(counting, monkeypatch):
    monkeypatch.setattr(executable, "_PAUSE_SECONDS", 1e6)
    monkeypatch.setattr(counting, "_idle", [])
    with mock.patch.object(Course, "advance", autospec=True, side_effect=Course.advance) as advance:
        assert counted(counting, 100_000) == (100_000, 7 + sum(range(100_000)))
    assert advance.call_count == 1


def test_a_check_within_a_body_raises_and_changes_nothing(counting):
    with pytest.raises(IndexError, match=r"stopped at 5 \(at loop.py:3\)"):
        counted(counting, 9, stop=5)
    assert counted(counting, 3) == (3, 10)


def test_a_scan_that_failed_starts_afresh_and_nothing_is_written(prefixes):
    for count, counts, where in ((4, [1, 5, 2], "9 is 5"), (-1, [0, 0, 0], "4 is -1"), (1 << 62, [0, 0, 0], "4 is 46")):
        inputs = prefixes_inputs(count, counts)
        with pytest.raises(RuntimeError, match=f"from data at sizes.py:{where}"):
            called(prefixes.run, inputs)
        assert inputs[0] == 0
        assert_as_interpreted(prefixes.run, graph_of(PREFIXES), prefixes_inputs(4, [1, 4, 2]))


@pytest.mark.parametrize("is_deferred", [False, True])
def test_an_endless_loop_answers_ctrl_c_and_changes_nothing(counting, is_deferred):
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), signals.deferred() if is_deferred else signals.allowed():
            signal.setitimer(signal.ITIMER_REAL, 0.02)
            counted(counting, 1 << 62)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert counted(counting, 3) == (3, 10)


@pytest.mark.parametrize("ending", ["return %z, ", "write %h = %z\nreturn "])
def test_a_call_goes_on_after_each_pause_but_never_pauses_once_it_has_written(ending, monkeypatch):
    text, inputs, states = RECURRENT.replace("return %z, ", ending), recurrent_inputs(300, 3), []
    advance = Course.advance
    monkeypatch.setattr(executable, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr(Course, "advance", lambda *given: states.append(inputs[0].tobytes()) or advance(*given))
    assert_as_interpreted(loaded(text).run, graph_of(text), inputs, (300, 3))
    assert len(set(states)) == 1 and (len(states) > 20 or "write" in ending)


def test_threads_call_at_once_and_the_pool_may_be_a_released_artifacts(recurrent, prefixes):
    graphs = graph_of(RECURRENT), graph_of(PREFIXES)

    def calls(thread):
        for turn in range(5):
            assert_as_interpreted(recurrent.run, graphs[0], recurrent_inputs(turn, 30 + thread), (turn, 30 + thread))
            assert_as_interpreted(prefixes.run, graphs[1], prefixes_inputs(9 * thread + turn, [turn, 0, thread]))

    with mock.patch.object(pool._process, "pool", None):
        old = gk.aot.load(Path(__file__).parents[1] / "aot" / "stored" / "format-1.gk")
        old["train"](np.zeros((5, 3), np.float32), np.zeros(5, np.int64))
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(calls, range(3)))


def test_a_team_is_borrowed_once_for_a_whole_loop_and_only_if_it_is_of_use(recurrent, counting):
    if not (name := ctypes.util.find_library("gomp")):
        pytest.skip("there is no OpenMP runtime")
    openmp, regions = ctypes.CDLL(name), []
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    parallel = prototype(lambda *arguments: regions.append(prototype(("GOMP_parallel", openmp))(*arguments)))
    addresses = (ctypes.cast(function, ctypes.c_void_p).value for function in (parallel, openmp.omp_get_thread_num))
    team = Team(recurrent.program.pool_code, 2, *addresses)
    inputs = [np.array(0), np.array(5), np.array(-1)]
    counting.run_into(list(map(address_of, inputs)), [address_of(trips := np.array(0))], (), team)
    assert trips == 5 and not regions
    expected = interpret(graph_of(RECURRENT), inputs := recurrent_inputs(6, 200))
    results = list(map(np.zeros_like, expected))
    with mock.patch.object(executable, "_PAUSE_SECONDS", 1e6), mock.patch.object(recurrent, "_idle", []):
        recurrent.run_into(list(map(address_of, inputs)), list(map(address_of, results)), (6, 200), team)
    assert len(regions) == 1
    for got, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4)


def test_a_body_may_hold_a_collective():
    graph = graph_of("""
        input %xs: f32[3,2]
        %ys: f32[3,4] = scan(%xs, carried=0, sliced=1, length=3, reverse=false, shapes=[[4]]) body {
          input %x: f32[2]
          %y: f32[2] = neg(%x)
          %all: f32[2,2] = all_gather(%y, ranks=2)
          %z: f32[2,2] = cumsum(%all, axis=1)
          return %z
        }
        return %ys
    """)
    assert_as_interpreted(HOST.compile(graph), graph, [np.arange(6, dtype=np.float32).reshape(3, 2)])


def test_memory_follows_the_data_and_a_result_that_is_held_never_changes(prefixes, monkeypatch):
    monkeypatch.setattr(recycling, "idle_segments", [])
    held = [called(prefixes.run, prefixes_inputs(count, [0, count, 1]))[0] for count in (5, 900, 5, 6)]
    assert [result.tolist() for result in held] == [np.arange(n).cumsum().tolist() for n in (5, 900, 5, 6)]
    assert 0 < sum(segment.nbytes for segment in recycling.idle_segments) < 8 * 8 * 900
    del held
    called(prefixes.run, prefixes_inputs(900, [0, 900, 1]))
    with mock.patch.object(recycling, "_allocate") as allocate:
        called(prefixes.run, prefixes_inputs(890, [3, 20, 890]))
    assert not allocate.called
    inputs = prefixes_inputs(5000, [0, 0, 0])
    with mock.patch.object(recycling, "_allocate", side_effect=MemoryError("no room")), pytest.raises(MemoryError):
        called(prefixes.run, inputs)
    assert inputs[0] == 0
