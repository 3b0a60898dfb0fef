"""Threads that are borrowed from an OpenMP runtime for the length of each call."""

from __future__ import annotations

import functools

import numpy as np

from gradkiln.runtime.header import Header, read_header
from gradkiln.runtime.loader import load_object
from gradkiln.runtime.pool import pool_header
from gradkiln.runtime.program import SCRATCH_BYTES
from gradkiln.runtime.storage import address_of, aligned_bytes

_RUN = "gradkiln_run_in_team"


@functools.cache
def team_header() -> Header:
    """Return `team.h`, which defines the memory of a team and the function that runs steps on it."""
    return read_header("team.h")


class Team:
    """Is used as a `Pool` is. `parallel` and `thread_number` are the addresses of OpenMP's functions."""

    def __init__(self, pool_code: bytes, threads: int, parallel: int, thread_number: int) -> None:
        structs = pool_header().structs
        head = structs["pool"].itemsize
        pool = aligned_bytes(head + threads * structs["member"].itemsize)
        pool[:] = 0
        scratch = aligned_bytes((threads - 1) * SCRATCH_BYTES)
        pool[:head].view(structs["pool"])["threads"] = threads
        pool[head:].view(structs["member"])["scratch"][1:] = address_of(scratch) + SCRATCH_BYTES * np.arange(
            threads - 1
        )
        state = np.array([(address_of(pool), parallel, thread_number, 0)], team_header().structs["team"])
        self.address = address_of(state)
        self.run = load_object(pool_code, [_RUN]).function(_RUN, team_header().functions[_RUN])
        self._kept_alive = pool, scratch, state
