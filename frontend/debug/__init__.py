"""A look at what the compiler does."""

from __future__ import annotations

from gradkiln._capture import entry as _entry

__all__ = ["counters", "retrace_reasons"]


def counters() -> dict[str, int]:
    """Return how many `traces` this process has made, and how many `runs` of compiled programs."""
    return {"traces": _entry.process.traces, "runs": _entry.process.runs}


def retrace_reasons(compiled: object) -> list[str]:
    """Return, oldest first, what had changed each time that a compiled function or module was traced anew."""
    functions = _entry.compiled_functions(compiled)
    if not functions:
        raise TypeError(f"expected a result of gradkiln.compile, but got {type(compiled).__name__}")
    return [reason for function in functions for reason in function._reasons]
