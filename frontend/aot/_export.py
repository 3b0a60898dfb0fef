"""From Python entry points to a program that never has to be traced again."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from gradkiln._capture.compiled import announce
from gradkiln._capture.entry import tracing_alone, warn_of
from gradkiln._core.modes import CompileError, modes
from gradkiln.aot._calls import Call, Source, trace_all
from gradkiln.aot._carrying import Carried, carry
from gradkiln.aot._modes import Traced, check_modes
from gradkiln.aot._plan import Plan, chosen_targets, refuse_collectives, save_artifact, simplified, with_frozen
from gradkiln.aot._settings import Arithmetic
from gradkiln.aot._state import State
from gradkiln.ir.graph import Builder, Graph, Value
from gradkiln.ir.ops import OPS
from gradkiln.ir.printer import format_graph
from gradkiln.runtime.artifact.manifest import Binding, Entry, Manifest, Port
from gradkiln.runtime.distributed.world import alone
from gradkiln.runtime.storage import CPU


class _Assembly:
    """Traces every entry point, and joins them in a `plan`."""

    def __init__(self, sources: Sequence[Source], undo: contextlib.ExitStack) -> None:
        calls = trace_all(sources, undo)
        self.doubts = [doubt for call in calls for doubt in call.trace.state.doubts]
        for call in calls:
            refuse_collectives(call.source.name, call.trace.graph)
        carried = carry(calls)
        self.traced = Traced(self._meanings, [each.flags for each in carried])
        for call in calls:
            call.trace.finish([value for _, value in call.outputs])
        self._state = state = State(calls)
        self._written, self._decided = set[int](), set[int]()
        entries, graphs = zip(*map(self._entry, calls, carried), strict=True)
        rates, names = state.rates(), tuple(state.blocks)
        if (block := min(self._written & self._decided, default=None)) is not None:
            raise CompileError(
                f"cannot export: Python code decides on {names[block]}, which a call changes; use a tensor"
            )
        self.unwritten = set(range(len(names))) - self._written - set(state.settings.values())
        manifest = Manifest("", (), entries, names, state.views, (), state.unused(), rates, 0)
        self.plan = Plan(manifest, graphs, list(state.blocks.values()))

    def _bindings(self, call: Call) -> Iterator[tuple[Value, Binding, str]]:
        names = list(self._state.blocks)
        for key, shadow in call.trace.shadows.items():
            root = shadow.window.root()[0]
            if root.initial and root.nbytes and (number := call.arguments.get(key)) is not None:
                yield root.initial, Binding("argument", number, 0, root.nbytes), call.source.inputs[number][0]
            elif root.initial and (binding := self._state.bindings.get(root)):
                yield root.initial, binding, names[binding.number]

    def _entry(self, call: Call, carried: Carried) -> tuple[Entry, Graph]:
        trace, bindings = call.trace, dict[Value, Binding]()
        builder = Builder(trace.graph.without_dead_code())
        for value, binding, name in self._bindings(call):
            bindings[builder.symbols[value].value], builder.symbols[value].value.name = binding, name
        arithmetic = Arithmetic(builder, self._state)
        for step in trace.scalars.steps.values():
            arithmetic.add(step)
            if id(step.result) in trace.scalars.inputs:
                builder.replace_input(trace.scalars.inputs[id(step.result)], arithmetic.symbol(step.result))
        for value in trace.graph.inputs:
            if builder.symbols[value].value not in bindings and value not in trace.scalars.inputs.values():
                # It has no elements, or nothing reads them.
                builder.replace_input(value, builder.emit(OPS["empty"], (), {"type": value.type})[0])
        builder.translate()
        graph = builder.finish()
        for group, key, number in carried.numbers:
            graph.writes[arithmetic.input(self._state.setting(group, key)).value] = arithmetic.symbol(number).value
        bindings |= {symbol.value: Binding("state", block, 0, 8) for block, symbol in arithmetic.inputs.items()}
        written = {(bindings[value].kind, bindings[value].number) for value in graph.writes}
        blocks = {number for kind, number in written if kind == "state"}
        self._written |= blocks
        self._decided |= arithmetic.decided
        inputs = tuple(
            Port(name, tensor.dtype.short, tuple(tensor.shape), ("argument", number) in written)
            for number, (name, tensor) in enumerate(call.source.inputs)
        )
        outputs = tuple(Port(name, value.type.dtype.short, value.type.shape) for name, value in call.outputs)
        ordered = tuple(bindings[value] for value in graph.inputs)
        return Entry(
            call.source.name, call.source.arguments, inputs, call.result, outputs, ordered, bool(blocks)
        ), graph

    def _meanings(self) -> dict[str, Hashable]:
        pairs = zip(self.plan.manifest.entries, self.plan.graphs, strict=True)
        return {entry.name: (entry.result, format_graph(graph, locations=False)) for entry, graph in pairs}


def _assembled(sources: Sequence[Source]) -> _Assembly:
    with alone(), contextlib.ExitStack() as undo:
        assembly = _Assembly(sources, undo)
        warn_of(assembly.doubts, set())
        check_modes(assembly.traced, lambda again: _Assembly(sources, again).traced)
    return assembly


def traced(entries: Mapping[str, Any], freeze: bool) -> Plan:
    """Return the simplified program of entry points, each a function and its example arguments."""
    if modes.trace is not None:
        modes.trace.refuse("export() would write its file only while compiling; call it outside")
    if not entries:
        raise ValueError("there is no entry point to export")
    sources = [Source.of(name, pair) for name, pair in entries.items()]
    assembly = tracing_alone(lambda: _assembled(sources))
    plan = with_frozen(assembly.plan, assembly.unwritten) if freeze else assembly.plan
    for name, graph in zip(entries, plan.graphs, strict=True):
        announce(name, graph, graph, CPU)
    return simplified(plan)


def export(entries: Mapping[str, Any], path: Path, freeze: bool, targets: Sequence[str] | str | None) -> None:
    """Write the artifact of entry points."""
    names = chosen_targets(targets)
    save_artifact(traced(entries, freeze), names, path)
