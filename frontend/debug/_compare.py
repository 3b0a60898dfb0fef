"""Finds the first stage of the compiler whose results depart from those before it."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gradkiln._capture.capture import Capture
from gradkiln._capture.entry import capture_call
from gradkiln.debug._kernels import Summary, stored
from gradkiln.debug._memory import Memory, PlanInterpreter
from gradkiln.debug._rounding import Expected
from gradkiln.debug._sandbox import eager_arrays, traced_values
from gradkiln.debug._stepping import NativeCall
from gradkiln.ir.graph import Graph, Location, Node
from gradkiln.ir.interpreter import Evaluator, Interpreter, evaluate_node, interpret
from gradkiln.ir.nesting import during
from gradkiln.ir.parser import parse_graph
from gradkiln.ir.printer import format_graph, printable
from gradkiln.ir.sizes import at_hints
from gradkiln.ir.types import BF16, Array
from gradkiln.ir.verifier import verify
from gradkiln.passes.pipeline import PASSES
from gradkiln.runtime.storage import array_at


@dataclass(frozen=True, repr=False)
class Comparison:
    """True if all agree. Otherwise `stage` is "trace", a pass or "kernel", and `location` is the line at fault.

    `kernel` is a number in the outermost graph, where a whole loop is one. `label` is that of the kernel within it, and
    `trips` has the trip of each loop around that, the outermost first.
    """

    message: str
    stage: str | None = None
    kernel: int | None = None
    location: Location | None = None
    label: str | None = None
    trips: tuple[int, ...] = ()

    def __bool__(self) -> bool:
        return self.stage is None

    def __repr__(self) -> str:
        return printable(self.message)


def _made_at(location: Location | None) -> str:
    return f", made at {location}," if location else ""


def _interpreted(graph: Graph, inputs: Sequence[Array], apply: Evaluator = evaluate_node) -> list[Array]:
    copies = {value: x.copy() if value in graph.writes else x for value, x in zip(graph.inputs, inputs, strict=True)}
    sizes = [symbol.hint for symbol in graph.symbols]
    return [*interpret(graph, list(copies.values()), sizes, apply=apply), *(copies[value] for value in graph.writes)]


def _interpreted_as_planned(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    copies = {value: np.array(x, order="C") for value, x in zip(graph.inputs, inputs, strict=True)}
    outputs = PlanInterpreter({symbol: symbol.hint for symbol in graph.symbols}).run(graph, list(copies.values()))
    return [*outputs, *(copies[value] for value in graph.writes)]


def _against_eager(capture: Capture, inputs: Sequence[Array]) -> Comparison | None:
    values, eager = traced_values(capture), eager_arrays(capture)
    if path := min(eager.keys() ^ values.keys(), default=None):
        return Comparison(f"the trace departs from eager mode: {path} is a tensor in only one of them", "trace")
    graph = Graph(capture.graph.inputs, capture.graph.nodes, list(values.values()), symbols=capture.graph.symbols)
    # A tensor that the call only passes on has become an input just now.
    starts = capture.trace.memory.addresses()
    inputs = [*inputs, *(array_at(starts[value], at_hints(value.type)) for value in graph.inputs[len(inputs) :])]
    expected = Expected(lambda apply: _interpreted(graph, inputs, apply), spares_undefined=False)
    for index, (path, value) in enumerate(values.items()):
        if difference := expected.departure(index, eager[path]):
            message = f"the trace departs from eager mode: run eagerly, {path}{_made_at(value.location)} {difference}"
            return Comparison(message, "trace", None, value.location)
    return None


def _results_by_position(
    graph: Graph, arrays: Sequence[Array], inputs: Sequence[Array], written: Sequence[int]
) -> list[Array]:
    """A pass may drop a write that changes nothing, so find the written inputs by their position."""
    finals = dict(zip(graph.writes, arrays[len(graph.outputs) :], strict=True))
    return [*arrays[: len(graph.outputs)], *(finals.get(graph.inputs[place], inputs[place]) for place in written)]


def _through_passes(traced: Graph, inputs: Sequence[Array]) -> Comparison | Graph:
    """Interpret the graph after each pass. Return the first that departs, or else the graph after the last."""
    graph = traced
    expected = Expected(lambda apply: _interpreted(traced, inputs, apply))
    written = [traced.inputs.index(value) for value in traced.writes]
    names = [*(v.name or f"output {n}" for n, v in enumerate(traced.outputs)), *(v.name for v in traced.writes)]
    for stage, run in PASSES.items():
        try:
            graph = run(graph)
            verify(graph)
            is_planned = any(value.buffer for value in (*graph.inputs, *graph.outputs))
            arrays = (_interpreted_as_planned if is_planned else _interpreted)(graph, inputs)
        except Exception as error:
            return Comparison(f"the pass {stage} departs: {type(error).__name__}: {error}", stage)
        for index, array in enumerate(_results_by_position(graph, arrays, inputs, written)):
            before = inputs[written[index - len(traced.outputs)]] if index >= len(traced.outputs) else None
            if difference := expected.departure(index, array, before):
                location = traced.results()[index].location
                message = f"the pass {stage} departs: {names[index]}{_made_at(location)} {difference}"
                return Comparison(message, stage, None, location)
    return graph


class _Departure(Exception):
    """Ends the search among the kernels with what it has found."""

    def __init__(self, comparison: Comparison) -> None:
        self.comparison = comparison


def _departure(nodes: Sequence[Node], memory: Memory, run: Callable[[], object]) -> tuple[Location | None, str] | None:
    """Run a kernel, and check it against the interpreter on the same operands, so earlier rounding plays no part."""
    before = memory.snapshot(nodes)
    expected = Expected(lambda apply: before.evaluate(nodes, Interpreter(before.bindings, apply)))
    try:
        run()
    except (IndexError, RuntimeError) as error:
        return nodes[-1].location, f"its result{_made_at(nodes[-1].location)} is an error: {error}"
    for index, value in enumerate(stored(nodes)):
        if difference := expected.departure(index, memory.array(value)):
            return value.location, f"its result{_made_at(value.location)} {difference}"
    return None


def _through_kernels(graph: Graph, inputs: Sequence[Array]) -> None:
    """Check each kernel in each trip, and then each outermost branch or loop as a whole. Raise `_Departure`."""
    call = NativeCall(graph, inputs)

    def check(kernel: int, step: int, run: Callable[[], object]) -> None:
        site, memory, trips = call.sites[step], call.memory(step), call.trips(step)
        if found := _departure(site.nodes, memory, run):
            ops = Summary.of(site.nodes, memory.bindings).ops
            message = f"kernel {site.label} ({ops}) departs{during(trips)}: {found[1]}"
            numbers = tuple(trip.number for trip in trips if trip.level.is_loop)
            raise _Departure(Comparison(message, "kernel", kernel, found[0], site.label, numbers))

    for number, nodes in enumerate(graph.kernels()):
        run = functools.partial(call.run, number, functools.partial(check, number))
        if not nodes[0].op.is_control:
            run()
        elif found := _departure(nodes, call.memory(), run):
            message = f"kernel {number} ({nodes[0].op.name}) departs, though no kernel within it does: {found[1]}"
            raise _Departure(Comparison(message, "kernel", number, found[0], str(number)))


def _save(folder: Path, graph: Graph, inputs: Sequence[Array]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "graph.ir").write_text(format_graph(graph), encoding="utf-8")
    for number, (value, array) in enumerate(zip(graph.inputs, inputs, strict=True)):
        # A .npy file cannot hold bfloat16.
        np.save(folder / f"input{number:04}.npy", array.astype(np.float32) if value.type.dtype is BF16 else array)


def _load(folder: Path) -> tuple[Graph, list[Array]]:
    graph = parse_graph((folder / "graph.ir").read_text(encoding="utf-8-sig"))
    return graph, [np.load(folder / f"input{n:04}.npy").astype(v.type.dtype.numpy) for n, v in enumerate(graph.inputs)]


def compare(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], save: str | os.PathLike[str] | None
) -> Comparison:
    """Compare the stages of a call, or of what an earlier comparison saved."""
    found = None
    agreeing = "the trace, every pass and every kernel"
    if isinstance(function, str | os.PathLike):
        graph, inputs = _load(Path(function))
    else:
        agreeing = f"eager mode, {agreeing}"
        capture = capture_call(function, args, kwargs)
        try:
            graph, inputs = capture.graph.without_dead_code(), capture.inputs()
            graph.inputs = list(graph.inputs)
            found = _against_eager(capture, inputs)
        finally:
            capture.abandon()
    if save is not None:
        _save(Path(save), graph, inputs)
    if found is not None:
        return found
    planned = _through_passes(graph, inputs)
    if isinstance(planned, Comparison):
        return planned
    try:
        _through_kernels(planned, inputs)
    except _Departure as departure:
        return departure.comparison
    return Comparison(f"{agreeing} agree")
