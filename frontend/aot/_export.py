"""From Python entry points to a program that never has to be traced again."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from gradkiln._capture.compiled import announce
from gradkiln._capture.notices import warn_of
from gradkiln._core.modes import CompileError, modes
from gradkiln.aot._advice import refusal
from gradkiln.aot._dynamic_shapes import VaryingInt
from gradkiln.aot._hyperparameters import ScalarLowering
from gradkiln.aot._modes import TraceSummary, check_modes
from gradkiln.aot._narrowing import Narrowing
from gradkiln.aot._plan import Plan, chosen_targets, refuse_collectives, save_artifact, simplified, with_frozen
from gradkiln.aot._ports import Leaf, Ports
from gradkiln.aot._pytorch_models import entry_specs
from gradkiln.aot._side_effects import SideEffects, lower_side_effects
from gradkiln.aot._state import StateLayout
from gradkiln.aot._tracing import EntrySpec, TracedCall, trace_all
from gradkiln.ir.graph import Builder, Graph, Value
from gradkiln.ir.ops import OPS
from gradkiln.ir.printer import format_graph
from gradkiln.ir.sizes import hint, is_symbolic, refined
from gradkiln.ir.types import F64, U8, TensorType
from gradkiln.passes.inline import inline
from gradkiln.runtime import claims, locks
from gradkiln.runtime.artifact.contents import with_zeros
from gradkiln.runtime.artifact.manifest import Binding, Entry, Manifest
from gradkiln.runtime.distributed.world import alone
from gradkiln.runtime.storage import CPU


def _input_leaves(call: TracedCall, written: set[int]) -> list[Leaf]:
    with call.trace.sizes.scope:
        shapes = refined(tuple(call.shapes))
    return [
        Leaf(name, TensorType(U8, (*shape, 0)), is_number=True)
        if isinstance(example, VaryingInt)
        else Leaf(name, TensorType(example.dtype, shape), number in written)
        for number, ((name, example), shape) in enumerate(zip(call.spec.inputs, shapes, strict=True))
    ]


def _bind_shapes(graph: Graph, bindings: dict[Value, Binding], leaves: Sequence[Leaf]) -> None:
    """See to it that each argument whose axes vary is an input with its very type, even if nothing reads it.

    That is how the IR keeps the relations between axes, for each call to check.
    """
    types = {binding.number: value.type for value, binding in bindings.items() if binding.kind == "argument"}
    for number, leaf in enumerate(leaves):
        if is_symbolic(leaf.type) and types.get(number) != leaf.type:
            bindings[graph.add_input(leaf.type, leaf.name)] = Binding("argument", number, 0, hint(leaf.type.nbytes))


class _Linker:
    """Traces every entry point, and binds the inputs of their graphs to one shared state. The result is `plan`."""

    def __init__(self, specs: Sequence[EntrySpec], undo: contextlib.ExitStack) -> None:
        calls = trace_all(specs, undo)
        self.doubts = [doubt for call in calls for doubt in call.trace.state.doubts]
        for call in calls:
            refuse_collectives(call.spec.name, call.trace.graph)
        effects = lower_side_effects(calls)
        self.summary = TraceSummary(self._fingerprints, [each.mode_changes for each in effects])
        for call in calls:
            call.trace.finish([value for _, value in call.outputs])
        self._state = state = StateLayout(calls)
        # The blocks of state that some graph writes, and those on whose values some graph is specialized.
        self._written: set[int] = set()
        self._specialized: set[int] = set()
        entries, graphs = zip(*map(self._link, calls, effects), strict=True)
        # This may add blocks, so it comes before they are listed.
        rates = state.rates()
        names = tuple(state.blocks)
        if conflicts := self._written & self._specialized:
            raise CompileError(
                f"cannot export: Python code decides on {names[min(conflicts)]}, which a call changes; use a tensor"
            )
        self.freezable = set(range(len(names))) - self._written - set(state.hyperparameters.values())
        manifest = Manifest("", (), entries, names, state.views, (), state.unused(), rates, 0)
        self.plan = Plan(manifest, graphs, list(state.blocks.values()))

    def _bindings(self, call: TracedCall) -> Iterator[tuple[Value, Binding, str]]:
        """Yield each input of the trace that is an argument or state, with its binding and its name."""
        names = list(self._state.blocks)
        for key, shadow in call.trace.shadows.items():
            root = shadow.window.root()[0]
            if not root.initial:
                continue
            if root.has_bytes and key in call.arguments:
                number = call.arguments[key]
                yield root.initial, Binding("argument", number, 0, hint(root.nbytes)), call.spec.inputs[number][0]
            elif binding := self._state.bindings.get(root):
                yield root.initial, binding, names[binding.number]

    def _bound_graph(self, call: TracedCall, effects: SideEffects) -> tuple[Graph, dict[Value, Binding]]:
        """Return the graph of a call, rebuilt so that each of its inputs has a binding."""
        trace = call.trace
        builder = Builder(trace.graph.without_dead_code())
        bindings: dict[Value, Binding] = {}
        for traced_input, binding, name in self._bindings(call):
            value = builder.symbols[traced_input].value
            value.name = name
            bindings[value] = binding
        scalars = ScalarLowering(builder, self._state)
        for step in trace.scalars.steps.values():
            scalars.lower(step)
            if id(step.result) in trace.scalars.inputs:
                builder.replace_input(trace.scalars.inputs[id(step.result)], scalars.symbol(step.result))
        for value in trace.graph.inputs:
            if builder.symbols[value].value not in bindings and value not in trace.scalars.inputs.values():
                # It has no elements, or nothing reads them.
                builder.replace_input(value, builder.emit(OPS["empty"], (), {"type": value.type})[0])
        builder.translate()
        graph = builder.finish()
        for group, key, number in effects.hyperparameters:
            new = scalars.symbol(number)
            old = scalars.input(self._state.hyperparameter(group, key))
            graph.writes[old.value] = new.value
        for block, symbol in scalars.inputs.items():
            bindings[symbol.value] = Binding("state", block, 0, F64.itemsize)
        self._specialized |= scalars.specialized
        return graph, bindings

    def _link(self, call: TracedCall, effects: SideEffects) -> tuple[Entry, Graph]:
        spec = call.spec
        narrowing = Narrowing(call.trace.sizes.scope, spec.varying.roots)
        if narrowing.findings:
            raise refusal(spec, narrowing)
        graph, bindings = self._bound_graph(call, effects)
        graph.requirements += tuple(narrowing.requirements)
        written = [bindings[value] for value in graph.writes]
        written_blocks = {binding.number for binding in written if binding.kind == "state"}
        written_arguments = {binding.number for binding in written if binding.kind == "argument"}
        self._written |= written_blocks
        leaves = _input_leaves(call, written_arguments)
        _bind_shapes(graph, bindings, leaves)
        ports = Ports(graph, leaves, narrowing.labels, spec.varying.name_of)
        entry = Entry(
            spec.name,
            spec.arguments,
            ports.inputs,
            call.result,
            tuple(ports.port(Leaf(name, value.type)) for name, value in call.outputs),
            tuple(bindings[value] for value in graph.inputs),
            bool(written_blocks),
            symbols=ports.symbols,
            requirements=tuple(requirement.message for requirement in graph.requirements),
        )
        return entry, graph

    def _fingerprints(self) -> dict[str, Hashable]:
        # A checkpoint changes no result, and many models use one only while training.
        graphs = [inline(graph).without_dead_code() for graph in self.plan.graphs]
        pairs = zip(self.plan.manifest.entries, graphs, strict=True)
        return {entry.name: (entry.result, format_graph(graph, locations=False)) for entry, graph in pairs}


def _linked(specs: Sequence[EntrySpec]) -> _Linker:
    with alone(), contextlib.ExitStack() as undo:
        linker = _Linker(specs, undo)
        warn_of(linker.doubts, set())
        check_modes(linker.summary, lambda again: _Linker(specs, again).summary)
    return linker


def traced(entries: Mapping[str, Any], freeze: bool) -> Plan:
    """Return the simplified program of entry points, each a function, its examples and perhaps their shapes."""
    if modes.trace is not None:
        modes.trace.refuse("export() would write its file only while compiling; call it outside")
    if not entries:
        raise ValueError("there is no entry point to export")
    specs = entry_specs(entries)
    turns = claims.turns_of_others()
    linker = claims.claiming(lambda: _linked(specs), as_writer=True)
    plan = linker.plan
    if claims.turns_of_others() != turns:
        # Another thread makes steps, so the state is taken between two of them.
        with locks.turn():
            plan = plan._replace(state=[block.copy() for block in plan.state])
    plan = with_frozen(plan, linker.freezable) if freeze else plan
    for name, graph in zip(entries, plan.graphs, strict=True):
        announce(name, graph, graph, CPU)
    return simplified(plan._replace(manifest=with_zeros(plan.manifest, plan.state)))


def _with_shapes(entries: Mapping[str, Any], dynamic_shapes: Any) -> Mapping[str, Any]:
    if dynamic_shapes is None:
        return entries
    if not isinstance(dynamic_shapes, Mapping) or any(name not in entries for name in dynamic_shapes):
        raise ValueError(f"dynamic_shapes must be a dict by the names of the entry points, which are {list(entries)}")
    for name in dynamic_shapes:
        if not (isinstance(entries[name], tuple | list) and len(entries[name]) == 2):
            raise TypeError(f"with dynamic_shapes, expected only a function and its example arguments for {name!r}")
    return {**entries, **{name: (*entries[name], spec) for name, spec in dynamic_shapes.items()}}


def export(
    entries: Mapping[str, Any], path: Path, freeze: bool, targets: Sequence[str] | str | None, dynamic_shapes: Any
) -> None:
    """Write the artifact of entry points."""
    names = chosen_targets(targets)
    save_artifact(traced(_with_shapes(entries, dynamic_shapes), freeze), names, path)
