"""From a NaN, a wrong result, a slow step or a surprising recompile to the line that causes it."""

from __future__ import annotations

import contextlib as _contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from gradkiln._capture.cache import counters as _counters
from gradkiln._capture.compiled import graph_listeners as _graph_listeners
from gradkiln._capture.modules import compiled_functions as _compiled_functions
from gradkiln._core.frames import at_users_line as _at_users_line
from gradkiln._core.modes import modes as _modes
from gradkiln._core.pytorch import kind_of as _kind_of
from gradkiln.autograd._anomaly import NanSearch as _NanSearch
from gradkiln.runtime.distributed.world import alone as _alone

if TYPE_CHECKING:
    from gradkiln._capture.function import CompiledFunction
    from gradkiln.debug._compare import Comparison
    from gradkiln.debug._explain import Explanation
    from gradkiln.debug._profile import Profile
    from gradkiln.ir.graph import Graph

__all__ = ["compare", "counters", "eager", "explain", "find_nans", "profile", "retrace_reasons"]


def counters() -> dict[str, int]:
    """Return how many `traces` this process has made, and how many `runs` of compiled programs."""
    return {"traces": _counters.traces, "runs": _counters.runs}


def _functions_of(compiled: object) -> list[CompiledFunction]:
    if not (functions := _compiled_functions(compiled)):
        raise TypeError(f"expected a result of gradkiln.compile, but got {_kind_of(compiled)}")
    return functions


def retrace_reasons(compiled: object) -> list[str]:
    """Return, oldest first, what had changed each time that a compiled function or module was traced anew."""
    return [reason for function in _functions_of(compiled) for reason in function._cache.reasons]


@_contextlib.contextmanager
def eager() -> Iterator[None]:
    """Run compiled functions as plain Python in this thread, so that `print`, `item()` and pdb work in them."""
    outer, _modes.eager = _modes.eager, True
    try:
        yield
    finally:
        _modes.eager = outer


def find_nans() -> _NanSearch:
    """Raise `FloatingPointError` in this thread for the first op that puts a NaN in a tensor, eager or compiled."""
    return _NanSearch(True, forward=True)


# The tools below are imported on first use, since they need the compiler. One rank may use them by itself.


@_at_users_line
@_alone()
def compare(fn: Any, /, *args: Any, save: str | os.PathLike[str] | None = None, **kwargs: Any) -> Comparison:
    """Run a call eagerly, in the interpreter after each pass, and natively, and find the first that departs.

    All run on copies of the state. `save` names a folder for the IR and its inputs, which `compare(folder)` repeats.
    """
    from gradkiln.debug._compare import compare

    return compare(fn, args, kwargs, save)


@_at_users_line
@_alone()
def profile(fn: Any, /, *args: Any, **kwargs: Any) -> Profile:
    """Time each kernel of a call, on copies of the state. Print the result, or use its `save_trace`."""
    from gradkiln.debug._profile import profile

    return profile(fn, args, kwargs)


def explain(compiled: object) -> Explanation:
    """Describe each trace of a compiled function or module: its cause, its size, and the copies kept for writes."""
    from gradkiln.debug._explain import explain

    return explain(_functions_of(compiled))


def _dump_if_asked(name: str, forward: Graph, graph: Graph, device: str) -> None:
    """Write every stage of a graph under `GRADKILN_DUMP`, if that is set."""
    if folder := os.environ.get("GRADKILN_DUMP"):
        from gradkiln.debug._dump.files import dump_all

        dump_all(folder, name, {"trace": forward, "backward": graph}, device)


_graph_listeners.append(_dump_if_asked)
