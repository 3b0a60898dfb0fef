"""The one process group, which is the whole job."""

from __future__ import annotations

import datetime
import math

from gradkiln._core.modes import modes
from gradkiln.runtime.distributed import launcher
from gradkiln.runtime.distributed.world import World, world

# These name a transport, which cannot change a result.
_BACKENDS = ("mpi", "gloo", "nccl")
_DEFAULT_TIMEOUT = datetime.timedelta(minutes=30)

# A rank may fail before it joins the others, and they would then wait for it.
launcher.end_job_on_exceptions()


class _Process:
    is_initialized = False


def joined(group: object = None) -> World:
    """Return the world, for a function that was given this `group`."""
    if not _Process.is_initialized:
        raise ValueError("the default process group has not been initialized; call init_process_group() first")
    if group is not None:
        raise NotImplementedError("the only process group is the whole job; leave out group")
    return world


def refuse_tracing(name: str) -> None:
    """Refuse, within a compiled function, a call that is no op and so cannot be traced."""
    if modes.trace is not None:
        modes.trace.refuse(f"{name} would run only while compiling; call it outside")


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: datetime.timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
) -> None:
    """Join the other processes of the launcher, over MPI whatever the `backend`, or else be the only rank.

    A collective raises if the other ranks have not reached it within `timeout`, by default 30 minutes. `world_size` and
    `rank` are the launcher's to decide, and are checked if they are given.
    """
    refuse_tracing("init_process_group()")
    if _Process.is_initialized:
        raise ValueError("trying to initialize the default process group twice")
    if backend is not None and str(backend).lower() not in _BACKENDS:
        raise ValueError(f"unknown backend {backend!r}; leave it out, or say 'mpi'")
    if init_method not in (None, "env://"):
        raise NotImplementedError(f"init_method={init_method!r} is not supported; start the ranks with mpiexec")
    if not isinstance(timeout, datetime.timedelta | None):
        raise TypeError(f"timeout must be a datetime.timedelta, but got {timeout!r}")
    world.join()
    for name, given, found in (("world_size", world_size, world.size), ("rank", rank, world.rank)):
        if given not in (-1, found):
            raise ValueError(f"{name} is given as {given}, but is {found}; start the ranks with mpiexec -n N")
    world.timeout = (_DEFAULT_TIMEOUT if timeout is None else timeout).total_seconds() or math.inf
    _Process.is_initialized = True


def destroy_process_group(group: object = None) -> None:
    """Leave the group. It waits for no other rank, and MPI itself ends with the process."""
    joined(group)
    refuse_tracing("destroy_process_group()")
    _Process.is_initialized = False


def is_available() -> bool:
    """Return True, since a world of one rank needs no MPI."""
    return True


def is_initialized() -> bool:
    """Whether `init_process_group` has been called."""
    if modes.trace is not None:
        modes.trace.root.ask(
            lambda number: _Process.is_initialized, "the process group has been initialized or destroyed"
        )
    return _Process.is_initialized


def get_backend(group: object = None) -> str:
    """Return "mpi"."""
    joined(group)
    return "mpi"


def get_rank(group: object = None) -> int:
    """Return this process's number, from 0."""
    return joined(group).rank


def get_world_size(group: object = None) -> int:
    """Return the number of processes."""
    return joined(group).size
