"""How the thread pool divides a step. The kernels are Python functions, so a test decides which thread is slow."""

import ctypes
import itertools
import threading

import numpy as np
import pytest

from gradkiln.codegen.cpu.pool import pool_object
from gradkiln.codegen.cpu.target import host_target
from gradkiln.runtime.loader import load_object
from gradkiln.runtime.pool import Pool, pool_header

KERNEL = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * 5)


def pool_of(threads):
    return Pool(load_object(pool_object(host_target()), pool_header().functions), threads)


def ranges_of(pool, tasks, parts, work=lambda first, end: None):
    """Run one step, and return each call's first task, end and scratch memory, by the first."""
    calls = []

    @KERNEL
    def kernel(bases, references, first, end, scratch):
        work(first, end)
        calls.append((first, end, scratch))
        return 0

    step = np.zeros(1, pool_header().structs["step"])
    step["kernel"], step["tasks"], step["parts"] = ctypes.cast(kernel, ctypes.c_void_p).value, tasks, parts
    assert pool.run(pool.address, step.ctypes.data, 1, None, None) == 0
    return sorted(calls)


@pytest.mark.parametrize("threads", [2, 3, 5])
def test_every_task_is_done_once_and_no_range_is_empty(threads):
    pool = pool_of(threads)
    for parts, spare in itertools.product([2, 3, 15, 16, 17, 24, 40, 49, 64, 161, 1000], [0, 1, 7, 10**12]):
        firsts, ends, _ = zip(*ranges_of(pool, parts + spare, parts), strict=True)
        assert (*firsts, parts + spare) == (0, *ends) and len(set(ends)) == len(ends) and ends[0] > 0
        if parts < 16:
            assert len(ends) == min(parts, threads)


@pytest.mark.parametrize("slow", [0, 1])
def test_a_thread_that_is_done_takes_the_end_of_a_slower_one_s_part(slow):
    has_begun, is_helped = threading.Event(), threading.Event()

    def work(first, end):
        if first == 160 * slow:
            has_begun.set()
            is_helped.wait(60)
        elif first == 160 * (1 - slow):
            has_begun.wait(60)
        elif end == 160 * (slow + 1):
            is_helped.set()

    calls = ranges_of(pool_of(2), 320, 320, work)
    (scratch,) = (scratch for first, _, scratch in calls if first == 160 * slow)
    assert sum(end - first for first, end, used in calls if used == scratch) == 120
