"""A look at what the compiler does."""

from __future__ import annotations

from gradkiln._capture.entry import process as _process

__all__ = ["counters"]


def counters() -> dict[str, int]:
    """Return how many `traces` this process has made, and how many `runs` of compiled programs."""
    return {"traces": _process.traces, "runs": _process.runs}
