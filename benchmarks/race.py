"""Times several runners on one workload.

Each lives in a process of its own, with empty compile caches, and is stopped while another is timed. Rounds alternate,
so the ratios hold on a noisy machine. Every result must agree with the first runner's.
"""

import multiprocessing
import os
import re
import signal
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

ROUNDS, SECONDS = 7, 0.25


class Figures(NamedTuple):
    """The seconds of a call and of the first three together, and the process's peak memory in MiB.

    `finding` is what the entrant's `examine`, if it has one, returned after those three.
    """

    call: float
    first: float
    peak: float
    finding: object


def _status_bytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def peak_bytes():
    """Return the most memory that this process has held."""
    return _status_bytes("VmHWM")


def resident_bytes():
    """Return the memory that this process holds."""
    return _status_bytes("VmRSS")


def median_seconds(call):
    """Return the median time of the calls of one round: at least three, unless fewer fill a second."""
    times, end = [], time.perf_counter() + SECONDS
    while (len(times) < 3 and sum(times) < 1) or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _serve(pipe, entrant, folder):
    cache = tempfile.mkdtemp(dir=folder)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["GRADKILN_CACHE_DIR"] = os.environ["TMPDIR"] = cache
    tempfile.tempdir = cache
    T, work = entrant.load()
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak that seeding the weights set
    call, start = entrant.prepare(T, work), time.perf_counter()
    result = [call() for _ in range(3)][-1]
    first, result = time.perf_counter() - start, np.array(result.cpu().numpy() if hasattr(result, "numpy") else result)
    pipe.send((first, entrant.examine(T, work, call) if hasattr(entrant, "examine") else None, result))
    while pipe.recv():
        seconds = median_seconds(call)
        peak = peak_bytes() / 2**20
        pipe.send((seconds, peak))


def _check(entrant, result, expected):
    # A loss is compared after two updates, which magnify rounding.
    tolerance = getattr(entrant, "tolerance", 2e-3 if entrant.name.startswith("train") else 1e-4)
    if not (error := np.linalg.norm(result - expected) / np.linalg.norm(expected)) < tolerance:
        raise SystemExit(f"{entrant.name}: {entrant.runner} is off by {error:.2g}")


def race(entrants):
    """Return each runner's `Figures`."""
    # By default glibc may hand large blocks back after every call, which would slow a runner by chance.
    os.environ.update(MALLOC_MMAP_THRESHOLD_=str(32 << 20), MALLOC_TRIM_THRESHOLD_=str(1 << 30))
    context, live, firsts, findings, results = multiprocessing.get_context("spawn"), {}, {}, {}, []
    with tempfile.TemporaryDirectory() as cache:
        try:
            for entrant in entrants:
                ours, theirs = context.Pipe()
                process = context.Process(target=_serve, args=(theirs, entrant, cache))
                process.start()
                theirs.close()
                live[entrant.runner] = process, ours, []
                firsts[entrant.runner], findings[entrant.runner], result = ours.recv()
                os.kill(process.pid, signal.SIGSTOP)
                results.append(result)
                _check(entrant, result, results[0])
            for process, pipe, rounds in [*live.values()] * ROUNDS:
                os.kill(process.pid, signal.SIGCONT)
                pipe.send(True)
                rounds.append(pipe.recv())
                os.kill(process.pid, signal.SIGSTOP)
        finally:
            for process, _, _ in live.values():
                process.kill()
    return {
        runner: Figures(statistics.median(call for call, _ in rounds), firsts[runner], rounds[-1][1], findings[runner])
        for runner, (_, _, rounds) in live.items()
    }
