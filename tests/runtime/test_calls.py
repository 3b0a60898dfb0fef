"""Compiled calls under failure, threads, `fork` and long use."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from comparing import assert_same, plain
from scripts import run_script
from threads import Pause

import gradkiln as gk
from gradkiln.nn import functional as F


def test_a_bad_index_names_its_line_harms_no_state_and_the_next_call_works():
    model = gk.nn.Sequential(gk.nn.Embedding(5, 4), gk.nn.BatchNorm1d(4), gk.nn.Dropout(), gk.nn.Linear(4, 3))
    optimizer = gk.optim.AdamW(model.parameters())

    @gk.compile
    def step(x, y):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    def state():
        grads = [p.grad for p in model.parameters()]
        return plain([model.state_dict(), optimizer.state_dict()["state"], grads, generator.get_state()])

    generator, good = gk.manual_seed(0), (gk.tensor([0, 4, 2]), gk.tensor([2, 0, 1]))
    step(*good)
    before, line = state(), step.__wrapped__.__code__.co_firstlineno + 3
    for bad, message in (((gk.tensor([0, 5, 2]), good[1]), "index 5"), ((good[0], gk.tensor([2, -1, 7])), "target -1")):
        with pytest.raises(IndexError, match=rf"{message} is out of bounds.*test_calls.py:{line}\)"):
            step(*bad)
        assert_same(state(), before, exact=True)
    step(*good)
    assert optimizer.state[model[0].weight]["step"].item() == 2


def test_integer_division_by_zero_is_an_exception():
    divide = gk.compile(lambda a, b: a // b)
    with pytest.raises(RuntimeError, match=r"ZeroDivisionError.*test_calls.py"):
        divide(gk.tensor([1, 2]), gk.tensor([1, 0]))
    assert divide(gk.tensor([-(2**63), 7]), gk.tensor([-1, 2])).tolist() == [-(2**63), 3]


def test_a_failed_allocation_is_an_exception_at_the_users_line():
    count = gk.zeros(())

    @gk.compile
    def huge(x):
        count.add_(1)
        return x.expand(2**28, 2**28) * 2

    with pytest.raises(MemoryError, match=rf"test_calls.py:{huge.__wrapped__.__code__.co_firstlineno + 3}"):
        huge(gk.ones(1))
    assert count.item() == 0


def test_eight_threads_share_one_function():
    weights, total = gk.randn(96, 96), gk.zeros(96, 96)
    pure = gk.compile(lambda x: (x @ weights).tanh().softmax(1))
    writing = gk.compile(lambda x: total.add_(x))

    def work(number):
        x = gk.full((96 + number % 2, 96), number / 100)
        for _ in range(100):
            assert_same(pure(x), (x @ weights).tanh().softmax(1))
            writing(gk.ones(96, 96))

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))
    assert (total == 800).all()


def test_grad_mode_and_tracing_belong_to_one_thread():
    w, pause = gk.ones(2, requires_grad=True), Pause()
    with pause.during(gk.compile(gk.no_grad()(lambda: pause.in_trace()))):
        doubled = w * 2
    assert doubled.requires_grad and doubled.tolist() == [2, 2]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_runs_and_compiles():
    run_script("""
        gk.set_num_threads(3)
        x = gk.ones(200, 200)
        square = gk.compile(lambda x: x @ x)
        square(x)
        child = os.fork()
        right = (square(x) == 200).all() and (gk.compile(lambda x: x @ x + 1)(x) == 201).all()
        if not child:
            os._exit(0 if right else 1)
        assert right and os.waitpid(child, 0)[1] == 0
    """)


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="reads /proc")
def test_memory_stays_flat_over_many_calls_and_recompiles():
    output = run_script("""
        import gc, warnings
        warnings.simplefilter("ignore")
        model = gk.nn.Linear(64, 64)
        optimizer = gk.optim.Adam(model.parameters())

        @gk.compile
        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            return loss

        forward = gk.compile(model)
        scaled = gk.compile(lambda x, factor: (x * factor).cumsum(0).cumsum(1))

        def growth(call, warm_up, count):
            sizes = []
            for numbers in (range(warm_up), range(warm_up, warm_up + count)):
                for number in numbers:
                    call(number)
                gc.collect()
                sizes.append(int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE"))
            print((sizes[1] - sizes[0]) / 2**20)

        growth(lambda number: step(gk.ones(64, 64)), 100, 10_000)
        growth(lambda number: forward(gk.ones(64, 64)).sum().backward(), 100, 2_000)
        growth(lambda number: scaled(gk.ones(128, 128), number + 2), 100, 200)
    """)
    # Keeping one result a call would take 160 MiB, 32 MiB and 12 MiB.
    assert [float(mebibytes) < 2 for mebibytes in output.split()] == [True] * 3, output


def test_results_are_recycled_only_when_nothing_refers_to_them():
    double = gk.compile(lambda x: x * 2)
    kept = [double(gk.ones(4)).numpy()[1:], double(gk.full((4,), 2.0))[1:], np.asarray(double(gk.full((4,), 3.0)))]
    gc.collect()
    addresses = {double(gk.zeros(4)).numpy().ctypes.data for _ in range(20)}
    assert [item.tolist()[0] for item in kept] == [2, 4, 6] and len(addresses) <= 2


def test_the_default_is_the_cores_that_the_process_may_use():
    assert run_script("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); print(gk.get_num_threads())") == "1\n"
    with pytest.raises(RuntimeError, match="1 to"):
        gk.set_num_threads(0)
