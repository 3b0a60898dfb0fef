"""Stops a compile at a chosen point, and tells whether another thread has to wait for it. Nothing here is timed."""

import functools
import threading
import time
from concurrent.futures import Future

from gradkiln.runtime.claims import board

# Only a test that fails waits so long.
PATIENCE = 60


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
