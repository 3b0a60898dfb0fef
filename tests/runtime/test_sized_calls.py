"""One loaded program at many sizes: what it refuses, the memory that it takes, and calls from several threads."""

import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hardening import checked_build, hardened
from ir_text import graph_of

import gradkiln as gk
from gradkiln._backend import specialising
from gradkiln._backend.devices import HOST
from gradkiln.codegen.loops import sizes as loop_sizes
from gradkiln.ir.arena import lifetimes
from gradkiln.ir.interpreter import interpret
from gradkiln.ir.sizes import SizeError
from gradkiln.passes.pipeline import run_passes
from gradkiln.runtime import executable, pool, recycling
from gradkiln.runtime.executable import Executable
from gradkiln.runtime.storage import address_of, aligned_bytes

# The sums of the rows are a temporary, the result is their outer product with `y`, and `calls` is written.
OUTER = """
    symbol n(min=0, max=1099511627776, hint=1)
    symbol m(min=0, max=1099511627776, hint=1)
    require n != 13 else "n must not be 13"
    input %x: f32[n,64]
    input %y: f32[m]
    input %calls: f32[]
    %sums: f32[n,1] = sum(%x, axes=[1])
    %sorted: i64[n,1] = argsort(%sums, axis=0, descending=false)
    %column: f32[n,1] = gather(%sums, %sorted, axis=0)
    %left: f32[m,n] = view(%column, layout=<[m,n] * [0,1] + 0>)
    %right: f32[m,n] = view(%y, layout=<[m,n] * [1,0] + 0>)
    %outer: f32[m,n] = mul(%left, %right)
    %one: f32[] = full(value=1.0)
    %more: f32[] = add(%calls, %one)
    write %calls = %more
    return %outer
"""


@pytest.fixture(scope="module")
def program():
    return HOST.build(run_passes(graph_of(OUTER)))


@pytest.fixture(autouse=True)
def no_arena_yet(monkeypatch):
    monkeypatch.setattr(recycling, "idle_arenas", [])


def arrays(n, m):
    rng = np.random.default_rng(n)
    return [rng.integers(-9, 9, shape).astype(np.float32) for shape in ((n, 64), (m,), ())]


def checked_call(run, n, m):
    x, y, calls = inputs = arrays(n, m)
    before = calls.item()
    (result,) = run(list(map(address_of, inputs)), (n, m))
    assert np.array_equal(result.array, np.outer(y, np.sort(x.sum(1))).ravel()) and calls == before + 1
    return result


def test_it_is_right_under_every_check_at_any_sizes():
    run = checked_build(graph_of(OUTER))
    for n, m in ((0, 0), (0, 3), (3, 0), (1, 1), (17, 33), (300, 2), (1, 1)):
        checked_call(run, n, m)


@pytest.mark.parametrize("for_each_size", [False, True])
@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((-1, 1), "expected n to be from 0 to 1099511627776, but it is -1"),
        ((1, 2**40 + 1), "expected m to be from 0 to 1099511627776, but it is 1099511627777"),
        ((13, 2), "n must not be 13, with n = 13, m = 2"),
        ((2**20, 2**19), "at most 1 TiB, with n = 1048576, m = 524288"),
        ((2**33, 0), "at most 1 TiB"),
        # In 64 bits the result would have 0 bytes, and then 4.
        ((2**31, 2**31), "overflows|at most 1 TiB"),
        ((2**31 - 2**16 + 1, 2**31 + 2**16 + 1), "overflows|at most 1 TiB"),
        ((2**64 + 1, 1), "64-bit integer|expected n to be from"),
        ((1,), "integer for each of"),
    ],
)
def test_bad_sizes_are_refused_before_anything_is_allocated_or_written(program, for_each_size, sizes, message):
    run = specialising.for_each_size(graph_of(OUTER), HOST.compile) if for_each_size else HOST.load(program)
    checked_call(run, 2, 2)
    with mock.patch.object(recycling, "aligned_bytes") as allocate, pytest.raises(SizeError, match=message):
        # Any access would fault.
        run([0, 0, 0], sizes)
    assert not allocate.called
    checked_call(run, 2, 2)


def test_the_arena_follows_the_sizes_of_the_call(program):
    run = HOST.load(program)
    for n in (0, 100, 20_000):
        checked_call(run, n, 1)
        (arena,) = recycling.idle_arenas
        assert 4 * n <= arena.nbytes <= 20 * n + 256


def test_memory_does_not_grow_with_the_number_of_sizes(program):
    run, inputs = HOST.load(program), arrays(20, 3000)
    addresses, sizes = list(map(address_of, inputs)), np.random.default_rng(0).permutation(3000).tolist()
    run(addresses, (20, 3000))
    tracemalloc.start()
    try:
        for m in sizes:
            run(addresses, (20, m))
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert kept < 3 * 4 * 20 * 3000


