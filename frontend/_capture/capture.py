"""From one call to its graph, and to the Python function that later calls use in its place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gradkiln._capture.guarding.finding import find_guards, guard_answers
from gradkiln._capture.guarding.inputs import bind_inputs
from gradkiln._capture.guarding.merging import merge
from gradkiln._capture.guarding.miss import Miss, Roots
from gradkiln._capture.guarding.script import Script
from gradkiln._capture.guarding.sharing import guard_admission
from gradkiln._capture.guarding.shortcut.steady import function_with_shortcut
from gradkiln._capture.guarding.sizes import size_report
from gradkiln._capture.guarding.tensor_guards import IsFrozen
from gradkiln._capture.guarding.watched import WatchedTrace
from gradkiln._capture.guarding.watching.changes import can_repeat, displaced
from gradkiln._capture.guarding.writing import guarded_function
from gradkiln._capture.naming import name_values
from gradkiln._capture.recording.dynamism import Dynamism, SizeReport
from gradkiln._capture.recording.trace import Shadow
from gradkiln._capture.replaying.boundary import Compile
from gradkiln._capture.replaying.replay import Replay
from gradkiln._core.modules import named_arguments
from gradkiln.ir.graph import Graph
from gradkiln.ir.sizes import at_hints
from gradkiln.ir.types import Array
from gradkiln.runtime.storage import Storage, array_at

# Runs a compiled graph on the addresses of its inputs, at some values of its symbols.
Run = Callable[[Sequence[int], Sequence[int]], list[Storage]]


def _fixed_state(trace: WatchedTrace) -> set[Shadow]:
    """Return the tensors of the state that the program reads, and that the call neither writes nor replaces."""
    replaced = {id(old) for change in trace.changes for old in displaced(change)}
    fixed = set()
    for key, shadow in trace.shadows.items():
        is_replaced = key in replaced or shadow.impl.storage is not shadow.window
        is_only_read = shadow.window.initial and not shadow.window.root()[0].final
        if trace.state.refs[key].is_state and is_only_read and not is_replaced and not shadow.is_symbolic:
            fixed.add(shadow)
    return fixed


def _with_symbolic_numbers(trace: WatchedTrace, call: Roots) -> Roots:
    function, args, kwargs = call
    symbolic = trace.scalars.argument
    return (
        function,
        tuple(symbolic(arg, name) for arg, name in named_arguments(function, args)),
        {name: symbolic(arg, name) for name, arg in kwargs.items()},
    )


class Capture:
    """A traced call. Making it changes no state, apart from creating an optimizer's.

    The caller compiles its `graph`, and gives the program to `link`. `changes_state` tells whether running that writes
    to anything. `compile` is what compiles the backward of history that leaves the call.
    """

    def __init__(self, call: Roots, freeze: bool, compile: Compile, dynamism: Dynamism | None = None) -> None:
        self.call = call
        self.trace = trace = WatchedTrace(dynamism)
        self._script = Script()
        try:
            # Record the call, guard what it has read, and plan how to replay what it has done in Python.
            traced = _with_symbolic_numbers(trace, call)
            self.result = trace.run(*traced)
            with trace.sizes.scope:
                self.guards = find_guards(trace, traced)
                self._replay = Replay(self.guards, self._script, self.result, compile)
                # Only now are all the facts known.
                self.guards.derived[:0] = self.guards.sizes.guards()
        except BaseException:
            self.abandon()
            raise
        self.changes = trace.changes
        self.changes_state = self._replay.changes_state

        # The replay has decided the graph's outputs. What is frozen decides its inputs, and so the last guards.
        self.graph = trace.finish(self._replay.outputs)
        name_values(trace)
        frozen = _fixed_state(trace) if freeze else set()
        self.frozen = [shadow.tensor for shadow in frozen]
        self._frozen_values = [shadow.window.initial for shadow in frozen]
        self._has_copies = False
        for shadow, sources in self.guards.tensors.items():
            if shadow not in frozen:
                # A variable keeps the memory alive while the program runs, even if another thread sets `.data`.
                self._script.variable(sources.address.storage)
        with trace.sizes.scope:
            self._addresses = bind_inputs(self.guards, frozen)
        if self.changes_state:
            guard_admission(self.guards)
        guard_answers(self.guards)

    def abandon(self) -> None:
        """Take back the optimizer state that was created, for a call that has failed or is yet to run."""
        self.trace.uninstall()

    def copy_frozen(self) -> None:
        """Give the graph its own copy of what is frozen, so that the traced call can run even if that is written."""
        for value in self._frozen_values:
            assert value and value.node
            value.node.attrs = {**value.node.attrs, "value": value.node.attrs["value"].copy()}
        self._has_copies = True

    def forward_graph(self) -> Graph:
        """Return the graph as it stood before the first backward pass."""
        graph, forward = self.graph, self.trace.forward
        if forward is None:
            return graph
        # Merging and freezing have since put nodes in front.
        end = max((place + 1 for place, node in enumerate(graph.nodes) if node in forward), default=0)
        nodes = graph.nodes[:end]
        used = {value for node in nodes for value in (*node.inputs, *node.outputs)}
        writes = {target: value for target, value in graph.writes.items() if value in used and target in used}
        return Graph(
            [v for v in graph.inputs if v in used],
            nodes,
            [v for v in graph.outputs if v in used],
            writes,
            graph.symbols,
        )

    def sizes_report(self, failure: str) -> SizeReport:
        """Say what is symbolic, and what the trace has learnt of it."""
        return size_report(self.trace, failure)

    def link(self, run: Run) -> Callable[..., Any]:
        """Return the function that checks a call and, unless it returns a `Miss`, has `run` do the work."""
        body = self._replay.statements(self._addresses)
        return function_with_shortcut(self._script, merge(self.guards.all()), body, run=run)

    def run_as_traced(self, run: Run) -> Any:
        """Make the traced call on what it saw, although another thread has changed some of that since."""
        if not all(map(can_repeat, self.changes)):
            return Miss("another thread has written to what the call writes")
        return self._as_traced(self._replay.statements(self._addresses), run=run)

    def inputs(self) -> list[Array]:
        """Return a copy of each input of the graph, as the traced call would find it."""
        if self.trace.placement:
            raise NotImplementedError("this tool works only on the CPU; move the model there")
        types = at_hints(tuple(value.type for value in self.graph.inputs))

        def copies(addresses: Sequence[int]) -> list[Array]:
            return [array_at(address, type).copy() for address, type in zip(addresses, types, strict=True)]

        # Some inputs last only as long as the call does.
        arrays: list[Array] = self._as_traced([f"return run({self._script.expression(self._addresses)})"], run=copies)
        return arrays

    def _as_traced(self, body: Sequence[str], **names: object) -> Any:
        """Run some statements once, with the objects that the trace saw in the variables that guards would fill."""
        self._script.declare(self.guards.seen)
        seen = {self._script.variable(source): obj for source, obj in self.guards.seen.items()}
        checked = [guard for guard in self.guards.given_seen() if not (self._has_copies and type(guard) is IsFrozen)]
        return guarded_function(self._script, checked, body, **seen, **names)(*self.call)
