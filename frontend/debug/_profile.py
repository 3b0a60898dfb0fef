"""Times each kernel of a call."""

from __future__ import annotations

import json
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from gradkiln._capture.entry import capture_call
from gradkiln._core.source_lines import source_of
from gradkiln.debug._kernels import Summary
from gradkiln.debug._stepping import STEPS, NativeCall
from gradkiln.ir.graph import Location
from gradkiln.ir.nesting import Level, label_of
from gradkiln.ir.printer import counted, printable
from gradkiln.ir.sizes import SizeSymbol
from gradkiln.ir.types import Array
from gradkiln.passes.pipeline import run_passes
from gradkiln.runtime.files import replace_file

_SECONDS = 0.5
_FEWEST_RUNS, _MOST_RUNS = 5, 200
# How many kernels a table shows, and how many source lines of each.
_ROWS, _LINES = 25, 2
# The values that the symbols have while a step runs.
_Sizes: TypeAlias = tuple[tuple[SizeSymbol, int], ...]


@dataclass(frozen=True)
class KernelTime:
    """A kernel's median time, the arithmetic and the least memory traffic that it needs, and its source lines.

    The figures are sums over its `runs` in one call. `number` is that in the outermost graph, where a whole loop is one
    kernel, and `label` goes on into the bodies.
    """

    number: int
    ops: str
    seconds: float
    flops: int
    nbytes: int
    lines: tuple[Location, ...]
    label: str
    runs: int

    @property
    def gflops(self) -> float:
        """GFLOP/s."""
        return self.flops / self.seconds / 1e9

    @property
    def gbytes(self) -> float:
        """GB/s."""
        return self.nbytes / self.seconds / 1e9


@dataclass(frozen=True)
class BodyTime:
    """A body of a branch or a loop, which runs `trips` times in a call, and all the `kernels` within it that run."""

    label: str
    what: str
    trips: int
    kernels: tuple[KernelTime, ...]

    @property
    def seconds(self) -> float:
        """The time of all its trips."""
        return sum(kernel.seconds for kernel in self.kernels)


def _line(location: Location) -> str:
    line = f"{Path(location.file).name}:{location.line}" if location.file else ""
    return " ".join(filter(None, [line, location.module, "(backward)" if location.gradient_of else ""]))


@dataclass(frozen=True, repr=False)
class Profile:
    """The `kernels` and `bodies` that a call runs, in order. Its text is a table of the slowest."""

    kernels: tuple[KernelTime, ...]
    bodies: tuple[BodyTime, ...] = ()

    @property
    def seconds(self) -> float:
        """The time of all the kernels."""
        return sum(kernel.seconds for kernel in self.kernels)

    def table(self, rows: int | None = _ROWS) -> str:
        """Return the slowest kernels as text, or all of them for None."""
        total = self.seconds
        slowest = sorted(self.kernels, key=lambda kernel: -kernel.seconds)
        shown = slowest[:rows]
        rest = slowest[len(shown) :]
        width = max((len(kernel.ops) for kernel in shown), default=3)
        left = max([len("kernel"), *(len(kernel.label) for kernel in shown)])

        def first(label: str, runs: object) -> str:
            return f"{label:>{left}}" + (f" {runs:>8}" if self.bodies else "")

        lines = [f"{first('kernel', 'runs')}        ms  share  GFLOP/s    GB/s  {'ops':{width}}  source"]
        for k in shown:
            labels = list(dict.fromkeys(map(_line, k.lines)))
            source = printable(", ".join(labels[:_LINES]))
            if len(labels) > _LINES:
                source += f", +{len(labels) - _LINES}"
            figures = f"{1e3 * k.seconds:9.4f} {k.seconds / total:6.1%} {k.gflops:8.1f} {k.gbytes:7.1f}"
            lines.append(f"{first(k.label, k.runs)} {figures}  {k.ops:{width}}  {source}".rstrip())
        others = f", {1e3 * sum(k.seconds for k in rest):.3f} ms of them in the {len(rest)} not shown" if rest else ""
        for body in sorted(self.bodies, key=lambda body: -body.seconds)[:rows]:
            figures = f"{1e3 * body.seconds:.4f} ms ({body.seconds / total:.1%}) in {counted(body.trips, 'trip')}"
            lines.append(f"Kernels {body.label}.* take {figures}: {printable(body.what)}")
        return "\n".join([*lines, f"In all {1e3 * total:.4f} ms{others}"])

    __repr__ = table

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace, which Perfetto and chrome://tracing open. All the runs of a kernel are one span."""
        events, start = [], 0.0

        def add(name: str, category: str, seconds: float, details: dict[str, Any]) -> None:
            span = {"ph": "X", "pid": 0, "tid": 0, "ts": start, "dur": 1e6 * seconds}
            events.append({"name": name, "cat": category, **span, "args": details})

        for k in self.kernels:
            for body in (body for body in self.bodies if body.kernels[0] is k):
                add(body.what, "body", body.seconds, {"trips": body.trips})
            lines = [f"{_line(line)}: {source_of(line)}" for line in k.lines]
            details = {"kernel": k.number, "label": k.label, "runs": k.runs}
            add(k.ops, "kernel", k.seconds, details | {"GFLOP/s": k.gflops, "GB/s": k.gbytes, "source": lines})
            start += 1e6 * k.seconds
        replace_file(Path(path), lambda draft: draft.write_text(json.dumps({"traceEvents": events}), encoding="utf-8"))


