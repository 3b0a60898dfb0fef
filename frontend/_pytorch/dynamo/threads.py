"""Runs programs on PyTorch's own threads.

OpenMP's workers spin for milliseconds after an op, and those of gradkiln's pool after a program. With as many of each
as there are cores, every hand-over would cost a worker its core for that long.
"""

from __future__ import annotations

import ctypes
import functools
import os

import torch

from gradkiln.runtime.executable import Executable
from gradkiln.runtime.loader import load_object
from gradkiln.runtime.pool import MAX_THREADS, Pool, chosen_threads, pool_header
from gradkiln.runtime.team import Team


class _Process:
    # By their numbers of threads.
    teams: dict[int, Team | Pool] = {}  # noqa: RUF012
    is_forked = False


def _after_fork() -> None:
    _Process.teams, _Process.is_forked = {}, True


os.register_at_fork(after_in_child=_after_fork)


@functools.cache
def _openmp() -> tuple[int, int] | None:
    """Return where OpenMP starts a parallel region and numbers its threads, if PyTorch has such functions."""
    library = ctypes.CDLL(torch._C.__file__)
    try:
        start, number = library.GOMP_parallel, library.omp_get_thread_num
    except AttributeError:
        return None
    return ctypes.cast(start, ctypes.c_void_p).value or 0, ctypes.cast(number, ctypes.c_void_p).value or 0


def shared_team(executable: Executable) -> Team | Pool | None:
    """Return the threads for a call, which are as many as PyTorch uses, or None if the user has chosen other ones."""
    threads = min(torch.get_num_threads(), MAX_THREADS)
    if chosen_threads() not in (None, threads):
        return None
    teams = _Process.teams
    if threads not in teams:
        # GNU's OpenMP would wait for ever for the workers that a child of `fork` has lost.
        code, openmp = executable.program.pool_code, None if _Process.is_forked else _openmp()
        teams[threads] = (
            Team(code, threads, *openmp) if openmp else Pool(load_object(code, pool_header().functions), threads)
        )
    return teams[threads]
