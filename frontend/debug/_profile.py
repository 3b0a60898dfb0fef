"""Times each kernel of a call."""

from __future__ import annotations

import json
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gradkiln._capture.entry import capture_call
from gradkiln._core.source_lines import source_of
from gradkiln.debug._kernels import Memory, Summary, refuse_sizes_from_data
from gradkiln.ir.graph import Location
from gradkiln.ir.printer import printable
from gradkiln.passes.pipeline import run_passes
from gradkiln.runtime.files import replace_file

_SECONDS = 0.5
_FEWEST_RUNS, _MOST_RUNS = 5, 200
# How many kernels a table shows, and how many source lines of each.
_ROWS, _LINES = 25, 2


@dataclass(frozen=True)
class KernelTime:
    """A kernel's median time, the arithmetic and the least memory traffic that it needs, and its source lines."""

    number: int
    ops: str
    seconds: float
    flops: int
    nbytes: int
    lines: tuple[Location, ...]

    @property
    def gflops(self) -> float:
        """GFLOP/s."""
        return self.flops / self.seconds / 1e9

    @property
    def gbytes(self) -> float:
        """GB/s."""
        return self.nbytes / self.seconds / 1e9


def _label(location: Location) -> str:
    line = f"{Path(location.file).name}:{location.line}" if location.file else ""
    return " ".join(filter(None, [line, location.module, "(backward)" if location.gradient_of else ""]))


@dataclass(frozen=True, repr=False)
class Profile:
    """The `kernels` of a call in running order. Its text is a table of the slowest."""

    kernels: tuple[KernelTime, ...]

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
        lines = [f"kernel        ms  share  GFLOP/s    GB/s  {'ops':{width}}  source"]
        for k in shown:
            labels = list(dict.fromkeys(map(_label, k.lines)))
            source = printable(", ".join(labels[:_LINES]))
            if len(labels) > _LINES:
                source += f", +{len(labels) - _LINES}"
            figures = f"{1e3 * k.seconds:9.4f} {k.seconds / total:6.1%} {k.gflops:8.1f} {k.gbytes:7.1f}"
            lines.append(f"{k.number:6} {figures}  {k.ops:{width}}  {source}".rstrip())
        others = f", {1e3 * sum(k.seconds for k in rest):.3f} ms of them in the {len(rest)} not shown" if rest else ""
        return "\n".join([*lines, f"In all {1e3 * total:.4f} ms{others}"])

    __repr__ = table

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace, which Perfetto and chrome://tracing open."""
        events, start = [], 0.0
        for k in self.kernels:
            lines = [f"{_label(line)}: {source_of(line)}" for line in k.lines]
            details = {"kernel": k.number, "GFLOP/s": k.gflops, "GB/s": k.gbytes, "source": lines}
            span = {"ph": "X", "pid": 0, "tid": 0, "ts": start, "dur": 1e6 * k.seconds}
            events.append({"name": k.ops, "cat": "kernel", **span, "args": details})
            start += 1e6 * k.seconds
        replace_file(Path(path), lambda draft: draft.write_text(json.dumps({"traceEvents": events}), encoding="utf-8"))


def profile(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Profile:
    """Run the kernels of a call in order, again and again from the same inputs."""
    capture = capture_call(function, args, kwargs)
    try:
        inputs = capture.inputs()
    finally:
        capture.abandon()
    refuse_sizes_from_data(capture.graph, "profile")
    memory = Memory(run_passes(capture.graph), inputs)
    graph, kernels = memory.graph, memory.graph.kernels()
    run = memory.native()
    # The last call of a round runs no kernel, and so shows what a call from Python costs.
    calls = [(number, 1) for number in range(len(kernels))] + [(0, 0)]
    rounds: list[list[int]] = []
    end = time.perf_counter() + _SECONDS
    while len(rounds) <= _FEWEST_RUNS or (time.perf_counter() < end and len(rounds) < _MOST_RUNS):
        for value, array in zip(graph.inputs, inputs, strict=True):
            if value in graph.writes:
                memory.array(value)[...] = array
        stamps = [time.perf_counter_ns()]
        for first, count in calls:
            run(first, count)
            stamps.append(time.perf_counter_ns())
        rounds.append(stamps)
    *spans, overhead = np.median(np.diff(rounds[1:]), 0).tolist()
    summaries = (Summary.of(number, nodes) for number, nodes in enumerate(kernels))
    return Profile(
        tuple(
            KernelTime(s.number, s.ops, max(span - overhead, span / 10) / 1e9, s.flops, s.nbytes, s.locations)
            for s, span in zip(summaries, spans, strict=True)
        )
    )
