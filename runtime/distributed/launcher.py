"""What a process can know and do before MPI starts: whether it is a rank, and how to end the whole job."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import time
import traceback
from types import TracebackType

# Every launcher of MPI tells a process its rank by one of these.
_RANKS = ("PMI_RANK", "PMI_ID", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")
_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "WORLD_SIZE")
# A launcher that ends a job drops the output that it has not yet passed on.
_SECONDS_TO_FORWARD = 0.3
# How long a failed rank may take over its threads, its `atexit` functions and its files.
_SECONDS_TO_EXIT = 10
# Children inherit the launcher's variables, but only one process can be the rank.
_OWNER = "GRADKILN_RANK_PROCESS"


class _Process:
    is_ending = False


def is_launched() -> bool:
    """Whether a launcher of MPI, such as `mpiexec` or `srun`, has started this process."""
    return any(name in os.environ for name in _RANKS) and os.environ.get(_OWNER) in (None, str(os.getpid()))


def claim_rank() -> None:
    """Let the processes that this one starts know that they are no ranks."""
    os.environ[_OWNER] = str(os.getpid())


def announced_size() -> tuple[str, int] | None:
    """Return the variable by which some launcher says how many ranks there are, and that number."""
    return next(((name, int(os.environ[name])) for name in _SIZES if os.environ.get(name, "").isdecimal()), None)


def end_job() -> None:
    """Have the exit of this process, which is under way, end every rank with a status that is not 0."""
    _Process.is_ending = True
    for number in (signal.SIGALRM, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    signal.alarm(_SECONDS_TO_EXIT)
    if "mpi4py.MPI" in sys.modules:
        from mpi4py.run import set_abort_status

        set_abort_status(1)
    else:
        # Before MPI starts, a launcher takes an exit status for no failure, and lets the other ranks wait for ever.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["raise"], ctypes.c_void_p(signal.SIGTERM), None)
    sys.stdout.flush()
    time.sleep(_SECONDS_TO_FORWARD)


def is_ending() -> bool:
    """Whether `end_job` has been called."""
    return _Process.is_ending


def end_job_on_exceptions() -> None:
    """Have an exception that nothing catches end the whole job, once it has been shown."""
    if not is_launched() or ((announced := announced_size()) and announced[1] == 1):
        return
    show, process = sys.excepthook, os.getpid()
    rank = next(os.environ[name] for name in _RANKS if name in os.environ)

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if os.getpid() != process:
            show(kind, error, trace)
            return
        try:
            error.add_note(f"It was raised on rank {rank}, and ends the job.")
            if show is sys.__excepthook__:
                # In one piece, since other ranks may be failing too.
                sys.stderr.write("".join(traceback.format_exception(error)))
            else:
                show(kind, error, trace)
        finally:
            end_job()

    sys.excepthook = hook
