"""Measures compiling and importing, and how tight a memory plan is."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from unittest import mock

from models import gated_rnn, transformer
from runners import OURS, in_pytorch_style
from workload import ADAM, integers, normal, training


def in_a_new_process(function, *args):
    """Call a function in a process whose compile cache is empty."""
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, GRADKILN_CACHE_DIR=cache),
        ProcessPoolExecutor(1, get_context("spawn")) as pool,
    ):
        return pool.submit(function, *args).result()


def _first_call(kind, count):
    import gradkiln as T

    # Loading the compiler is a fixed cost, which would flatter the ratio.
    T.compile(T.neg)(T.ones(1))
    if kind == "layers":
        net = transformer(T, vocab=65, context=64, width=128, heads=4, depth=count, causal=True)
        work = training(T, net, integers("x", 65, 12, 64), integers("y", 65, 12, 64), ADAM)
    else:
        work = training(T, gated_rnn(T, 64, 128, 10), normal("x", count, 32, 64), integers("y", 10, 32), ADAM)
    call, start = in_pytorch_style(OURS, T, work), time.perf_counter()
    call()
    return time.perf_counter() - start


def compile_seconds(kind, count):
    """Return the time to compile a training step of `count` "layers" or unrolled "steps"."""
    return in_a_new_process(_first_call, kind, count)


def _arena_and_alive(entrant):
    from gradkiln._backend.devices import HOST
    from gradkiln.ir.arena import lifetimes

    T, work = entrant.load()
    with mock.patch.object(HOST, "build", wraps=HOST.build) as build:
        call = entrant.prepare(T, work)
        call(), call()
    spans = lifetimes(build.call_args.args[0])
    alive = (sum(b.nbytes for b, (first, last) in spans.items() if first <= born <= last) for born, _ in spans.values())
    return max((buffer.offset + buffer.nbytes for buffer in spans), default=0), max(alive, default=0)


def arena_and_alive(entrant):
    """Return the size of a workload's arena, and the most bytes of temporaries that are alive at once."""
    return in_a_new_process(_arena_and_alive, entrant)


def import_seconds(*modules):
    """Return the median time that importing each module takes in a new process."""
    script = "import time; start = time.perf_counter(); import {}; print(time.perf_counter() - start)"
    rounds = [
        [float(subprocess.check_output([sys.executable, "-c", script.format(m)])) for m in modules] for _ in range(9)
    ]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]
