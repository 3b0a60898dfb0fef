"""What a process can know and do before MPI starts: whether it is a rank, and how to end the whole job."""

from __future__ import annotations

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


def is_launched() -> bool:
    """Whether a launcher of MPI, such as `mpiexec` or `srun`, has started this process."""
    return any(name in os.environ for name in _RANKS)


def announced_size() -> tuple[str, int] | None:
    """Return the variable by which some launcher says how many ranks there are, and that number."""
    return next(((name, int(os.environ[name])) for name in _SIZES if os.environ.get(name, "").isdecimal()), None)


def end_job() -> None:
    """End every rank, with a status that is not 0."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(_SECONDS_TO_FORWARD)
    finally:
        if (mpi := sys.modules.get("mpi4py.MPI")) and mpi.Is_initialized() and not mpi.Is_finalized():
            mpi.COMM_WORLD.Abort(1)
        # Before MPI starts, a launcher takes an exit status for no failure, and lets the other ranks wait for ever.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


def end_job_on_exceptions() -> None:
    """Have an exception that nothing catches end the whole job, once it has been shown."""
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
