"""Describes the traces that a compiled function keeps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gradkiln._capture.cache import Plan
from gradkiln._capture.compiled import CompiledGraph
from gradkiln._capture.function import CompiledFunction
from gradkiln._core.source_lines import source_of
from gradkiln.ir.arena import bytes_with_bodies
from gradkiln.ir.graph import Graph, Location, Role
from gradkiln.ir.printer import counted, printable
from gradkiln.ir.sizes import hint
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
    """One trace. `cause` is what had changed, where it was read and what it had become. It is empty for the first."""

    number: int
    cause: str
    called_at: Location | None
    kernels: int
    arena_bytes: int
    copies: tuple[Copy, ...]
    # What is symbolic, and each condition on that with the line that asked. `failure` is why nothing could be.
    symbols: tuple[str, ...] = ()
    facts: tuple[tuple[str, Location | None], ...] = ()
    failure: str = ""

    def __str__(self) -> str:
        where = f", called at {self.called_at}" if self.called_at else ""
        lines = [f"trace {self.number}{where}: {self.cause or 'the first call'}"]
        lines.append(f"  {counted(self.kernels, 'kernel')}, an arena of {self.arena_bytes:,} bytes")
        if self.symbols:
            lines.append(f"  varies: {', '.join(self.symbols)}")
        if self.failure:
            lines.append(f"  has fixed sizes, since with symbols it raised {self.failure}")
        for fact, location in self.facts:
            lines.append(f"  needs {fact}, because of {location}" if location else f"  needs {fact}")
            lines += [f"    {line}" for line in [location and source_of(location)] if line]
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
    """Yield the copies that the `alias` pass has added to the `fused` graph for the sake of writes."""
    # Earlier passes copy for the sake of layouts.
    earlier_reasons = {node.attrs.get("why") for node in fused.nodes} | {None}
    copies = [node for node in planned.nodes if node.attrs.get("why") not in earlier_reasons]
    # For each buffer, the input of the traced graph that it is written for.
    targets = {new.buffer: old for old, new in zip(compiled.graph.inputs, planned.inputs, strict=True)}
    # A value may wait in a copy on its way to an input.
    targets |= {
        node.inputs[0].buffer: targets[node.outputs[0].buffer]
        for node in copies
        if node.inputs[0].node in copies and node.outputs[0].buffer in targets
    }
    for node in copies:
        (value,) = node.outputs
        if target := targets.get(value.buffer):
            name, lines = target.name, compiled.written_at[target]
        elif value.buffer and value.buffer.role is Role.RESULT and value in planned.outputs:
            # This copy gives a result its own memory, and serves no write.
            continue
        else:
            source, _ = node.inputs[0].source()
            name, lines = source.name, [node.location] if node.location else []
        what = f"{name}: {value.type}" if name else str(value.type)
        reason = node.attrs["why"].removeprefix("the write could not be made in place: ")
        yield Copy(what, hint(value.type.nbytes), tuple(lines), reason)


def _report(plan: Plan) -> TraceReport:
    fused = run_passes(plan.compiled.graph, "fuse")
    planned = run_passes(fused, first="alias")
    copies = tuple(_copies(plan.compiled, fused, planned))
    kernels = len(planned.kernels())
    return TraceReport(
        plan.number, plan.cause, plan.compiled.called_at, kernels, bytes_with_bodies(planned), copies, *plan.sizes
    )


def explain(functions: Sequence[CompiledFunction]) -> Explanation:
    """Plan each trace again, which is quicker than compiling it, and describe that."""
    plans = [plan for function in functions for plan in sorted(function._cache.plans, key=lambda plan: plan.number)]
    return Explanation(tuple(map(_report, plans)))
