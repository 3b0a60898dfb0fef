"""The gradient of a traced `scan` has no history of its own, so a call that needs one is traced with scans unrolled."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from gradkiln._core.modes import CompileError, switched

_T = TypeVar("_T")


class NeedsUnrolling(CompileError):
    """A backward pass with `create_graph=True` has reached a `scan`."""


def unrolling_if_needed(trace: Callable[[], _T]) -> _T:
    """Make a trace, and if need be another, in which each scan is a Python loop."""
    try:
        return trace()
    except NeedsUnrolling:
        pass
    with switched(unrolls_scans=True):
        return trace()