def _runs(call: NativeCall) -> dict[int, Counter[_Sizes]]:
    """Make the call, and return how often each step runs at which sizes."""
    runs = defaultdict[int, Counter[_Sizes]](Counter)

    def note(step: int, run: Callable[[], object]) -> None:
        runs[step][tuple(call.bindings(step).items())] += 1
        run()

    for kernel in range(len(call.graph.kernels())):
        call.run(kernel, note)
    return runs


def _median(call: NativeCall, timed: Callable[[], Array]) -> Array:
    """Repeat a call from the same inputs, and return the median of each of its times. The first only warms up."""
    rounds: list[Array] = []
    end = time.perf_counter() + _SECONDS
    while len(rounds) <= _FEWEST_RUNS or (time.perf_counter() < end and len(rounds) < _MOST_RUNS):
        call.restore(call.graph.writes)
        rounds.append(timed())
    return np.asarray(np.median(rounds[1:], 0))


def _timed_from_python(call: NativeCall) -> tuple[Array, float]:
    """Return the nanoseconds of each step of a straight program, and how many of them timing a step adds."""
    # The last call of a round runs no kernel, and so shows what a call from Python costs.
    calls, run = [(number, 1) for number in range(len(call.sites))] + [(0, 0)], call.stepper

    def timed() -> Array:
        stamps = [time.perf_counter_ns()]
        for first, count in calls:
            run(first, count)
            stamps.append(time.perf_counter_ns())
        return np.diff(stamps)

    spans = _median(call, timed)
    return spans[:-1], spans[-1]


def _timed_natively(call: NativeCall) -> tuple[Array, float]:
    """Do the same for a program with a flow, whose trips may take less time than a call from Python."""
    spans = _median(call, call.stepper.timed)
    # A command that only steers takes little more than reading the clock does. The most frequent has the best average.
    most = max(call.steering.values())
    overhead = min(spans[number] for number, count in call.steering.items() if count == most) / most
    return spans[[command.action in STEPS for command in call.commands]], overhead


def profile(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Profile:
    """Run the kernels of a call in order, again and again from the same inputs."""
    capture = capture_call(function, args, kwargs)
    try:
        inputs = capture.inputs()
    finally:
        capture.abandon()
    call = NativeCall(run_passes(capture.graph), inputs)
    runs = _runs(call)
    spans, overhead = _timed_natively(call) if call.commands else _timed_from_python(call)
    kernels, within = [], defaultdict[tuple[Level, ...], list[KernelTime]](list)
    for step, sizes in sorted(runs.items()):
        (nodes, levels), count = call.sites[step], sizes.total()
        summaries = [(Summary.of(nodes, dict(bindings)), times) for bindings, times in sizes.items()]
        flops, nbytes = sum(s.flops * times for s, times in summaries), sum(s.nbytes * times for s, times in summaries)
        largest = max((summary for summary, _ in summaries), key=lambda summary: summary.nbytes)
        seconds = float(max(spans[step] - count * overhead, spans[step] / 10, 1)) / 1e9
        number, label = (levels[0].owner if levels else nodes[0]).kernel or 0, call.sites[step].label
        kernels.append(KernelTime(number, largest.ops, seconds, flops, nbytes, largest.locations, label, count))
        for depth in range(len(levels)):
            within[levels[: depth + 1]].append(kernels[-1])
    bodies = (BodyTime(label_of(at), str(at[-1]), call.entries[at], tuple(own)) for at, own in within.items())
    return Profile(tuple(kernels), tuple(bodies))
