"""The process's worker threads. Their code is native, and comes with the first program that runs."""

from __future__ import annotations

import functools
import operator
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from gradkiln.runtime.header import Header, read_header
from gradkiln.runtime.program import SCRATCH_BYTES
from gradkiln.runtime.storage import address_of, aligned_bytes

MAX_THREADS = 1024


@functools.cache
def pool_header() -> Header:
    """Return `pool.h`, which defines the memory and the functions of the pool."""
    return read_header("pool.h")


def _stop(stop: Callable[[int], None], address: int, process: int, *kept_alive: Any) -> None:
    if os.getpid() == process:  # a forked child has no workers to wait for
        stop(address)


class Pool:
    """Worker threads, which end when the pool is no longer used."""

    def __init__(self, library: Any, threads: int) -> None:
        header = pool_header()
        state = aligned_bytes(header.structs["pool"].itemsize + threads * header.structs["member"].itemsize)
        state[:] = 0
        scratch = aligned_bytes((threads - 1) * SCRATCH_BYTES)
        functions = {name: prototype(library[name]) for name, prototype in header.functions.items()}
        self.address = address_of(state)
        # ctypes releases the GIL for the length of a call.
        self.run = functions["gradkiln_run"]
        self._kept_alive = library, state, scratch
        functions["gradkiln_start"](self.address, threads, address_of(scratch), SCRATCH_BYTES)
        weakref.finalize(self, _stop, functions["gradkiln_stop"], self.address, os.getpid(), *self._kept_alive)


class _Process:
    def __init__(self) -> None:
        self.threads: int | None = None
        self.pool: Pool | None = None
        # A signal handler may make a compiled call while the pool is loaded.
        self.lock = threading.RLock()


_process = _Process()


def _after_fork() -> None:
    _process.pool, _process.lock = None, threading.RLock()


os.register_at_fork(after_in_child=_after_fork)


def usable_cores() -> frozenset[int]:
    """Return the cores that this process may run on."""
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def get_num_threads() -> int:
    """Return how many threads compiled code uses: by default, the usable cores, or a rank's share of them."""
    return _process.threads or len(usable_cores())


def chosen_threads() -> int | None:
    """Return the number of threads, if it has been set."""
    return _process.threads


def set_default_threads(threads: int) -> None:
    """Use so many threads, unless the program has chosen a number."""
    if _process.threads is None:
        set_num_threads(min(threads, MAX_THREADS))


def set_num_threads(threads: int, /) -> None:
    """Set how many threads compiled code uses. Nothing is recompiled, and results do not change."""
    if not 1 <= operator.index(threads) <= MAX_THREADS:
        raise RuntimeError(f"set_num_threads expects 1 to {MAX_THREADS} threads, but got {threads}")
    with _process.lock:
        _process.threads, _process.pool = operator.index(threads), None


def current_pool(load: Callable[[], Any]) -> Pool:
    """Return the pool, starting it from the library that `load` returns if there is none."""
    pool = _process.pool
    if pool is None:
        with _process.lock:
            pool = _process.pool = _process.pool or Pool(load(), get_num_threads())
    return pool
