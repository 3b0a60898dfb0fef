"""Describes the traces that a compiled function keeps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gradkiln._capture.compiled import CompiledGraph
from gradkiln._capture.function import CompiledFunction
from gradkiln._core.source_lines import source_of
from gradkiln.ir.graph import Graph, Location, Role
from gradkiln.ir.printer import printable
from gradkiln.passes.pipeline import run_passes


@dataclass(frozen=True)
class Copy:
    """A copy that a write needs: the lines that wrote, and a `reason` with the line that needed the old value."""

    what: str
    nbytes: int
    written_at: tuple[Location, ...]
    reason: str


@dataclass(frozen=True)
class TraceReport:
    """One trace. `cause` is what had changed, and is empty for the first."""

    number: int
    cause: str
    called_at: Location | None
    kernels: int
    arena_bytes: int
    copies: tuple[Copy, ...]

    def __str__(self) -> str:
        where = f", called at {self.called_at}" if self.called_at else ""
        lines = [f"trace {self.number}{where}: {self.cause or 'the first call'}"]
        lines.append(f"  {self.kernels} kernel{'s' * (self.kernels != 1)}, an arena of {self.arena_bytes:,} bytes")
        for copy in self.copies:
            where = " and ".join(map(str, copy.written_at)) or "an unknown line"
            lines.append(f"  copies {copy.what} ({copy.nbytes:,} bytes) for the write at {where}")
            lines += [f"    {line}" for line in (*map(source_of, copy.written_at), f"because {copy.reason}") if line]
        return "\n".join(map(printable, lines))


@dataclass(frozen=True, repr=False)
class Explanation:
    """The `traces` that are kept, oldest first. Its text describes them."""

    traces: tuple[TraceReport, ...]

    def __repr__(self) -> str:
        return "\n".join(map(str, self.traces)) or "no trace yet: the function has not been called as compiled code"


def _copies(compiled: CompiledGraph, fused: Graph, planned: Graph) -> Iterator[Copy]:
    # Earlier passes copy for the sake of layouts.
    others = {node.attrs.get("why") for node in fused.nodes} | {None}
    targets = {new.buffer: old for old, new in zip(compiled.graph.inputs, planned.inputs, strict=True)}
    copies = [node for node in planned.nodes if node.attrs.get("why") not in others]
    # A value may wait in a copy on its way to an input.
    targets |= {
        node.inputs[0].buffer: targets[node.outputs[0].buffer]
        for node in copies
        if node.inputs[0].node in copies and node.outputs[0].buffer in targets
    }
    for node in copies:
        (value,), source = node.outputs, node.inputs[0].source()[0]
        target = targets.get(value.buffer)
        if target or not (value.buffer and value.buffer.role is Role.RESULT and value in planned.outputs):
            name = target.name if target else source.name
            line = tuple(compiled.written_at[target]) if target else tuple(filter(None, [node.location]))
            reason = node.attrs["why"].removeprefix("the write could not be made in place: ")
            yield Copy(f"{name}: {value.type}" if name else str(value.type), value.type.nbytes, line, reason)


def explain(functions: Sequence[CompiledFunction]) -> Explanation:
    """Plan each trace again, which is quicker than compiling it, and describe that."""
    reports = []
    plans = [plan for function in functions for plan in sorted(function._cache.plans, key=lambda plan: plan.number)]
    for plan in plans:
        planned = run_passes(fused := run_passes(plan.compiled.graph, "fuse"), first="alias")
        size, copies = (len(planned.kernels()), planned.arena_bytes()), tuple(_copies(plan.compiled, fused, planned))
        reports.append(TraceReport(plan.number, plan.cause, plan.compiled.called_at, *size, copies))
    return Explanation(tuple(reports))
