"""Stops a compile at a chosen point, and tells whether another thread has to wait for it. Nothing here is timed."""

import functools
import threading
import time
from concurrent.futures import Future

from comparing import assert_same, plain

import gradkiln as gk
from gradkiln.runtime.claims import board

# Only a test that fails waits so long.
PATIENCE = 60
X = gk.ones(2)


def started(work):
    """Return the future of some work in a new thread."""
    future = Future()

    def run():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def together(*works):
    """Return the results of some work that starts at once, each in its own thread."""
    barrier = threading.Barrier(len(works))
    futures = [started(lambda work=work: (barrier.wait(), work())[1]) for work in works]
    return [future.result(5 * PATIENCE) for future in futures]


def waits(future, threads=1):
    """Whether so many threads come to wait for another's claims before this work ends."""
    for _ in range(1000 * PATIENCE):
        if future.done() or len(board.changed._waiters) >= threads:
            return not future.done()
        time.sleep(0.001)
    raise TimeoutError("the work neither ends nor waits for a claim")


class Pause:
    """Once `during` has started some work, the first thread that calls `here` stops until the block ends.

    `in_trace` does the same from traced code, to which it adds nothing that is checked but its own identity.
    """

    def __init__(self):
        self._once, self._reached, self._resumed = threading.Lock(), threading.Event(), threading.Event()
        self._once.acquire()
        self.in_trace = functools.lru_cache(maxsize=0)(lambda: self.here())

    def here(self, *_):
        if self._once.acquire(blocking=False):
            self._reached.set()
            assert self._resumed.wait(PATIENCE)

    def during(self, work):
        self._once.release()
        self._future = started(work)
        return self

    def __enter__(self):
        self._future.add_done_callback(lambda _: self._reached.set())
        assert self._reached.wait(PATIENCE) and not self._future.done(), self._future.exception(0)
        return self._future

    def resume(self):
        self._resumed.set()

    def __exit__(self, *exception):
        self.resume()
        self._future.result(PATIENCE)


def traces():
    return gk.debug.counters()["traces"]


class Training:
    """A small model, its optimizer and their step, which calls `pause` at its end."""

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
