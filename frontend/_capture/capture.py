"""From one call to its graph, and to the Python function that later calls use in its place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gradkiln._capture.guarding.guards import Guards
from gradkiln._capture.guarding.inputs import bind_inputs, name_values
from gradkiln._capture.guarding.source import Miss, Source, sequence
from gradkiln._capture.guarding.watched import WatchedTrace
from gradkiln._capture.guarding.watching.changes import Change, can_repeat, displaced
from gradkiln._capture.recording.trace import Shadow
from gradkiln._capture.replaying.boundary import Boundary
from gradkiln._capture.replaying.replay import Replay
from gradkiln._core.modes import modes
from gradkiln._core.modules import named_arguments
from gradkiln.ir.graph import Graph
from gradkiln.ir.types import Array
from gradkiln.runtime import collector, signals
from gradkiln.runtime.storage import Storage, array_at

_MANY_RESULTS = 100


def _frozen(trace: WatchedTrace, changes: Sequence[Change]) -> set[Shadow]:
    """Return the state that the call neither writes nor replaces."""
    replaced = {id(old) for change in changes for old in displaced(change)}
    return {
        shadow
        for key, shadow in trace.shadows.items()
        if trace.state.refs[key].is_state and key not in replaced and shadow.impl.storage is shadow.window
        if shadow.window.initial and not shadow.window.root()[0].final
    }


class Capture:
    """A traced call. Making it changes no state, apart from creating an optimizer's.

    `changes_state` tells whether running it does. `compile` is what compiles the backward of history that leaves it.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        freeze: bool,
        compile: Callable[[Callable[..., Any]], Callable[..., Any]],
    ) -> None:
        trace = self.trace = WatchedTrace()
        source = self._source = Source()
        self.graph = trace.graph
        named = named_arguments(function, args)
        try:
            result = self.result = trace.run(function, args, kwargs)
            changes = self.changes = trace.changes
            source.require(
                f"{source.constant(modes)}.grad_enabled is {modes.grad_enabled}", "the grad mode has changed"
            )
            source.require(f"{source.constant(modes)}.inference is {modes.inference}", "the inference mode has changed")
            source.require(
                f"{source.constant(modes)}.device == {source.constant(modes.device)}", "the default device has changed"
            )
            guards = Guards(trace, source)
            guards.write(function, named, kwargs)
            replay = Replay(guards)
            returned = replay.express(result)
            for change in changes:
                replay.change(change)
            changed = [replay.tensor_changes(shadow) for shadow in trace.shadows.values()]
            if replay.edges:
                Boundary(replay, compile)
        except BaseException:
            self.abandon()
            raise
        if trace.final_grad_mode != modes.grad_enabled:
            replay.effects.append(f"{source.constant(modes)}.grad_enabled = {trace.final_grad_mode}")
        self.changes_state = bool(changes or trace.scalars.inputs or any(changed))
        trace.finish(replay.outputs)
        name_values(trace)
        frozen = _frozen(trace, changes) if freeze else set()
        self.frozen = [shadow.tensor for shadow in frozen]
        self._addresses = sequence(bind_inputs(guards, frozen))
        for number, (question, answer, reason) in enumerate(trace.questions):
            source.require(f"{source.call(question, str(number))} == {source.constant(answer)}", reason)
        self.call = function, tuple(args), kwargs
        run = f"results = run({self._addresses})"
        body = [*replay.preparing, run, *replay.building, *replay.linking, *replay.effects]
        # Many new tensors replace as many old ones, but would first set off one collection after another.
        pauses = [collector.paused] if len(replay.outputs) > _MANY_RESULTS else []
        if self.changes_state or pauses:
            contexts = ", ".join(source.call(context) for context in (signals.deferred, *pauses))
            body = [f"with {contexts}:", *(f"    {statement}" for statement in body)]
        self._body = [*body, f"return {returned}"]

    def abandon(self) -> None:
        """Take back the optimizer state that was created for a call that has failed."""
        self.trace.uninstall()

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
        return Graph([v for v in graph.inputs if v in used], nodes, [v for v in graph.outputs if v in used], writes)

    def inputs(self) -> list[Array]:
        """Return a copy of each input of the graph, as the traced call would find it."""
        if self.trace.placement:
            raise NotImplementedError("this tool works only on the CPU; move the model there")
        addresses = self._source.build([f"return {self._addresses}"], as_traced=True)(*self.call)
        return [
            array_at(address, value.type).copy() for address, value in zip(addresses, self.graph.inputs, strict=True)
        ]

    def link(self, run: Callable[[Sequence[int]], list[Storage]]) -> Callable[..., Any]:
        """Return the function that checks a call and, unless it returns a `Miss`, has `run` do the work."""
        return self._source.build(self._body, run=run)

    def run_as_traced(self, run: Callable[[Sequence[int]], list[Storage]]) -> Any:
        """Make the traced call on what it saw, although another thread has changed some of that since."""
        if not all(map(can_repeat, self.changes)):
            return Miss("another thread has written to what the call writes")
        return self._source.build(self._body, as_traced=True, run=run)(*self.call)
