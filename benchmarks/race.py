"""Times compiled gradkiln against PyTorch eager. Needs the `oracle` extra.

Each library runs in a process of its own, which is stopped while the other is timed, and rounds alternate, so the
ratio holds on a noisy machine. The results must agree, or the race fails.
"""

import argparse
import importlib
import multiprocessing
import os
import signal
import statistics
import time

import numpy as np
from workloads import WORKLOADS

ROUNDS, SECONDS = 5, 0.4


def _prepare(library, name):
    T = importlib.import_module(library)
    model, inputs, optimizer_name = WORKLOADS[name](T)
    function, arguments = model, [T.tensor(array) for array in inputs]
    if optimizer_name:
        optimizer = getattr(T.optim, optimizer_name)(model.parameters(), lr=1e-3, fused=True)

        def function(x, y):
            optimizer.zero_grad()
            loss = T.nn.functional.cross_entropy(model(x).flatten(0, -2), y.flatten())
            loss.backward()
            optimizer.step()
            return loss.detach()

    run = T.compile(function) if library == "gradkiln" else function
    return lambda: run(*arguments)


def _timed(call):
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def _serve(pipe, library, name):
    call = _prepare(library, name)
    first, _ = _timed(call)
    call()
    pipe.send((first, np.array(call().numpy())))
    while pipe.recv():
        times, end = [], time.perf_counter() + SECONDS
        while len(times) < 3 or time.perf_counter() < end:
            times.append(_timed(call)[0])
        pipe.send(statistics.median(times))


def race(name):
    """Return the seconds of a call in PyTorch and in gradkiln, and of gradkiln's first call."""
    context, runners, reports = multiprocessing.get_context("spawn"), [], []
    try:
        for library in ("torch", "gradkiln"):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, library, name))
            process.start()
            theirs.close()
            runners.append((process, ours, []))
            reports.append(ours.recv())
            os.kill(process.pid, signal.SIGSTOP)
        np.testing.assert_allclose(reports[1][1], reports[0][1], rtol=2e-3, atol=1e-4 * np.abs(reports[0][1]).max())
        for _ in range(ROUNDS):
            for process, pipe, medians in runners:
                os.kill(process.pid, signal.SIGCONT)
                pipe.send(True)
                medians.append(pipe.recv())
                os.kill(process.pid, signal.SIGSTOP)
    finally:
        for process, _, _ in runners:
            process.kill()
    return *(statistics.median(medians) for _, _, medians in runners), reports[1][0]


def main():
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="workloads, or the starts of their names")
    names = tuple(parser.parse_args().names or [""])
    # By default glibc may hand large blocks back after every call, which would slow PyTorch by chance.
    os.environ.update(MALLOC_MMAP_THRESHOLD_=str(32 << 20), MALLOC_TRIM_THRESHOLD_=str(1 << 30))
    print("| Workload | PyTorch eager, ms | gradkiln, ms | Speedup | First call, s |\n| --- | --- | --- | --- | --- |")
    for name in (name for name in WORKLOADS if name.startswith(names)):
        theirs, ours, first = race(name)
        print(f"| `{name}` | {1e3 * theirs:.3g} | {1e3 * ours:.3g} | {theirs / ours:.1f} | {first:.1f} |", flush=True)


if __name__ == "__main__":
    main()
