"""The traces of one compiled function, and the search for the one that fits a call."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from gradkiln._capture.compiled import CompiledGraph
from gradkiln._capture.guarding.miss import Miss, Roots
from gradkiln._capture.notices import warn_of_retracing
from gradkiln._capture.recording.dynamism import SizeReport
from gradkiln.runtime import claims
from gradkiln.runtime.footprints import Region

if TYPE_CHECKING:
    from gradkiln._capture.guarding.watching.state import Doubt

MAX_TRACES = 64
MISSES_BEFORE_WARNING = 8
NO_TRACE = Miss("")


class _Counters:
    traces = 0
    runs = 0


counters = _Counters()


class Plan(NamedTuple):
    """A compiled trace. `call` checks a call's roots, and either does the work or returns a `Miss`."""

    call: Callable[..., Any]
    changes_state: bool
    compiled: CompiledGraph
    # What the traced call read.
    reads: Region
    # Which of the function's traces it is, and what had changed.
    number: int
    cause: str
    frozen: list[weakref.ref[Any]]
    sizes: SizeReport


def once_undone(attempt: Callable[[], Any], plans: Iterable[Plan]) -> Any:
    """Return the result of an attempt at a call, or a `Miss` that no other thread's trace has caused.

    A trace's writes to Python objects can fail the guards of `plans` until it undoes them. Then the call waits for that
    and tries again, which is far cheaper than a new trace.
    """
    while True:
        ended = claims.board.writers_ended
        result = attempt()
        if type(result) is not Miss:
            return result
        for plan in plans:
            claims.wait_for_undoing(plan.reads)
        if claims.board.writers_ended == ended:
            return result


def _drop(reference: weakref.ref[TraceCache], number: int, _: object) -> None:
    if cache := reference():
        cache.drop(number)


class TraceCache:
    """Keeps the most recently used `plans`, and the `reasons` for which new ones were needed."""

    def __init__(self) -> None:
        # The most recently used first. It is replaced and never changed, so that other threads can go through it.
        self.plans: tuple[Plan, ...] = ()
        self.numbers = itertools.count(1)
        self.reasons: deque[str] = deque(maxlen=MAX_TRACES)
        # What has been warned of.
        self.doubts: set[Doubt] = set()
        # Why the latest trace was not kept, if it was not.
        self.lapsed = NO_TRACE
        self._misses = 0
        self._has_warned = False

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run the first plan whose guards hold, or else return the `Miss` of the one that came nearest."""
        nearest = NO_TRACE
        for plan in self.plans:
            if plan.changes_state:
                result = claims.in_turn(plan.call, function, args, kwargs)
            else:
                result = plan.call(function, args, kwargs)
            if type(result) is not Miss:
                counters.runs += 1
                self._misses = 0
                if nearest is not NO_TRACE:
                    self._promote(plan)
                return result
            # Arguments are checked first, so the trace that got furthest tells what else has changed.
            nearest = result if result.passed > nearest.passed else nearest
        return nearest

    def run_patiently(self, roots: Roots) -> Any:
        """As `run`, but wait and try again if a guard may have failed on a write of another thread's trace."""
        return once_undone(functools.partial(self.run, *roots), self.plans)

    def _update(self, change: Callable[[tuple[Plan, ...]], Iterable[Plan]]) -> None:
        """Replace the plans, and lose no other thread's change. A finaliser may do this too, so it takes no lock."""
        while True:
            before = self.plans
            after = tuple(change(before))[:MAX_TRACES]
            if self.plans is before:
                self.plans = after
                return

    def _promote(self, plan: Plan) -> None:
        self._update(lambda plans: sorted(plans, key=lambda other: other is not plan))

    def add(self, plan: Plan) -> None:
        """Keep a plan, in place of the least recently used if there is no room."""
        self._update(lambda plans: (plan, *plans))

    def drop(self, number: int) -> None:
        """Forget a plan."""
        self._update(lambda plans: (plan for plan in plans if plan.number != number))

    def dropping(self, number: int, tensors: Iterable[Any]) -> list[weakref.ref[Any]]:
        """Return weak references that drop a plan once any of some tensors is gone."""
        drop = functools.partial(_drop, weakref.ref(self), number)
        return [weakref.ref(tensor, drop) for tensor in tensors]

    def note_miss(self, name: str, reason: str) -> None:
        """Note why the function is traced again, and warn once if that keeps happening."""
        self.reasons.append(reason)
        self._misses += 1
        if not self._has_warned and (self._misses >= MISSES_BEFORE_WARNING or len(self.plans) == MAX_TRACES):
            self._has_warned = True
            warn_of_retracing(name, reason)