def test_a_growing_result_is_seldom_allocated_and_a_small_one_pins_no_large_block(program):
    run = HOST.load(program)
    with mock.patch.object(recycling, "_allocate", wraps=recycling._allocate) as allocate:
        addresses = {checked_call(run, 64, m).address for m in range(100, 300)}
    assert allocate.call_count <= 8
    large = checked_call(run, 64, 299).address
    assert large in addresses and checked_call(run, 64, 1).address != large


def test_a_result_that_is_held_never_changes(program):
    run = HOST.load(program)
    held = [(result := checked_call(run, n, 5), result.array.copy()) for n in (9, 8, 9, 30, 7, 8, 0, 9) * 3]
    assert all(np.array_equal(result.array, copy) for result, copy in held)


def test_threads_call_at_different_sizes_at_once(program):
    run = HOST.load(program)

    def calls(thread):
        for turn in range(40):
            checked_call(run, 20 + 150 * thread + turn % 3, 100 - turn)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(calls, range(4)))


def test_the_pauses_are_chosen_anew_when_the_work_has_grown(program, monkeypatch):
    loaded = Executable(program)
    checked_call(loaded.run, 2, 2)
    assert not loaded._pauses.steps
    monkeypatch.setattr(executable, "_PAUSE_SECONDS", 0)
    checked_call(loaded.run, 3, 2)
    assert not loaded._pauses.steps
    checked_call(loaded.run, 2000, 100)
    assert len(loaded._pauses.steps) == program.harmless > 0


def test_the_pool_of_a_released_artifact_runs_it_too(program):
    with mock.patch.object(pool._process, "pool", None):
        old = gk.aot.load(Path(__file__).parents[1] / "aot" / "stored" / "format-1.gk")
        old["train"](np.zeros((5, 3), np.float32), np.zeros(5, np.int64))
        for n, m in ((0, 0), (0, 4), (40, 4)):
            checked_call(HOST.load(program), n, m)


def test_it_can_be_run_a_step_at_a_time(program):
    loaded, (x, y, calls), result = Executable(program), arrays(9, 4), np.zeros((4, 9), np.float32)
    arena = aligned_bytes(1024)
    run, arena = loaded.stepper([x, y, calls, result], arena, (9, 4)), weakref.ref(arena)
    assert arena() is not None
    for step in range(len(program.steps)):
        run(step, 1)
    assert np.array_equal(result, np.outer(y, np.sort(x.sum(1))))


def test_a_collective_takes_the_sizes_of_the_call():
    graph = graph_of("""
        symbol n(min=1, max=99, hint=2)
        input %x: f32[n,3]
        %y: f32[n,3] = neg(%x)
        %all: f32[2,n,3] = all_gather(%y, ranks=2)
        %sum: f32[2,n,3] = all_reduce(%all, combine="sum", ranks=2)
        %z: f32[2,n,3] = abs(%sum)
        return %z
    """)
    run = HOST.load(HOST.build(run_passes(graph)))
    for n in (1, 50, 7):
        x = np.arange(3 * n, dtype=np.float32).reshape(n, 3)
        assert np.array_equal(run([address_of(x)], (n,))[0].array, interpret(graph, [x])[0].ravel())


def test_a_back_end_that_needs_numbers_keeps_only_the_latest_programs(monkeypatch):
    monkeypatch.setattr(specialising, "_CACHED_PROGRAMS", 2)
    compile_static = mock.Mock(wraps=HOST.compile)
    run = specialising.for_each_size(graph_of(OUTER), compile_static)
    for n in (2, 0, 2, 1, 2, 0):
        checked_call(run, n, 2)
    assert [call.args[0].inputs[0].type.shape[0] for call in compile_static.call_args_list] == [2, 0, 1, 0]


def test_hardening_sees_a_faulty_plan_and_a_failure_that_compile_falls_back_from():
    def function(x):
        return (x.cumsum(0) @ x.cumsum(1).T).cumsum(0)

    everything_at_zero = mock.patch.object(
        loop_sizes, "segment_stackings", lambda graph: [dict.fromkeys(lifetimes(graph), ())]
    )
    with pytest.raises(AssertionError, match="alive together overlap"), everything_at_zero, hardened():
        gk.compile(function, dynamic=True)(gk.ones(5, 4))
    symbols_fail = mock.patch.object(loop_sizes, "segment_stackings", side_effect=KeyError("no stacking"))
    with pytest.raises(KeyError, match="no stacking"), symbols_fail, hardened():
        gk.compile(function, dynamic=True)(gk.ones(5, 4))
