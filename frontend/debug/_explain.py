"""Describes the traces that a compiled function keeps."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

from gradkiln._capture.cache import Plan
from gradkiln._capture.compiled import CompiledGraph
from gradkiln._capture.function import CompiledFunction
from gradkiln._core.source_lines import source_of
from gradkiln.ir.arena import bytes_with_bodies
from gradkiln.ir.graph import Buffer, Graph, Location, Role, Value
from gradkiln.ir.nesting import Level, bodies_of, levels_of, sites_of
from gradkiln.ir.printer import counted, printable
from gradkiln.ir.sizes import hint
from gradkiln.passes.pipeline import run_passes


@dataclass(frozen=True)
class Copy:
    """A copy that a write needs: the lines that wrote, and a `reason` with the line that needed the old value.

    One that is made each time that a body runs says `within` which.
    """

    what: str
    nbytes: int
    written_at: tuple[Location, ...]
    reason: str
    within: str = ""


@dataclass(frozen=True)
class BodyReport:
    """A body of a branch or a loop, `depth` deep. Its figures include those of the bodies within it."""

    what: str
    depth: int
    kernels: int
    arena_bytes: int


@dataclass(frozen=True)
class DataSize:
    """A size that comes from data, and the value that the compiler has `guessed` for it."""

    name: str
    guessed: int
    location: Location | None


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
    # `kernels` and `arena_bytes` include those of the bodies, and take the sizes from data as they were guessed.
    bodies: tuple[BodyReport, ...] = ()
    data_sizes: tuple[DataSize, ...] = ()

    def __str__(self) -> str:
        where = f", called at {self.called_at}" if self.called_at else ""
        lines = [f"trace {self.number}{where}: {self.cause or 'the first call'}"]
        lines.append(f"  {counted(self.kernels, 'kernel')}, an arena of {self.arena_bytes:,} bytes")
        for body in self.bodies:
            figures = f"{counted(body.kernels, 'kernel')} and {body.arena_bytes:,} bytes"
            lines.append(f"  {'  ' * body.depth}of which {figures} in {body.what}")
        for size in self.data_sizes:
            where = str(size.location or "an unknown line")
            lines.append(f"  {size.name} comes from data at {where}; these figures take it as {size.guessed}")
        if self.symbols:
            lines.append(f"  varies: {', '.join(self.symbols)}")
        if self.failure:
            lines.append(f"  has fixed sizes, since with symbols it raised {self.failure}")
        for fact, location in self.facts:
            lines.append(f"  needs {fact}, because of {location}" if location else f"  needs {fact}")
            lines += [f"    {line}" for line in [location and source_of(location)] if line]
        for copy in self.copies:
            where = " and ".join(map(str, copy.written_at)) or "an unknown line"
            when = f", in each run of {copy.within}" if copy.within else ""
            lines.append(f"  copies {copy.what} ({copy.nbytes:,} bytes) for the write at {where}{when}")
            lines += [f"    {line}" for line in (*map(source_of, copy.written_at), f"because {copy.reason}") if line]
        return "\n".join(map(printable, lines))


@dataclass(frozen=True, repr=False)
class Explanation:
    """The `traces` that are kept, oldest first. Its text describes them."""

    traces: tuple[TraceReport, ...]

    def __repr__(self) -> str:
        return "\n".join(map(str, self.traces)) or "no trace yet: the function has not been called as compiled code"


def _copies(
    compiled: CompiledGraph,
    planned: Graph,
    earlier: Container[str | None],
    targets: Mapping[Buffer | None, Value],
    within: Level | None = None,
) -> Iterator[Copy]:
    """Yield the copies that the `alias` pass has added to a graph and its bodies for the sake of writes.

    It has not given the `earlier` reasons. `targets` has the traced graph's input that a buffer is written for.
    """
    copies = [node for node in planned.nodes if node.attrs.get("why") not in earlier]
    # A value may wait in a copy on its way to an input.
    targets = {**targets} | {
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
        yield Copy(what, hint(value.type.nbytes), tuple(lines), reason, str(within or ""))
    for level in (level for node in planned.nodes for level in levels_of(node)):
        carried = zip(level.graph.inputs, level.owner.outputs[: len(level.owner.bases)], strict=False)
        inner = {value.buffer: targets[final.buffer] for value, final in carried if final.buffer in targets}
        yield from _copies(compiled, level.graph, earlier, inner, level)


def _size(planned: Graph) -> tuple[int, int]:
    """Return how many kernels a graph and its bodies have, and the bytes of their arena."""
    return sum(1 for _ in sites_of(planned)), bytes_with_bodies(planned)


def _report(plan: Plan) -> TraceReport:
    fused = run_passes(plan.compiled.graph, "fuse")
    planned = run_passes(fused, first="alias")
    # Earlier passes copy for the sake of layouts.
    earlier = {node.attrs.get("why") for node in fused.walk()} | {None}
    targets = {new.buffer: old for old, new in zip(plan.compiled.graph.inputs, planned.inputs, strict=True)}
    copies = tuple(_copies(plan.compiled, planned, earlier, targets))
    bodies = tuple(BodyReport(str(at[-1]), len(at), *_size(at[-1].graph)) for at in bodies_of(planned))
    defined = {symbol: node.location for node in reversed(list(planned.walk())) if (symbol := node.defined_symbol)}
    sizes = tuple(DataSize(str(s), s.hint, defined[s]) for s in planned.all_symbols() if s in defined)
    called_at, (symbols, facts, failure) = plan.compiled.called_at, plan.sizes
    return TraceReport(
        plan.number, plan.cause, called_at, *_size(planned), copies, symbols, facts, failure, bodies, sizes
    )


def explain(functions: Sequence[CompiledFunction]) -> Explanation:
    """Plan each trace again, which is quicker than compiling it, and describe that."""
    plans = [plan for function in functions for plan in sorted(function._cache.plans, key=lambda plan: plan.number)]
    return Explanation(tuple(map(_report, plans)))
