"""A call that no trace fits: trace it, compile it, and run it, while other threads go on with theirs.

The first attempt holds nothing once its trace has ended, and its guards tell whether the trace still fits when it is
compiled. If other threads have made it stale, later attempts keep them off for longer.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from gradkiln._backend.compiling import device_for
from gradkiln._capture.cache import NO_TRACE, Plan, TraceCache, counters, once_undone
from gradkiln._capture.compiled import CompiledGraph, announce
from gradkiln._capture.guarding.miss import Miss, Roots
from gradkiln._capture.notices import warn_of
from gradkiln._capture.recording.dynamism import Dynamism
from gradkiln._core.modes import CompileError
from gradkiln._core.tensors import TensorBase
from gradkiln.ir.sizes import SizeScope
from gradkiln.runtime import claims, collector, locks, signals
from gradkiln.runtime.footprints import ELEMENTS

if TYPE_CHECKING:
    from gradkiln._capture.capture import Capture

_OVERTAKEN = Miss("another thread's call has changed what the trace read")


def argument_types(args: Sequence[Any], kwargs: dict[str, Any]) -> Hashable:
    """Return the dtype and the shape of each argument that is a tensor."""
    tensors = [arg for arg in (*args, *kwargs.values()) if issubclass(type(arg), TensorBase)]
    return tuple(tensor._impl.type for tensor in tensors)


class FirstCall:
    """One call of the function of this `name`. `trace` traces it without running it."""

    def __init__(
        self,
        cache: TraceCache,
        name: str,
        roots: Roots,
        dynamism: Dynamism,
        trace: Callable[[Dynamism | None], Capture],
    ) -> None:
        self._dynamism = dynamism
        self._cache = cache
        self._name = name
        self._roots = roots
        self._trace = trace
        # Of the latest attempt's trace: the tensors that it has frozen, and whether it changes state.
        self._frozen: Sequence[object] = ()
        self._changes_state = False

    def run(self) -> Any:
        """Return the call's result."""
        # Another thread may have made the trace meanwhile.
        result = self._cache.run_patiently(self._roots)
        for attempt in self._attempts():
            if type(result) is not Miss:
                break
            miss = self._cache.lapsed if self._cache.lapsed.reason else result
            if miss.reason:
                self._cache.note_miss(self._name, miss.reason)
            result = attempt(miss.cause(self._roots))
        if type(result) is Miss:
            raise CompileError(f"the call's surroundings changed while it was compiled: {result.reason}")
        return result

    def _attempts(self) -> Iterator[Callable[[str], Any]]:
        yield self._optimistically
        if self._frozen and not self._changes_state:
            # This time it is compiled from a copy of what it freezes.
            yield self._optimistically
        yield self._keeping_claims
        yield self._keeping_the_turn

    def _optimistically(self, cause: str) -> Any:
        """Keep no other thread waiting while the trace is compiled."""
        turns = claims.turns_of_others()
        return self._attempt(cause, is_undisturbed=lambda: claims.turns_of_others() == turns)

    def _keeping_claims(self, cause: str) -> Any:
        """Keep the calls waiting that would change what this one reads, until it has run."""

        def attempt() -> Any:
            for tensor in self._frozen:
                claims.read(id(tensor), ELEMENTS)
            return self._attempt(cause, is_undisturbed=lambda: True)

        return claims.claiming(attempt, as_writer=True)

    def _keeping_the_turn(self, cause: str) -> Any:
        """Keep every call waiting that changes state. Claims do not show a write through another view of a tensor."""

        def attempt() -> Any:
            with locks.turn():
                return self._attempt(cause, is_undisturbed=lambda: True)

        return claims.claiming(attempt, as_writer=True)

    def _attempt(self, cause: str, is_undisturbed: Callable[[], bool]) -> Any:
        """Trace, compile and run. `is_undisturbed` tells that no other thread's call has changed what was read."""
        prepared = self._dynamism.with_fallback(functools.partial(self._prepare, cause))
        if prepared is None:
            return _OVERTAKEN
        capture, plan = prepared
        run = functools.partial(self._run, plan, capture, is_undisturbed)
        return claims.claiming(lambda: _with_new_state(capture, run)) if capture.trace.installed else run()

    def _prepare(self, cause: str, dynamism: Dynamism | None, failure: str) -> tuple[Capture, Plan] | None:
        capture = claims.claiming(functools.partial(self._capture, dynamism))
        if capture is None:
            return None
        warn_of(capture.trace.state.doubts, self._cache.doubts)
        with signals.deferred(), collector.paused_if_alone(), signals.allowed():
            return capture, self._compile(capture, cause, failure)

    def _capture(self, dynamism: Dynamism | None) -> Capture | None:
        """Trace the call. Until it runs, no other thread may find the optimizer state that the trace has created."""
        overtaken = claims.times_overtaken()
        # Leaving this scope also ends the trace's own, if Ctrl-C has struck just as that was entered or left.
        with signals.deferred(), SizeScope():
            with signals.allowed():
                capture = self._trace(dynamism)
            capture.abandon()
        return capture if claims.times_overtaken() == overtaken else None

    def _compile(self, capture: Capture, cause: str, failure: str) -> Plan:
        self._frozen, self._changes_state = capture.frozen, capture.changes_state
        if capture.frozen:
            # A call counts its writes before it makes them, so it must have ended. The guards notice any later one.
            with locks.turn():
                if self._cache.lapsed.reason and not capture.changes_state:
                    # The last trace did not outlive its compile, so another thread may be training these weights.
                    capture.copy_frozen()
        graph, trace = capture.graph, capture.trace
        announce(self._name, capture.forward_graph(), graph, device_for(trace.placement))
        compiled = CompiledGraph(graph, trace.placement, trace.memory.lines_that_write())
        number = next(self._cache.numbers)
        # A trace holds the memory of what it froze, and is of no use once any of that is gone.
        frozen = self._cache.dropping(number, capture.frozen)
        call, reads = capture.link(compiled.run), trace.state.reads
        return Plan(call, capture.changes_state, compiled, reads, number, cause, frozen, capture.sizes_report(failure))

    def _run(self, plan: Plan, capture: Capture, is_undisturbed: Callable[[], bool]) -> Any:
        """Make the traced call, and keep its plan.

        If the guards fail even now, the trace may rest on values from before and after another thread's change. Then
        it serves this call alone.
        """

        def as_traced() -> Any:
            # Two calls that change state must not both start from what was there before either.
            if plan.changes_state and not is_undisturbed():
                return _OVERTAKEN
            return capture.run_as_traced(plan.compiled.run)

        def call(function: Callable[..., Any], *args: Any) -> Any:
            return claims.in_turn(function, *args) if plan.changes_state else function(*args)

        cache, lapse = self._cache, capture.trace.state.lapse
        if lapse:
            result = Miss(lapse)
        else:
            cache.add(plan)
            cache.lapsed = NO_TRACE
            result = once_undone(functools.partial(call, plan.call, *self._roots), [plan])
        if type(result) is Miss:
            cache.drop(plan.number)
            cache.lapsed = result.in_words(self._roots)
            result = call(as_traced)
        if type(result) is not Miss:
            counters.runs += 1
        return result


def _with_new_state(capture: Capture, run: Callable[[], Any]) -> Any:
    """Put the optimizer state in place that a trace has created. It stays only if the call runs."""
    result = NO_TRACE
    with signals.deferred():
        try:
            with signals.allowed():
                capture.trace.reinstall()
            result = run()
        finally:
            if type(result) is Miss:
                capture.abandon()
    return result
