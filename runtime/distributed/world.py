"""The ranks of this job, and all that passes between them. This is the only module that calls mpi4py.

Before anything else is sent, the ranks compare what each is about to do. So ranks that are out of step, or one that has
ended, cause an error on every rank, where MPI would hang or mix up the data.
"""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import pickle
import signal
import sys
import threading
import time
import zlib
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from gradkiln.ir.interpreter import evaluate
from gradkiln.ir.ops import OPS
from gradkiln.ir.types import Array
from gradkiln.runtime import pool
from gradkiln.runtime.distributed import launcher
from gradkiln.runtime.program import Collective

_ENDED = "has ended"
# A rank that waits for the others polls for so long, and then sleeps between polls to leave them its core.
_SPIN_SECONDS, _NAP_SECONDS = 0.05, 0.001
# What launchers and schedulers send to a job that is to stop.
_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1


class _Thread(threading.local):
    is_alone = False


_thread = _Thread()


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Make this thread's collectives send nothing, and act as if every rank had this one's data."""
    outer, _thread.is_alone = _thread.is_alone, True
    try:
        yield
    finally:
        _thread.is_alone = outer


@contextlib.contextmanager
def _signals_held() -> Iterator[None]:
    """Put off the handlers of signals, since one that raises would leave the other ranks halfway through."""
    held: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {number: handler for number in _SIGNALS if is_main and callable(handler := signal.getsignal(number))}
    try:
        for number in handlers:
            signal.signal(number, lambda number, _: held.append(number))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for arrived in held:
            signal.raise_signal(arrived)


def _share_of_cores(own: frozenset[int], everyone: Sequence[frozenset[int]]) -> int:
    """Divide each core among the ranks that may run on it."""
    return max(math.floor(sum(Fraction(1, sum(core in cores for cores in everyone)) for core in own)), 1)


class World:
    """This process's view of the job. Without MPI it has one rank."""

    def __init__(self) -> None:
        self.rank, self.size = 0, 1
        self.timeout = math.inf
        self._mpi: Any = None
        self._comm: Any = None
        self._lock = threading.RLock()
        self._process = os.getpid()
        # Why nothing more can be sent, and whether the other ranks know that too.
        self._failure: tuple[str, bool] | None = None
        self._agreed: dict[tuple[int, tuple[bool, ...]], tuple[bool, ...]] = {}

    def join(self) -> None:
        """Start MPI if a launcher or the program asks for it, and share the machine's cores among its ranks."""
        if self._mpi is None and (launcher.is_launched() or "mpi4py.MPI" in sys.modules):
            try:
                from mpi4py import MPI
            except ImportError as error:
                raise RuntimeError(
                    f"running under MPI needs mpi4py; install gradkiln's extra [mpi] ({error})"
                ) from None
            self._mpi = MPI
            # A communicator of our own keeps the program's use of MPI apart.
            self._comm = MPI.COMM_WORLD.Dup()
            self._process = os.getpid()
            self.rank, self.size = self._comm.rank, self._comm.size
            neighbours = self._comm.Split_type(MPI.COMM_TYPE_SHARED)
            cores = pool.usable_cores()
            pool.set_default_threads(_share_of_cores(cores, neighbours.allgather(cores)))
            neighbours.Free()
            launcher.claim_rank()
            atexit.register(self._leave)
        if self.size == 1 and (announced := launcher.announced_size()) and announced[1] > 1:
            raise RuntimeError(
                f"{announced[0]} is {announced[1]}, but MPI has one rank, so each process would train by itself; "
                "start them with the mpiexec of the MPI that mpi4py uses"
            )

    def _leave(self) -> None:
        if os.getpid() != self._process or self.size == 1 or self._mpi.Is_finalized() or launcher.is_ending():
            return
        if self._failure and not self._failure[1]:
            launcher.end_job()
            return
        self.timeout = math.inf
        # The ranks that have not ended say so.
        with contextlib.suppress(RuntimeError), _signals_held():
            self._rendezvous(_ENDED)

    def _wait(self, request: Any, what: str) -> None:
        start = time.monotonic()
        while not request.Test():
            waited = time.monotonic() - start
            if waited > self.timeout:
                raise RuntimeError(f"rank {self.rank} {what}, and has waited {self.timeout:g} s for the other ranks")
            if waited < _SPIN_SECONDS:
                os.sched_yield()
            else:
                time.sleep(_NAP_SECONDS)

    def _rendezvous(self, what: str) -> None:
        """Wait for all ranks, and raise on each of them unless they are all about to do `what`."""
        if os.getpid() != self._process:
            raise RuntimeError("a forked process is no rank, and cannot take part in collectives")
        if self._failure:
            raise RuntimeError(self._failure[0])
        # MPI may write to these for as long as the request is open.
        self._own, self._all = np.array([zlib.crc32(what.encode())]), np.empty(self.size, np.int64)
        try:
            self._wait(self._comm.Iallgather(self._own, self._all), what)
        except BaseException as error:
            self._failure = str(error) or "a collective was interrupted", False
            raise
        if (self._all != self._own).any():
            doings: list[str] = self._comm.allgather(what)
            first = {doing: doings.index(doing) for doing in doings}
            shown = ", while ".join(f"rank {rank} {doing}" for doing, rank in first.items())
            advice = "Every rank must make the same collective calls, and take the same number of steps"
            self._failure = f"the ranks are out of step: {shown}. {advice}", True
            raise RuntimeError(self._failure[0])

    def _reduce(self, source: Array, target: Array, combine: str) -> None:
        # MPI's minimum and maximum keep a NaN on some ranks and drop it on others.
        nans = np.isnan(source.ravel()) if combine in ("min", "max") and source.dtype.kind == "f" else None
        sent = self._mpi.IN_PLACE if np.may_share_memory(source, target) else source
        self._comm.Allreduce(sent, target, getattr(self._mpi, combine.upper()))
        if nans is not None:
            self._comm.Allreduce(self._mpi.IN_PLACE, nans.view(np.uint8), self._mpi.MAX)
            np.putmask(target, nans, np.nan)

    def exchange(self, collective: Collective, source: Array, target: Array) -> None:
        """Take part in a collective. The arrays are contiguous, and are either the same memory or apart."""
        op, attrs, _ = collective
        if not _thread.is_alone:
            self._agreed.clear()
        if self.size == 1 or _thread.is_alone:
            target[...] = evaluate(OPS[op], [source], attrs)[0] if attrs["ranks"] > 1 else source
            return
        sent, received = (x.view(np.uint8) if x.dtype == np.bool_ else x for x in (source, target))
        with self._lock, _signals_held():
            self._rendezvous(f"calls {collective}")
            if op == "all_reduce":
                self._reduce(sent, received, attrs["combine"])
            elif op == "all_gather":
                self._comm.Allgather(sent, received)
            else:
                if attrs.get("root", self.rank) == self.rank and not np.may_share_memory(source, target):
                    target[...] = source
                if op == "broadcast":
                    self._comm.Bcast(received, attrs["root"])

    def gather(self, obj: Any, what: str) -> list[Any]:
        """Return each rank's object. `what` says, after the word "rank", what all of them are doing."""
        if self.size == 1 or _thread.is_alone:
            return [obj] * self.size
        # Nothing may fail on one rank alone once they have met.
        data = pickle.dumps(obj)
        with self._lock, _signals_held():
            self._rendezvous(what)
            everyone = self._comm.allgather(data)
        return list(map(pickle.loads, everyone))

    def on_any_rank(self, flags: tuple[bool, ...], what: str, number: int | None = None) -> tuple[bool, ...]:
        """Return which of the flags some rank has set.

        A compiled call asks while it tries each of its traces, and again if it makes a new one, but the other ranks
        must be asked just once. So a question's answer is kept, by its `number` in the call, until the next collective.
        """
        if number is None or _thread.is_alone:
            return tuple(map(any, zip(*self.gather(flags, what), strict=True)))
        if (number, flags) not in self._agreed:
            self._agreed[number, flags] = self.on_any_rank(flags, what)
        return self._agreed[number, flags]


world = World()
